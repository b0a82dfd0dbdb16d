"""Decides who may read a session.

A session holds a server's command, its logs and perhaps its prompts, so it is private until its
owner shares it. The mode of the store says which it is, and every other file of the session follows
that. Nobody else can ever write to a session, since its owner runs the command that it holds.
"""

import contextlib
import grp
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from rocmtune.core.errors import InputError

STORE_NAME = "session.db"
LOCK_NAME = "engine.lock"
PRIVATE, GROUP, EVERYONE = 0o700, 0o750, 0o755
"""A session's folders have one of these modes, and its files the same without execution."""

# All that a session puts in its folder. The folder may hold its owner's other files too.
_OWN_NAME = re.compile(
    r"\.?session\.db(\.new)?(-\w+)?|engine\.(lock|log)|screening-\d+\.jsonl|logs|tuned"
    r"|baseline-profile"
    r"|(profile|kernels)(\.\d+)?|bundle(\.\d+\.bak)?"
)
_NESTED_NAME = "kernels"
_USUAL_UMASK_VARIABLE = "ROCMTUNE_USUAL_UMASK"


def mode_of(folder: Path) -> int:
    """Returns PRIVATE, GROUP or EVERYONE. A new kernel session of `optimize` takes its parent's."""
    for place in (folder, folder.parent) if folder.name == _NESTED_NAME else (folder,):
        with contextlib.suppress(OSError):
            mode = (place / STORE_NAME).stat().st_mode
            return EVERYONE if mode & stat.S_IROTH else GROUP if mode & stat.S_IRGRP else PRIVATE
    return PRIVATE


def file_mode_of(folder: Path) -> int:
    """Returns the mode for a new file in the session."""
    return mode_of(folder) & 0o666


def make_session_folder(folder: Path) -> None:
    """Makes a folder ready for a new session, which only its owner can read.

    A folder that holds other things keeps its mode, since others may need those; only what the
    session adds to it is private. It is refused if the session would write over any of them.
    """
    try:
        folder.mkdir(mode=PRIVATE, parents=True, exist_ok=True)
        names = [entry.name for entry in folder.iterdir()]
    except OSError as error:
        raise InputError(f"cannot make the session folder {folder}: {error.strerror}") from error
    in_the_way = sorted(filter(_OWN_NAME.fullmatch, names))
    # The lock is the first thing that a session makes, so with it the rest is a session's too.
    if in_the_way and not os.path.lexists(folder / LOCK_NAME):
        raise InputError(
            f"{folder} holds {in_the_way[0]}, which a session would write over; "
            "give --session a folder of its own"
        )
    _restrict(folder, mode_of(folder))


def share(folder: Path, group: str | None = None) -> Path | None:
    """Lets a group, or every user of this machine, read the session.

    Returns a folder above it that still keeps them out, if there is one.
    """
    try:
        group_id = None if group is None else _id_of_group(group)
        mode = EVERYONE if group is None else GROUP
        for path in _own_paths(folder):
            _set_mode(path, mode, group_id)
        if _holds_only_a_session(folder):
            _set_mode(folder, mode, group_id)
        elif not _lets_in(folder, group_id):
            _set_mode(folder, mode | stat.S_IMODE(folder.stat().st_mode), group_id)
    except OSError as error:
        raise InputError(f"cannot share {error.filename or folder}: {error.strerror}") from error
    return next((each for each in folder.resolve().parents if not _lets_in(each, group_id)), None)


def unshare(folder: Path) -> None:
    """Makes the session readable by its owner alone."""
    _restrict(folder, PRIVATE)
    if mode_of(folder) != PRIVATE:
        raise InputError(f"cannot make {folder} private: its modes cannot be changed")


def _restrict(folder: Path, mode: int) -> None:
    # Some filesystems have no modes, and a folder may be another user's.
    for path in (*([folder] if _holds_only_a_session(folder) else []), *_own_paths(folder)):
        with contextlib.suppress(OSError):
            _set_mode(path, mode)


def follow_the_store(folder: Path) -> None:
    """Sets the engine's umask, so that its new files are as private or shared as the store."""
    umask = os.umask(0o777 & ~mode_of(folder))
    os.environ.setdefault(_USUAL_UMASK_VARIABLE, f"{umask:o}")


def restore_usual_umask() -> None:
    """Restores the user's umask in an engine's child, whose caches other users may share."""
    if usual := os.environ.get(_USUAL_UMASK_VARIABLE):
        os.umask(int(usual, 8))


@contextlib.contextmanager
def usual_umask(folder: Path) -> Iterator[None]:
    """Restores the user's umask while the engine of `folder` writes outside its session."""
    restore_usual_umask()
    try:
        yield
    finally:
        follow_the_store(folder)


def bring_into_line(folder: Path) -> None:
    """Gives what servers and workers have written in the session the same readers as its store."""
    with contextlib.suppress(OSError):
        mode, group_id = mode_of(folder), (folder / STORE_NAME).stat().st_gid
        for path in _own_paths(folder):
            with contextlib.suppress(OSError):
                _set_mode(path, mode, group_id if mode == GROUP else None)


def _holds_only_a_session(folder: Path) -> bool:
    is_public = folder.stat().st_mode & stat.S_ISVTX  # Such as /tmp, even while it is empty.
    return not is_public and all(_OWN_NAME.fullmatch(entry.name) for entry in folder.iterdir())


def _own_paths(folder: Path) -> Iterator[Path]:
    """Yields the session's files and folders. Links are left out, as they may lead elsewhere."""
    for entry in folder.iterdir():
        if _OWN_NAME.fullmatch(entry.name) and not entry.is_symlink():
            yield entry
            for parent, folders, files in os.walk(entry):
                paths = (Path(parent, name) for name in (*folders, *files))
                yield from (path for path in paths if not path.is_symlink())


def _set_mode(path: Path, mode: int, group_id: int | None = None) -> None:
    with contextlib.suppress(FileNotFoundError):  # A running engine removes files.
        status = path.stat()
        if group_id is not None and group_id != status.st_gid:
            os.chown(path, -1, group_id)
        if stat.S_ISDIR(status.st_mode):
            # With this bit, the files that are made in it later get its group.
            has_group = group_id is not None or status.st_mode & stat.S_ISGID
            path.chmod(mode | stat.S_ISGID if has_group else mode)
        else:
            path.chmod(mode if status.st_mode & stat.S_IXUSR else mode & 0o666)


def _lets_in(folder: Path, group_id: int | None) -> bool:
    status = folder.stat()
    return bool(status.st_mode & (stat.S_IXGRP if status.st_gid == group_id else stat.S_IXOTH))


def _id_of_group(name: str) -> int:
    """Accepts a number too, since a container seldom knows the names of its host's groups."""
    try:
        return int(name) if re.fullmatch(r"[0-9]{1,9}", name) else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise InputError(f"there is no group {name!r}; `id` lists yours") from None
