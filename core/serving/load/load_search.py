"""Searches for the highest load that a server holds, in as few measurements as it can.

All loads lie on one ladder, whose rungs are 9% apart, so that launches share the loads that they
try, and their results can be pooled.
"""

import math
from collections.abc import Sequence

from rocmtune.core.session import points
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import LoadResult
from rocmtune.core.session.server_run import ServerRun

_RUNGS_PER_DOUBLING = 8
_LONGEST_STEP_RUNGS = 2 * _RUNGS_PER_DOUBLING
_MOST_LOADS = 14
_HIGHEST_LOAD = 4096
_DEEPEST_FALL_OF_A_RATE = 16
_GAIN_OF_A_SATURATED_SERVER = 1.05
_SHARE_COMPLETED_WHEN_BEHIND = 0.85


def load_at(rung: int, *, is_rate: bool) -> float:
    exact = 2 ** (rung / _RUNGS_PER_DOUBLING)
    return float(f"{exact:.3g}") if is_rate else float(max(1, round(exact)))


def rung_of(load: float) -> int:
    return round(_RUNGS_PER_DOUBLING * math.log2(load))


def loads_between(low: float, high: float, *, is_rate: bool) -> list[float]:
    """Returns the ladder's loads that lie strictly between these two, in ascending order."""
    loads = {load_at(rung, is_rate=is_rate) for rung in range(rung_of(low), rung_of(high) + 1)}
    return sorted(load for load in loads if low < load < high)


def loads_to_compare(
    ours: Point, baseline: Sequence[Point], is_rate: bool, objective: str
) -> list[float]:
    """Returns the loads at which to compare a server's best point with the baseline's search.

    Noise can end the baseline's search early. So if it ended lower, it is also given the loads at
    which it would show that: the rung below the other's best, and one halfway.
    """
    theirs = points.operating_point(baseline, objective)
    assert theirs is not None
    between = loads_between(theirs.load, ours.load, is_rate=is_rate)
    halfway = between[(len(between) - 1) // 2 :][:1]
    return sorted({ours.load, theirs.load, *halfway, *between[-1:]})


def next_load(run: ServerRun, results: Sequence[LoadResult], start: float | None) -> float | None:
    """Returns the load to measure after these, or None if the highest one is found.

    `start` is where an earlier launch has ended its search, if one has.
    """
    is_rate = run.traffic.is_open_loop
    if not results:
        return start or load_at(rung_of(run.traffic.loads[0]), is_rate=is_rate)
    if len(results) >= _MOST_LOADS:
        return None
    by_load = sorted(results, key=lambda result: result.load)
    failed = next((result for result in by_load if not _holds(run, result)), None)
    held = [result for result in by_load if failed is None or result.load < failed.load]
    # The steps grow, in case a latency hardly moves with the load.
    least_step = 2 ** (len(results) - 1) if start else _RUNGS_PER_DOUBLING
    if failed is None:
        return None if _is_saturated(held) else _step_from(run, held[-1], least_step)
    if not run.limits_ms:
        return None  # Without limits, a server is compared where it falls behind.
    if not held:
        return _step_from(run, failed, -least_step)
    between = loads_between(held[-1].load, failed.load, is_rate=is_rate)
    if not between:
        return None
    # A latency that has a knee would make pure interpolation creep up on it from one side.
    below, above = (max(_slo_ratio(run, each), 1e-9) for each in (held[-1], failed))
    share = min(0.75, max(0.25, -math.log(below) / math.log(above / below)))
    return between[int(share * len(between))]


def _slo_ratio(run: ServerRun, result: LoadResult) -> float:
    return points.slo_ratio_of(result.metrics, run.limits_ms)


def _holds(run: ServerRun, result: LoadResult) -> bool:
    if run.limits_ms:
        return _slo_ratio(run, result) <= 1
    is_behind = result.metrics["completed_req_s"] < _SHARE_COMPLETED_WHEN_BEHIND * result.load
    return not is_behind or points.keeps_up(result.metrics)


def _is_saturated(held: Sequence[LoadResult]) -> bool:
    """Returns whether doubling the load has only made requests queue."""
    top = held[-1]
    halved = [result for result in held if result.load <= top.load / 2]
    return bool(halved) and (
        top.metrics["output_tok_s"]
        < _GAIN_OF_A_SATURATED_SERVER * halved[-1].metrics["output_tok_s"]
    )


def _step_from(run: ServerRun, result: LoadResult, least_step: int) -> float | None:
    """Returns the load at which the limits would be met if latency grew in step with load."""
    is_rate, direction = run.traffic.is_open_loop, 1 if least_step > 0 else -1
    step = _RUNGS_PER_DOUBLING
    if run.limits_ms:
        ratio = min(max(_slo_ratio(run, result), 1e-9), 1e9)
        step = min(_LONGEST_STEP_RUNGS, max(abs(least_step), abs(rung_of(ratio))))
    # A rate far above what a server can do takes that many times as long to be served.
    step = min(step, _RUNGS_PER_DOUBLING) if is_rate else step
    lowest = run.traffic.loads[0] / _DEEPEST_FALL_OF_A_RATE if is_rate else 1
    # Among few streams, several rungs have the same count.
    for extra in range(_RUNGS_PER_DOUBLING):
        load = load_at(rung_of(result.load) + direction * (step + extra), is_rate=is_rate)
        if (load - result.load) * direction > 0:
            return load if lowest <= load <= _HIGHEST_LOAD else None
    return None
