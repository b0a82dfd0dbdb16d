"""Ends a session's engine by signal, which also works when the engine cannot take commands."""

import contextlib
import os
import time
from pathlib import Path

import psutil

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.session import lock

ENGINE_MODULE = "rocmtune.core.engine"
PATIENCE_S = 60
_CHILDREN_PATIENCE_S = 5
_POLL_S = 0.05


def engine_of(folder: Path) -> psutil.Process | None:
    """Returns the session's engine, if this user can see that it has the session's lock open.

    The number in the lock file alone proves nothing: the folder may be a copy, the number may have
    been used again, and in another container it belongs to another process.
    """
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        path = folder / lock.FILE_NAME
        announcement = lock.announcement_in(path)
        process = psutil.Process(int(announcement.partition(b" ")[0]))
        if ENGINE_MODULE in process.cmdline():
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                if _is_the_lock(descriptor, path, announcement):
                    return process
    return None


def _is_the_lock(descriptor: Path, path: Path, announcement: bytes) -> bool:
    with contextlib.suppress(OSError):
        status = descriptor.stat()
        if os.path.samestat(status, path.stat()):
            return True
        # A move to another filesystem copies the lock file, and deletes the one that is held.
        is_deleted = descriptor.readlink().name == f"{lock.FILE_NAME} (deleted)"
        return is_deleted and lock.announcement_in(descriptor) == announcement
    return False


def is_frozen(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def end(engine: psutil.Process) -> bool:
    """Ends the engine and all that it started, and returns whether it left without being killed.

    psutil checks a process's start time before each signal, so a reused number is never hit.
    """
    tree = {engine}
    with contextlib.suppress(psutil.NoSuchProcess):
        tree.update(engine.children(recursive=True))
        # A frozen engine finds the request waiting when it wakes, and so starts nothing more.
        engine.terminate()
    has_left = _wait_for({engine}, tree, PATIENCE_S)
    if not has_left:
        _kill({engine})
    # Workers die with the engine, and a server's supervisor needs a moment to end its server.
    if not _wait_for(tree, tree, _CHILDREN_PATIENCE_S):
        _kill(tree)
        if not _wait_for(tree, tree, PATIENCE_S):
            pids = ", ".join(str(each.pid) for each in tree if _is_alive(each))
            raise RocmtuneError(f"even SIGKILL has not ended pid {pids}; the GPU driver may hang")
    return has_left


def _wait_for(awaited: set[psutil.Process], tree: set[psutil.Process], timeout_s: float) -> bool:
    """Returns whether the awaited processes ended in time.

    Meanwhile it adds new descendants to `tree`, and wakes those in it that are frozen.
    """
    deadline = time.monotonic() + timeout_s
    while any(map(_is_alive, awaited)):
        if time.monotonic() > deadline:
            return False
        for process in list(filter(_is_alive, tree)):
            with contextlib.suppress(psutil.Error):
                if process.ppid() not in {each.pid for each in tree}:
                    tree.update(process.children(recursive=True))
                if is_frozen(process):
                    process.resume()
        time.sleep(_POLL_S)
    return True


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        # A process's first thread shows as a zombie while the others still hold its files.
        is_dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_dead
    return False
