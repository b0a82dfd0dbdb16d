"""Provides the Gaussian process that the kernel search uses as its model.

Its doubt grows with the distance from what was tried. A forest's does not, since its trees agree
about a region that none of them has seen, and so a search by forest stays in the first good basin.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.search.features import Floats, Rows

Singles = NDArray[np.float32]

# These are the medians of the prior, for scores with a variance of one: the variance that all
# targets share, a target's own, that of its level, that of the trend's slope, and the noise.
_VARIANCES = (1.0, 0.1, 0.3, 0.3, 0.01)
# Before a fit, this weight is shared equally, and a parameter's single values count for little.
_TOTAL_WEIGHT = 6.0
_VALUE_WEIGHT = 0.1
_WEIGHT_SPREAD = 1.5
# The scores stretch the fast end of the times, so they rise faster than the log of an estimate.
_SLOPE = 2.0
# Weights that were fitted to few results make the model too sure of itself.
_DOUBT = 1.6
_LEAST_NOISE = 1e-3
_FIT_STEPS = 12
_FIRST_STEP = 0.4


@dataclass(frozen=True)
class Observations:
    """The first rows have scores, of which lower is better. The others are still being tried."""

    rows: Rows
    owners: NDArray[np.int64]
    """Each row has its target's number. The target that is asked about has the number zero."""
    scores: Floats
    low: Floats
    high: Floats
    """Every feature lies about between its `low` and its `high`."""


class _Embedding:
    """Places candidates so that those which are near each other should take similar times.

    Besides its features, a candidate has a column for each value of a parameter. With these, one
    value can be fast or slow by itself, as happens with alignment and with bank conflicts.
    """

    def __init__(self, seen: Observations) -> None:
        spans = seen.high - seen.low
        self._varied = np.flatnonzero(spans > 1e-6)
        self._middle = ((seen.high + seen.low) / 2)[self._varied].astype(np.float32)
        self._spans = spans[self._varied].astype(np.float32)
        values = [np.unique(column) for column in seen.rows.values.T]
        self._values = np.concatenate(values)
        self._parameters = np.repeat(np.arange(len(values)), list(map(len, values)))
        self._members = np.equal.outer(self._parameters, np.arange(len(values))).astype(np.float32)
        self.count = len(spans) + len(values)
        self.groups = np.concatenate(
            [self._varied, len(spans) + self._parameters, np.arange(len(spans), self.count)]
        )
        """Each column has the number of its weight. The values of one parameter share theirs."""
        self.usual = _TOTAL_WEIGHT / (len(self._varied) + len(values))
        self._value_weight = np.float32(math.sqrt(_VALUE_WEIGHT))

    def __call__(self, rows: Rows) -> Singles:
        scaled = (rows.features[:, self._varied] - self._middle) / self._spans
        is_value = (rows.values[:, self._parameters] == self._values).astype(np.float32)
        is_unseen = 1 - is_value @ self._members
        return np.concatenate(
            [scaled, self._value_weight * is_value, self._value_weight * is_unseen], axis=1
        )


class Posterior:
    """Holds what the observations say about the candidates of one target."""

    def __init__(self, seen: Observations, fitted: Floats | None) -> None:
        """`fitted` is a result of `fit`. Without one, the prior's medians serve."""
        self._embed = embed = _Embedding(seen)
        factors = np.ones(embed.count + len(_VARIANCES)) if fitted is None else np.exp(fitted)
        self._scales = np.sqrt(embed.usual * factors[embed.groups]).astype(np.float32)
        self._variances = (factors[embed.count :] * _VARIANCES).tolist()
        count = len(seen.scores)
        self._centre = float(seen.rows.trend[:count].mean()) if count else 0.0
        self._points, self._trend = self._place(seen.rows)
        self._is_own = (seen.owners == 0).astype(np.float32)[:, None]

        exact = self._points.astype(float)
        likeness, _ = _matern(exact, exact)
        is_same = np.equal.outer(seen.owners, seen.owners)
        whitener = _whitener(_covariance(self._variances, likeness, is_same, self._trend))
        known = whitener[:count, :count]
        self._pulls = (known @ (seen.scores - _SLOPE * self._trend[:count]) @ known).astype(
            np.float32
        )
        self._whitener = whitener.astype(np.float32)
        smoothed = seen.scores - (self._variances[-1] + _LEAST_NOISE) * self._pulls
        self._best: float | None = min(smoothed[seen.owners[:count] == 0].tolist(), default=None)

    def predict(self, rows: Rows) -> tuple[Floats, Floats]:
        """Returns the mean and the standard deviation of each candidate's score."""
        points, trend = self._place(rows)
        between = self._between(points, trend)
        mean = self._pulls @ between[: len(self._pulls)] + _SLOPE * trend
        explained = self._whitener @ between
        variance = self._prior_variance(trend) - np.einsum("ij,ij->j", explained, explained)
        return mean.astype(float), np.sqrt(variance.clip(min=1e-6), dtype=float)

    def expected_gain(self, rows: Rows) -> Floats:
        """Returns by how much each candidate is expected to improve on the target's best score."""
        if not len(rows.trend):
            return np.zeros(0)
        mean, deviation = self.predict(rows)
        if self._best is None:
            self._best = float(mean.min())
        return expected_improvement(self._best - mean, _DOUBT * deviation)

    def expect(self, row: Rows) -> None:
        """Notes that a candidate is being tried, which leaves less to learn from its like."""
        point, trend = self._place(row)
        explained = self._whitener @ self._between(point, trend)[:, 0]
        left = max(float(self._prior_variance(trend)[0] - explained @ explained), 0.0)
        whitener = np.zeros((len(explained) + 1,) * 2, np.float32)
        whitener[:-1, :-1] = self._whitener
        whitener[-1] = np.append(-explained @ self._whitener, 1)
        whitener[-1] /= math.sqrt(left + self._variances[-1] + _LEAST_NOISE)
        self._whitener = whitener
        self._points = np.concatenate([self._points, point])
        self._trend = np.concatenate([self._trend, trend])
        self._is_own = np.concatenate([self._is_own, np.ones((1, 1), np.float32)])

    def _place(self, rows: Rows) -> tuple[Singles, Singles]:
        return self._embed(rows) * self._scales, (rows.trend - self._centre).astype(np.float32)

    def _between(self, points: Singles, trend: Singles) -> Singles:
        shared, own, level, slope, _ = self._variances
        between: Singles = _matern(self._points, points)[0]
        between *= shared + own * self._is_own
        between += 1 + level * self._is_own
        if self._trend.any():
            between += np.outer(slope * self._trend, trend)
        return between

    def _prior_variance(self, trend: Singles) -> Singles:
        shared, own, level, slope, _ = self._variances
        variance: Singles = shared + own + 1 + level + slope * trend**2
        return variance


