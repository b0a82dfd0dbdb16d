"""Finds which settings of a server matter, so that a winner is exported with those alone.

The leader's settings are left out one at a time, or together where the search has found them idle.
This only chooses what is confirmed: the verdict still comes from fresh launches of the trial that
is left.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.records import Metrics, Params, Stage, Target, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server.effects import Effect, effects_of

_STAGES: tuple[Stage, ...] = ("coarse", "precise", "trim")
_STANDARD_ERRORS = 2.0
_STANDARD_ERRORS_OF_A_CLEAR_GAIN = 3.0
_MOST_LAUNCHES_EACH = 3
_MOST_SETTINGS_TRIMMED_SINGLY = 4
_SLO_RATIO_BEYOND_DOUBT = 1.25
_WIDEST_BOUND_THAT_TELLS = 0.1


@dataclass(frozen=True)
class Trimming:
    """A trimming holds the trial kept so far. It is done when it needs no new trial or launch."""

    kept: Trial
    load: float
    new_params: Params | None = None
    to_launch: Trial | None = None


def trim(
    session: Session, leader: Trial, is_valid: Callable[[Params], bool], *, may_repeat: bool
) -> Trimming:
    """Returns how far the records take the trimming of a leader, and what it needs next.

    Without `may_repeat`, each setting is judged on the launches that there are.
    """
    target = session.targets[leader.target_id]
    command = ServerCommand(points.server_of(target))
    best = points.operating_point_of(session, leader, points.SEARCH_STAGES)
    assert best is not None
    kept, groups = leader, _groups_of(session, target, command.changes(leader.params))
    while len(command.changes(kept.params)) > 1 and not _is_being_confirmed(session, kept):
        # One that cannot go yet, as AITER under its attention back end, gets its turn later.
        fewer = (
            (group, kept.params | {name: command.baseline_value(name) for name in group})
            for group in groups
        )
        group, params = next(((g, p) for g, p in fewer if len(g) > 1 or is_valid(p)), ([], {}))
        if not group:
            break
        finding: Literal["matters", "idle"] | Trial = "matters"
        if is_valid(params):
            if (rival := trial_with(session, target, params)) is None:
                return Trimming(kept, best.load, new_params=params)
            finding = _weigh(session, leader, kept, rival, best.load, may_repeat=may_repeat)
            if isinstance(finding, Trial):
                return Trimming(kept, best.load, to_launch=finding)
            kept = rival if finding == "idle" else kept
        at, half = groups.index(group), len(group) // 2
        groups[at : at + 1] = [group[:half], group[half:]] if half and finding == "matters" else []
    return Trimming(kept, best.load)


def launches_to_trim(settings: int) -> int:
    """Returns the launches to keep for trimming a leader that has this many settings."""
    beyond = max(0, settings - _MOST_SETTINGS_TRIMMED_SINGLY)
    return settings - beyond // 2 if settings > 1 else 0


def _groups_of(session: Session, target: Target, changes: Params) -> list[list[str]]:
    """Returns the settings to leave out together, with those that seem to do least first.

    Of many settings, those that the search has clearly shown to gain need no launch.
    """
    is_few = len(changes) <= _MOST_SETTINGS_TRIMMED_SINGLY
    effects = {} if is_few else effects_of(session, target, changes)
    margin = math.log1p(session.settings.margin)
    unclear = sorted(
        (name for name, effect in effects.items() if not _is_clear(session, effect)),
        key=lambda name: effects[name].gain,
    )
    idle = [name for name in unclear if effects[name].gain <= margin]
    others = [*unclear[len(idle) :], *(name for name in changes if name not in effects)]
    return [group for group in (idle, *([name] for name in others)) if group]


def _is_clear(session: Session, effect: Effect) -> bool:
    least = math.log1p(session.settings.margin) + _STANDARD_ERRORS_OF_A_CLEAR_GAIN * effect.error
    return effect.gain > least


def trial_with(session: Session, target: Target, params: Params) -> Trial | None:
    """Returns the trial whose server is the one that these settings give."""
    command = ServerCommand(points.server_of(target))
    wanted = command.applied(params)
    measured = (trial for trial in session.trials_of(target) if trial.origin == "measured")
    return next((trial for trial in measured if command.applied(trial.params) == wanted), None)


def settings_that_gained(session: Session, target: Target, settings: Params) -> set[str]:
    """Returns those of the settings that clearly gained wherever the search added them alone.

    Only trials that have no other settings than these count. A setting that was never added alone
    is judged by the model of all trials.
    """
    command = ServerCommand(points.server_of(target))
    levels = {}
    for trial in session.trials_of(target):
        changes = command.changes(trial.params) if trial.origin == "measured" else None
        point = points.operating_point_of(session, trial, points.SEARCH_STAGES)
        is_sound = point and point.meets_limits and not point.is_disturbed
        if point and is_sound and changes is not None and changes.items() <= settings.items():
            levels[frozenset(changes)] = _log(point.metrics, target.objective)
    margin = session.settings.margin
    error = max(_relative_sd(session, target), margin) * math.sqrt(2)
    least = math.log1p(margin) + _STANDARD_ERRORS_OF_A_CLEAR_GAIN * error
    gains = defaultdict(list)
    for names, level in levels.items():
        for name in (each for each in names if names - {each} in levels):
            gains[name].append(level - levels[names - {name}])
    effects = effects_of(session, target, settings)
    modelled = {name for name, effect in effects.items() if _is_clear(session, effect)}
    return {name for name, found in gains.items() if min(found) > least} | modelled - gains.keys()


def _is_being_confirmed(session: Session, trial: Trial) -> bool:
    return any(launch.rival_id == trial.id for launch in session.launches.values())


def _weigh(
    session: Session, leader: Trial, kept: Trial, rival: Trial, load: float, *, may_repeat: bool
) -> Literal["matters", "idle"] | Trial:
    """Judges the settings that `kept` has and `rival` lacks, or returns the trial to launch.

    The loss is counted from the leader, so that many small losses cannot add up unseen.
    """
    was_cut = any(launch.cut for launch in session.launches_of(rival))
    is_out = rival.state == "failed" or rival.paused or session.is_pruned(rival)
    if rival is kept or rival.is_baseline or is_out:
        return "matters"
    if not (theirs := _results(session, rival, load, _STAGES)):
        return "matters" if was_cut else rival
    # The launch that made it the leader was probably a lucky one.
    fresh = _results(session, leader, load, ("precise", "trim"))
    ours = fresh or _results(session, leader, load, _STAGES)
    nearest = ours if kept is leader else _results(session, kept, load, _STAGES)
    target = session.targets[leader.target_id]
    limits_ms = points.server_of(target).limits_ms
    slo_ratio = statistics.fmean(points.slo_ratio_of(metrics, limits_ms) for metrics in theirs)

    def level(results: list[Metrics]) -> float:
        return statistics.fmean(_log(metrics, target.objective) for metrics in results)

    margin = math.log1p(session.settings.margin)
    loss = level(ours) - level(theirs)
    if slo_ratio <= 1 and min(loss, level(nearest) - level(theirs)) <= margin:
        return "idle"
    error = _relative_sd(session, target) * math.sqrt(1 / len(ours) + 1 / len(theirs))
    if loss - margin > _STANDARD_ERRORS * error or slo_ratio > _SLO_RATIO_BEYOND_DOUBT:
        return "matters"
    if may_repeat and min(len(fresh), len(theirs)) < _MOST_LAUNCHES_EACH:
        return rival if len(theirs) <= len(fresh) else leader
    return "matters" if slo_ratio > 1 else "idle"


def _results(
    session: Session, trial: Trial, load: float, stages: tuple[Stage, ...]
) -> list[Metrics]:
    launches = points.complete_launches(session, trial, stages)
    return [each.metrics for launch in launches for each in launch.results if each.load == load]


def _log(metrics: Metrics, name: str) -> float:
    return math.log(max(metrics.get(name, 0.0), 1e-9))


def _relative_sd(session: Session, target: Target) -> float:
    """Pools the variation between launches over every trial that has had several."""
    series = defaultdict(list)
    for trial in session.trials_of(target):
        for launch in points.complete_launches(session, trial, _STAGES):
            for result in (each for each in launch.results if not each.disturbance):
                series[trial.id, result.load].append(_log(result.metrics, target.objective))
    repeated = [logs for logs in series.values() if len(logs) > 1]
    if not repeated:
        return session.settings.margin
    squares = sum(statistics.variance(logs) * (len(logs) - 1) for logs in repeated)
    return math.sqrt(squares / sum(len(logs) - 1 for logs in repeated))


def settings_without_effect(session: Session, target: Target) -> tuple[list[str], float]:
    """Returns the settings that moved nothing wherever they alone changed, and by how little."""
    command = ServerCommand(run := points.server_of(target))
    noise = _STANDARD_ERRORS * math.sqrt(2) * _relative_sd(session, target)
    bound = max(math.log1p(session.settings.margin), noise)
    if bound > _WIDEST_BOUND_THAT_TELLS:
        return [], math.expm1(bound)
    ended = [t for t in session.trials_of(target) if t.state in ("complete", "failed")]
    sweeps = [
        (
            command.changes(t.params),
            {p.load: p.metrics for p in points.points_of(session, t, _STAGES)},
        )
        for t in ended
        if t.origin == "measured"
    ]
    has_moved: dict[str, bool] = defaultdict(bool)
    for (first, ours), (second, theirs) in itertools.combinations(sweeps, 2):
        differing = [name for name in first | second if first.get(name) != second.get(name)]
        if len(differing) == 1:
            shared = ours.keys() & theirs.keys()
            has_moved[differing[0]] |= not shared or any(
                abs(_log(ours[load], axis) - _log(theirs[load], axis)) > bound
                for load in shared
                for axis in points.axes_of(run)
            )
    return [name for name, moved in has_moved.items() if not moved], math.expm1(bound)
