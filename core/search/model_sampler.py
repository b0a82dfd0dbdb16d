"""Provides the default sampler for kernels."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from rocmtune.core.kernels.space import Space
from rocmtune.core.search.features import Floats, Positions, Rows
from rocmtune.core.search.gaussian_process import Posterior, one_thread
from rocmtune.core.search.samplers import DistinctSampler, IsOpen
from rocmtune.core.search.surrogate import FEWEST_RESULTS, Surrogate, TargetResults
from rocmtune.core.session.records import Params

_RANDOM_CANDIDATES = 400
_RANDOM_CANDIDATES_IN_A_HURRY = 200
_MOST_VALUES_OF_A_PARAMETER = 64
_LEADERS = 3
_SHORTLIST = 64
_PROPOSALS_FROM_AN_OUTLOOK = 6
_PROPOSALS_FROM_AN_OUTLOOK_IN_A_HURRY = 9
_MOST_COMPARED = 48
_BLIND_TRIALS = 12
_BLIND_CANDIDATES = 32
# A binary takes as long to compile as dozens of candidates take to time.
_WORTH_OF_A_NEW_BINARY = 0.25


@dataclass
class _Candidates:
    positions: Positions
    rows: Rows


@dataclass
class _Outlook:
    """Holds a posterior and its candidates, which serve several proposals in a row."""

    posterior: Posterior
    result_count: int
    uses: int = 0
    near: _Candidates | None = None
    borrowed: _Candidates | None = None
    shortlist: _Candidates | None = None


class ModelSampler(DistinctSampler):
    """Proposes the untried candidate from which the shared surrogate expects the most gain."""

    def __init__(self, space: Space, is_open: IsOpen, model: Surrogate, own: TargetResults) -> None:
        super().__init__(space, is_open)
        self._model, self._own, self._encoder = model, own, own.encoder
        self._outlook: _Outlook | None = None
        # The model puts much the same points first each time, and above all the invalid ones,
        # which no trial ever tells it about. So the answers about them are kept.
        self._closed: set[bytes] = set()
        self._binaries: dict[bytes, Hashable] = {}

    def choose(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Params | None:
        space = self.space
        if space.is_ranked:
            return self.first_open(space)
        count = self._model.result_count
        of_others = count - len(self._own.costs)
        is_new = count < FEWEST_RESULTS or not (of_others or space.estimate)
        if is_new and (point := self.first_open(space.starting_points)):
            return point
        is_blind = of_others + self.tried < _BLIND_TRIALS or count < FEWEST_RESULTS
        random = np.random.default_rng(self.generator.getrandbits(64))
        with one_thread():
            pick = self._least_known if is_blind and not space.estimate else self._most_promising
            return pick(self._current_outlook(), random) or self.at_random()

    def _current_outlook(self) -> _Outlook:
        outlook, count = self._outlook, len(self._own.costs)
        most = (
            _PROPOSALS_FROM_AN_OUTLOOK_IN_A_HURRY if self.is_hurried else _PROPOSALS_FROM_AN_OUTLOOK
        )
        if (
            outlook is None
            or outlook.uses >= most
            or (outlook.result_count != count and not self.is_hurried)
        ):
            posterior = self._model.posterior(self._own, is_hurried=self.is_hurried)
            outlook = self._outlook = _Outlook(posterior, count)
        outlook.uses += 1
        return outlook

    def _least_known(self, outlook: _Outlook, random: np.random.Generator) -> Params | None:
        """Spreads the first trials out. Random ones often leave the best region without any."""
        candidates = self._encoded(self._encoder.anywhere(_BLIND_CANDIDATES, random))
        _, deviations = outlook.posterior.predict(candidates.rows)
        return self._take(outlook.posterior, candidates, deviations)

    def _most_promising(self, outlook: _Outlook, random: np.random.Generator) -> Params | None:
        posterior = outlook.posterior
        # Every third trial refines the best, where the model's doubts would lead elsewhere.
        if self.tried % 3 == 2:
            outlook.near = outlook.near or self._encoded(self._around(self._leaders(1), random))
            if point := self._take_the_best(posterior, outlook.near):
                return point
        # With no estimate, only a trial shows whether what won elsewhere wins here.
        if self.tried % 3 == 0 and not self.space.estimate:
            outlook.borrowed = outlook.borrowed or self._encoded(self._their_best())
            if point := self._take_the_best(posterior, outlook.borrowed):
                return point
        if outlook.shortlist and (point := self._take_the_best(posterior, outlook.shortlist)):
            return point
        outlook.shortlist = self._shortlist(outlook, random)
        return self._take_the_best(posterior, outlook.shortlist)

    def _shortlist(self, outlook: _Outlook, random: np.random.Generator) -> _Candidates:
        """Returns the most promising of many candidates, and the neighbours of the first few."""
        count = _RANDOM_CANDIDATES_IN_A_HURRY if self.is_hurried else _RANDOM_CANDIDATES
        theirs = outlook.borrowed.positions if outlook.borrowed else self._their_best()
        leaders = self._around(self._leaders(_LEADERS), random)
        pool = self._encoded(
            np.concatenate([self._encoder.anywhere(count, random), leaders, theirs])
        )
        gains = outlook.posterior.expected_gain(pool.rows)
        ranked = pool.positions[np.argsort(-gains, kind="stable")]
        valid = (index for index, row in enumerate(ranked) if self._worth(row))
        first = list(itertools.islice(valid, _LEADERS))
        best = ranked[min(first, default=len(ranked)) :][:_SHORTLIST]
        if self.is_hurried:
            return self._encoded(best)
        return self._encoded(np.concatenate([best, self._around(ranked[first], random)]))

    def _their_best(self) -> Positions:
        """Returns the best candidates of the nearest other targets."""
        others = self._model.neighbours(self._own)
        return self._encoder.positions_of([params for each in others for params in each.best(2)])

    def _leaders(self, count: int) -> Positions:
        return self._encoder.positions_of(self._own.best(count))

    def _around(self, centres: Positions, random: np.random.Generator) -> Positions:
        """Returns the centres, and the points that differ from one in a single parameter."""
        found = [centres]
        for axis, size in enumerate(self._encoder.sizes):
            values = random.permutation(size)[:_MOST_VALUES_OF_A_PARAMETER]
            moved = np.repeat(centres, len(values), axis=0)
            moved[:, axis] = np.tile(values, len(centres))
            found.append(moved)
        return np.concatenate(found)

    def _encoded(self, positions: Positions) -> _Candidates:
        """Encodes each point once, and leaves out those that are known to be closed."""
        distinct = {row.tobytes(): index for index, row in enumerate(positions)}
        kept = positions[[index for key, index in distinct.items() if key not in self._closed]]
        return _Candidates(kept, self._encoder.encode(kept))

    def _take_the_best(self, posterior: Posterior, candidates: _Candidates) -> Params | None:
        return self._take(posterior, candidates, posterior.expected_gain(candidates.rows))

    def _take(self, posterior: Posterior, candidates: _Candidates, gains: Floats) -> Params | None:
        """Returns the open candidate that is worth the most, and tells the posterior of it."""
        order = np.argsort(-gains, kind="stable").tolist()
        while (index := self._worthiest(candidates.positions, gains, order)) is not None:
            positions = candidates.positions[index]
            self._closed.add(positions.tobytes())
            # A pin's neighbour may have taken the point since it was found to be open.
            if point := self.first_open([self._encoder.params_at(positions)]):
                posterior.expect(candidates.rows[index : index + 1])
                return point
        return None

    def _worthiest(self, positions: Positions, gains: Floats, order: list[int]) -> int | None:
        found, most, compared = None, -1.0, 0
        for index in order:
            if gains[index] <= most or compared >= _MOST_COMPARED:
                break
            if worth := self._worth(positions[index]):
                compared += 1
                if worth * gains[index] > most:
                    found, most = index, worth * gains[index]
        return found

    def _worth(self, positions: Positions) -> float:
        """Returns what a point's gain counts for, which is nothing if the point is closed."""
        key, binary_of = positions.tobytes(), self.space.binary_of
        if key not in self._closed and key not in self._binaries:
            if point := self.first_open([self._encoder.params_at(positions)]):
                self._binaries[key] = binary_of(point) if binary_of else None
            else:
                self._closed.add(key)
        if key in self._closed:
            return 0.0
        is_new = binary_of is not None and self._binaries[key] not in self._model.binaries
        return _WORTH_OF_A_NEW_BINARY if is_new else 1.0
