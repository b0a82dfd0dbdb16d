"""Moves through a recording at a chosen speed, with pause and step."""

import time
from collections.abc import Callable

from rocmtune.core.playback.recording import Recording

SPEEDS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
_USUAL_LENGTH_S = 60


class Player:
    """A player keeps the place in a recording. `now` is its clock, which a test can replace.

    It begins at the lowest speed that plays the whole within a minute, and never below real time.
    """

    def __init__(self, recording: Recording, now: Callable[[], float] = time.monotonic) -> None:
        self.timeline, self._now = recording.timeline, now
        least = max(1, self.timeline.length_s / _USUAL_LENGTH_S)
        self.speed: float = next((each for each in SPEEDS if each >= least), SPEEDS[-1])
        self.is_paused = False
        self.time_of_day = self.timeline.start
        self._read_at: float | None = None

    @property
    def position_s(self) -> float:
        return self.timeline.position_s(self.time_of_day)

    @property
    def has_ended(self) -> bool:
        return self.time_of_day >= self.timeline.end

    def advance(self) -> None:
        """Moves on by the time since the last call, unless the player is paused."""
        before, self._read_at = self._read_at, self._now()
        if before is not None and not self.is_paused:
            passed_s = (self._read_at - before) * self.speed
            later = self.timeline.time_at(self.position_s + passed_s)
            self.time_of_day = max(self.time_of_day, later)

    def toggle(self) -> None:
        """Pauses at what was last shown, or plays on. From the end, it plays again."""
        self._read_at = self._now()
        if self.has_ended:
            self.restart()
        else:
            self.is_paused = not self.is_paused

    def restart(self) -> None:
        self.time_of_day, self.is_paused, self._read_at = self.timeline.start, False, self._now()

    def step(self, recording: Recording, direction: int) -> None:
        """Pauses at the next or previous change of this recording, which may be an inner one."""
        self.is_paused = True
        found = recording.step_from(self.time_of_day, direction)
        self.time_of_day = (max if direction > 0 else min)(found, self.time_of_day)

    def change_speed(self, steps: int) -> None:
        self.advance()
        self.speed = SPEEDS[min(max(SPEEDS.index(self.speed) + steps, 0), len(SPEEDS) - 1)]
