"""Searches a server's settings for two objectives, under the latency limits.

A launch takes minutes, so the study is simply rebuilt from the records for each proposal.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.trial import TrialState

from rocmtune.core.io.display import first_line
from rocmtune.core.planning.guide import Guide
from rocmtune.core.search import samplers
from rocmtune.core.search.additive_model import LITTLE_DOUBT, MUCH_DOUBT
from rocmtune.core.search.gaussian_sampler import BLAMED, CONSTRAINTS, GaussianSampler
from rocmtune.core.search.registry import SAMPLERS
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.space import SettingsSpace, search_space
from rocmtune.core.session import points
from rocmtune.core.session.records import Params, Target, Trial, canonical
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.server import baseline_reading, gate_checks, warm_start
from rocmtune.core.tuning.server.budget import Budget
from rocmtune.core.tuning.server.effects import point_of
from rocmtune.core.tuning.server.launch_failures import MemoryFailures
from rocmtune.core.tuning.server.mutation import MutationSampler

optuna.logging.set_verbosity(optuna.logging.ERROR)

_MOST_SLO_RATIO = 100.0
_GAIN_OF_A_LIKELY_REMEDY = 0.1
_LAUNCHES_THAT_TEACH = 20
_ROLES_OF_SPEED_ALONE = (None, "aiter", "attention")
# These are the baseline and an earlier session's winner.
_TRIALS_OF_AN_OPENING = 2
# Each strategy first tries, one at a time, the changes that are expected to gain this share. It
# then chooses in its own way, for this reason.
_STRATEGIES = {
    "mutate": (0.0, ""),
    "bayesian": (0.02, "the results so far suggest that it gains the most"),
    "grid": (math.inf, "that is next in the grid"),
    "random": (math.inf, "that was drawn at random"),
}


class ServerStudy:
    """A study chooses a target's next trial from its records. One is made for each choice."""

    def __init__(self, session: Session, target: Target, gpus: int, guide: Guide | None) -> None:
        self._session, self._target, self._guide = session, target, guide
        self._command = command = ServerCommand(points.server_of(target))
        self._space = search_space(command, gpus, baseline_reading.context_of(session, target))
        self._trials = [trial for trial in session.trials_of(target) if trial.origin == "measured"]
        self._tried = {canonical(command.applied(trial.params)) for trial in self._trials}
        self._failures = MemoryFailures(session, target, command)
        self._is_long = Budget.of(session, target).is_long
        self._seed = f"{session.settings.seed} {len(self._trials)}"

    def can_try(self, params: Params) -> bool:
        return self._space.is_valid(params) and self._is_open(params)

    def _is_open(self, params: Params) -> bool:
        """Returns whether a point is untried, and no rule or failure has closed it."""
        session, command = self._session, self._command
        return not (
            canonical(command.applied(params)) in self._tried
            or session.is_closed(self._target.id, command.run.framework, params)
            or self._failures.dooms(params)
            or gate_checks.rejected_with(session, params)
            or (self._guide is not None and not self._guide.allows(params))
        )

    def propose(self) -> Trial | None:
        """Returns the next trial, or None once the space is exhausted. The caller stores it."""
        session, target, command, space = self._session, self._target, self._command, self._space
        if not space.choices:
            return None
        trials, guide = self._trials, self._guide
        # Only the first candidate comes from another session. The rest build on what is measured.
        recalled = warm_start.candidates(session, target, space) if len(trials) == 1 else ()
        estimated = guide.promising() if guide and not _has_a_remedy(command, space, trials) else ()
        for choice, why in itertools.chain(recalled, estimated):
            if self._is_open(choice):
                return self.new_trial(choice, why)

        strategy = session.settings.strategy
        least_gain, otherwise = _STRATEGIES[strategy]
        sampler = MutationSampler(
            *(space, self._is_open, session, target, self._sampler_of(strategy), least_gain),
            only_remedies=self._is_long,
        )
        sampler.generator.seed(self._seed)
        pins = [point_of(command, space, trial) for trial in trials if trial.pinned]
        sampler.around = [pin for pin in pins if pin is not None] if len(trials) % 2 else ()
        try:
            asked = self._study(sampler).ask(samplers.distributions(space))
        except samplers.SpaceExhaustedError:
            return None
        params = samplers.decode(space, asked.params)
        is_by_a_pin = any(params in space.neighbours(pin) for pin in sampler.around)
        why = "it is next to a pinned trial" if is_by_a_pin else otherwise
        return self.new_trial(params, sampler.reason_for(params, why))

    def bargain(self, offered: Sequence[Params], price: float) -> Params | None:
        """Returns the best of some points that cost this share of a launch, if it is worth that."""
        sampler = self._modelled()
        sampler.generator.seed(self._seed)
        offered = [point for point in offered if sampler.first_open([point])]
        return sampler.bargain(self._study(sampler), offered, price) if offered else None

    def _modelled(self) -> GaussianSampler:
        # To find out whether the priors are wrong takes launches, which only a long search has.
        doubt = MUCH_DOUBT if self._is_long else LITTLE_DOUBT
        return GaussianSampler(self._space, self._is_open, doubt, self._space.reached)

    def _sampler_of(self, strategy: str) -> samplers.DistinctSampler | None:
        if strategy == "bayesian":
            return self._modelled()
        make = SAMPLERS.get(strategy)
        return make(self._space, self._is_open, self._session.settings) if make else None

    def new_trial(self, params: Params, reason: str) -> Trial:
        provider = self._command.run.framework
        return Trial(target_id=self._target.id, provider=provider, params=params, reason=reason)

    def _study(self, sampler: samplers.DistinctSampler) -> optuna.Study:
        study = optuna.create_study(directions=["maximize", "maximize"], sampler=sampler)
        distributions = samplers.distributions(self._space)
        baseline = points.points_of(self._session, self._trials[0], points.SEARCH_STAGES)
        for trial in self._trials:
            params = point_of(self._command, self._space, trial)
            if params is not None and (outcome := self._outcome_of(trial, baseline)):
                values, attributes = outcome
                past = optuna.trial.create_trial(
                    state=TrialState.COMPLETE if values else TrialState.PRUNED,
                    values=values,
                    params=samplers.encode(self._space, params),
                    distributions=distributions,
                    system_attrs=attributes,
                )
                study.add_trial(past)
        return study

    def _outcome_of(
        self, trial: Trial, baseline: Sequence[points.Point]
    ) -> tuple[list[float] | None, dict[str, Any]] | None:
        """Returns a trial's objectives and attributes for Optuna, or None if it has not ended."""
        if trial.state == "failed" or (self._session.is_pruned(trial) and not trial.is_baseline):
            return None, {BLAMED: self._blamed_for(trial)}
        if not (found := points.points_of(self._session, trial, points.SEARCH_STAGES)):
            return None
        usable = [point for point in found if point.meets_limits] or found
        other, objective = points.axes_of(self._command.run)
        values = [_best_of(other, usable), _best_of(objective, usable)]
        # It may have skipped the loads that are best on the other axis, where it is taken to
        # compare with the baseline as it does at its own.
        shared = [point for point in baseline if any(point.load == each.load for each in found)]
        if there := _best_of(other, shared):
            values[0] *= _best_of(other, baseline) / there
        excess = min(_MOST_SLO_RATIO, *(point.slo_ratio for point in found)) - 1
        return values, {CONSTRAINTS: [excess]}

    def _blamed_for(self, trial: Trial) -> list[str]:
        """Returns the settings that a trial's error names, or else those that take its memory."""
        command, changes = self._command, self._command.changes(trial.params)
        error = first_line(trial.failure or "").replace("-", "_")
        named = [n for n in changes if n.rpartition(".")[2].strip("-").replace("-", "_") in error]
        if named or trial.failure_kind != "memory":
            return named
        return [name for name in changes if command.role_of(name) not in _ROLES_OF_SPEED_ALONE]


