"""This module reads a recorded landscape from a CSV or a Kernel Tuner cache."""

import contextlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import CsvReader, commonest_delimiter, lines_in
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.session.records import Params
from rocmtune.core.session.settings import Value

LandscapeShape = tuple[int, ...] | None
_SHAPE = ("M", "N", "K")
_LARGEST_BYTES = 256 << 20
_MICROSECONDS = {"time_ms": 1000.0, "time_us": 1.0}
_NO_PARAMETERS = (*_MICROSECONDS, "time_std_ms", "time_std_us", "compile_ms", "status")
_SPELLINGS = {name.lower(): name for name in (*_SHAPE, *_NO_PARAMETERS)}


@dataclass
class Landscape:
    """A landscape holds the recorded time of every configuration of a kernel, by shape."""

    device: str
    """This is the device's name in the file, or else the file's own name."""
    times_us: dict[LandscapeShape, list[tuple[Params, float]]] = field(default_factory=dict)
    """A configuration that failed has an infinite time."""


def read_landscape(path: Path) -> Landscape:
    text = read_text(path, _LARGEST_BYTES, unpack=True)
    landscape = _of_cache(path, text) if text.lstrip().startswith("{") else _of_csv(path, text)
    if not landscape.times_us:
        raise InputError(f"{path} holds no configurations")
    return landscape


def _of_csv(path: Path, text: str) -> Landscape:
    reader = CsvReader(path, lines_in(text), _header_delimiter)
    numbered = reader.rows(with_header=True, strict=False, skip_spaces=False)
    rows = ([cell.strip() for cell in row] for _, row in numbered if "".join(row).strip())
    landscape = Landscape(path.name)
    try:
        header = [_SPELLINGS.get(name.lower(), name) for name in next(rows, [])]
        timed = next((name for name in _MICROSECONDS if name in header), None)
        if timed is None:
            raise ValueError("a landscape's header names its parameters, and time_ms")
        sizes = _SHAPE if set(_SHAPE) <= set(header) else ()
        names = [name for name in header if name and name not in (*_NO_PARAMETERS, *sizes)]
        if not names or len(set(names)) < len(names):
            raise ValueError("a landscape's header names each of its parameters once")
        for cells in rows:
            if len(cells) != len(header):
                raise ValueError(f"{len(cells)} values under a header of {len(header)} columns")
            row = dict(zip(header, cells, strict=True))
            has_run = row[timed] != "" and _is_ok(row.get("status", "ok"))
            time_us = _positive(timed, row[timed]) * _MICROSECONDS[timed] if has_run else math.inf
            shape = tuple(int(_positive(name, row[name], is_size=True)) for name in sizes) or None
            params = {name: _value(row[name]) for name in names}
            landscape.times_us.setdefault(shape, []).append((params, time_us))
    except ValueError as error:
        raise InputError(f"{reader.place}: {error}") from None
    return landscape


def _header_delimiter(line: str) -> str | None:
    """Takes the first line that is not blank for the header."""
    return commonest_delimiter(line.lstrip()) if line.strip() else None


def _is_ok(status: str) -> bool:
    """Reads the status of a row that has a time. One that is no word is refused, not taken as
    failed.
    """
    if not (status.isascii() and status.isidentifier()):
        raise ValueError(f"status is {status[:40]!r}; write ok, or a word such as wrong_result")
    return status.lower() == "ok"


def _positive(name: str, text: str, *, is_size: bool = False) -> float:
    value = _value(text)
    if isinstance(value, int if is_size else int | float) and 0 < float(value) < 2**63:
        return float(value)
    wanted = "whole number" if is_size else "number"
    raise ValueError(f"{name} is {text[:40]!r}, which is not a positive {wanted}")


def _value(text: str) -> Value:
    with contextlib.suppress(ValueError):
        return int(text)
    with contextlib.suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    return text


def _of_cache(path: Path, text: str) -> Landscape:
    # Kernel Tuner closes its file only when a run ends.
    closed = text.rstrip()[:-1] + "}}" if text.rstrip().endswith(",") else text
    cache = parse_json(closed, path)
    try:
        names, objective = cache["tune_params_keys"], cache.get("objective") or "time"
        entries = [
            ({name: _plain(entry[name]) for name in names}, _time_us(entry, objective))
            for entry in cache["cache"].values()
            # It breaks the kernel's restrictions, and so is no part of the space.
            if "InvalidConfig" not in (entry.get(objective), entry.get("__error__"))
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path}: not a Kernel Tuner cache ({type(error).__name__}: {error})"
        ) from None
    is_usable = entries and names
    return Landscape(
        str(cache.get("device_name") or path.name), {None: entries} if is_usable else {}
    )


def _plain(value: Any) -> Value:
    return value if isinstance(value, bool | int | float | str) else json.dumps(value)


def _time_us(entry: dict[str, Any], objective: str) -> float:
    """Returns the time, or infinity if the objective is a word, which marks a failure."""
    time_ms = entry.get("time")
    has_run = isinstance(time_ms, int | float) and not isinstance(entry.get(objective), str)
    return 1000.0 * entry["time"] if has_run and 0 < entry["time"] < math.inf else math.inf
