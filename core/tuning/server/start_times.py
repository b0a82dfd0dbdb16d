"""Finds how long a server takes to start, for a plan that is made before any launch."""

import contextlib
import statistics
from dataclasses import dataclass

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import duration_text
from rocmtune.core.session import places, points, store
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.tuning.server.budget import typical_start_s

_SESSIONS_SEARCHED = 20


@dataclass(frozen=True)
class StartTime:
    """This is the time from a launch to its first token, and how that is known."""

    start_s: float
    basis: str

    @property
    def text(self) -> str:
        return f"{duration_text(self.start_s)}, {self.basis}"


def expected(run: ServerRun, given_s: float | None) -> StartTime:
    """Returns the operator's figure, or else a recent session's, or else a guess."""
    if given_s is not None:
        return StartTime(given_s, "as given")
    guess = StartTime(typical_start_s(run), "a guess; --start-time gives the real one")
    return _measured(run) or guess


def _measured(run: ServerRun) -> StartTime | None:
    """Prefers the latest session of the same command to the latest of the same model."""
    like = None
    for folder in places.recent_sessions()[:_SESSIONS_SEARCHED]:
        # A session that cannot be read has nothing to do with this plan.
        with contextlib.suppress(RocmtuneError):
            if (stored := store.launches_of(folder)) is None:
                continue
            target, launches = stored
            other = points.server_of(target)
            is_same = other.command == run.command
            is_like = bool(run.model) and (other.framework, other.model) == (
                run.framework,
                run.model,
            )
            starts_s = [each.start_s for each in launches if each.start_s]
            if starts_s and (is_same or is_like):
                # The first launch also downloads and compiles.
                found = StartTime(statistics.median_low(starts_s), f"as measured in {folder}")
                if is_same:
                    return found
                like = like or found
    return like
