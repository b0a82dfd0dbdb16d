"""The session's clock, which stands still while the session is paused."""

import time
from collections.abc import Callable

from rocmtune.core.session.state import Session


class Clock:
    """Adds the time that passes to a session's elapsed time, from which every budget is counted.

    `now` is the source of time, in seconds. A test gives one that it advances itself.
    """

    def __init__(self, session: Session, now: Callable[[], float] = time.monotonic) -> None:
        self._session, self.now = session, now
        self._read_at = now()

    def tick(self) -> float:
        """Adds the seconds since the last tick to the session, and returns them."""
        before, self._read_at = self._read_at, self.now()
        passed_s = 0.0 if self._session.run.paused else self._read_at - before
        self._session.run.elapsed_s += passed_s
        return passed_s
