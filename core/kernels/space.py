"""A space holds a provider's candidates for one target."""

from __future__ import annotations

import itertools
import operator
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rocmtune.core.session.records import Params
from rocmtune.core.session.settings import Value

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Columns = Mapping[str, NDArray[np.float64]]
    """Columns hold many candidates at once, as an array of values for each parameter."""


@dataclass(frozen=True)
class Estimate:
    """An estimate gives rough times for many candidates, from arithmetic alone."""

    time_us: NDArray[np.float64]
    roof_us: float
    quantities: Sequence[NDArray[np.float64]]
    """The search learns from these. Each is positive, and means the same whatever the shape."""


@dataclass(frozen=True)
class Space:
    """A space is a grid of named choices, less the points that cannot run."""

    choices: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    """Numbers are listed in ascending order, so that neighbours in the list are alike."""
    is_valid: Callable[[Params], bool] = lambda params: True
    starting_points: Sequence[Params] = ()
    """A guided search tries these good guesses first, and passes over the invalid ones."""
    listed: Sequence[Params] | None = None
    """If it is given, this list holds every valid point."""

    is_ranked: bool = False
    """The list is in the order of earlier timings, which a guided search follows."""
    estimate: Callable[[Columns], Estimate] | None = None
    binary_of: Callable[[Params], Hashable] | None = None
    """This returns a key that is equal for candidates, of any target, that share compiled code."""
    importance: Mapping[str, float] = field(default_factory=dict)
    """Before any result, changing each parameter is expected to gain this share, if it is known."""

    @classmethod
    def of_list(cls, points: Sequence[Params], *, is_ranked: bool = True) -> Space:
        """Returns the space of exactly these points, which must all have the same names."""
        choices = {
            name: sorted(
                {point[name] for point in points}, key=lambda v: (not isinstance(v, str), v)
            )
            for name in points[0]
        }
        values_of = operator.itemgetter(*choices)
        known = set(map(values_of, points))
        guesses = points if is_ranked else ()
        return cls(choices, lambda params: values_of(params) in known, guesses, points, is_ranked)

    def __contains__(self, params: Params) -> bool:
        return (
            params.keys() == self.choices.keys()
            and all(value in self.choices[name] for name, value in params.items())
            and self.is_valid(params)
        )

    def __iter__(self) -> Iterator[Params]:
        if self.listed is not None:
            return iter(self.listed)
        points = itertools.product(*self.choices.values())
        return filter(self.is_valid, (dict(zip(self.choices, p, strict=True)) for p in points))

    def random_point(self, generator: random.Random) -> Params:
        """Returns a point of the grid, which may not be valid."""
        if self.listed:
            return generator.choice(self.listed)
        return {name: generator.choice(values) for name, values in self.choices.items()}

    def neighbours(self, params: Params) -> list[Params]:
        """Returns the grid points one step away, valid or not."""
        found = []
        for name, values in self.choices.items():
            position = values.index(params[name])
            for index, value in enumerate(values):
                if index != position and (isinstance(value, str) or abs(index - position) == 1):
                    found.append({**params, name: value})
        return found
