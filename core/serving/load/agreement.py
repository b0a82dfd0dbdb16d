"""Checks whether a server's answers differ from the baseline's by more than the baseline's own do.

Every server is asked the same fixed prompts. Two replies share a context only up to their first
different token, so they are compared that far.
"""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rocmtune.core.session.records import Answer
from rocmtune.core.session.traffic import Traffic

Passes = Mapping[int, Sequence[Answer]]
"""Passes are one launch's answers, by the number of streams that asked."""

_TIMES_ITS_OWN = 2.0
# Another kernel's rounding decides near ties otherwise, even where the baseline never varies.
_PARTINGS_OF_ROUNDING = 0.08
_DIFFERING_REPLIES_OF_ROUNDING = 0.4
_SIGNIFICANCE = 0.001
# Close to a token each, also in scripts that put no space between words.
_WORD = re.compile(r"[A-Za-z0-9]+|\S")
_SHIFT_OF_A_MISSING_TOKEN = 5.0

FIXED_PROMPTS = (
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
ANSWER_TOKENS = 12
_MOST_STREAMS = 256
_MOST_STREAMS_FOR_A_RATE = 32


@dataclass(frozen=True)
class Finding:
    """A finding says whether answers are harmed, and gives the figures as a sentence."""

    is_harmed: bool
    text: str


@dataclass(frozen=True)
class _Distance:
    shift: float | None
    """This is the mean change of log-probabilities, or None if a side gave none."""
    partings: float
    positions: float
    replies: int

    @property
    def differing_share(self) -> float:
        return self.partings / self.replies

    @property
    def parting_rate(self) -> float:
        return self.partings / self.positions if self.positions else 0.0


def compare(ours: Passes, baselines: Sequence[Passes], tolerance: float) -> Finding:
    """Compares a launch's answers with those of one or more launches of the baseline.

    The worst batch size decides, as a tuned kernel may run at only one.
    """
    passes = [answers for launch in baselines for answers in launch.values()]
    own = [_distance(*pair) for pair in itertools.combinations(passes, 2)]
    found = [_distance(answers, baselines[0][streams]) for streams, answers in ours.items()]
    shifts = [each.shift for each in found if each.shift is not None]
    if len(shifts) == len(found):
        own_shift = max((each.shift or 0.0 for each in own), default=0.0)
        return Finding(
            max(shifts) > max(tolerance, _TIMES_ITS_OWN * own_shift),
            f"log-probabilities move by {max(shifts):.3f}; the baseline's own by {own_shift:.3f}",
        )
    return _compare_texts(found, own, tolerance)


def _compare_texts(
    found: Sequence[_Distance], own: Sequence[_Distance], tolerance: float
) -> Finding:
    """Judges by how many replies differ, or by how soon where the baseline's own often do."""
    from scipy.stats import binom

    own_share = max((each.differing_share for each in own), default=0.0)
    own_rate = max((each.parting_rate for each in own), default=0.0)
    allowed_rate = min(0.9, max(_PARTINGS_OF_ROUNDING, tolerance, _TIMES_ITS_OWN * own_rate))
    # An operator who raises the tolerance past rounding accepts that many replies differ.
    of_rounding = _DIFFERING_REPLIES_OF_ROUNDING * max(1, tolerance / _PARTINGS_OF_ROUNDING)
    allowed_share = min(1, max(of_rounding, 1 - (1 - own_share) ** _TIMES_ITS_OWN))
    chances = [
        binom.sf(round(each.partings) - 1, round(count), allowed)
        for each in found
        for count, allowed in ((each.replies, allowed_share), (each.positions, allowed_rate))
    ]
    worst = max(found, key=lambda each: each.differing_share)
    return Finding(
        bool(min(chances) < _SIGNIFICANCE),
        f"{worst.differing_share:.0%} of {worst.replies} greedy replies differ, and "
        f"{own_share:.0%} of the baseline's own (text alone shows only gross harm)",
    )


def _distance(ours: Sequence[Answer], theirs: Sequence[Answer]) -> _Distance:
    by_prompt = {answer.prompt: answer for answer in reversed(theirs)}
    pairs = [(answer, by_prompt[answer.prompt]) for answer in ours if answer.prompt in by_prompt]
    has_logprobs = all(any(each.likeliest for each in side) for side in (ours, theirs))
    shifts, partings, positions = [], 0, 0
    for mine, reference in pairs:
        is_by_token = bool(mine.likeliest and reference.likeliest)
        sides = [
            e.tokens if is_by_token else _WORD.findall("".join(e.tokens)) for e in (mine, reference)
        ]
        for position, (token, expected) in enumerate(itertools.zip_longest(*sides)):
            positions += 1
            if is_by_token and None not in (token, expected):
                shifts.append(
                    _shift(token, mine.likeliest[position], reference.likeliest[position])
                )
            elif token != expected:
                shifts.append(_SHIFT_OF_A_MISSING_TOKEN)
            if token != expected:
                partings += 1
                break
    # A prompt that was asked again, to fill a batch, is no further evidence.
    replies = len({mine.prompt for mine, _ in pairs})
    weight = replies / len(pairs)
    shift = sum(shifts) / len(shifts) if has_logprobs and shifts else None
    return _Distance(shift, partings * weight, positions * weight, replies)


def _shift(token: str, ours: dict[str, float], theirs: dict[str, float]) -> float:
    """Returns how far the log-probabilities have moved at one position.

    The moves are weighted by the baseline's probabilities. To that is added how much less likely
    the baseline found our token than its own. A token that a side does not list is at most as
    likely as its last.
    """
    our_least, their_least = min(ours.values()), min(theirs.values())
    weights = {name: math.exp(value) for name, value in theirs.items()}
    moved = sum(
        weights[name] * abs(value - ours.get(name, min(our_least, value)))
        for name, value in theirs.items()
    )
    return moved / sum(weights.values()) + max(theirs.values()) - theirs.get(token, their_least)


def batch_sizes(traffic: Traffic, loads: Iterable[float]) -> list[int]:
    """Returns the numbers of streams that ask the prompts.

    There are at least two, since their difference shows the baseline's own variation.
    """
    most = _MOST_STREAMS_FOR_A_RATE if traffic.is_open_loop else _MOST_STREAMS
    sizes = {min(math.ceil(load), most) for load in loads}
    return sorted(sizes if len(sizes) > 1 else sizes | {max(sizes) // 2 or 2})


def expected_answering_s(traffic: Traffic, load: float, metrics: Mapping[str, float]) -> float:
    """Returns how long the prompts should take a server with these latencies at that load."""
    reply_ms = metrics.get("ttft_mean_ms", 0) + (ANSWER_TOKENS - 1) * metrics.get("tpot_mean_ms", 0)
    waves = sum(math.ceil(len(FIXED_PROMPTS) / size) for size in batch_sizes(traffic, [load]))
    return waves * reply_ms / 1000
