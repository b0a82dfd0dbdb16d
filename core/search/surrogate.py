"""Models a provider's times from the trials of all of its targets."""

import importlib
import itertools
import math
import random
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rocmtune.core.kernels.space import Estimate, Space
from rocmtune.core.search.features import Encoder, Floats, Positions
from rocmtune.core.session import ranking
from rocmtune.core.session.records import Params, Target, Trial

FEWEST_RESULTS = 6
_TREES = 32
_MOST_ROWS = 3000
# One new result in a thousand changes little, and a fit grows dearer with their number.
_GROWTH_BEFORE_A_REFIT = 0.02
_CAP_QUANTILE = 0.75
# A fit in the background still takes turns with the engine's own thread.
_REST_PER_FIT_SECOND = 3.0
_REST_PER_FIT_SECOND_IN_A_HURRY = 20.0

_Known = list[tuple[Encoder, list[tuple[Params, float]]]]


@dataclass
class TargetResults:
    """The results of one target, as the surrogate learns from them."""

    encoder: Encoder
    costs: dict[Hashable, tuple[Params, float]] = field(default_factory=dict)
    """Maps each trial to its parameters and its cost. A failure costs infinity."""

    def take(self, target: Target, trial: Trial) -> bool:
        """Records the trial's cost, or returns False if the trial has not ended."""
        if trial.state not in ("complete", "failed"):
            return False
        cost = ranking.cost(target, trial, "coarse") if trial.state == "complete" else math.inf
        self.costs[trial.id] = trial.params, cost
        return True

    def best(self, count: int) -> list[Params]:
        ranked = sorted(self.costs.values(), key=lambda result: result[1])
        return [params for params, cost in ranked[:count] if cost < math.inf]


def preload_sklearn() -> None:
    """Imports scikit-learn early, or a GPU would work for seconds without a model."""
    importlib.import_module("sklearn.ensemble")


class Surrogate:
    """A forest of trees that predicts candidates' times, by correcting any estimate of them."""

    def __init__(self, seed: int, *, in_background: bool) -> None:
        self.targets: dict[Hashable, TargetResults] = {}
        self.binaries: set[Hashable] = set()
        """Holds the binaries that have already been compiled for some candidate."""
        self._seed, self._in_background = seed, in_background
        self._trees: Sequence[Any] = ()
        self.fitting_s = self._last_fit_s = self._fitted_at = 0.0
        self._fitted_count = 0
        self._fitting: threading.Thread | None = None

    @property
    def is_fitted(self) -> bool:
        return bool(self._trees)

    def forget_the_fit(self) -> None:
        """Makes the next refresh fit again, after results were changed or taken back."""
        self._fitted_count = 0

    def refresh(self, *, is_hurried: bool = False) -> None:
        """Fits the model again if enough results are new.

        In the background, the last fit goes on serving until the next is ready.
        """
        count = sum(len(results.costs) for results in self.targets.values())
        is_due = count >= FEWEST_RESULTS and count > self._fitted_count * (
            1 + _GROWTH_BEFORE_A_REFIT
        )
        if not is_due or (self._fitting and self._fitting.is_alive()):
            return
        rest = _REST_PER_FIT_SECOND_IN_A_HURRY if is_hurried else _REST_PER_FIT_SECOND
        is_resting = time.monotonic() < self._fitted_at + rest * self._last_fit_s
        if self._in_background and self.is_fitted and is_resting:
            return
        self._fitted_count = count
        known = self._latest_results()
        if self._in_background:
            self._fitting = threading.Thread(target=self._fit, args=(known, count), daemon=True)
            self._fitting.start()
        else:
            self._fit(known, count)

    def _latest_results(self) -> _Known:
        """Returns the results of as many of the latest targets as a fit has room for."""
        known: _Known = []
        rows = 0
        for results in reversed(self.targets.values()):
            if results.costs and rows < _MOST_ROWS:
                known.append((results.encoder, list(results.costs.values())))
                rows += len(results.costs)
        return known[::-1]

    def await_a_first_fit(self) -> None:
        if not self.is_fitted:
            self.refresh()
            if self._fitting:
                self._fitting.join()

    def predict(self, encoder: Encoder, positions: Positions) -> Floats:
        """Returns each tree's log of each candidate's time, up to a constant of the target."""
        features, estimate = encoder.encode(positions)
        prior = _prior(estimate, len(positions))
        if not (trees := self._trees):
            return np.log(estimate.time_us)[None] if estimate else prior[None]
        gaps: Floats = np.stack([tree.predict(features)[:, 0] for tree in trees])
        return gaps + prior

    def _fit(self, known: _Known, count: int) -> None:
        from sklearn.ensemble import ExtraTreesRegressor

        rows, gaps, started_at = [], [], time.monotonic()
        for encoder, results in known:
            features, estimate = encoder.encode(encoder.positions_of([p for p, _ in results]))
            logs = np.log([cost for _, cost in results])
            finite = logs[np.isfinite(logs)]
            if estimate is None and finite.size:
                # How slow the slow ones are would take most of the trees' attention.
                logs = np.minimum(logs, max(np.quantile(finite, _CAP_QUANTILE), finite.min() + 0.1))
                logs -= finite.min()
            rows.append(features)
            gaps.append(logs - _prior(estimate, len(logs)))
        features, wanted = np.concatenate(rows)[-_MOST_ROWS:], np.concatenate(gaps)[-_MOST_ROWS:]
        if np.isfinite(wanted).any():
            wanted = np.minimum(wanted, wanted[np.isfinite(wanted)].max())
            forest = ExtraTreesRegressor(
                _TREES, max_features=0.7, random_state=(self._seed + count) % 2**32
            )
            self._trees = [each.tree_ for each in forest.fit(features, wanted).estimators_]
        self._fitted_at = time.monotonic()
        self._last_fit_s = self._fitted_at - started_at
        self.fitting_s += self._last_fit_s


def _prior(estimate: Estimate | None, count: int) -> Floats:
    """Returns log times halfway from the roof to the estimate, which overstates the true trends."""
    if estimate is None:
        return np.zeros(count)
    halfway: Floats = np.log(estimate.time_us * estimate.roof_us) / 2
    return halfway


_POINTS = 128
_DRAWS = 2000


def importance(model: Surrogate, encoder: Encoder) -> dict[str, float]:
    """Returns each parameter's share of the change in predicted time when it alone is redrawn."""
    space, generator = encoder.space, random.Random(0)
    draws = (space.random_point(generator) for _ in range(_DRAWS))
    points = encoder.positions_of(list(itertools.islice(filter(space.is_valid, draws), _POINTS)))
    model.await_a_first_fit()
    if not model.is_fitted or len(points) < 2:
        return {}
    variants = np.tile(points, (1 + len(encoder.names), 1, 1))
    for axis in range(len(encoder.names)):
        variants[1 + axis, :, axis] = np.roll(points[:, axis], 1)
    predicted = model.predict(encoder, np.concatenate(variants)).mean(axis=0)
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
        encoder = Encoder(space, target.spec)
        key = target.family, provider, encoder.kind, space.estimate is None
        if key not in self._models:
            self._models[key] = Surrogate(self._seed, in_background=self._in_background)
        model = self._models[key]
        return model, model.targets.setdefault((source, target.id), TargetResults(encoder))
