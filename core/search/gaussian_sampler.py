"""A Bayesian sampler for several objectives under a constraint, from a few dozen dear trials.

TPE needs more results than a night of launches gives, and Optuna's own Gaussian process needs torch
in the engine. Each proposal weighs the objectives anew (ParEGO, Knowles 2006), and takes the valid
point with the most expected improvement, times its chance of running within the limits.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState
from scipy.special import ndtr

from rocmtune.core.search.samplers import DistinctSampler, decode
from rocmtune.core.session.records import Params

Array = NDArray[np.float64]

CONSTRAINTS = "constraints"
"""The system attribute where Optuna keeps a trial's constraints; zero or less is feasible."""

_RANDOM_CANDIDATES = 400
_LEADERS = 3
_NOISE_SHARES = (0.01, 0.05, 0.2, 0.6)
_LEAST_SPREAD = 0.03
_SHARE_FOR_THE_OBJECTIVE = 0.7


class GaussianSampler(DistinctSampler):
    """The study maximises every objective, and its last is the one that picks the winner."""

    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        if point := self.first_open(self.space.starting_points):
            return point
        ended = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        measured = [each for each in ended if each.values]
        if not measured:
            return self.at_random()
        is_feasible = np.array([_is_feasible(each) for each in ended])
        scores = self._scores(measured)
        known = [decode(self.space, each.params) for each in measured]
        leaders = [known[index] for index in np.argsort(-scores)[:_LEADERS]]
        candidates = self._candidates(leaders)
        if not candidates:
            return self.at_random()

        mean, sd = self._predict(known, scores, candidates, _LEAST_SPREAD)
        best = self._predict(known, scores, known, _LEAST_SPREAD)[0].max()
        z = (mean - best) / sd
        gain = sd * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
        if not is_feasible.all():
            tried = [decode(self.space, each.params) for each in ended]
            mean, sd = self._predict(tried, 2.0 * is_feasible - 1, candidates, 1.0)
            gain *= ndtr(mean / sd)
        return candidates[int(np.argmax(gain))]

    def _scores(self, measured: Sequence[FrozenTrial]) -> Array:
        logs = np.log(np.maximum([each.values for each in measured], 1e-9))
        strains = np.array([max(0.0, *each.system_attrs[CONSTRAINTS]) for each in measured])
        other = (
            0.0 if self.generator.random() < _SHARE_FOR_THE_OBJECTIVE else self.generator.random()
        )
        scores: Array = other * logs[:, 0] + (1 - other) * logs[:, -1]
        if strains.all():
            scores = -np.log1p(strains)
        else:
            scores = np.where(strains > 0, scores[strains == 0].min() - np.log1p(strains), scores)
        # One disaster would flatten the differences among the good ones.
        return scores.clip(min=np.median(scores) - 0.5)

    def _candidates(self, leaders: Sequence[Params]) -> list[Params]:
        near = [point for leader in leaders for point in self.space.neighbours(leader)]
        drawn = [self.space.random_point(self.generator) for _ in range(_RANDOM_CANDIDATES)]
        crossed = [
            {name: self.generator.choice([leaders[0], leaders[0], point])[name] for name in point}
            for point in drawn
        ]
        return [point for point in near + crossed + drawn if self.first_open([point])]

    def _predict(
        self, known: Sequence[Params], values: Array, wanted: Sequence[Params], least_spread: float
    ) -> tuple[Array, Array]:
        spread = max(float(values.std()), least_spread)
        scaled = (values - values.mean()) / spread
        alike = self._likeness(known, known)
        covariances = [alike + share * np.eye(len(known)) for share in _NOISE_SHARES]
        covariance = min(
            covariances,
            key=lambda each: scaled @ np.linalg.solve(each, scaled) + np.linalg.slogdet(each)[1],
        )
        between = self._likeness(known, wanted)
        weights = np.linalg.solve(covariance, between)
        variance = np.maximum(alike[0, 0] - (weights * between).sum(axis=0), 1e-9)
        return values.mean() + spread * (weights.T @ scaled), spread * np.sqrt(variance)

    def _likeness(self, first: Sequence[Params], second: Sequence[Params]) -> Array:
        """Mostly each setting for itself, which few trials can teach; partly all together."""
        by_setting = []
        for name, choices in self.space.choices.items():
            a = np.array([choices.index(point[name]) for point in first])[:, None]
            b = np.array([choices.index(point[name]) for point in second])[None, :]
            is_word = np.array([isinstance(value, str | bool) for value in choices])
            steps = (a - b) / max(len(choices) - 1, 1)
            by_setting.append(np.where(is_word[a] | is_word[b], a == b, np.exp(-2 * steps**2)))
        stacked = np.array(by_setting)
        likeness: Array = 1.5 * stacked.mean(axis=0) + 0.5 * (0.5 + 0.5 * stacked).prod(axis=0)
        return likeness


def _is_feasible(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.COMPLETE and max(trial.system_attrs[CONSTRAINTS]) <= 0
