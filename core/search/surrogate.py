"""Models a provider's times from the trials of all of its targets."""

import heapq
import itertools
import math
import operator
import random
import threading
import time
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.kernels.space import Space
from rocmtune.core.search import gaussian_process
from rocmtune.core.search.features import Encoder, Floats, Rows
from rocmtune.core.search.gaussian_process import Observations, Posterior, one_thread
from rocmtune.core.session import ranking
from rocmtune.core.session.records import Params, Target, Trial

FEWEST_RESULTS = 6
# The work of a proposal grows with the square of the results that it looks at.
_MOST_ROWS = 192
_MOST_ROWS_IN_A_HURRY = 96
_LATEST_KEPT = 32
_FEWEST_ROWS_OF_A_NEIGHBOUR = 12
_MOST_WAITING_ROWS = 32
# Times that differ by less than this share are hardly told apart by a search's short timings.
_NOISE = 0.01
# A fit only weighs the features. Every proposal uses the latest results with those weights.
_GROWTH_BEFORE_A_REFIT = 0.08
# A fit in the background still takes turns with the engine's own thread.
_REST_PER_FIT_SECOND = 3.0
_REST_PER_FIT_SECOND_IN_A_HURRY = 20.0


class TargetResults:
    """The results of one target, as the surrogate learns from them."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.costs: dict[Hashable, tuple[Params, float]] = {}
        """Maps each trial to its parameters and its cost. A failure costs infinity."""
        self._waiting: list[Params] = []
        self._table: tuple[Rows, Floats] | None = None

    def take(self, target: Target, trial: Trial) -> bool:
        """Records the trial's cost, or returns False if the trial has not ended."""
        if trial.state not in ("complete", "failed"):
            return False
        cost = ranking.cost(target, trial, "coarse") if trial.state == "complete" else math.inf
        self.costs[trial.id], self._table = (trial.params, cost), None
        return True

    def clear(self) -> None:
        self.costs, self._waiting, self._table = {}, [], None

    def await_only(self, candidates: list[Params]) -> None:
        """Sets the candidates that were proposed, and have no result yet."""
        if candidates != self._waiting:
            self._waiting, self._table = candidates, None

    def best(self, count: int) -> list[Params]:
        ranked = heapq.nsmallest(count, self.costs.values(), key=operator.itemgetter(1))
        return [params for params, cost in ranked if cost < math.inf]

    def sample(self, count: int, latest: int = 0) -> tuple[Rows, Floats]:
        """Returns at most `count` results, each with its loss: the log of its cost over a goal.

        They are the `latest`, most of the best, and enough of the rest to mark the slow regions.
        """
        rows, losses = self._encoded()
        kept: NDArray[np.int64] = np.arange(len(losses))
        if len(losses) > count:
            older = len(losses) - latest
            skipped = np.linspace(0, 1, count - latest) ** 2 * (len(losses) - count)
            ranks = np.arange(count - latest) + skipped.astype(int)
            kept = np.append(np.argsort(losses[:older], kind="stable")[ranks], kept[older:])
        return rows[kept], losses[kept]

    def waiting(self) -> Rows:
        return self._encoded()[0][len(self.costs) :]

    def _encoded(self) -> tuple[Rows, Floats]:
        if self._table is None:
            tried = [params for params, _ in self.costs.values()]
            positions = self.encoder.positions_of(tried + self._waiting)
            logs = np.log([cost for _, cost in self.costs.values()])
            goal = logs.min() if np.isfinite(logs).any() else 0.0
            if roof_us := self.encoder.roof_us:
                # Against the best so far, a target's first results would pass for winners however
                # slow they were, and draw the other targets after them.
                goal = min(goal, (goal + math.log(roof_us)) / 2)
            self._table = self.encoder.encode(positions), logs - goal
        return self._table


def preload_libraries() -> None:
    """Imports the model's libraries early, or the first proposal would wait for them."""
    gaussian_process.load_libraries()


