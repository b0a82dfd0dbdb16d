"""Reads rocprofv3's JSON, CSV and rocpd outputs, which count nanoseconds and hold no shapes."""

import contextlib
import csv
import re
import sqlite3
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.shape_list import BadRowError, whole_number
from rocmtune.core.io.csv_table import CsvReader, commonest_delimiter, split_line
from rocmtune.core.profiles.streams import JsonStream, lines_of, opened
from rocmtune.core.profiles.trace import CallSite, Machine, Timeline, Total, Trace

JSON_ROOT = "rocprofiler-sdk-tool"
JSON_PASSES = 3
"""A JSON file is read for its dispatches, for its kernels' names and for its GPUs."""
_DISPATCH_DEPTH = 6
_DISPATCH_COLUMNS = ("process_id", "agent_id", "dispatch_id", "kernel_name", "start_timestamp")
# All of rocprofv3's statistics have one header, so only the rows tell kernels from the rest.
_OTHER_ROWS = {
    "API calls": re.compile(
        r"_*hip[A-Z_]\w*|hsa_\w+|nccl(?!Dev|Kernel)[A-Z]\w*|roc(tx|Dec|Jpeg)\w+"
    ),
    "copies or allocations": re.compile(r"(MEMORY_(COPY|ALLOCATION)|SCRATCH_MEMORY)_[A-Z_]+"),
    "totals by domain": re.compile(
        r"KERNEL_DISPATCH|MEMORY_(COPY|ALLOCATION)|SCRATCH_MEMORY|COUNTER_COLLECTION|[A-Z_]+_API\w*"
    ),
}


class _Dispatches:
    def __init__(self) -> None:
        self.totals: dict[Any, Total] = {}
        self._starts_us, self._durations_us = array("d"), array("d")
        self._origin_ns: int | None = None

    def add(self, kernel: Any, start_ns: int, end_ns: int) -> None:
        if end_ns < start_ns:
            raise ValueError("a kernel ends before it starts")
        self._origin_ns = self._origin_ns or start_ns
        self._starts_us.append((start_ns - self._origin_ns) / 1000)
        self._durations_us.append((end_ns - start_ns) / 1000)
        self.totals.setdefault(kernel, Total()).add(1, self._durations_us[-1])

    def as_trace(self, format_name: str, names: dict[Any, str] | None = None) -> Trace:
        trace = Trace(format_name, timeline=Timeline.of(self._starts_us, self._durations_us))
        for kernel, total in self.totals.items():
            trace.add(CallSite(str((names or {}).get(kernel, kernel))), total.count, total.time_us)
        return trace


def read_json(path: Path) -> Trace:
    dispatches = _Dispatches()
    agents: Counter[int] = Counter()
    with _array(path, "buffer_records.kernel_dispatch") as records:
        for record in records:
            info = record["dispatch_info"]
            dispatches.add(info["kernel_id"], record["start_timestamp"], record["end_timestamp"])
            agents[info["agent_id"]["handle"]] += 1
    with _array(path, "kernel_symbols") as symbols:
        names = {
            symbol["kernel_id"]: symbol["formatted_kernel_name"]
            for symbol in symbols
            if symbol["kernel_id"] in dispatches.totals
        }
    trace = dispatches.as_trace("rocprofv3 JSON", names)
    with _array(path, "agents") as listed:
        if gpu := next((agent for agent in listed if agent["id"]["handle"] in agents), None):
            memory_bytes = sum(bank["size_in_bytes"] for bank in gpu.get("mem_banks", ()))
            trace.machine = Machine(str(gpu["product_name"]), int(gpu["cu_count"]), memory_bytes)
    return trace


@contextlib.contextmanager
def _array(path: Path, name: str) -> Iterator[Iterator[Any]]:
    with opened(path) as file:
        yield JsonStream(file, _DISPATCH_DEPTH).items(f"{JSON_ROOT}.item.{name}.item")


def read_csv(path: Path) -> Trace:
    """Reads a kernel trace, kernel statistics, or a counter collection.

    A counter collection has a row for each counter of each dispatch, so only the first is counted.
    """
    dispatches, stats = _Dispatches(), Trace("rocprofv3 statistics CSV")
    counted: set[tuple[str | None, ...]] = set()
    with opened(path) as file:
        reader = CsvReader(path, lines_of(file, path), _header_delimiter)
        try:
            header = split_line(reader.header_line or "", reader.delimiter, skip_spaces=True)
            columns = [cell.strip().lower() for cell in header]
            for _, cells in reader.rows():
                if "".join(cells).strip() in ("", "```"):
                    continue
                if len(cells) < len(columns) or any(cells[len(columns) :]):
                    raise ValueError(f"{len(cells)} values under {len(columns)} columns")
                row = dict(zip(columns, map(str.strip, cells), strict=False))
                name = row.get("kernel_name") or row.get("name")
                if cells[0].strip().lower() in ("total", "sum"):
                    continue  # Added in a spreadsheet.
                if not name:
                    raise ValueError("the kernel's name is missing")
                if "counter_name" in row or "counter_value" in row:
                    if (dispatch := tuple(map(row.get, _DISPATCH_COLUMNS))) in counted:
                        continue
                    counted.add(dispatch)
                if "kernel_name" in row:
                    times_ns = _count(row, "start_timestamp"), _count(row, "end_timestamp")
                    dispatches.add(name, *times_ns)
                else:
                    time_us = _count(row, "totaldurationns") / 1000
                    stats.add(CallSite(name), _count(row, "calls"), time_us)
        except (csv.Error, BadRowError, ValueError) as error:
            raise InputError(f"{reader.place}: {error}") from None
    if stats.kernels:
        _refuse_other_statistics(path, [call_site.kernel for call_site in stats.kernels])
        return stats
    trace = dispatches.as_trace(f"rocprofv3 {'counter' if counted else 'trace'} CSV")
    if counted:
        trace.notes.append(
            "counters were being collected, which runs kernels one at a time and slows them; "
            "`rocprofv3 --kernel-trace` alone gives truer times"
        )
    return trace


def _header_delimiter(line: str) -> str | None:
    is_header = "kernel_name" in line.lower() or "totaldurationns" in line.lower()
    return commonest_delimiter(line) if is_header else None


def _refuse_other_statistics(path: Path, names: list[str]) -> None:
    for kind, pattern in _OTHER_ROWS.items():
        if all(map(pattern.fullmatch, names)):
            raise InputError(
                f"{path} lists {kind}, not kernels; give the kernel_stats.csv beside it"
            )


def _count(row: dict[str, str], column: str) -> int:
    text = row.get(column, "")
    return int(text) if text.isascii() and text.isdigit() else whole_number(column, text)


def read_rocpd(path: Path) -> Trace:
    dispatches = _Dispatches()
    try:
        uri = f"{path.absolute().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            for name, start_ns, end_ns in connection.execute(
                'SELECT name, start, "end" FROM kernels'
            ):
                dispatches.add(name, start_ns, end_ns)
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a readable rocpd database: {error}") from None
    return dispatches.as_trace("rocpd")
