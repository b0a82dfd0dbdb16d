"""Reads the servers' own output, which the session's folder has in a file for each launch."""

import os
import re
from pathlib import Path

from rocmtune.core.io.display import without_escapes
from rocmtune.core.session.records import Launch

_FOLDER = "logs"
_MOST_BYTES = 4 << 20
_REDRAWN = re.compile(r"^[^\n]*\r(?=[^\n])", re.MULTILINE)
_SERVED = re.compile(r' HTTP/[\d.]+" 200 ')
_BYTES_PER_LINE, _BYTES_OF_A_LOADS_REQUESTS = 300, 1 << 17


def path_of(folder: Path, launch: Launch | None) -> Path:
    """Returns the path of a launch's log, or with no launch that of the server's help."""
    return (
        folder / _FOLDER / (f"launch-{launch.host_id or launch.id}.log" if launch else "help.log")
    )


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def read(path: Path, start: int = 0, most_bytes: int = _MOST_BYTES) -> str:
    """Returns the end of a log, without colours or the earlier states of progress bars."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - most_bytes))
            text = file.read(most_bytes).decode(errors="replace")
    except OSError:
        return ""
    return _REDRAWN.sub("", without_escapes(text)).replace("\r", "")


def tail(folder: Path, launch: Launch, lines: int) -> str:
    """Returns a launch's last lines, from the store if the session was copied without its logs.

    The lines of requests that were served are left out, or there would be room for nothing else.
    """
    most_bytes = max(lines * _BYTES_PER_LINE, _BYTES_OF_A_LOADS_REQUESTS)
    text = read(path_of(folder, launch), most_bytes=most_bytes) or launch.log_tail
    return "\n".join([line for line in text.splitlines() if not _SERVED.search(line)][-lines:])
