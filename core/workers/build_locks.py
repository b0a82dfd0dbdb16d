"""This module kills a process that may be building a kernel, and leaves no build lock behind.

torch's and AITER's extension builders take a lock by creating a file, and release it by removing
the file. When a builder is killed, every later one waits for that file for ever. Triton takes no
lock, since it renames finished files into its cache, and Inductor's lock ends with its process.
"""

import contextlib
import ctypes
import importlib.util
import os
import re
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import psutil

_LOCK_NAME = re.compile(r"lock|lock_\w+|.+\.lock")
# torch leaves its lock empty. AITER writes the id of its process and the name of its host.
_OWNER = re.compile(r"(\d+)\n(.+)\n")
_LARGEST_LOCK_BYTES = 300
_TORCH_LOCKS: tuple[str, ...] = ("lock", "*/lock", "*/*/lock")
_AITER_LOCKS = ("lock_*", "*/lock", "*/build/lock", "*/*.lock")
# File times come from a coarser clock than `time.time()`, and some file systems round them.
_CLOCK_SLACK_S = 2.0
_AITER_POLL_S = 0.2
_LONGEST_EXIT_S = 5.0
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37


def kill_builder(pid: int, since: float, environment: Mapping[str, str] = os.environ) -> None:
    """Kills a child process and all its descendants, and releases the locks that they held.

    The child may have died already. It is left for the caller to wait for, while its descendants
    are reaped. `since` is the `time.time()` at which its present work began.
    """
    tree, open_locks, folders = _tree_of(pid), set[Path](), set[Path]()
    for process in tree:
        with contextlib.suppress(psutil.Error):
            folders.add(Path(process.cwd()))
            paths = (Path(file.path) for file in process.open_files())
            open_locks.update(path for path in paths if _LOCK_NAME.fullmatch(path.name))
    with _adopting_orphans():
        for process in tree:
            with contextlib.suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + _LONGEST_EXIT_S
        while any(_is_alive(process.pid) for process in tree) and time.monotonic() < deadline:
            time.sleep(0.005)
        # In a container, process 1 may never reap them, and AITER takes a zombie for a builder.
        for descendant in {process.pid for process in tree} - {pid}:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(descendant, os.WNOHANG)
    _release([*open_locks, *_possible_locks(environment, folders - {Path("/")})], since)


def release_build_locks(
    since: float, environment: Mapping[str, str] = os.environ, folders: Iterable[Path] = ()
) -> list[Path]:
    """Removes the build locks that dead processes have left, and returns their paths.

    Call it after a process that may have been building has ended. `since` is the `time.time()` at
    which that process began, `environment` holds its variables, and `folders` are the ones that it
    ran in. A lock stays if it is older, another user's or another host's, or if its builder lives.
    """
    return _release(_possible_locks(environment, folders), since)


def _tree_of(pid: int) -> list[psutil.Process]:
    """Returns a child, its descendants, and the orphans in the session that it leads.

    Its process group is not enough, since Ninja gives each compiler a group of its own. Parents
    come first, or one could see its child die and go on to start another.
    """
    tree = []
    with contextlib.suppress(psutil.Error):
        if (child := psutil.Process(pid)).ppid() == os.getpid():
            tree = [child, *child.children(recursive=True)]
    for other in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(other) == pid:
                tree.append(psutil.Process(other))
    return list(dict.fromkeys(tree))


def _possible_locks(environment: Mapping[str, str], folders: Iterable[Path]) -> Iterator[Path]:
    home = Path(environment.get("HOME") or Path.home())
    caches = Path(environment.get("XDG_CACHE_HOME") or home / ".cache")
    extensions = Path(environment.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions")
    # A program may also name a build folder of its own, which is usually beside it.
    searches: list[tuple[Path, tuple[str, ...]]] = [
        (folder, _TORCH_LOCKS) for folder in (extensions, *folders)
    ]

    aiter_roots = [environment.get("AITER_JIT_DIR"), environment.get("AITER_ROOT_DIR")]
    aiter_roots += [str(home / ".aiter"), str(home / ".aiter/jit")]
    with contextlib.suppress(ValueError):  # It is raised for a module that was made in memory.
        if (package := importlib.util.find_spec("aiter")) and package.origin:
            aiter_roots.append(str(Path(package.origin).parent / "jit"))
    searches += [(Path(root, "build"), _AITER_LOCKS) for root in aiter_roots if root]

    for folder, patterns in searches:
        for pattern in patterns:
            with contextlib.suppress(OSError):
                yield from folder.glob(pattern)


def _release(paths: Iterable[Path], since: float) -> list[Path]:
    suspects = {Path(os.path.realpath(path)) for path in paths if _looks_abandoned(path, since)}
    if not suspects:
        return []
    if any(map(_owner_of, suspects)):
        # An AITER that is already waiting would take the lock's removal for a finished build.
        # Given a moment, it breaks the lock itself, and builds.
        time.sleep(2 * _AITER_POLL_S)
    released = []
    for path in sorted(suspects - _open_files()):
        if _looks_abandoned(path, since):
            with contextlib.suppress(OSError):
                path.unlink()
                released.append(path)
    return released


def _looks_abandoned(path: Path, since: float) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    is_ours = status.st_uid == os.getuid() and status.st_mtime >= since - _CLOCK_SLACK_S
    if not is_ours or path.is_symlink() or not path.is_file():
        return False
    if owner := _owner_of(path):
        pid, host = owner
        return host == socket.gethostname() and not _is_alive(pid)
    return status.st_size == 0


def _owner_of(lock: Path) -> tuple[int, str] | None:
    with contextlib.suppress(OSError, UnicodeError), lock.open() as file:
        if match := _OWNER.fullmatch(file.read(_LARGEST_LOCK_BYTES)):
            return int(match[1]), match[2]
    return None


def _open_files() -> set[Path]:
    """Returns the files that any process has open. Both builders keep a held lock open."""
    processes = psutil.process_iter(["open_files"])
    return {Path(file.path) for each in processes for file in each.info["open_files"] or ()}


def _is_alive(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # A process shows as a zombie once its first thread has gone, and keeps its files until
        # the last one has.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Makes this process the parent of any descendant whose own parent dies meanwhile."""
    if sys.platform != "linux":
        yield
        return
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)
