"""Tells a trace from other inputs by its content, without loading the readers."""

import os
import re
from pathlib import Path
from typing import Literal, get_args

from rocmtune.core.errors import InputError
from rocmtune.core.profiles.streams import head_of
from rocmtune.core.session import database

# In order of preference: rocprofv3 can write one run in several of them at once.
Format = Literal["kineto", "rocprof json", "rocpd", "trace csv", "stats csv"]

_SUFFIXES = (".json", ".gz", ".csv", ".db")


def format_of(path: Path) -> Format | None:
    head = head_of(path)
    if head.startswith(b"SQLite format 3"):
        return "rocpd"
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        if b'"rocprofiler-sdk-tool"' in head:
            return "rocprof json"
        return "kineto" if re.search(rb'"(traceEvents|deviceProperties)"', head) else None
    first_lines = b"\n".join(head.lower().splitlines()[:10])
    if b"kernel_name" in first_lines and b"start_timestamp" in first_lines:
        return "trace csv"
    return "stats csv" if b"totaldurationns" in first_lines else None


def trace_files(path: Path) -> list[tuple[Path, Format]]:
    """The file itself, or a folder's ranks. Empty for anything that is not a trace."""
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on odd names
        # A pipe can be read only once, so it is left to the reader of shape lists.
        found = format_of(path) if os.path.isfile(path) else None  # noqa: PTH113
        return [(path, found)] if found else []
    if database.is_session(path) or (path / "config.json").exists():
        return []
    files = [
        (file, format_of(file))
        for file in sorted(path.iterdir())
        if file.is_file()
        and file.name.endswith(_SUFFIXES)
        and (not file.name.endswith("_stats.csv") or file.name.endswith("kernel_stats.csv"))
    ]
    for wanted in get_args(Format):
        if ranks := [(file, wanted) for file, found in files if found == wanted]:
            return ranks
    return []


def not_a_trace(path: Path) -> InputError:
    if not os.path.lexists(path):
        return InputError(f"{path}: cannot read it: No such file or directory")
    return InputError(
        f"{path} {'holds no' if path.is_dir() else 'is not a'} trace; expected PyTorch profiler "
        "JSON (gzipped or not), or rocprofv3's JSON, kernel_trace.csv, kernel_stats.csv or rocpd"
    )
