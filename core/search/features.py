"""Encodes candidates as rows of numbers, with the same columns for every target of a provider."""

import functools
import itertools
import json
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.kernels.space import Estimate, Space
from rocmtune.core.session.records import Params
from rocmtune.core.session.settings import Value

Positions = NDArray[np.int64]
"""Each row is a candidate, and holds each parameter's position among its choices."""
Floats = NDArray[np.float64]

_WAVE_LANES = 64
# Targets often share one space, whose list can have tens of thousands of points.
_last_listed: dict[str, Any] = {}


class Encoder:
    """Converts the candidates of one target's space to positions, and to the model's features."""

    def __init__(self, space: Space, spec: Params) -> None:
        self.space = space
        self.names = list(space.choices)
        self.sizes = np.array([len(values) for values in space.choices.values()])
        self._positions = [{v: i for i, v in enumerate(vs)} for vs in space.choices.values()]
        self._values = [np.array(list(map(_number, vs))) for vs in space.choices.values()]
        self._shape = _sizes_in(spec)
        counts = [n for n, values in space.choices.items() if not isinstance(values[0], str)]
        self._products = _related(sorted(counts))
        self.kind = spec.get("definition"), *sorted(self.names), *self._products, *self._shape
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
        return {n: self.space.choices[n][i] for n, i in zip(self.names, positions, strict=True)}

    def encode(self, positions: Positions) -> tuple[NDArray[np.float32], Estimate | None]:
        """Returns each candidate's features, and the space's estimate of them if it has one."""
        columns = {name: self._values[i][positions[:, i]] for i, name in enumerate(self.names)}
        features: list[Floats] = []
        for name in sorted(columns):
            features += [_logarithm(columns[name]), _is_power_of_two(columns[name])]
        estimate = self.space.estimate(columns) if self.space.estimate else None
        if estimate:
            features += [np.log(quantity) for quantity in estimate.quantities]
        else:
            for first, second in self._products:
                product = columns[first] * columns[second]
                features += [_logarithm(product), (product % _WAVE_LANES == 0).astype(float)]
        features += [np.full(len(positions), np.log1p(size)) for size in self._shape.values()]
        return np.stack(features, axis=1).astype(np.float32), estimate


def _number(value: Value) -> float:
    """Returns a value as a number. A word has the same number in every target."""
    return float(zlib.crc32(value.encode()) % 4096 if isinstance(value, str) else value)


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
