"""A target's results on two axes, as the console plots them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rocmtune.core.serving import reports
from rocmtune.core.session import points, ranking
from rocmtune.core.session.ranking import Leaderboard
from rocmtune.core.session.records import Metrics, Trial
from rocmtune.core.session.server_run import OBJECTIVES
from rocmtune.core.session.state import Session

_KERNEL_LABELS = {"error": "largest error", "workspace_bytes": "workspace bytes", "time_us": "us"}
_LATENCIES = ("ttft_mean_ms", "ttft_p99_ms", "tpot_mean_ms", "itl_p99_ms", "e2e_mean_ms")

_MOST_TRIALS_PLOTTED = 500
Wanted = tuple[str | None, str | None]


@dataclass(frozen=True)
class Dot:
    trial_id: int
    load: float | None
    name: str
    x: float
    y: float
    is_on_front: bool
    meets_limits: bool
    is_baseline: bool = False
    is_pinned: bool = False
    is_imported: bool = False
    is_modelled: bool = False
    is_landmark: bool = False
    """Measured, among points that are modelled."""

    @property
    def kind(self) -> str:
        kinds = {
            "modelled": self.is_modelled,
            "measured": self.is_landmark,
            "pin": self.is_pinned,
            "baseline": self.is_baseline,
            "too slow": not self.meets_limits,
            "import": self.is_imported,
            "front": self.is_on_front,
        }
        return next((kind for kind, holds in kinds.items() if holds), "behind")


@dataclass(frozen=True)
class Scatter:
    axes: tuple[str, str]
    labels: Mapping[str, str]
    """Of every metric that can be an axis."""
    dots: list[Dot]
    limits: tuple[float | None, float | None] = (None, None)
    backdrop: Sequence[Dot] = ()
    """Drawn behind the others, and never selected."""


@dataclass(frozen=True)
class _Result:
    trial: Trial
    metrics: Metrics
    name: str
    load: float | None = None
    meets_limits: bool = True
    can_lead: bool = True


def scatter_of(session: Session, standing: Leaderboard, wanted: Wanted = (None, None)) -> Scatter:
    target = standing.target
    if target.server is None:
        fastest = standing.ranked[:_MOST_TRIALS_PLOTTED]
        results = [_Result(t, ranking.kernel_metrics(t), f"trial {t.id}") for t in fastest]
        # Right answers often round to the very same error, which leaves nothing to plot.
        usual_axis = "error" if len({t.error for t in fastest}) > 1 else "workspace_bytes"
        axes = wanted[0] or usual_axis, wanted[1] or "time_us"
        return Scatter(axes, _KERNEL_LABELS, _dots(results, axes))

    run, usual = target.server, points.axes_of(target.server)
    candidates = {
        (point.trial_id, point.load) for point in points.candidate_points(session, target)
    }
    results = [
        _Result(
            trial,
            point.metrics,
            f"trial {trial.id}, {run.traffic.load_text(point.load)}:",
            point.load,
            point.meets_limits,
            (trial.id, point.load) in candidates,
        )
        for trial in session.trials_of(target)
        if not session.is_pruned(trial)
        for point in points.points_of(session, trial)
    ]
    axes = wanted[0] or usual[0], wanted[1] or usual[1]
    known = {name for result in results for name in result.metrics} | {*axes, *usual}
    offered = [usual[0], *run.limits_ms, *_LATENCIES, *OBJECTIVES]
    labels = {name: reports.label_of(session, name) for name in offered if name in known}
    limits = limit_on(run.limits_ms, axes[0]), limit_on(run.limits_ms, axes[1])
    return Scatter(axes, labels, _dots(results, axes), limits)


def limit_on(limits_ms: Mapping[str, float], axis: str) -> float | None:
    tpot_ms = limits_ms.get("tpot_mean_ms")
    return 1000 / tpot_ms if axis == "tok_s_per_user" and tpot_ms else limits_ms.get(axis)


def _dots(results: Sequence[_Result], axes: tuple[str, str]) -> list[Dot]:
    leaders = points.front([r for r in results if r.can_lead], axes, lambda r: r.metrics)
    on_front = set(map(id, leaders))
    return [
        Dot(
            result.trial.id,
            result.load,
            result.name,
            result.metrics[axes[0]],
            result.metrics[axes[1]],
            is_on_front=id(result) in on_front,
            is_baseline=result.trial.is_baseline,
            is_pinned=result.trial.pinned,
            is_imported=result.trial.origin == "imported",
            meets_limits=result.meets_limits,
        )
        for result in results
        if all(axis in result.metrics for axis in axes)
    ]
