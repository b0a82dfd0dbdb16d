"""Estimates the chance that a point runs, from the points that ran and those that failed.

A failure is laid to the values that have never run. A point is unlikely to run in the measure that
it has the suspects of one failure, so a group that has failed is split in the trials after it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.kernels.space import Space
from rocmtune.core.search.additive_model import Positions
from rocmtune.core.search.features import Floats

Mask = NDArray[np.bool_]

_RISK_ASSUMED, _VALUES_ASSUMED = 0.02, 15
"""Before any trial, it is as if that share of this many new values had failed."""
_RISK_OF_A_LEAP = 0.5
"""A number has this risk for each number that has never run between it and the baseline's."""
_BLAME_OF_VALUES_THAT_RAN = 0.5


@dataclass(frozen=True)
class Failure:
    """A failure is a point that did not run, and the settings that its error points to, if any."""

    point: Positions
    blamed: Collection[str] = ()


class StartChances:
    """Start chances take the first point that ran as the baseline."""

    def __init__(self, space: Space, ran: Positions, failures: Sequence[Failure]) -> None:
        self._choices, self._ran = list(space.choices.values()), ran
        self._settings = np.arange(len(self._choices))
        self._is_new = np.ones((len(self._choices), max(map(len, self._choices))), bool)
        self._is_new[self._settings, ran] = False

        cases = []
        for failure in failures:
            suspects = self._suspects_of(failure.point)
            blamed = suspects & [name in failure.blamed for name in space.choices]
            cases.append((blamed if blamed.any() else suspects, failure.point, not blamed.any()))
        self._shares: list[Floats] = []
        mysteries = 0
        for suspects, point, is_a_mystery in sorted(cases, key=lambda each: int(each[0].sum())):
            # A failure that another explains says nothing about its other values.
            if suspects.any() and self._blameless(point[None])[0] > 0:
                self._shares.append(self._shares_of(suspects, point))
                mysteries += is_a_mystery

        tried = (~self._is_new).sum() - len(self._choices) + mysteries
        risk = (_RISK_ASSUMED * _VALUES_ASSUMED + mysteries) / (_VALUES_ASSUMED + tried)
        self._chances = np.where(self._is_new, 1 - risk, 1.0)
        for setting, value in np.argwhere(self._is_new):
            self._chances[setting, self._new_numbers_beyond(setting, value)] *= 1 - _RISK_OF_A_LEAP

    def of(self, points: Positions) -> Floats:
        chances = self._chances[self._settings, points].prod(axis=1)
        return np.asarray(chances * self._blameless(points))

    def _blameless(self, points: Positions) -> Floats:
        """Returns the chance that each point has the culprit of no failure."""
        chances = np.ones(len(points))
        for shares in self._shares:
            chances *= 1 - shares[self._settings, points].sum(axis=1).round(6)
        return chances

    def _suspects_of(self, point: Positions) -> Mask:
        if (is_new := self._is_new[self._settings, point]).any():
            return np.asarray(is_new)
        # Each value has run, so it failed for the way in which they were put together.
        differences = self._ran != point
        return np.asarray(differences[differences.sum(axis=1).argmin()])

    def _shares_of(self, suspects: Mask, point: Positions) -> Floats:
        """Returns the share of a failure's blame that each value of each setting would bring."""
        shares = np.zeros(self._is_new.shape)
        for setting in map(int, np.flatnonzero(suspects)):
            values = [point[setting], *self._new_numbers_beyond(setting, point[setting])]
            shares[setting, values] = 1 / suspects.sum()
        is_new = self._is_new[self._settings, point].any()
        return shares if is_new else _BLAME_OF_VALUES_THAT_RAN * shares

    def _new_numbers_beyond(self, setting: int, at: int) -> list[int]:
        """Returns the numbers that have never run, and go further from the baseline's than this."""
        start = self._ran[0, setting]
        numbers = [i for i, v in enumerate(self._choices[setting]) if not isinstance(v, str)]
        if at not in numbers or start not in numbers:
            return []
        return [i for i in numbers if (i - at) * (at - start) > 0 and self._is_new[setting, i]]
