"""This module chooses the ticks of a plot's axes, and their labels."""

import math
from collections.abc import Callable

TicksIn = Callable[[float, float, int], list[float]]
"""This is given an axis's two ends and the most ticks that have room, and returns the ticks."""


def round_ticks(low: float, high: float, most: int) -> list[float]:
    rough = (high - low) / most
    decade = 10 ** math.floor(math.log10(rough))
    step = next(decade * n for n in (1, 2, 5, 10) if decade * n >= rough)
    return [step * n for n in range(math.ceil(max(low, 0) / step), math.floor(high / step) + 1)]


def log_ticks(low: float, high: float, most: int) -> list[float]:
    """Returns the ticks of a logarithmic axis. The plot has none, so it is given logarithms."""
    if high - low < 1:
        return [math.log10(each) for each in round_ticks(10**low, 10**high, most) if each]
    decades = range(math.floor(low), math.floor(high) + 1)
    for multiples in ((1, 2, 5), (1, 3), (1,)):
        every = (decade + math.log10(n) for decade in decades for n in multiples)
        if len(ticks := [each for each in every if low <= each <= high]) <= most:
            break
    return ticks[:: math.ceil(len(ticks) / most)]


def short_text(value: float) -> str:
    for size, prefix in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return f"{value / (1e3 if prefix == 'k' else size):.4g}{prefix}"
    return f"{value:.4g}" if abs(value) >= 0.001 or not value else f"{value:.0e}"


def power_text(exponent: float) -> str:
    return short_text(10**exponent)
