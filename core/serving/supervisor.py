"""Runs as the parent of one server, and ends the server's whole tree when its own input closes.

The engine holds the other end, so this also happens on `kill -9` of the engine. As a subreaper the
supervisor inherits orphans, so a worker that has left the process group is found too. Its exit
status is the server's.
"""

import contextlib
import ctypes
import io
import json
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from typing import IO

import psutil

from rocmtune.core import secrets
from rocmtune.core.session import access
from rocmtune.core.workers.lifeline import kill_group_at_end_of_file

STOP = b"stop\n"
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05
_GRACE_S = 15.0
_GRACE_WITHOUT_ENGINE_S = 1.0
_LONGEST_END_S = 120.0
_CANNOT_RUN = 127
_CHUNK_BYTES = 1 << 16
_LONGEST_LINE_BYTES = 1 << 20


def _end_tree(server: subprocess.Popen[bytes], grace_s: float) -> None:
    """Ends every process, with SIGTERM first so that the server can remove its shared memory."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(server.pid, signal.SIGTERM)
    started_at = time.monotonic()
    while tree := psutil.Process().children(recursive=True):
        waited_s = time.monotonic() - started_at
        if waited_s > _LONGEST_END_S:
            return
        has_ended = server.poll() is not None
        is_due = waited_s > (min(grace_s, _GRACE_WITHOUT_ENGINE_S) if has_ended else grace_s)
        for process in tree:
            with contextlib.suppress(psutil.Error, ChildProcessError):
                if is_due:
                    process.kill()
                if process.pid != server.pid:
                    os.waitpid(process.pid, os.WNOHANG)
        time.sleep(_POLL_S)


def _copy_without_secrets(output: IO[bytes], known: dict[str, str]) -> None:
    """Copies the server's output to the log without secrets, as it may print its environment.

    A failed write is ignored, since a full disk must not make the server block on its output.
    """
    rest = b""
    while True:
        data = os.read(output.fileno(), _CHUNK_BYTES)
        rest += data
        is_whole = not data or len(rest) > _LONGEST_LINE_BYTES
        end = len(rest) if is_whole else max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        lines, rest = rest[:end], rest[end:]
        with contextlib.suppress(OSError):
            os.write(1, os.fsencode(secrets.scrubbed(os.fsdecode(lines), known)))
        if not data:
            return


def main() -> int:
    # Unbuffered, or a request to stop could be read along with it, and never seen.
    request = json.loads(io.FileIO(0, closefd=False).readline())
    access.restore_usual_umask()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # The core dump of a GPU process takes minutes to write.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signalled: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signalled.append(number))
    # If this process is killed in turn, the kernel ends the group.
    lifeline, _held_until_exit = os.pipe()
    try:
        server = subprocess.Popen(
            request["argv"],
            cwd=request["folder"],
            env=request["env"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=(lifeline,),
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        sys.stderr.write(f"rocmtune: cannot run {request['argv'][0]}: {error}\n")
        return _CANNOT_RUN
    kill_group_at_end_of_file(lifeline, server.pid)
    os.close(lifeline)
    copier = threading.Thread(
        target=_copy_without_secrets, args=(server.stdout, request["secrets"]), daemon=True
    )
    copier.start()

    grace_s = _GRACE_WITHOUT_ENGINE_S
    while server.poll() is None and not signalled:
        if select.select([0], [], [], _POLL_S)[0]:
            grace_s = _GRACE_S if os.read(0, len(STOP)) == STOP else grace_s
            break
    _end_tree(server, grace_s)
    copier.join(_GRACE_WITHOUT_ENGINE_S)
    code = server.poll() or 0
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
