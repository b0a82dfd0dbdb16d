"""Tells a trace from other inputs by its content, without loading the readers."""

import contextlib
import os
import re
from pathlib import Path
from typing import Literal, get_args

import webencodings

from rocmtune.core.errors import InputError
from rocmtune.core.profiles.streams import head_of
from rocmtune.core.session import database

# In order of preference: rocprofv3 can write one run in several of them at once.
Format = Literal["kineto", "rocprof json", "rocpd", "trace csv", "stats csv", "counter csv"]

_SUFFIXES = (".json", ".gz", ".csv", ".db")
# The other tables that rocprofv3 writes, each told by columns that only it has.
_OTHER_TABLES = {
    "API calls or markers": {"domain", "function", "start_timestamp"},
    "memory copies": {"direction", "start_timestamp"},
    "memory allocations": {"operation", "start_timestamp"},
    "the machine's agents": {"node_id", "logical_node_id"},
    "samples of the program counter": {"sample_timestamp", "instruction"},
    "counters without times": {"counter_name", "counter_value"},
}
# The rows of markers' statistics have the user's own names, so only the file's name tells.
_OTHER_STATISTICS = re.compile(r"(_api|domain|memory_\w+|scratch_memory)_stats\.csv")


class _OtherTableError(InputError):
    pass


def format_of(path: Path) -> Format | None:
    """Returns a trace's format, or None for a file that is not a trace.

    One of rocprofv3's tables that has no kernels raises an InputError.
    """
    head = head_of(path)
    if head.startswith(b"SQLite format 3"):
        return "rocpd"
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        if b'"rocprofiler-sdk-tool"' in head:
            return "rocprof json"
        return "kineto" if re.search(rb'"(traceEvents|deviceProperties)"', head) else None
    text = webencodings.decode(head, "utf-8")[0]
    for line in text.lower().splitlines()[:10]:
        columns = set(re.findall(r"\w+", line))
        if {"kernel_name", "start_timestamp"} <= columns:
            return "counter csv" if "counter_name" in columns else "trace csv"
        other = next((kind for kind, own in _OTHER_TABLES.items() if own <= columns), None)
        if "totaldurationns" in columns:
            if not _OTHER_STATISTICS.search(path.name):
                return "stats csv"
            other = "API calls, markers or copies"
        if other:
            raise _OtherTableError(
                f"{path} is rocprofv3's table of {other}, which has no kernel times; give the "
                "kernel_trace.csv or kernel_stats.csv that `rocprofv3 --kernel-trace` writes"
            )
    return None


def trace_files(path: Path) -> list[tuple[Path, Format]]:
    """Returns the file itself or a folder's ranks, with their format, or [] for no trace."""
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on odd names
        # A pipe can be read only once, so it is left to the reader of shape lists.
        found = format_of(path) if os.path.isfile(path) else None  # noqa: PTH113
        return [(path, found)] if found else []
    if database.is_session(path) or (path / "config.json").exists():
        return []
    files = []
    for file in sorted(path.iterdir()):
        if file.is_file() and file.name.endswith(_SUFFIXES):
            is_other = file.name.endswith("_stats.csv") and "kernel_stats" not in file.name
            with contextlib.suppress(_OtherTableError):
                files.append((file, None if is_other else format_of(file)))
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
