"""Judges a candidate against the baseline from paired samples.

The speed-up is the median of the pairs' ratios. Its interval lies between two order statistics (the
sign test), which assumes nothing about the shape of the noise and ignores a stray slow sample.
Pairs from one placement of the inputs are not independent, so it also covers each one's median.
"""

import functools
import itertools
import statistics
from collections.abc import Sequence
from fractions import Fraction

from rocmtune.core.session.records import Outcome, Verdict
from rocmtune.core.session.settings import Settings


def alpha_for(settings: Settings, target_count: int) -> float:
    """The risk that one interval may carry, if all of a session's are to hold together."""
    return (1 - settings.confidence) / (target_count * settings.confirm_rounds)


@functools.cache
def fewest_pairs(alpha: float) -> int:
    """With fewer, the interval would have to reach the extreme ratios, or past them."""
    return next(pairs for pairs in itertools.count(2) if _ratios_left_out(pairs, alpha) >= 1)


def _ratios_left_out(pairs: int, alpha: float) -> int:
    """How many ratios may lie outside each end of the interval; -1 if there is no interval."""
    allowed = Fraction(alpha) / 2 * 2**pairs
    ways, total = 1, 0
    for count in range(pairs):
        total += ways
        if total > allowed:
            return count - 1
        ways = ways * (pairs - count) // (count + 1)
    return -1


def outcome_of(low: float, high: float, margin: float) -> Outcome:
    if low > 1 + margin:
        return "faster"
    if high < 1 / (1 + margin):
        return "slower"
    return "tie" if low >= 1 / (1 + margin) and high <= 1 + margin else "inconclusive"


def judge(
    trial_id: int,
    samples: Sequence[float],
    baseline_samples: Sequence[float],
    *,
    alpha: float,
    margin: float,
    repeat: int = 0,
    maximize: bool = False,
    placements: int = 1,
) -> Verdict:
    pairs = zip(samples, baseline_samples, strict=True)
    in_order = [ours / theirs if maximize else theirs / ours for ours, theirs in pairs]
    ratios = sorted(in_order)
    left_out = _ratios_left_out(len(ratios), alpha)
    low, high = ratios[max(left_out, 0)], ratios[-1 - max(left_out, 0)]
    medians = [statistics.median(in_order[i::placements]) for i in range(placements)[: len(ratios)]]
    low, high = min(low, *medians), max(high, *medians)
    return Verdict(
        trial_id=trial_id,
        outcome=outcome_of(low, high, margin) if left_out >= 0 else "inconclusive",
        speedup=statistics.median(ratios),
        speedup_low=low,
        speedup_high=high,
        value=statistics.median(samples),
        baseline_value=statistics.median(baseline_samples),
        pairs=len(ratios),
        repeat=repeat,
        alpha=alpha,
    )