class Surrogate:
    """Ranks candidates by a Gaussian process, which corrects any estimate of their times."""

    def __init__(self, *, in_background: bool) -> None:
        self.targets: dict[Hashable, TargetResults] = {}
        self.binaries: set[Hashable] = set()
        """Holds the binaries that have already been compiled for some candidate."""
        self._in_background = in_background
        self._fitted: Floats | None = None
        self.fitting_s = self._last_fit_s = self._fitted_at = 0.0
        self._fitted_count = 0
        self._fitting: threading.Thread | None = None

    @property
    def result_count(self) -> int:
        return sum(len(results.costs) for results in self.targets.values())

    def forget_the_fit(self) -> None:
        """Makes the next posterior fit again, after results were changed or taken back."""
        self._fitted_count = 0

    def neighbours(self, own: TargetResults, rows: int = _MOST_ROWS) -> list[TargetResults]:
        """Returns the other targets that have results, as many as fit, nearest in shape first."""
        others = [each for each in self.targets.values() if each is not own and each.costs][::-1]
        if not others:
            return []
        shapes = np.array([each.encoder.shape for each in others])
        order = np.argsort(np.square(shapes - own.encoder.shape).sum(axis=1), kind="stable")
        room = max(rows - len(own.costs), rows // 3)
        taken = np.cumsum([min(len(others[i].costs), _FEWEST_ROWS_OF_A_NEIGHBOUR) for i in order])
        return [others[index] for index in order[taken <= room]]

    def posterior(self, own: TargetResults, *, is_hurried: bool = False) -> Posterior:
        """Returns what is known of a target's candidates, after starting a fit if one is due.

        In the background, the last fit goes on serving until the next is ready.
        """
        seen = self._observations(own, _MOST_ROWS_IN_A_HURRY if is_hurried else _MOST_ROWS)
        if self._is_due(is_hurried):
            self._fitted_count = self.result_count
            if self._in_background:
                self._fitting = threading.Thread(target=self._fit, args=(seen,), daemon=True)
                self._fitting.start()
            else:
                self._fit(seen)
        return Posterior(seen, self._fitted)

    def await_a_first_fit(self, own: TargetResults) -> None:
        if self._fitted is None:
            self.posterior(own)
            if self._fitting:
                self._fitting.join()

    def _is_due(self, is_hurried: bool) -> bool:
        count = self.result_count
        if count < FEWEST_RESULTS or count <= self._fitted_count * (1 + _GROWTH_BEFORE_A_REFIT):
            return False
        if self._fitting is None:
            return True
        rest = _REST_PER_FIT_SECOND_IN_A_HURRY if is_hurried else _REST_PER_FIT_SECOND
        is_resting = time.monotonic() < self._fitted_at + rest * self._last_fit_s
        return not (is_resting or self._fitting.is_alive())

    def _observations(self, own: TargetResults, rows: int) -> Observations:
        others = self.neighbours(own, rows)
        samples = [own.sample(rows - rows // 3 if others else rows, _LATEST_KEPT)]
        room = rows - len(samples[0][1])
        for index, each in enumerate(others):
            share = max(room // (len(others) - index), _FEWEST_ROWS_OF_A_NEIGHBOUR)
            samples.append(each.sample(share))
            room -= len(samples[-1][1])
        parts = [part for part, _ in samples] + [each.waiting() for each in (own, *others)]
        owners = np.repeat(np.tile(np.arange(len(samples)), 2), [len(p.trend) for p in parts])
        losses = np.concatenate([losses for _, losses in samples])
        scores = _scores(losses, has_a_roof=own.encoder.roof_us is not None)
        kept = slice(len(scores) + _MOST_WAITING_ROWS)
        extents = np.concatenate([each.encoder.extent for each in self.targets.values()])
        low, high = extents.min(axis=0), extents.max(axis=0)
        return Observations(Rows.joined(parts)[kept], owners[kept], scores, low, high)

    def _fit(self, seen: Observations) -> None:
        started_at = time.monotonic()
        with one_thread():
            self._fitted = gaussian_process.fit(seen)
        self._fitted_at = time.monotonic()
        self._last_fit_s = self._fitted_at - started_at
        self.fitting_s += self._last_fit_s


def _scores(losses: Floats, *, has_a_roof: bool) -> Floats:
    """Returns standard scores that spread the fast results apart, and draw the slow together.

    How slow the slow ones are would otherwise take most of the model's attention. Without a roof,
    nothing says which loss is a large one, so only the order counts.
    """
    from scipy.special import ndtri

    finite = losses[np.isfinite(losses)]
    if not finite.size:
        return np.zeros(len(losses))
    scores: Floats
    if has_a_roof:
        # A failure is slower than every result, even if those are all alike.
        scores = np.log(np.minimum(losses, finite.max() + _NOISE) + _NOISE)
    else:
        _, groups, counts = np.unique(losses, return_inverse=True, return_counts=True)
        scores = ndtri((np.cumsum(counts) - counts / 2) / len(losses))[groups]
    scores -= scores.mean()
    return scores / max(float(scores.std()), 1e-6)


_POINTS = 128
_DRAWS = 2000


def importance(model: Surrogate, own: TargetResults) -> dict[str, float]:
    """Returns each parameter's share of the change in predicted score when it alone is redrawn."""
    encoder = own.encoder
    space, generator = encoder.space, random.Random(0)
    draws = (space.random_point(generator) for _ in range(_DRAWS))
    points = encoder.positions_of(list(itertools.islice(filter(space.is_valid, draws), _POINTS)))
    if model.result_count < FEWEST_RESULTS or len(points) < 2:
        return {}
    variants = np.tile(points, (1 + len(encoder.names), 1, 1))
    for axis in range(len(encoder.names)):
        variants[1 + axis, :, axis] = np.roll(points[:, axis], 1)
    with one_thread():
        model.await_a_first_fit(own)
        predicted, _ = model.posterior(own).predict(encoder.encode(np.concatenate(variants)))
    usual, *changed = predicted.reshape(len(variants), -1)
    pairs = zip(encoder.names, changed, strict=True)
    effects = {name: float(np.square(each - usual).mean()) for name, each in pairs}
    total = sum(effects.values())
    ranked = sorted(effects.items(), key=lambda pair: -pair[1])
    return {name: effect / total for name, effect in ranked if effect}


class SurrogateCache:
    """The surrogates that a session's searches share: one for each provider and kind of space."""

    def __init__(self, seed: int, *, in_background: bool = False) -> None:
        """With `in_background`, a fit never holds up a device, but the search is not repeatable."""
        self._seed, self._in_background = seed, in_background
        self._models: dict[Hashable, Surrogate] = {}

    @property
    def fitting_s(self) -> float:
        return sum(model.fitting_s for model in self._models.values())

    def of(
        self, target: Target, provider: str, space: Space, source: object = None
    ) -> tuple[Surrogate, TargetResults]:
        """Returns the target's surrogate and its results in it.

        `source` tells an earlier session's target from this session's target of the same id.
        """
        encoder = Encoder(space, target.spec, self._seed)
        key = target.family, provider, encoder.kind, space.estimate is None
        if key not in self._models:
            self._models[key] = Surrogate(in_background=self._in_background)
        model = self._models[key]
        return model, model.targets.setdefault((source, target.id), TargetResults(encoder))
