"""What a server is asked in a check of its answers, at which batch sizes, and for how long."""

import math
from collections.abc import Iterable, Mapping

from rocmtune.core.session.server_run import Traffic

OPENINGS = (
    "The river that flows through Paris is",
    "def fibonacci(n):\n    if n < 2:",
    "Water freezes at a temperature of",
    "1, 2, 4, 8, 16, 32,",
    "Dear customer, we are sorry that your",
    "The three primary colours are",
    "SELECT name FROM employees WHERE",
    "To make bread, first mix the",
    "Monday, Tuesday, Wednesday,",
    "Der Hund läuft schnell durch den",
    "The largest planet in the solar system is",
    '{"name": "Ada", "age":',
    "Plants turn sunlight into energy through",
    "Twelve plus thirty equals",
    "Once upon a time, in a small",
    "for (int i = 0; i <",
    "The opposite of cold is",
    "La capital de España es",
    "A triangle has three sides, and a square",
    "Question: Why is the sky blue? Answer:",
    "The patient was admitted to the",
    "import numpy as",
    "Interest rates rose because the",
    "She opened the door and saw",
)
# Text alone shows far less than log-probabilities do, so a server that has none is asked each
# opening after each of these.
LEAD_INS = ("", "Complete this sentence.\n", "An example from a textbook:\n")
TOKENS = 12
_MOST_STREAMS = 256
_MOST_STREAMS_FOR_A_RATE = 32


def batch_sizes(traffic: Traffic, loads: Iterable[float]) -> list[int]:
    """Two at least, since their difference is the baseline's own variation."""
    most = _MOST_STREAMS_FOR_A_RATE if traffic.is_open_loop else _MOST_STREAMS
    sizes = {min(math.ceil(load), most) for load in loads}
    return sorted(sizes if len(sizes) > 1 else sizes | {max(sizes) // 2 or 2})


def expected_s(traffic: Traffic, load: float, metrics: Mapping[str, float]) -> float:
    """For a server that has these latencies at that load."""
    reply_ms = metrics.get("ttft_mean_ms", 0) + (TOKENS - 1) * metrics.get("tpot_mean_ms", 0)
    waves = sum(math.ceil(len(OPENINGS) / size) for size in batch_sizes(traffic, [load]))
    return waves * reply_ms / 1000
