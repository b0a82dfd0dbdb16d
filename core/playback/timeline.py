"""Tells when each write to a store was made, and how long the session had run by then."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence

Moment = tuple[float, float]
"""A time of day and a revision. The revision orders the writes that are dated alike."""

BEFORE_THE_START: Moment = (-math.inf, 0)

_SHORTEST_BREAK_S = 30.0


class Timeline:
    """A timeline dates every revision from the records that carry a time, such as events.

    A revision with no such record gets the time of the next that has one, so it is never early.
    """

    def __init__(self, stamps: Iterable[tuple[int, float]], elapsed_s: float) -> None:
        """Takes at least one pair of a revision and a time, and the session's own elapsed time."""
        latest = dict(sorted(stamps))
        self._revisions = list(latest)
        # A record that is written again keeps its first time, and a clock can be set back.
        self._times = list(itertools.accumulate(latest.values(), max))
        self._positions_s = [0.0, *itertools.accumulate(_without_breaks(self._times, elapsed_s))]
        self.start, self.end = self._times[0], self._times[-1]
        self.length_s = self._positions_s[-1]

    def moment_of(self, revision: int) -> Moment:
        index = min(bisect.bisect_left(self._revisions, revision), len(self._times) - 1)
        return self._times[index], revision

    def moment_at(self, time_of_day: float) -> Moment:
        """Returns the moment of something that happened between two writes."""
        return time_of_day, self.revision_at(time_of_day) + 0.5

    def revision_at(self, time_of_day: float) -> int:
        """Returns the last revision that is known to have been written by that time."""
        count = bisect.bisect_right(self._times, time_of_day)
        return self._revisions[count - 1] if count else 0

    def position_s(self, time_of_day: float) -> float:
        """Returns the length of the recording up to that time, without its breaks."""
        return _interpolated(time_of_day, self._times, self._positions_s)

    def time_at(self, position_s: float) -> float:
        return _interpolated(position_s, self._positions_s, self._times)


def _without_breaks(times: Sequence[float], elapsed_s: float) -> list[float]:
    """Returns the gaps between the times, with 0 for each in which the session was stopped.

    Those are the longest silences that the session's own clock does not account for.
    """
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(times)]
    unaccounted_s = sum(gaps_s) - elapsed_s
    long_ones = [index for index, gap_s in enumerate(gaps_s) if gap_s >= _SHORTEST_BREAK_S]
    for index in sorted(long_ones, key=gaps_s.__getitem__, reverse=True):
        if unaccounted_s > gaps_s[index] / 2:
            unaccounted_s -= gaps_s[index]
            gaps_s[index] = 0.0
    return gaps_s


def _interpolated(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    after = bisect.bisect_right(xs, x)
    if after in (0, len(xs)):
        return ys[-1] if after else ys[0]
    share = (x - xs[after - 1]) / (xs[after] - xs[after - 1])
    return ys[after - 1] + share * (ys[after] - ys[after - 1])
