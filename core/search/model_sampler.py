"""Provides the default sampler for kernels."""

from collections.abc import Sequence

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from rocmtune.core.kernels.space import Space
from rocmtune.core.search.features import Floats, Positions
from rocmtune.core.search.samplers import DistinctSampler, IsOpen
from rocmtune.core.search.surrogate import Surrogate, TargetResults
from rocmtune.core.session.records import Params

_RANDOM_CANDIDATES = 2000
_RANDOM_CANDIDATES_IN_A_HURRY = 300
_MOST_VALUES_OF_A_PARAMETER = 64
_OPTIMISM = 1.0
_LEADERS = 3
_SHORTLIST = 8
_MOST_COMPARED = 48
_BLIND_TRIALS = 12
_MOST_RUNNERS_UP = 4
_MOST_NEIGHBOURS = 48
# A binary takes as long to compile as dozens of candidates take to time.
_NEW_BINARY_HANDICAP = 0.01


class ModelSampler(DistinctSampler):
    """Proposes the untried candidate for which the shared surrogate has the most hope."""

    def __init__(self, space: Space, is_open: IsOpen, model: Surrogate, own: TargetResults) -> None:
        super().__init__(space, is_open)
        self._model, self._own, self._encoder = model, own, own.encoder
        self._runners_up: Sequence[Params] = ()
        self._results_then = 0

    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        space, model = self.space, self._model
        if space.is_ranked:
            return self.first_open(space)
        model.refresh(is_hurried=self.is_hurried)
        others = [r for r in model.targets.values() if r is not self._own and r.costs]
        is_new = not model.is_fitted or not (others or space.estimate)
        if is_new and (point := self.first_open(space.starting_points)):
            return point
        known = sum(len(results.costs) for results in others) + self.tried
        if not space.estimate and (known < _BLIND_TRIALS or not model.is_fitted):
            return self.at_random()
        random = np.random.default_rng(self.generator.getrandbits(64))
        leaders = self._encoder.positions_of(self._own.best(_LEADERS))
        # Every third trial refines the best, where the model's doubts would lead elsewhere.
        if self.tried % 3 == 2 and (near := self._best_of(self._around(leaders[:1], random))):
            return near[0]
        # With no new result of its own, the same search would give much the same list.
        is_current = self.is_hurried or self._results_then == len(self._own.costs)
        if is_current and (point := self.first_open(self._runners_up)):
            return point
        their_best = self._encoder.positions_of(
            [p for r in others[-_MOST_NEIGHBOURS:] for p in r.best(2)]
        )
        # With no estimate, only a trial shows whether what won elsewhere wins here.
        if self.tried % 3 == 0 and not space.estimate and (borrowed := self._best_of(their_best)):
            return borrowed[0]
        everywhere = [self._anywhere(random), self._around(leaders, random), their_best]
        found = self._best_of(np.concatenate(everywhere))
        if not self.is_hurried:
            shortlist = self._encoder.positions_of(found)
            found = self._best_of(np.concatenate([shortlist, self._around(shortlist[:3], random)]))
        self._runners_up, self._results_then = found[1 : _MOST_RUNNERS_UP + 1], len(self._own.costs)
        return found[0] if found else self.at_random()

    def _anywhere(self, random: np.random.Generator) -> Positions:
        listed, sizes = self._encoder.listed, self._encoder.sizes
        count = _RANDOM_CANDIDATES_IN_A_HURRY if self.is_hurried else _RANDOM_CANDIDATES
        if listed is None:
            return random.integers(sizes, size=(count, len(sizes)))
        return listed[random.permutation(len(listed))[:count]]

    def _around(self, centres: Positions, random: np.random.Generator) -> Positions:
        """Returns the centres, and the points that differ from one in a single parameter."""
        found = [centres]
        for axis, size in enumerate(self._encoder.sizes):
            values = random.permutation(size)[:_MOST_VALUES_OF_A_PARAMETER]
            moved = np.repeat(centres, len(values), axis=0)
            moved[:, axis] = np.tile(values, len(centres))
            found.append(moved)
        return np.concatenate(found)

    def _best_of(self, candidates: Positions) -> Sequence[Params]:
        """Returns a few of the candidates that are open, with the most promising first."""
        if not len(candidates):
            return []
        predictions: Floats = self._model.predict(self._encoder, candidates)
        hopes = predictions.mean(axis=0) - _OPTIMISM * predictions.std(axis=0)
        found: list[tuple[float, Params]] = []
        for index in np.argsort(hopes, kind="stable"):
            params = self._encoder.params_at(candidates[index])
            if all(params != other for _, other in found) and self.first_open([params]):
                found.append((hopes[index] + self._handicap(params), params))
                may_yet_lead = hopes[index] < min(hope for hope, _ in found)
                if len(found) >= (_MOST_COMPARED if may_yet_lead else _SHORTLIST):
                    break
        return [params for _, params in sorted(found, key=lambda each: each[0])[:_SHORTLIST]]

    def _handicap(self, params: Params) -> float:
        binary_of = self.space.binary_of
        is_new = binary_of is not None and binary_of(params) not in self._model.binaries
        return _NEW_BINARY_HANDICAP * is_new
