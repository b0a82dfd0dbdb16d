"""Judges a candidate against the baseline from paired samples.

The speed-up is the ratio of the two sides' medians. Its interval lies between two order statistics
of the pairs' ratios (the sign test), which assumes nothing about the shape of the noise and ignores
a stray slow sample. Pairs from one placement of the tensors are not independent, so the interval
also covers each placement's median.
"""

import functools
import itertools
import statistics
from collections.abc import Sequence
from fractions import Fraction

from rocmtune.core.session.records import Outcome, Verdict
from rocmtune.core.session.settings import Settings


def alpha_for(settings: Settings, target_count: int) -> float:
    """Returns the risk that one interval may carry, if all of a session's are to hold together."""
    return (1 - settings.confidence) / (target_count * settings.confirm_rounds)


@functools.cache
def fewest_pairs(alpha: float) -> int:
    """Returns the fewest pairs with which the interval need not reach the extreme ratios."""
    return next(pairs for pairs in itertools.count(2) if _ratios_left_out(pairs, alpha) >= 1)


def _ratios_left_out(pairs: int, alpha: float) -> int:
    """Returns how many ratios may lie outside each end of the interval, or -1 if there is none."""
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
    waits_us: Sequence[float] = (),
    baseline_waits_us: Sequence[float] = (),
) -> Verdict:
    """Compares samples that were taken in pairs, with the placements taking turns.

    The waits say how much of each sample may have been spent waiting for a CPU. Each end of the
    interval takes them out of the side that this makes look better, so no verdict rests on them.
    """

    def speedups(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
        pairs = zip(ours, theirs, strict=True)
        return [our / their if maximize else their / our for our, their in pairs]

    def placement_medians(ratios: list[float]) -> list[float]:
        return [statistics.median(ratios[i::placements]) for i in range(placements)[: len(ratios)]]

    least = speedups(samples, _without_waits(baseline_samples, baseline_waits_us))
    most = speedups(_without_waits(samples, waits_us), baseline_samples)
    left_out = _ratios_left_out(len(samples), alpha)
    value, baseline_value = statistics.median(samples), statistics.median(baseline_samples)
    low = min(sorted(least)[max(left_out, 0)], *placement_medians(least))
    high = max(sorted(most)[-1 - max(left_out, 0)], *placement_medians(most))
    # If both sides drift, the medians' ratio can stray from what the pairs show, and they decide.
    speedup = min(max(speedups([value], [baseline_value])[0], low), high)
    return Verdict(
        trial_id=trial_id,
        outcome=outcome_of(low, high, margin) if left_out >= 0 else "inconclusive",
        speedup=speedup,
        speedup_low=low,
        speedup_high=high,
        value=value,
        baseline_value=baseline_value,
        pairs=len(samples),
        repeat=repeat,
        alpha=alpha,
    )


def _without_waits(samples: Sequence[float], waits_us: Sequence[float]) -> Sequence[float]:
    """Subtracts the waits. Several threads' waits can exceed the sample, so a little is left."""
    if not waits_us:
        return samples
    return [max(each - wait, each / 1000) for each, wait in zip(samples, waits_us, strict=True)]
