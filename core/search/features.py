"""Encodes candidates as rows of numbers, with the same columns for every target of a provider."""

import functools
import itertools
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.kernels.space import Space
from rocmtune.core.session.records import Params
from rocmtune.core.session.settings import Value

Positions = NDArray[np.int64]
"""Each row is a candidate, and holds each parameter's position among its choices."""
Floats = NDArray[np.float64]

_WAVE_LANES = 64
_POINTS_FOR_THE_EXTENT = 256
# Targets often share one space, whose list can have tens of thousands of points.
_last_listed: dict[str, Any] = {}


@dataclass(frozen=True)
class Rows:
    """Holds candidates as the model sees them, one in each row."""

    features: NDArray[np.float32]
    values: Floats
    """These are the parameters themselves, which the model only compares for equality."""
    trend: Floats
    """This is the log of the estimated time over the roof, or zero if there is no estimate."""

    def __getitem__(self, index: slice | NDArray[np.int64]) -> "Rows":
        return Rows(self.features[index], self.values[index], self.trend[index])

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        return Rows(
            np.concatenate([part.features for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.trend for part in parts]),
        )


class Encoder:
    """Converts the candidates of one target's space to positions, and to the model's features."""

    def __init__(self, space: Space, spec: Params, seed: int) -> None:
        self.space, self._seed = space, seed
        self.names = list(space.choices)
        self.sizes = np.array([len(values) for values in space.choices.values()])
        self._positions = [{v: i for i, v in enumerate(vs)} for vs in space.choices.values()]
        self._values = [np.array(list(map(_number, vs))) for vs in space.choices.values()]
        self._shape = _sizes_in(spec)
        counts = [n for n, values in space.choices.items() if not isinstance(values[0], str)]
        self._counts = sorted(counts)
        self._products = _related(self._counts)
        self.shape = np.log1p(list(self._shape.values()))
        self.kind = spec.get("definition"), *sorted(self.names), *self._counts, *self._shape
        """Targets of one provider share a model if this is the same."""

    @functools.cached_property
    def listed(self) -> Positions | None:
        points = self.space.listed
        if points is None:
            return None
        if _last_listed.get("space") is not self.space:
            _last_listed.update(space=self.space, positions=self.positions_of(points))
        found: Positions = _last_listed["positions"]
        return found

    def positions_of(self, points: Sequence[Params]) -> Positions:
        """Returns the points' positions, leaving out those that are off this space's grid."""
        pairs = list(zip(self.names, self._positions, strict=True))
        rows = [[known.get(point.get(name, ""), -1) for name, known in pairs] for point in points]
        found = np.array(rows, dtype=np.int64).reshape(len(rows), len(self.names))
        on_the_grid: Positions = found[(found >= 0).all(axis=1)]
        return on_the_grid

    def params_at(self, positions: Positions) -> Params:
        pairs = zip(self.space.choices.items(), positions.tolist(), strict=True)
        return {name: values[index] for (name, values), index in pairs}

    def anywhere(self, count: int, random: np.random.Generator) -> Positions:
        """Returns random points of the list, or else of the grid, where they may not be valid."""
        if self.listed is None:
            return random.integers(self.sizes, size=(count, len(self.sizes)))
        size = len(self.listed)
        return self.listed[random.choice(size, min(count, size), replace=False)]

    @functools.cached_property
    def extent(self) -> Floats:
        """Returns two rows, with about the least and the greatest value of each feature."""
        random = np.random.default_rng(self._seed % 2**32)
        sample = self.encode(self.anywhere(_POINTS_FOR_THE_EXTENT, random))
        return np.array([sample.features.min(axis=0), sample.features.max(axis=0)], dtype=float)

    @functools.cached_property
    def roof_us(self) -> float | None:
        first = {name: values[:1] for name, values in zip(self.names, self._values, strict=True)}
        return self.space.estimate(first).roof_us if self.space.estimate else None

    def encode(self, positions: Positions) -> Rows:
        columns = {name: self._values[i][positions[:, i]] for i, name in enumerate(self.names)}
        values = _table([columns[name] for name in sorted(columns)], len(positions))
        counts = _table([columns[name] for name in self._counts], len(positions))
        features = [_logarithm(counts), _is_power_of_two(counts)]
        if self.space.estimate:
            estimate = self.space.estimate(columns)
            features.append(np.log(_table(estimate.quantities, len(positions))))
            trend = np.log(estimate.time_us / estimate.roof_us)
        else:
            products = _table([columns[a] * columns[b] for a, b in self._products], len(positions))
            features += [_logarithm(products), (products % _WAVE_LANES == 0).astype(float)]
            trend = np.zeros(len(positions))
        features.append(np.broadcast_to(self.shape, (len(positions), len(self.shape))))
        return Rows(np.concatenate(features, axis=1, dtype=np.float32), values, trend)


def _table(columns: Sequence[Floats], count: int) -> Floats:
    return np.array(columns, dtype=float).reshape(len(columns), count).T


def _number(value: Value) -> float:
    """Returns a value as a number. A word has the same number in every target."""
    return float(zlib.crc32(value.encode()) if isinstance(value, str) else value)


def _logarithm(values: Floats) -> Floats:
    scaled: Floats = np.sign(values) * np.log1p(np.abs(values))
    return scaled


def _is_power_of_two(values: Floats) -> Floats:
    flags: Floats = (np.frexp(values)[0] == 0.5).astype(float)
    return flags


def _related(names: Sequence[str]) -> list[tuple[str, str]]:
    """Returns the pairs of parameters whose product means something, as their names suggest.

    Sizes along two axes multiply to an area, and two along one axis to its extent. So `block_x`
    goes with `block_y` and with `tile_x`.
    """

    def parts(name: str) -> tuple[str, str]:
        found = re.fullmatch(r"(.+)_([a-z])|([a-z])(block)", name.lower())
        return (found[1] or found[4], found[2] or found[3]) if found else (name, name)

    pairs = itertools.combinations(names, 2)
    return [(a, b) for a, b in pairs if set(parts(a)) & set(parts(b))]


def _sizes_in(spec: Params) -> dict[str, float]:
    shape = {**spec, **json.loads(str(spec.get("shape", "{}")))}
    shown = sorted(name for name in shape if not name.startswith("_"))
    numbers = {name: abs(float(shape[name])) for name in shown if not isinstance(shape[name], str)}
    return numbers | {name: _number(shape[name]) for name in ("dtype", "kernel") if name in shape}
