"""Provides a Bayesian sampler for several objectives under a constraint, from few costly trials.

TPE needs more results than a night of launches gives, and Optuna's own Gaussian process needs torch
in the engine. Each proposal weighs the objectives anew (ParEGO, Knowles 2006), and takes the valid
point with the most expected improvement, times its chance of running. Nothing limits how many
settings that changes: it is many while much is unknown and launches seldom fail, and else few.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from scipy.special import ndtr

from rocmtune.core.kernels.space import Space
from rocmtune.core.search.additive_model import LITTLE_DOUBT, AdditiveModel, Array, Positions
from rocmtune.core.search.samplers import DistinctSampler, IsOpen, decode
from rocmtune.core.search.start_chances import Failure, StartChances
from rocmtune.core.session.records import Params

CONSTRAINTS = "constraints"
"""Optuna keeps a trial's constraints in this system attribute. Zero or less is feasible."""
BLAMED = "blamed"
"""This system attribute of a failed trial lists the settings that its error points to."""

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

    def __init__(self, space: Space, is_open: IsOpen, doubt: float = LITTLE_DOUBT) -> None:
        super().__init__(space, is_open)
        self._doubt = doubt

    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        if point := self.first_open(self.space.starting_points):
            return point
        outlook = self._outlook(study)
        return self.first_open(outlook.best_first() if outlook else ()) or self.at_random()

    def bargain(self, study: Study, offered: Sequence[Params], price: float) -> Params | None:
        """Returns the best of open points that cost this share of a trial, if it is worth that."""
        if (outlook := self._outlook(study)) is None:
            return None
        worths = outlook.worths_of(offered)
        rival = self.first_open(outlook.best_first())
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

    def _scores(self, measured: Sequence[FrozenTrial]) -> Array:
        logs = np.log(np.maximum([each.values for each in measured], 1e-9))
        excess = np.array([max(0.0, *each.system_attrs[CONSTRAINTS]) for each in measured])
        other = (
            0.0 if self.generator.random() < _SHARE_FOR_THE_OBJECTIVE else self.generator.random()
        )
        scores: Array = other * logs[:, 0] + (1 - other) * logs[:, -1]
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

    def best_first(self) -> Iterator[Params]:
        """Yields the points that are met on climbing from each leader, a change at a time."""
        met: dict[tuple[int, ...], float] = {}
        for here in self._leaders:
            point, worth = here, -np.inf
            for _ in range(2 * len(here)):
                near = np.tile(point, (len(self._values), 1))
                near[np.arange(len(near)), self._settings] = self._values
                near = near[self._values != point[self._settings]]
                worths = self._worths(near)
                met |= zip(map(tuple, near.tolist()), worths.tolist(), strict=True)
                # Whether a point is valid costs more to ask than its worth, so few are asked.
                better = (i for i in np.argsort(-worths) if worths[i] > worth)
                step = next((i for i in better if self._space.is_valid(self._named(near[i]))), None)
                if step is None:
                    break
                point, worth = near[step], worths[step]
        return map(self._named, sorted(met, key=met.__getitem__, reverse=True))

    def worths_of(self, points: Sequence[Params]) -> Array:
        return self._worths(self._model.positions(points))

    def _worths(self, points: Positions) -> Array:
        means, sds = self._model.predict(points)
        gains = _expected_gain(means - self._cost(points) - self._best, sds)
        return np.asarray(gains.mean(axis=0) * self._chances.of(points))

    def _cost(self, points: Positions) -> Array:
        return np.asarray(_COST_OF_A_CHANGE * (points != self._model.known[0]).sum(axis=1))

    def _named(self, positions: Iterable[int]) -> Params:
        choices = self._space.choices.items()
        return {name: each[i] for (name, each), i in zip(choices, positions, strict=True)}


def _expected_gain(means: Array, sds: Array) -> Array:
    z = means / sds
    return np.asarray(sds * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi)))
