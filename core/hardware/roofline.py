"""Builds a device's roof from the best figures at hand, and says how close a kernel comes to it."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rocmtune.core.hardware import parts, probe_cache
from rocmtune.core.hardware.parts import Part
from rocmtune.core.hardware.probe_cache import Probe
from rocmtune.core.io.display import rate_text
from rocmtune.core.session.records import Cost, Environment, Metrics, Roof, RoofLimit, Target
from rocmtune.core.session.state import Session

_IDLE_BELOW_PERCENT = 5
# A lower ratio is a broken sensor, not a slow GPU.
_LEAST_CREDIBLE_CLOCK_RATIO = 0.1
_ROUNDING = 1e-9


def sustained_clock_mhz(readings: Iterable[Metrics]) -> float | None:
    """Returns the mean clock under load. A reading with no utilisation counts as loaded."""
    clocks = [
        metrics["clock_mhz"]
        for metrics in readings
        if "clock_mhz" in metrics and metrics.get("utilisation_percent", 100) >= _IDLE_BELOW_PERCENT
    ]
    return statistics.fmean(clocks) if clocks else None


def build_roof(
    label: str,
    part: Part | None,
    compute_units: int | None = None,
    probe: Probe | None = None,
    clock_mhz: float | None = None,
) -> Roof:
    """Returns a roof from the probe where it has a figure, and otherwise from the part's peaks."""
    flops: dict[str, RoofLimit] = {}
    peaks: dict[str, float] = {}
    bandwidth = peak_bandwidth = link = None
    if part:
        # A partition has its share of the CUs. How much bandwidth it gets depends on the memory
        # mode, so the whole card's stays the bound.
        share = min(1.0, (compute_units or part.compute_units) / part.compute_units)
        label = part.name if share == 1 else f"{part.name} ({compute_units} CUs)"
        peaks = {precision: tflops * 1e12 * share for precision, tflops in part.tflops.items()}
        ratio = (clock_mhz or 0) / (part.boost_mhz or float("inf"))
        if _LEAST_CREDIBLE_CLOCK_RATIO <= ratio < 1:
            flops = {name: RoofLimit(peak * ratio, "derated table") for name, peak in peaks.items()}
        else:
            flops = {name: RoofLimit(peak, "table") for name, peak in peaks.items()}
        peak_bandwidth = part.bandwidth_tb_s * 1e12
        bandwidth = RoofLimit(peak_bandwidth, "table")
        if part.bandwidth_fraction:
            bandwidth = RoofLimit(peak_bandwidth * part.bandwidth_fraction, "derated table")
        if part.link_gb_s and share == 1:
            link = RoofLimit(part.link_gb_s * 1e9, "table")
    if probe:
        flops |= probe.flops
        if probe.streams:
            bandwidth = RoofLimit(max(probe.streams.values()), "probe")
    return Roof(label, flops, bandwidth, peaks, peak_bandwidth, link)


def roof_of(environment: Environment, probe: Probe | None, clock_mhz: float | None = None) -> Roof:
    identity = environment.name, environment.compute_units, environment.memory_bytes
    label, part = probe_cache.part_name(*identity), parts.identify(*identity)
    return build_roof(label, part, environment.compute_units, probe, clock_mhz)


@dataclass(frozen=True)
class Attainment:
    """How close a time is to the roof, and which side of the roof bounds it."""

    ratio: float
    """This is the time at the roof over the time taken. Above 1, the cost or the roof is wrong."""
    bound: Literal["compute", "bandwidth", "link"]
    limit: RoofLimit

    @property
    def value(self) -> float | None:
        """Returns the ratio, or None if it is above 1 and so cannot be believed."""
        return min(self.ratio, 1.0) if self.ratio <= 1 + _ROUNDING else None


def attainment(
    roof: Roof, cost: Cost | None, time_us: float, *, from_memory: bool = True
) -> Attainment | None:
    """Returns the attainment on the side of the roof that needs the longer time, if it is known."""
    compute = roof.flops.get(cost.precision) if cost else None
    if cost is None or roof.bandwidth is None or time_us <= 0:
        return None
    if cost.link_bytes:
        sending_us = cost.link_bytes / roof.link.value * 1e6 if roof.link else 0
        return Attainment(sending_us / time_us, "link", roof.link) if roof.link else None
    moving_s = cost.bytes / roof.bandwidth.value
    if compute is None:
        if cost.is_matrix_work:
            return None
    elif (computing_s := cost.flops / compute.value) >= moving_s:
        return Attainment(computing_s * 1e6 / time_us, "compute", compute)
    # Memory's roof says nothing of a kernel that is timed on cached data.
    return (
        Attainment(moving_s * 1e6 / time_us, "bandwidth", roof.bandwidth) if from_memory else None
    )


def attainment_in(session: Session, target: Target, time_us: float | None) -> Attainment | None:
    """Returns the attainment of a time that the session measured, against the session's roof."""
    if session.run.roof is None or time_us is None:
        return None
    is_cold = session.settings.cache == "cold"
    return attainment(session.run.roof, target.cost, time_us, from_memory=is_cold)


def is_saturated(found: Attainment | None, threshold: float | None) -> bool:
    """Returns whether a kernel is so near the roof that its search can end.

    A roof that is a library GEMM's rate never ends it, since the search is for a better kernel than
    the library's.
    """
    if found is None or found.value is None or threshold is None:
        return False
    return found.value >= threshold and found.limit.layer != "library"


def roof_text(roof: Roof, precision: str = "bf16") -> str:
    """Describes the compute and bandwidth limits, each with the source of its figure."""
    sides = (roof.flops.get(precision), f"FLOP/s {precision}"), (roof.bandwidth, "B/s")
    known = [f"{rate_text(side.value, unit)} ({side.source_text})" for side, unit in sides if side]
    return f"roof of {roof.part}: {', '.join(known) or 'unknown'}"