def propose(
    session: Session, target: Target, gpus: int, guide: Guide | None = None
) -> Trial | None:
    """Returns the next trial, or None once the space is exhausted. The caller stores it."""
    return ServerStudy(session, target, gpus, guide).propose()


def _best_of(axis: str, found: Sequence[points.Point]) -> float:
    return max((point.metrics.get(axis, 0.0) for point in found), default=0.0)


def _has_a_remedy(command: ServerCommand, space: SettingsSpace, trials: Sequence[Trial]) -> bool:
    """Returns whether the search should open with a likely remedy that it has yet to try.

    That comes before the estimator's choices, which could take all of a short search's launches.
    """
    changed = {setting for trial in trials for setting in command.changes(trial.params)}
    return len(trials) <= _TRIALS_OF_AN_OPENING and any(
        each.is_a_remedy and each.gain >= _GAIN_OF_A_LIKELY_REMEDY and each.setting not in changed
        for each in space.suggestions
    )


def trials_since_the_front_moved(session: Session, target: Target) -> int:
    """Returns how many trials have ended since one last moved the front.

    A point moves it only by beating every earlier one by more than the noise, on some axis. A long
    search's first launches are not counted, since they are meant to teach more than to win.
    """
    axes, step = points.axes_of(points.server_of(target)), points.smallest_step(session, target)
    earlier: list[points.Point] = []
    count = launched = 0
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
        launched += not is_live
    if Budget.of(session, target).is_long:
        return min(count, max(0, launched - _LAUNCHES_THAT_TEACH))
    return count
