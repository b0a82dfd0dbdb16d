"""A running server as the engine sees it, through its keeper."""

import contextlib
import json
import signal
import socket
import subprocess
from collections.abc import Collection
from pathlib import Path

import psutil

from rocmtune.core.measure.child import python_command, python_environment
from rocmtune.core.serving import keeper
from rocmtune.core.serving.command import LOOPBACK, Invocation

_END_WAIT_S = 30


def free_ports(count: int, promised: Collection[int] = ()) -> list[int]:
    """`promised` are those of servers that may have yet to bind them."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count + len(promised))]
        for each in sockets:
            each.bind((LOOPBACK, 0))
        ports = [each.getsockname()[1] for each in sockets]
    return [port for port in ports if port not in promised][:count]


class ServerProcess:
    def __init__(self, invocation: Invocation, folder: str, log: Path) -> None:
        log.parent.mkdir(exist_ok=True)
        with log.open("wb") as output:
            self._keeper = subprocess.Popen(
                python_command("rocmtune.core.serving.keeper"),
                cwd="/",
                env=python_environment(),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._seen: set[psutil.Process] = set()
        request = {"argv": invocation.argv, "env": invocation.env, "folder": folder}
        self._tell(json.dumps(request).encode() + b"\n")

    @property
    def exit_text(self) -> str | None:
        """None while any of it runs."""
        code = self._keeper.poll()
        if code is None:
            return None
        number = -code if code < 0 else code - 128
        if 0 < number < signal.NSIG:
            return f"died of signal {number} ({signal.strsignal(number)})"
        return f"exited with status {code}"

    def pids(self) -> set[int]:
        if self._keeper.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._seen.update(psutil.Process(self._keeper.pid).children(recursive=True))
        return {process.pid for process in self._seen}

    def exposed_address(self, port: int) -> str | None:
        """Where it listens on this port, if that is beyond loopback."""
        self.pids()
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                # psutil 6 renamed it.
                listed = getattr(process, "net_connections", None) or process.connections
                for found in listed("tcp"):
                    address = found.laddr
                    is_local = address.ip.startswith(("127.", "::1"))
                    if found.status == "LISTEN" and address.port == port and not is_local:
                        return str(address.ip)
        return None

    def ask_to_end(self) -> None:
        self.pids()
        self._tell(keeper.STOP)

    def close(self) -> None:
        """Ends it at once, if it has not ended."""
        assert self._keeper.stdin is not None
        with contextlib.suppress(OSError):
            self._keeper.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_END_WAIT_S)
        # Only a killed keeper leaves any. psutil knows a process id that has been reused.
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _tell(self, line: bytes) -> None:
        assert self._keeper.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._keeper.stdin.write(line)
            self._keeper.stdin.flush()
