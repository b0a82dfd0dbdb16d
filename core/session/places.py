"""Says where sessions and their run-time files live."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path

import platformdirs
import psutil

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.session import database

_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "weka", "fuse")
_VANISHING_FILESYSTEMS = {
    "overlay": "on the container's own filesystem, and will vanish with the container",
    "tmpfs": "in memory, and will not survive a restart",
}


def data_folder() -> Path:
    """Returns the user's folder of sessions and caches, which $ROCMTUNE_HOME overrides."""
    return Path(os.environ.get("ROCMTUNE_HOME") or platformdirs.user_data_path("rocmtune"))


def samples_folder() -> Path:
    """Returns the folder of the samples' copies, which were recorded on other machines."""
    return data_folder() / "samples"


def default_session_folder(label: str, identity: Sequence[object]) -> Path:
    """Returns the same folder for the same work, which lets the same command carry on.

    The name holds a digest of `repr(identity)`, so a change to what a caller passes would hide
    users' unfinished sessions from their commands.
    """
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", label)[:60]
    return data_folder() / "sessions" / f"{name}-{digest(repr(identity).encode())[:8]}"


def remember(folder: Path) -> None:
    """Lists the session as recent. That is a convenience, so a read-only home is no error."""
    target = folder.resolve()
    link = data_folder() / "recent" / digest(bytes(target))
    with contextlib.suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)


def recent_sessions() -> list[Path]:
    links = [link for link in data_folder().glob("recent/*") if database.is_session(link)]
    links.sort(key=lambda link: link.lstat().st_mtime, reverse=True)
    return [link.resolve() for link in links]


def runtime_folder() -> Path:
    """Returns a folder for sockets and device locks, which has a short path and is private.

    XDG_RUNTIME_DIR would be removed when the SSH login ends, and TMPDIR differs between logins.
    """
    folder = Path("/tmp") / f"rocmtune-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise RocmtuneError(f"{folder} must be a folder that only you can open; remove it")
    return folder


def socket_path(folder: Path) -> Path:
    """Returns the engine's socket, which is the same by whichever path the folder is reached."""
    status = folder.stat()
    return runtime_folder() / f"{status.st_dev:x}-{status.st_ino:x}.sock"


def storage_warning(folder: Path) -> str | None:
    """Returns a warning if the folder is on a filesystem that is temporary or on a network."""
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    if not mounts:
        return None
    filesystem = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
    if filesystem in _VANISHING_FILESYSTEMS:
        danger = _VANISHING_FILESYSTEMS[filesystem]
        return f"the session folder is {danger}; give --session a folder that lasts"
    if filesystem.startswith(_NETWORK_FILESYSTEMS):
        return (
            f"the session folder is on a network filesystem ({filesystem}); "
            "while it runs, open it from this host only"
        )
    return None


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
