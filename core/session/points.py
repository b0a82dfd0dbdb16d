"""Pools a server trial's results into points, and finds their Pareto front and their noise."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from rocmtune.core.session.records import Launch, Metrics, Stage, Target, Trial, Verdict
from rocmtune.core.session.server_run import OBJECTIVES, ServerRun
from rocmtune.core.session.state import Session

T = TypeVar("T")

SEARCH_STAGES: tuple[Stage, ...] = ("coarse", "precise")
"""Confirmation only judges, so that the launches which chose a winner never also prove it."""
_THROUGHPUTS = ("tok_s_per_gpu", "output_tok_s", "total_tok_s_per_gpu")
_GROWTH_WHEN_FALLING_BEHIND = 1.5


@dataclass(frozen=True)
class Point:
    """A server trial's results at one load."""

    trial_id: int
    load: float
    metrics: Metrics
    """Each metric is a mean over the launches."""
    launches: int
    slo_ratio: float
    """This is the largest ratio of a latency to its limit, or 0 if there are no limits."""
    is_disturbed: bool = False

    @property
    def meets_limits(self) -> bool:
        return self.slo_ratio <= 1


@dataclass(frozen=True)
class Noise:
    """The relative spread of the objective between launches of the baseline."""

    relative_sd: float
    launches: int


def server_of(target: Target) -> ServerRun:
    assert target.server is not None
    return target.server


def run_of(session: Session) -> ServerRun:
    """Returns the run file's content, in a session that is known to tune a server."""
    assert session.server_target is not None
    return server_of(session.server_target)


def slo_ratio_of(metrics: Metrics, limits_ms: Mapping[str, float]) -> float:
    """Returns the largest ratio of a latency to its limit. An unmeasured latency is infinite."""
    return max((metrics.get(m, math.inf) / limit for m, limit in limits_ms.items()), default=0.0)


def keeps_up(metrics: Metrics) -> bool:
    """Returns whether a load's last requests were served about as fast as its first."""
    return metrics.get("latency_growth", 1) < _GROWTH_WHEN_FALLING_BEHIND


def is_held_by_the_rate(run: ServerRun, point: Point) -> bool:
    """Returns whether the server keeps up, so that its throughput is just the request rate."""
    return run.traffic.is_open_loop and run.objective in _THROUGHPUTS and keeps_up(point.metrics)


def is_maximized(metric: str) -> bool:
    return metric in OBJECTIVES or metric.endswith(("_tok_s", "_req_s", "_rate"))


def axes_of(run: ServerRun) -> tuple[str, str]:
    """Returns the two metrics that the search trades off. The second is the objective."""
    other = "tok_s_per_gpu" if run.objective == "tok_s_per_user" else "tok_s_per_user"
    return other, run.objective


def mean_metrics(measured: Iterable[Metrics]) -> Metrics:
    """Returns each metric's mean over the measurements that have it."""
    values = defaultdict(list)
    for metrics in measured:
        for name, value in metrics.items():
            values[name].append(value)
    return {name: statistics.fmean(taken) for name, taken in values.items()}


def pooled(run: ServerRun, launches: Iterable[Launch]) -> list[Point]:
    """Returns a point for each trial and load. Disturbed results count only if all are so."""
    by_load = defaultdict(list)
    for launch in launches:
        for result in launch.results:
            by_load[launch.trial_id, result.load].append(result)
    found = []
    for (trial_id, load), results in sorted(by_load.items()):
        kept = [result for result in results if not result.disturbance] or results
        means = mean_metrics(result.metrics for result in kept)
        slo_ratio = slo_ratio_of(means, run.limits_ms)
        found.append(Point(trial_id, load, means, len(kept), slo_ratio, bool(kept[0].disturbance)))
    return found


def complete_launches(
    session: Session, trial: Trial, stages: Collection[Stage] | None = None
) -> list[Launch]:
    return [
        launch
        for launch in session.launches_of(trial)
        if launch.state == "complete" and (stages is None or launch.stage in stages)
    ]


def fills_the_gpus(session: Session, trial: Trial) -> bool:
    """Returns whether the trial ran on as many GPUs as its baseline.

    Sessions of format 4 and earlier hold servers that ran on fewer. Those had more load for each
    GPU, and would leave the others idle, so they cannot win.
    """
    baseline = session.baseline_of(session.targets[trial.target_id])
    ours, theirs = (complete_launches(session, t) if t else [] for t in (trial, baseline))
    return not (ours and theirs) or ours[0].gpus >= theirs[0].gpus


def points_of(
    session: Session, trial: Trial, stages: Collection[Stage] | None = None
) -> list[Point]:
    if trial.state != "complete":
        return []
    run = server_of(session.targets[trial.target_id])
    return pooled(run, complete_launches(session, trial, stages))


