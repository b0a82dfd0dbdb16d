"""Searches a server's settings for two objectives, under the latency limits.

A launch takes minutes, so the study is simply rebuilt from the records for each proposal.
"""

import itertools
import math
from collections.abc import Sequence

import optuna
from optuna.trial import FrozenTrial, TrialState

from rocmtune.core.kernels.space import Space
from rocmtune.core.planning.guide import Guide
from rocmtune.core.search import samplers
from rocmtune.core.search.gaussian_sampler import CONSTRAINTS
from rocmtune.core.search.registry import SAMPLERS
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.space import SettingsSpace, search_space
from rocmtune.core.session import points
from rocmtune.core.session.records import Params, Target, Trial, canonical
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server import baseline_reading, gate_checks, warm_start
from rocmtune.core.tuning.server.launch_failures import MemoryFailures
from rocmtune.core.tuning.server.mutation import MutationSampler

optuna.logging.set_verbosity(optuna.logging.ERROR)

_MOST_SLO_RATIO = 100.0
_GAIN_OF_A_LIKELY_REMEDY = 0.1
# These are the baseline and an earlier session's winner.
_TRIALS_OF_AN_OPENING = 2
# Each strategy first tries, one at a time, the changes that are expected to gain this share. It
# then chooses in its own way, for this reason.
_STRATEGIES = {
    "mutate": (0.0, ""),
    "bayesian": (0.02, "a model of the results so far expects most of that"),
    "grid": (math.inf, "that is next in the grid"),
    "random": (math.inf, "that was drawn at random"),
}


def propose(
    session: Session, target: Target, gpus: int, guide: Guide | None = None
) -> Trial | None:
    """Returns the next trial, or None once the space is exhausted. The caller stores it."""
    command = ServerCommand(points.server_of(target))
    space = search_space(command, gpus, baseline_reading.context_of(session, target))
    if not space.choices:
        return None
    provider = command.run.framework
    trials = [trial for trial in session.trials_of(target) if trial.origin == "measured"]
    tried = {canonical(command.applied(trial.params)) for trial in trials}
    failures = MemoryFailures(session, target, command)

    def is_open(params: Params) -> bool:
        return not (
            canonical(command.applied(params)) in tried
            or session.is_closed(target.id, provider, params)
            or failures.dooms(params)
            or gate_checks.rejected_with(session, params)
            or (guide is not None and not guide.allows(params))
        )

    # Only the first candidate comes from another session. The rest build on what is measured here.
    recalled = warm_start.candidates(session, target, space) if len(trials) == 1 else ()
    estimated = guide.promising() if guide and not _has_a_remedy(command, space, trials) else ()
    for choice, why in itertools.chain(recalled, estimated):
        if is_open(choice):
            return Trial(target_id=target.id, provider=provider, params=choice, reason=why)

    strategy = session.settings.strategy
    least_gain, otherwise = _STRATEGIES[strategy]
    then = SAMPLERS[strategy](space, is_open, session.settings) if strategy in SAMPLERS else None
    sampler = MutationSampler(space, is_open, session, target, then, least_gain)
    sampler.generator.seed(f"{session.settings.seed} {len(trials)}")
    pins = [_in_space(command, space, trial) for trial in trials if trial.pinned]
    sampler.around = [pin for pin in pins if pin is not None] if len(trials) % 2 else ()

    study = optuna.create_study(directions=["maximize", "maximize"], sampler=sampler)
    for trial in trials:
        params = _in_space(command, space, trial)
        if params is not None and (past := _as_optuna_trial(session, space, trial, params)):
            study.add_trial(past)
    try:
        asked = study.ask(samplers.distributions(space))
    except samplers.SpaceExhaustedError:
        return None
    params = samplers.decode(space, asked.params)
    is_by_a_pin = any(params in space.neighbours(pin) for pin in sampler.around)
    reason = sampler.reason_for(
        params, "it is next to a pinned trial" if is_by_a_pin else otherwise
    )
    return Trial(target_id=target.id, provider=provider, params=params, reason=reason)


def _has_a_remedy(command: ServerCommand, space: SettingsSpace, trials: Sequence[Trial]) -> bool:
    """Returns whether the search should open with a likely remedy that it has yet to try.

    That comes before the estimator's choices, which could take all of a short search's launches.
    """
    changed = {setting for trial in trials for setting in command.changes(trial.params)}
    return len(trials) <= _TRIALS_OF_AN_OPENING and any(
        each.is_a_remedy and each.gain >= _GAIN_OF_A_LIKELY_REMEDY and each.setting not in changed
        for each in space.suggestions
    )


def _in_space(command: ServerCommand, space: Space, trial: Trial) -> Params | None:
    """Returns a trial's point in the space, or None if it has a setting from outside it."""
    params = {name: command.baseline_value(name) for name in space.choices}
    params |= command.changes(trial.params)
    is_listed = all(value in space.choices.get(name, ()) for name, value in params.items())
    return params if is_listed else None


def _as_optuna_trial(
    session: Session, space: Space, trial: Trial, params: Params
) -> FrozenTrial | None:
    found = points.points_of(session, trial, points.SEARCH_STAGES)
    values, attributes = None, {}
    if trial.state == "failed" or (session.is_pruned(trial) and not trial.is_baseline):
        state = TrialState.PRUNED
    elif found:
        state = TrialState.COMPLETE
        usable = [point for point in found if point.meets_limits] or found
        axes = points.axes_of(points.server_of(session.targets[trial.target_id]))
        values = [max(point.metrics.get(axis, 0.0) for point in usable) for axis in axes]
        attributes = {
            CONSTRAINTS: [min(_MOST_SLO_RATIO, *(point.slo_ratio for point in found)) - 1]
        }
    else:
        return None
    return optuna.trial.create_trial(
        state=state,
        values=values,
        params=samplers.encode(space, params),
        distributions=samplers.distributions(space),
        system_attrs=attributes,
    )


def trials_since_the_front_moved(session: Session, target: Target) -> int:
    """Returns how many trials have ended since one last moved the front.

    A point moves it only by beating every earlier one by more than the noise, on some axis.
    """
    axes, step = points.axes_of(points.server_of(target)), points.smallest_step(session, target)
    earlier: list[points.Point] = []
    count = 0
    for trial in session.trials_of(target):
        if trial.origin != "measured" or trial.state not in ("complete", "failed"):
            continue
        found = points.points_of(session, trial, points.SEARCH_STAGES)
        found = [point for point in found if point.meets_limits and not session.is_pruned(trial)]
        has_moved = any(
            all(
                any(point.metrics.get(a, 0) > old.metrics.get(a, 0) * (1 + step) for a in axes)
                for old in earlier
            )
            for point in found
        )
        earlier += found
        # A trial in a running server costs too little to wear out the patience.
        is_live = any(launch.host_id for launch in session.launches_of(trial))
        count = 0 if has_moved or not earlier else count + (not is_live)
    return count
