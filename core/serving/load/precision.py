"""Decides how long a load is timed: how few of its requests will do, and how often they are sent.

Every load begins with a burst and ends with idle streams, and both weigh more in a short one. So a
load that stopped whenever its own figures looked steady would favour some servers. The length is
therefore read from the baseline's load, and is the same for every candidate.
"""

import math
from collections.abc import Sequence

from rocmtune.core.serving.load import metrics
from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.session.records import Metrics
from rocmtune.core.session.server_run import OBJECTIVES, ServerRun

_TOLERANCE = 0.01
_SHORTEST_S = 8.0
"""The sensors need a few seconds, and in a shorter load one stall of the host would count."""
_FEWEST_WAVES = 2
_SHARE_KEPT_IN_A_STEP = 0.75
_MOST_PASSES = 4


def passes_for(duration_s: float) -> int:
    """Returns how often a load is sent. Another pass costs seconds, and another launch minutes."""
    return min(_MOST_PASSES, math.ceil(_SHORTEST_S / duration_s))


def enough_requests(run: ServerRun, streams: float, served: Sequence[Reply], gpus: int) -> Metrics:
    """Returns `enough_requests`, if the load's start has the figures that rank the whole of it.

    The replies are in the order in which they were asked for.
    """
    traffic = run.traffic
    # A backlog, a cache and a conversation all build up over a load, so its start is no sample.
    if traffic.is_open_loop or traffic.file or traffic.turns > 1 or traffic.prefixes > 1:
        return {}
    whole = metrics.summarise(served, gpus, run.limits_ms)
    ranking = [name for name in (*OBJECTIVES, *run.limits_ms) if name in whole]
    found: Metrics = {}
    waves = len(served) // int(streams)
    while (waves := int(waves * _SHARE_KEPT_IN_A_STEP)) >= _FEWEST_WAVES:
        start = metrics.summarise(served[: waves * int(streams)], gpus, run.limits_ms)
        agrees = all(abs(start.get(n, 0) - whole[n]) <= _TOLERANCE * whole[n] for n in ranking)
        if not agrees or start["duration_s"] < _SHORTEST_S:
            break
        found = {"enough_requests": start["requests"]}
    return found