def merit(point: Point | None, objective: str) -> tuple[bool, float]:
    """Returns a sort key in which higher is better.

    Points within the limits come first, by their objective. The others rank by how far outside the
    limits they are.
    """
    if point is None:
        return False, -math.inf
    if point.meets_limits:
        return True, point.metrics.get(objective, 0.0)
    return False, -point.slo_ratio


def operating_point(points: Sequence[Point], objective: str) -> Point | None:
    """Returns the best point within the limits, or else the point that is nearest to them."""
    return max(points, key=lambda point: merit(point, objective), default=None)


def operating_point_of(
    session: Session, trial: Trial, stages: Collection[Stage] | None = None
) -> Point | None:
    objective = session.targets[trial.target_id].objective
    return operating_point(points_of(session, trial, stages), objective)


def compared_points(session: Session, verdict: Verdict) -> tuple[Point, Point] | None:
    """Returns the trial's and the baseline's figures that a verdict came from."""
    trial = session.trials[verdict.trial_id]
    target = session.targets[trial.target_id]
    run, baseline, found = server_of(target), session.baseline_of(target), []
    sides = (
        (trial, verdict.load, verdict.metrics),
        (baseline, verdict.baseline_load, verdict.baseline_metrics),
    )
    for side, load, metrics in sides:
        launches = complete_launches(session, side, ["confirm"]) if side else []
        compared = [launch for launch in launches if launch.rival_id == trial.id][: verdict.pairs]
        point = next((each for each in pooled(run, compared) if each.load == load), None)
        if point is None:
            return None
        # A verdict of format 4 or earlier has no figures of its own.
        found.append(replace(point, metrics=metrics or point.metrics))
    return found[0], found[1]


def shown_point_of(session: Session, trial: Trial) -> Point | None:
    """Returns the figures to show beside a trial's gain, which are those that it came from.

    The baseline's are those of the verdict that the session's result rests on.
    """
    judged = {i: v for i, v in session.verdicts.items() if session.trials[i].state == "complete"}
    verdict = judged.get(trial.id)
    if trial.is_baseline:
        verdict = max(
            (each for i, each in judged.items() if not session.is_pruned(session.trials[i])),
            key=lambda v: (session.trials[v.trial_id].pinned, v.outcome == "faster", v.speedup),
            default=None,
        )
    if verdict and (pair := compared_points(session, verdict)):
        return pair[trial.is_baseline]
    return operating_point_of(session, trial, SEARCH_STAGES) or operating_point_of(session, trial)


def shown_points_of(session: Session, trial: Trial) -> list[Point]:
    """Returns a trial's sweep, in which the load that its gain came from has those figures."""
    shown = shown_point_of(session, trial)
    return [shown if shown and shown.load == p.load else p for p in points_of(session, trial)]


def candidate_points(session: Session, target: Target) -> list[Point]:
    """Returns the points that can be on the front: measured, within the limits, and not pruned."""
    return [
        point
        for trial in session.trials_of(target)
        if not session.is_pruned(trial) and (trial.origin == "measured" or not has_command(target))
        for point in points_of(session, trial)
        if point.meets_limits
    ]


def has_command(target: Target) -> bool:
    """Returns False for a target that only holds imported results."""
    return bool(server_of(target).command)


def front(items: Iterable[T], axes: Sequence[str], metrics_of: Callable[[T], Metrics]) -> list[T]:
    """Returns the items that no other beats on one of two axes without losing on the other."""

    def costs(item: T) -> list[float]:
        return [metrics_of(item)[axis] * (-1 if is_maximized(axis) else 1) for axis in axes]

    known = [item for item in items if all(axis in metrics_of(item) for axis in axes)]
    found: list[T] = []
    for item in sorted(known, key=costs):
        if not found or costs(item)[1] < costs(found[-1])[1]:
            found.append(item)
    return found


def front_of(session: Session, target: Target) -> list[Point]:
    axes = axes_of(server_of(target))
    return front(candidate_points(session, target), axes, lambda point: point.metrics)


def noise_of(session: Session, target: Target) -> Noise | None:
    """Returns how much the objective varies between launches of the baseline, if that is known."""
    baseline = session.baseline_of(target)
    point = operating_point_of(session, baseline) if baseline else None
    if baseline is None or point is None:
        return None
    logs = [
        math.log(result.metrics[target.objective])
        for launch in complete_launches(session, baseline)
        for result in launch.results
        if result.load == point.load and result.metrics.get(target.objective)
    ]
    return Noise(statistics.stdev(logs), len(logs)) if len(logs) > 1 else None


def smallest_step(session: Session, target: Target) -> float:
    """Returns the least relative difference between single launches that means anything."""
    noise = noise_of(session, target)
    return max(session.settings.margin, noise.relative_sd if noise else 0.0)
