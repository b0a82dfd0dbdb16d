"""Finds the loads in which a server stood still, as it does to compile a kernel in its process.

Such a build starts no compiler that could be seen, and the server logs at most the first. Left in,
one stall in a baseline's launch would count as a gain for whatever it is compared with.
"""

import statistics
from collections.abc import Sequence

from rocmtune.core.session.records import Metrics
from rocmtune.core.session.state import Session

_METRIC = "longest_stall_ms"
_SHORTEST_MS = 250.0
_LEAST_SHARE_OF_A_LOAD = 0.02
_TIMES_THE_USUAL = 3


def unusual_in(session: Session, metrics: Metrics, attempts: Sequence[Metrics]) -> str | None:
    """Describes a load's stall if it moves the figures, and is far beyond the server's long steps.

    Those are known from the session's other loads, or else from the earlier attempts at this one.
    """
    environment, stall_ms = session.run.environment, metrics.get(_METRIC, 0.0)
    # A CPU is never the server's alone.
    if environment is None or environment.kind == "cpu":
        return None
    if stall_ms < max(_SHORTEST_MS, _LEAST_SHARE_OF_A_LOAD * 1000 * metrics.get("duration_s", 0)):
        return None
    results = [r for each in session.launches.values() for r in each.results]
    results += [r for each in session.checks.values() for r in each.results]
    known = [result.metrics for result in results if _METRIC in result.metrics] or attempts
    usual_ms = statistics.median_low(each[_METRIC] for each in known) if known else 0.0
    return f"a stall of {stall_ms / 1000:.1f} s" if stall_ms > _TIMES_THE_USUAL * usual_ms else None
