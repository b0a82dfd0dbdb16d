"""Provides a Bayesian sampler for several objectives under a constraint, from few costly trials.

TPE needs more results than a night of launches gives, and Optuna's own Gaussian process needs torch
in the engine. Each proposal weighs the objectives anew (ParEGO, Knowles 2006), and takes the valid
point with the most expected improvement, times its chance of running within the limits.
"""

from collections.abc import Sequence
from functools import cached_property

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
"""Optuna keeps a trial's constraints in this system attribute. Zero or less is feasible."""

_CANDIDATES = 400
_LEADERS = 3
_MODELS_DRAWN, _MODELS_KEPT = 200, 12
_MOST_CHANGES = 3
_LEAST_SPREAD = 0.03
_HARMLESS = 0.5
_SHARE_FOR_THE_OBJECTIVE = 0.7


class GaussianSampler(DistinctSampler):
    """Proposes the point of the most expected improvement under a Gaussian process.

    The study must maximise every objective, and its last objective picks the winner.
    """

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

        means, sds = self._predict(known, scores, known + candidates, _LEAST_SPREAD)
        best = means[:, : len(known)].max(axis=1, keepdims=True)
        mean, sd = means[:, len(known) :], sds[:, len(known) :]
        z = (mean - best) / sd
        gain = (sd * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))).mean(axis=0)
        gain *= [self._chance_of_no_harm(leaders[0], point) for point in candidates]
        if not is_feasible.all():
            tried = [decode(self.space, each.params) for each in ended]
            mean, sd = self._predict(tried, 2.0 * is_feasible - 1, candidates, 1.0)
            gain *= ndtr(mean / sd).mean(axis=0)
        # Whether a point is open costs more to ask than its gain, so only the best are asked.
        return self.first_open(candidates[i] for i in np.argsort(-gain)) or self.at_random()

    @cached_property
    def _importance(self) -> list[float]:
        """Returns how much each setting is expected to matter, where 1 is the most."""
        gains = [self.space.importance.get(name, _LEAST_SPREAD) for name in self.space.choices]
        return [min(gain / _LEAST_SPREAD, 1.0) for gain in gains]

    def _chance_of_no_harm(self, leader: Params, point: Params) -> float:
        """Discounts each change of a minor setting, which is likelier to harm than to gain."""
        pairs = zip(self.space.choices, self._importance, strict=True)
        return _HARMLESS ** sum(1 - share for name, share in pairs if point[name] != leader[name])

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
        return scores.clip(min=np.median(scores) - 0.5)

    def _candidates(self, leaders: Sequence[Params]) -> list[Params]:
        """Returns points that are a few changes from a leader.

        After many changes, a loss would not say which of them was to blame.
        """
        draw, choices = self.generator, self.space.choices
        found = [leaders[0] | {name: value} for name in choices for value in choices[name]]
        for _ in range(_CANDIDATES):
            names = draw.choices(list(choices), self._importance, k=draw.randint(1, _MOST_CHANGES))
            found.append(
                draw.choice(leaders) | {name: draw.choice(choices[name]) for name in names}
            )
        return list({tuple(point.values()): point for point in found}.values())

    def _predict(
        self, known: Sequence[Params], values: Array, wanted: Sequence[Params], least_spread: float
    ) -> tuple[Array, Array]:
        """Returns the means and standard deviations at `wanted`, with a row for each model.

        The models differ in their noise and in how much each setting matters, and are drawn by how
        well they explain the results.
        """
        spread = max(float(values.std()), least_spread)
        scaled = (values - values.mean()) / spread
        draw = np.random.default_rng(self.generator.getrandbits(32))
        weights = draw.lognormal(-1.5, 1.5, (_MODELS_DRAWN, len(self.space.choices) + 1))
        weights[:, :-1] *= np.square(self._importance)
        noises = draw.lognormal(-3, 1, (_MODELS_DRAWN, 1, 1)) * np.eye(len(known))
        covariances = 1 + np.tensordot(weights, self._likeness(known, known), 1) + noises
        inverses = np.linalg.inv(covariances)
        misfit = (inverses @ scaled @ scaled + np.linalg.slogdet(covariances)[1]) / 2
        chances = np.exp(misfit.min() - misfit)
        kept = draw.choice(_MODELS_DRAWN, _MODELS_KEPT, p=chances / chances.sum())

        between = 1 + np.tensordot(weights[kept], self._likeness(known, wanted), 1)
        pulls = inverses[kept] @ between
        variance = 1 + weights[kept].sum(axis=1, keepdims=True) - (pulls * between).sum(axis=1)
        return values.mean() + spread * (scaled @ pulls), spread * np.sqrt(variance.clip(min=1e-9))

    def _likeness(self, first: Sequence[Params], second: Sequence[Params]) -> Array:
        """Returns the similarity of each pair of points in each setting, and last in all together.

        The effect of a setting by itself can be learnt from few trials.
        """
        by_setting = []
        for name, choices in self.space.choices.items():
            a = np.array([choices.index(point[name]) for point in first])[:, None]
            b = np.array([choices.index(point[name]) for point in second])[None, :]
            is_word = np.array([isinstance(value, str | bool) for value in choices])
            steps = (a - b) / max(len(choices) - 1, 1)
            by_setting.append(
                np.where(is_word[a] | is_word[b], a == b, np.exp(-3 * abs(steps) ** 1.5))
            )
        shares = 0.5 * np.square(self._importance)[:, None, None]
        return np.array([*by_setting, np.prod(1 - shares * (1 - np.array(by_setting)), axis=0)])


def _is_feasible(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.COMPLETE and max(trial.system_attrs[CONSTRAINTS]) <= 0
