"""This module interpolates measured times, with radial basis functions over log sizes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.interpolate import RBFInterpolator

from rocmtune.core.estimate.operations import Op

Sizes = tuple[int, ...]

# In doublings of the sizes.
_NEAR = 1.0
_WIDEST_GAP = 3.0
_NEIGHBOURS = 48


class Surface:
    """A surface holds one stack's measured times of one kind of op.

    `is_served` says whether the server that is estimated runs these very kernels.
    """

    def __init__(self, times_us: Mapping[Op, float], stack: str, *, is_served: bool) -> None:
        self.stack, self.is_served = stack, is_served
        self.times_us = {op.sizes: time_us for op, time_us in times_us.items()}
        self._ops = list(times_us)
        self._points = np.log2([op.sizes for op in self._ops])
        self._logs = np.log(list(times_us.values()))
        self._lines: dict[tuple[int, Sizes], list[int]] = defaultdict(list)
        for row, op in enumerate(self._ops):
            for axis in range(len(op.sizes)):
                self._lines[_line_through(op.sizes, axis)].append(row)
        self._fits: dict[object, Callable[[Any], Any]] = {}
        self.nearest = functools.cache(self._nearest)
        self.interpolated_us = functools.cache(self._interpolated_us)

    def _nearest(self, sizes: Sizes) -> tuple[Op, float]:
        distances = np.linalg.norm(self._points - np.log2(sizes), axis=1)
        return self._ops[int(distances.argmin())], float(distances.min())

    def _interpolated_us(self, sizes: Sizes) -> float | None:
        """Returns the time at these sizes, or None unless measurements lie closely around them."""
        point = np.log2(sizes)
        # Shapes that differ in one size mostly share a kernel, and say more than any others.
        for axis in range(len(sizes)):
            line = _line_through(sizes, axis)
            if rows := self._lines.get(line):
                steps = self._points[rows, axis] - point[axis]
                below, above = steps[steps < 0], steps[steps > 0]
                if below.size and above.size and above.min() - below.max() <= _WIDEST_GAP:
                    return self._value(line, rows, point)
        distances = np.linalg.norm(self._points - point, axis=1)
        rows = sorted(distances.argsort()[:_NEIGHBOURS].tolist())
        around = self._points[rows]
        is_inside = (around.min(axis=0) <= point).all() and (point <= around.max(axis=0)).all()
        return (
            self._value(tuple(rows), rows, point)
            if is_inside and distances.min() <= _NEAR
            else None
        )

    def _value(self, key: object, rows: list[int], point: Any) -> float:
        if key not in self._fits:
            # A linear kernel cannot overshoot where a library switches kernels.
            self._fits[key] = RBFInterpolator(self._points[rows], self._logs[rows], kernel="linear")
        return float(np.exp(self._fits[key](point[None])[0]))


def _line_through(sizes: Sizes, axis: int) -> tuple[int, Sizes]:
    return axis, sizes[:axis] + sizes[axis + 1 :]
