"""Starts, watches and ends a server's processes from the engine, through their supervisor."""

import contextlib
import json
import random
import re
import signal
import socket
import subprocess
import time
from collections.abc import Collection
from pathlib import Path

import psutil

from rocmtune.core import secrets
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.serving import logs, supervisor
from rocmtune.core.serving.command import LOOPBACK, Invocation
from rocmtune.core.workers.build_locks import release_build_locks
from rocmtune.core.workers.process import python_command, python_environment

_END_WAIT_S = 30
# A server binds its port minutes after it starts. From 32768 up, the kernel could meanwhile give
# the port to one of the many listeners that collectives open.
_PORTS, _PORTS_TRIED = range(20000, 29000), 200

_COMPILER = re.compile(
    r"(amd)?clang.*|hipcc.*|nvcc|cicc|ptxas|cc1(plus)?|(ld\.)?lld|ninja|c?make|g?cc|[gc]\+\+"
)
# AITER writes these around each module that it builds at its first use.
_MARK = re.compile(r"\b(start|finish) build ")
_LOOK_EVERY_S = 0.5


def free_ports(count: int, promised: Collection[int] = ()) -> list[int]:
    """Returns free ports of loopback, other than those `promised` to servers that are starting."""
    found: list[int] = []
    for port in random.SystemRandom().sample(_PORTS, _PORTS_TRIED):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((LOOPBACK, port))
            found += [] if port in promised else [port]
        if len(found) == count:
            return found
    raise RocmtuneError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free for the server")


class ServerProcess:
    """A server process is the engine's handle on a server's whole tree of processes.

    The tree ends with `close`, and also if the engine dies.
    """

    def __init__(self, invocation: Invocation, folder: str, log: Path) -> None:
        argv = list(map(secrets.revealed, invocation.argv))
        request = {"argv": argv, "env": invocation.env, "folder": folder}
        log.parent.mkdir(exist_ok=True)
        with log.open("wb") as output:
            self._supervisor = subprocess.Popen(
                python_command("rocmtune.core.serving.supervisor"),
                cwd="/",
                env=python_environment(),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._invocation, self._folder, self._started_at = invocation, Path(folder), time.time()
        self._seen: set[psutil.Process] = set()
        self._tell(json.dumps(request | {"secrets": secrets.known_values()}).encode() + b"\n")

    @property
    def was_killed(self) -> bool:
        """Returns whether someone ended the supervisor or the server, as opposed to a crash."""
        code = self._supervisor.poll() or 0
        return code < 0 or code - 128 in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)

    @property
    def exit_text(self) -> str | None:
        """Returns how the server ended, or None while any of it runs."""
        code = self._supervisor.poll()
        if code is None:
            return None
        number = -code if code < 0 else code - 128
        if 0 < number < signal.NSIG:
            return f"died of signal {number} ({signal.strsignal(number)})"
        return f"exited with status {code}"

    def pids(self) -> set[int]:
        """Returns the id of every process of the server that has been seen so far."""
        if self._supervisor.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._seen.update(psutil.Process(self._supervisor.pid).children(recursive=True))
        return {process.pid for process in self._seen}

    def program_names(self) -> list[str]:
        """Returns the name of each of its processes that is running now."""
        names = []
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._supervisor.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    names += [] if process.status() == psutil.STATUS_ZOMBIE else [process.name()]
        return names

    def exposed_address(self, port: int) -> str | None:
        """Returns the address at which it listens on this port, if that is beyond loopback."""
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
        """Asks the server to end in good order, and does not wait for that."""
        self.pids()
        self._tell(supervisor.STOP)

    def close(self) -> None:
        """Ends the server at once, if it has not ended, and removes the locks of its builds."""
        assert self._supervisor.stdin is not None
        with contextlib.suppress(OSError):
            self._supervisor.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(_END_WAIT_S)
        # Only a killed keeper leaves any. psutil knows a process id that has been reused.
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                process.kill()
        # A server that is ended in the middle of a build would make the next wait for ever.
        release_build_locks(self._started_at, self._invocation.env, [self._folder])

    def _tell(self, line: bytes) -> None:
        assert self._supervisor.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._supervisor.stdin.write(line)
            self._supervisor.stdin.flush()


class BuildWatch:
    """A build watch adds up the time in which a compiler runs or the server's log shows a build.

    That time is no part of how fast the server serves.
    """

    def __init__(self, process: ServerProcess, log: Path, log_start: int) -> None:
        self._process, self._log, self._read_to = process, log, log_start
        self._looked_at, self._open_builds = time.monotonic(), 0
        self.is_building = False
        self.building_s = 0.0

    def look(self) -> None:
        now = time.monotonic()
        if now - self._looked_at < _LOOK_EVERY_S:
            return
        size = logs.size_of(self._log)
        marks = _MARK.findall(logs.read(self._log, self._read_to)) if size > self._read_to else []
        self._read_to = size
        self._open_builds = max(0, self._open_builds + marks.count("start") - marks.count("finish"))
        self.is_building = bool(self._open_builds or marks) or any(
            map(_COMPILER.fullmatch, self._process.program_names())
        )
        self.building_s += now - self._looked_at if self.is_building else 0
        self._looked_at = now
