"""Defines what every source of telemetry gives, and parses the numbers that vendors report."""

import contextlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from rocmtune.core.session.records import Metrics

MIB = 1 << 20
# AMD's libraries mark an unsupported sensor with an integer of all ones.
_ALL_ONES = {float(2**bits - 1) for bits in (16, 32, 64)}


@dataclass(frozen=True)
class GpuProcess:
    """A process that has a GPU open."""

    pid: int
    name: str = ""
    is_active: bool = False


@dataclass(frozen=True)
class SensorSample:
    """The sensors of one GPU at one moment, with the identifiers that its source knows."""

    metrics: Metrics
    pci_address: str | None = None
    uuid: str | None = None
    processes: list[GpuProcess] = field(default_factory=list)
    counters: Metrics = field(default_factory=dict)
    """Holds AMD's running counts of `ticks`, and of those throttled by `power` or by `heat`."""


class SensorSource(Protocol):
    """A library, command or set of files from which sensors can be read."""

    def read(self) -> list[SensorSample]:
        """Returns a sample for every GPU of the node, in the source's own order."""


def number(value: Any, scale: float = 1) -> float | None:
    """Reads a number, `(1259Mhz)` or `{"value": 5, "unit": "%"}`. Any spelling of N/A is None."""
    if isinstance(value, dict):
        value = value.get("value")
    if isinstance(value, str):
        match = re.fullmatch(r"\(?(\d+(?:\.\d+)?) ?[A-Za-z%°]*\)?", value.strip())
        value = float(match[1]) if match else None
    if not isinstance(value, int | float) or not math.isfinite(value) or float(value) in _ALL_ONES:
        return None
    return value * scale


def first_number(*values: Any) -> float | None:
    return next((found for found in map(number, values) if found is not None), None)


def mean_number(values: Any) -> float | None:
    found = [n for n in map(number, values if isinstance(values, list) else ()) if n is not None]
    return sum(found) / len(found) if found else None


def attempt(read: Callable[..., Any], *arguments: Any, otherwise: Any = None) -> Any:
    """Returns `otherwise` if the call raises, so that one sensor cannot hide the others."""
    with contextlib.suppress(Exception):
        return read(*arguments)
    return otherwise


def known(values: Mapping[str, float | None]) -> Metrics:
    return {name: float(value) for name, value in values.items() if value is not None}


def throttle_counters(ticks: Any, power: Any, *heat: Any) -> Metrics:
    hot = [count for count in map(number, heat) if count is not None]
    return known(
        {"ticks": number(ticks), "power": number(power), "heat": sum(hot) if hot else None}
    )
