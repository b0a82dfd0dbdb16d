"""Provides a Bayesian sampler for several objectives under a constraint, from few costly trials.

TPE needs more results than a night of launches gives, and Optuna's own Gaussian process needs torch
in the engine. Each proposal weighs the objectives anew (ParEGO, Knowles 2006), and takes the valid
point with the most expected improvement, times its chance of running. Nothing limits how many
settings that changes: it is many while much is unknown and launches seldom fail, and else few.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from rocmtune.core.kernels.space import Space
from rocmtune.core.search.additive_model import LITTLE_DOUBT, AdditiveModel, Positions
from rocmtune.core.search.features import Floats
from rocmtune.core.search.gaussian_process import expected_improvement
from rocmtune.core.search.samplers import DistinctSampler, IsOpen, decode
from rocmtune.core.search.start_chances import Failure, StartChances
from rocmtune.core.session.records import Params

CONSTRAINTS = "constraints"
"""Optuna keeps a trial's constraints in this system attribute. Zero or less is feasible."""
BLAMED = "blamed"
"""This system attribute of a failed trial lists the settings that its error points to."""

Reach = Callable[[Params, Params], Params | None]
"""Makes changes to a point, with the others that they need, or returns None if that cannot be."""

_WORTH_OF_THE_LAST_TRIAL = 0.1
"""A bargain takes its time from a search's last trial, which is worth this share of the next."""
_LEADERS = 2
_SHARE_FOR_THE_OBJECTIVE = 0.7
_COST_OF_A_CHANGE = 0.001
"""A change from the baseline must be worth this much, since each has to be trimmed or justified."""


class GaussianSampler(DistinctSampler):
    """Proposes the point of the most expected improvement under an additive Gaussian process.

    The study must maximise every objective, its last objective picks the winner, and its first
    trial is the baseline. `doubt` is the chance that the space is wrong about what matters.
    """

    def __init__(
        self, space: Space, is_open: IsOpen, doubt: float = LITTLE_DOUBT, reach: Reach | None = None
    ) -> None:
        super().__init__(space, is_open)
        self._doubt, self._reach = doubt, reach or self._changed

    def _changed(self, point: Params, changes: Params) -> Params | None:
        return point | changes if self.space.is_valid(point | changes) else None

    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        if point := self.first_open(self.space.starting_points):
            return point
        outlook = self._outlook(study)
        return (
            self.first_open(outlook.best_first(self._reach) if outlook else ()) or self.at_random()
        )

    def bargain(self, study: Study, offered: Sequence[Params], price: float) -> Params | None:
        """Returns the best of open points that cost this share of a trial, if it is worth that."""
        if (outlook := self._outlook(study)) is None:
            return None
        worths = outlook.worths_of(offered)
        rival = self.first_open(outlook.best_first(self._reach))
        least = price * _WORTH_OF_THE_LAST_TRIAL * outlook.worths_of([rival])[0] if rival else 0.0
        return offered[int(worths.argmax())] if worths.max() >= least else None

    def _outlook(self, study: Study) -> "_Outlook | None":
        ended = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        if not (measured := [each for each in ended if each.values]):
            return None
        known = [decode(self.space, each.params) for each in measured]
        scores, seed = self._scores(measured), self.generator.getrandbits(32)
        model = AdditiveModel(self.space, known, scores, self._doubt, seed)
        failures = [
            Failure(
                model.positions([decode(self.space, each.params)])[0],
                each.system_attrs.get(BLAMED, ()),
            )
            for each in ended
            if not each.values
        ]
        return _Outlook(self.space, model, StartChances(self.space, model.known, failures))

    def _scores(self, measured: Sequence[FrozenTrial]) -> Floats:
        logs = np.log(np.maximum([each.values for each in measured], 1e-9))
        excess = np.array([max(0.0, *each.system_attrs[CONSTRAINTS]) for each in measured])
        other = (
            0.0 if self.generator.random() < _SHARE_FOR_THE_OBJECTIVE else self.generator.random()
        )
        scores: Floats = other * logs[:, 0] + (1 - other) * logs[:, -1]
        if excess.all():
            scores = -np.log1p(excess)
        else:
            scores = np.where(excess > 0, scores[excess == 0].min() - np.log1p(excess), scores)
        # One disaster would flatten the differences among the good ones.
        return scores.clip(min=min(scores[0], np.median(scores)) - 1)


class _Outlook:
    """An outlook says what the trials so far make each point worth trying."""

    def __init__(self, space: Space, model: AdditiveModel, chances: StartChances) -> None:
        self._space, self._model, self._chances = space, model, chances
        means = model.predict(model.known)[0] - self._cost(model.known)
        self._leaders = model.known[np.argsort(-means.mean(axis=0))[:_LEADERS]]
        self._best = means.max(axis=1, keepdims=True)
        steps = [(n, i) for n, each in enumerate(space.choices.values()) for i in range(len(each))]
        self._settings, self._values = np.array(steps).T

    def best_first(self, reach: Reach) -> Iterator[Params]:
        """Yields the points that are met on climbing from each leader, a change at a time."""
        met: dict[tuple[int, ...], float] = {}
        for leader in self._leaders:
            step: tuple[Positions, float] | None = leader, -np.inf
            while step:
                step = self._step_from(*step, reach, met)
        return map(self._named, sorted(met, key=met.__getitem__, reverse=True))

    def _step_from(
        self, point: Positions, worth: float, reach: Reach, met: dict[tuple[int, ...], float]
    ) -> tuple[Positions, float] | None:
        """Returns a valid point nearby that is worth more, and notes all that it has weighed."""
        near = np.tile(point, (len(self._values), 1))
        near[np.arange(len(near)), self._settings] = self._values
        near = near[self._values != point[self._settings]]
        worths, here = self._worths(near), self._named(point)
        met |= zip(map(tuple, near.tolist()), worths.tolist(), strict=True)
        # Whether a point is valid costs more to ask than its worth, so few are asked.
        for index in np.argsort(-worths)[: (worths > worth).sum()]:
            change = {n: v for n, v in self._named(near[index]).items() if v != here[n]}
            if found := reach(here, change):
                [positions] = self._model.positions([found])
                met[tuple(positions.tolist())] = its_worth = float(self.worths_of([found])[0])
                if its_worth > worth:
                    return positions, its_worth
        return None

    def worths_of(self, points: Sequence[Params]) -> Floats:
        return self._worths(self._model.positions(points))

    def _worths(self, points: Positions) -> Floats:
        means, sds = self._model.predict(points)
        gains = expected_improvement(means - self._cost(points) - self._best, sds)
        return np.asarray(gains.mean(axis=0) * self._chances.of(points))

    def _cost(self, points: Positions) -> Floats:
        return np.asarray(_COST_OF_A_CHANGE * (points != self._model.known[0]).sum(axis=1))

    def _named(self, positions: Iterable[int]) -> Params:
        choices = self._space.choices.items()
        return {name: each[i] for (name, each), i in zip(choices, positions, strict=True)}
