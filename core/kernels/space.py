"""A provider's candidates for one target: a grid of named choices, less what cannot run."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rocmtune.core.session.records import Params, Value, canonical


@dataclass(frozen=True)
class Space:
    choices: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    """Numbers are listed in ascending order, so that neighbours in the list are alike."""
    is_valid: Callable[[Params], bool] = lambda params: True
    starting_points: Sequence[Params] = ()
    """Good guesses, which a guided search tries first. Invalid ones are passed over."""
    listed: Sequence[Params] | None = None

    @classmethod
    def of_list(cls, points: Sequence[Params]) -> "Space":
        """Points with the same names, which a guided search takes in this order."""
        choices = {name: sorted({point[name] for point in points}) for name in points[0]}
        known = set(map(canonical, points))
        return cls(choices, lambda params: canonical(params) in known, points, points)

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
        """A point of the grid, which may not be valid."""
        return {name: generator.choice(values) for name, values in self.choices.items()}

    def neighbours(self, params: Params) -> list[Params]:
        """The grid points one step away, valid or not."""
        found = []
        for name, values in self.choices.items():
            position = values.index(params[name])
            for index, value in enumerate(values):
                if index != position and (isinstance(value, str) or abs(index - position) == 1):
                    found.append({**params, name: value})
        return found