def expected_improvement(means: Floats, deviations: Floats) -> Floats:
    """Returns the mean of each normally distributed gain, where a loss counts as zero."""
    from scipy.special import ndtr

    z = means / deviations
    gains: Floats = deviations * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
    return gains


def fit(seen: Observations) -> Floats:
    """Returns the likeliest weights and variances, as the logs of their ratios to the prior's.

    It takes a few steps by the sign of the gradient (Rprop), which needs no line search.
    """
    embed, count = _Embedding(seen), len(seen.scores)
    rows, owners = seen.rows[:count], seen.owners[:count]
    columns, trend = embed(rows).astype(float), rows.trend - rows.trend.mean()
    is_same, gaps = np.equal.outer(owners, owners), seen.scores - _SLOPE * trend
    spreads = np.append(np.full(embed.count, _WEIGHT_SPREAD), np.ones(len(_VARIANCES)))
    logs, signs = np.zeros(len(spreads)), np.zeros(len(spreads))
    steps = np.full(len(spreads), _FIRST_STEP)
    for _ in range(_FIT_STEPS):
        points = columns * np.sqrt(embed.usual * np.exp(logs[embed.groups]))
        variances = np.exp(logs[embed.count :]) * _VARIANCES
        likeness, decay = _matern(points, points)
        whitener = _whitener(_covariance(variances.tolist(), likeness, is_same, trend))
        inverse = whitener.T @ whitener
        pulls = inverse @ gaps
        # This is the gradient of the log likelihood with respect to the covariance.
        wish = (np.outer(pulls, pulls) - inverse) / 2
        own_wish = wish * is_same
        stretch = 3 * decay * (variances[0] * wish + variances[1] * own_wish)
        by_column = ((stretch @ points) * points).sum(axis=0) - stretch.sum(axis=1) @ points**2
        by_variance = variances * [
            np.vdot(wish, likeness),
            np.vdot(own_wish, likeness),
            own_wish.sum(),
            trend @ wish @ trend,
            np.trace(wish),
        ]
        gradient = np.append(np.bincount(embed.groups, by_column, embed.count), by_variance)
        last, signs = signs, np.sign((gradient - logs / spreads**2).round(6))
        steps *= np.select([signs * last > 0, signs * last < 0], [1.2, 0.5], 1.0)
        logs += signs * steps
    return logs


def _matern(first: NDArray[Any], second: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the Matérn 3/2 correlation of each pair of points, and its exponential factor."""
    # These arrays are the largest of a proposal, so they are changed in place.
    distances = (-6 * first) @ second.T
    distances += 3 * np.square(first).sum(axis=1)[:, None]
    distances += 3 * np.square(second).sum(axis=1)
    np.sqrt(np.abs(distances, out=distances), out=distances)
    decay = np.negative(distances)
    np.exp(decay, out=decay)
    distances += 1
    distances *= decay
    return distances, decay


def _covariance(
    variances: list[float], likeness: Floats, is_same: NDArray[np.bool_], trend: NDArray[Any]
) -> Floats:
    shared, own, level, slope, noise = variances
    found: Floats = 1 + shared * likeness + is_same * (own * likeness + level)
    found += slope * np.outer(trend.astype(float), trend)
    found[np.diag_indices_from(found)] += noise + _LEAST_NOISE
    return found


def _whitener(covariance: Floats) -> Floats:
    """Returns the inverse of the covariance's Cholesky factor."""
    from scipy.linalg import lapack

    if not covariance.size:
        return covariance
    inverse: Floats = lapack.dtrtri(np.linalg.cholesky(covariance), lower=True)[0]
    return inverse


class _OneThread:
    """Keeps linear algebra on the calling thread for as long as any thread is inside.

    These matrices are small, and a pool's threads would wait for cores that the compilers hold.
    """

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0
        self._limit: Any = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._inside:
                self._limit = load_libraries().limit(limits=1, user_api="blas")
            self._inside += 1
        try:
            yield
        finally:
            with self._lock:
                self._inside -= 1
                if not self._inside:
                    self._limit.restore_original_limits()


one_thread = _OneThread()


@functools.cache
def load_libraries() -> Any:
    """Imports the linear algebra, and returns the controller of its threads."""
    import scipy.linalg
    import scipy.special  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
