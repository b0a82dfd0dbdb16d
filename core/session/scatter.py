"""The data of a Pareto plot, which the console and the HTML report both draw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rocmtune.core.session import points
from rocmtune.core.session.records import Metrics, Trial

Wanted = tuple[str | None, str | None]


@dataclass(frozen=True)
class Dot:
    """A dot is one result at its place on the two axes."""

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
    """Whether it is a measured point in a plot of modelled ones."""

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
    """A scatter holds the dots of a plot, with its axes and the limits on them."""

    axes: tuple[str, str]
    labels: Mapping[str, str]
    """The label of every metric that can be an axis."""
    dots: list[Dot]
    limits: tuple[float | None, float | None] = (None, None)
    backdrop: Sequence[Dot] = ()
    """These dots are drawn behind the others, and are never selected."""


@dataclass(frozen=True)
class TrialResult:
    """A trial's metrics at one load, before the axes are chosen."""

    trial: Trial
    metrics: Metrics
    name: str
    load: float | None = None
    meets_limits: bool = True
    can_lead: bool = True


def limit_on(limits_ms: Mapping[str, float], axis: str) -> float | None:
    """Returns the value on an axis at which a latency limit is reached, if one applies."""
    tpot_ms = limits_ms.get("tpot_mean_ms")
    return 1000 / tpot_ms if axis == "tok_s_per_user" and tpot_ms else limits_ms.get(axis)


def dots_of(results: Sequence[TrialResult], axes: tuple[str, str]) -> list[Dot]:
    """Returns a dot for each result that has both metrics, with the Pareto front marked."""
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
