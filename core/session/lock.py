"""Provides the lock that makes one process a session's only writer.

The kernel drops it when its holder dies, so it is never stale, and a copied folder is never taken
for a running one.
"""

import contextlib
import fcntl
import os
import time
import uuid
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.session import access, database

FILE_NAME = access.LOCK_NAME
_RETRY_S = 0.01
_BLOCK_BYTES = 512


class WriterLock:
    """A session's lock, which is held until it is closed or its process ends."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._announcement = f"{os.getpid()} {uuid.uuid4().hex}\n"

    @classmethod
    def acquire(cls, folder: Path, *, wait_s: float) -> "WriterLock | None":
        """Takes the session's lock.

        Returns None if an engine holds it, or if another writer still does after `wait_s`.
        """
        _refuse_another_users(folder)
        try:
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            descriptor = os.open(folder / FILE_NAME, flags, access.file_mode_of(folder))
        except OSError as error:
            raise InputError(
                f"cannot change the session {folder}: {error.strerror}; "
                "copy it to a folder that you can write to"
            ) from error
        deadline = time.monotonic() + wait_s
        while not try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline or engine_pid(folder) is not None:
                os.close(descriptor)
                return None
            time.sleep(_RETRY_S)
        os.ftruncate(descriptor, 0)
        return cls(descriptor)

    def announce_engine(self) -> None:
        """Writes this process's id, and a random word that tells it from any other of that id."""
        os.pwrite(self._descriptor, self._announcement.encode(), 0)

    def leave_word(self, text: str) -> None:
        """Writes the reason for a failure that the engine could not record in the store.

        The lock's file already has its block, so this works on a full disk too.
        """
        with contextlib.suppress(OSError):
            os.pwrite(
                self._descriptor,
                f"{self._announcement}{text}".encode(errors="replace")[:_BLOCK_BYTES],
                0,
            )

    def close(self) -> None:
        os.close(self._descriptor)


def engine_pid(folder: Path) -> int | None:
    """Returns the process id of the engine that is running the session, or None."""
    try:
        descriptor = os.open(folder / FILE_NAME, os.O_RDONLY)
    except OSError:
        return None
    try:
        if try_lock(descriptor, fcntl.LOCK_SH):
            return None
        words = os.read(descriptor, _BLOCK_BYTES).split()
        return int(words[0]) if words and words[0].isdigit() else None
    finally:
        os.close(descriptor)


def announcement_in(path: Path) -> bytes:
    """Returns a lock file's first line, which begins with the last engine's process id."""
    with path.open("rb") as file:
        return file.readline(_BLOCK_BYTES).strip()


def last_word(folder: Path) -> str | None:
    """Returns the text that the last engine wrote with `leave_word`, if it wrote any."""
    try:
        with (folder / FILE_NAME).open("rb") as file:
            return file.read(_BLOCK_BYTES).partition(b"\n")[2].decode(errors="replace") or None
    except OSError:
        return None


def _refuse_another_users(folder: Path) -> None:
    """Refuses to change another user's session, whatever a shared folder's modes allow."""
    with contextlib.suppress(OSError):
        owner = (folder / database.FILE_NAME).stat().st_uid
        if os.geteuid() not in (0, owner):
            raise InputError(
                f"{folder} is the session of user {owner}; you can watch and export it, or "
                "change a copy of it"
            )


def try_lock(descriptor: int, mode: int) -> bool:
    """Takes a `flock` without waiting, and returns whether it succeeded."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
