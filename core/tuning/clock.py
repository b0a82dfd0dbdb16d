"""The session's clock, which stands still while it is paused."""

import time

from rocmtune.core.session.state import Session


class Clock:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._read_at = time.monotonic()

    def tick(self) -> float:
        """Adds the time since the last tick, and returns it."""
        before, self._read_at = self._read_at, time.monotonic()
        passed_s = 0.0 if self._session.run.paused else self._read_at - before
        self._session.run.elapsed_s += passed_s
        return passed_s
