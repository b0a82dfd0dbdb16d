"""The lock that makes one process a session's only writer.

The kernel drops it when its holder dies, so it is never stale, and a copied folder is never
taken for a running one.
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
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._announcement = f"{os.getpid()} {uuid.uuid4().hex}\n"

    @classmethod
    def acquire(cls, folder: Path, *, wait_s: float) -> "WriterLock | None":
        """None if an engine holds it, or another writer still does after `wait_s`."""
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
        """Why the engine could not even store its failure. This file has its block already, so a
        full disk takes it too."""
        with contextlib.suppress(OSError):
            os.pwrite(
                self._descriptor,
                f"{self._announcement}{text}".encode(errors="replace")[:_BLOCK_BYTES],
                0,
            )

    def close(self) -> None:
        os.close(self._descriptor)


def engine_pid(folder: Path) -> int | None:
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
    """The first line of a lock file, which begins with the process id of the last engine."""
    with path.open("rb") as file:
        return file.readline(_BLOCK_BYTES).strip()


def last_word(folder: Path) -> str | None:
    try:
        with (folder / FILE_NAME).open("rb") as file:
            return file.read(_BLOCK_BYTES).partition(b"\n")[2].decode(errors="replace") or None
    except OSError:
        return None


def _refuse_another_users(folder: Path) -> None:
    """Whatever a shared folder's modes allow."""
    with contextlib.suppress(OSError):
        owner = (folder / database.FILE_NAME).stat().st_uid
        if os.geteuid() not in (0, owner):
            raise InputError(
                f"{folder} is the session of user {owner}; you can watch and export it, or "
                "change a copy of it"
            )


def try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
