"""Decides when the rest of a launch's sweep, or of a load, is not worth its time."""

from collections.abc import Sequence

from rocmtune.core.session import points
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import Launch, LoadResult
from rocmtune.core.session.server_run import ServerRun, metric_label

_LOADS_BEHIND = 2
_CLOSING_FROM = 0.05
_NOISES_BEHIND = 3
_LONGEST_LOAD_IN_BASELINES = 5
_SLACK_S = 30.0


def deciding_loads(run: ServerRun, known: Sequence[Point], hopeless: float) -> tuple[float, ...]:
    """Returns the loads at which a candidate could beat the leader, whose points are `known`.

    A load is left out if the objective is far below the leader's best there. One that the leader
    lost to a latency limit stays, since a candidate may meet the limit.
    """
    best = points.operating_point(known, run.objective)
    if best is None or not best.meets_limits:
        return run.traffic.loads
    least = (1 - hopeless) * best.metrics.get(run.objective, 0)
    idle = {point.load for point in known if point.metrics.get(run.objective, 0) < least}
    return tuple(load for load in run.traffic.loads if load not in idle)


def past_a_limit(run: ServerRun, result: LoadResult, hopeless: float) -> str | None:
    """Returns why to stop if a latency is far past its limit, as it only grows with load."""
    for metric, limit_ms in run.limits_ms.items():
        if result.metrics.get(metric, 0) > limit_ms * (1 + hopeless):
            return (
                f"{metric_label(metric)} is {result.metrics[metric]:.0f} at "
                f"{run.traffic.load_text(result.load)}, past its limit of {limit_ms:g}"
            )
    return None


def far_behind(
    run: ServerRun,
    results: Sequence[LoadResult],
    baseline: Sequence[Point],
    hopeless: float,
    noise: float,
) -> str | None:
    """Returns why to stop if a launch is far behind the baseline on both axes at two loads.

    One that is catching up goes on, since some settings only pay under high load.
    """
    theirs = {point.load: point.metrics for point in baseline}
    axes = points.axes_of(run)
    latest = results[-_LOADS_BEHIND:]
    if len(latest) < _LOADS_BEHIND or not all(
        theirs.get(result.load, {}).get(axis) for result in latest for axis in axes
    ):
        return None
    ratios = [max(r.metrics.get(axis, 0) / theirs[r.load][axis] for axis in axes) for r in latest]
    gap = max(hopeless, _NOISES_BEHIND * noise)
    if max(ratios) < 1 - gap and ratios[-1] < ratios[0] + _CLOSING_FROM:
        at = run.traffic.load_text(results[-1].load)
        return f"{1 - ratios[-1]:.0%} behind the baseline at {at}, and not catching up"
    return None


def longest_load_s(baseline: Sequence[Point], load: float) -> float | None:
    """Returns how long a load may take, going by the baseline, or None if that has not run it."""
    found = next((point.metrics for point in baseline if point.load == load), None)
    if found is None:
        return None
    return _LONGEST_LOAD_IN_BASELINES * (found["duration_s"] + found.get("priming_s", 0)) + _SLACK_S


def enough_requests(baseline: Sequence[Launch], load: float) -> int | None:
    """Returns the requests after which a candidate's load ends, or None if it needs them all.

    The baseline's first measurement of that load decides, so every candidate gets the same.
    """
    results = (result for launch in baseline for result in launch.results if result.load == load)
    first = next(results, None)
    count = first and not first.disturbance and first.metrics.get("enough_requests")
    return int(count) if count else None
