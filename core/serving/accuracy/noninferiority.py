"""Decides whether a loss of accuracy beyond the allowed one is ruled out.

Finding no significant loss would prove nothing, since the smallest gate would find none. So a
server passes only if the whole interval of its loss lies below the allowed loss.

Where both servers answered the same questions, the interval is Tango's score interval for paired
proportions (Statistics in Medicine 17, 1998). Unlike the normal interval, it does not shrink to
nothing when few answers differ. A score between 0 and 1, such as F1, varies less than one that is
0 or 1, so the same formulas are safe for it.
"""

import math
import statistics
from collections.abc import Callable
from typing import Literal

from rocmtune.core.io.display import counted
from rocmtune.core.session.accuracy import AccuracyVerdict, Estimate, Gate, Score, points_text

POWER = 0.8
_NORMAL = statistics.NormalDist()
_BISECTIONS = 50
# A baseline must score this many allowed losses above guessing. Below 1, a server that has
# forgotten everything would pass.
_LOSSES_ABOVE_CHANCE = 2
_MOST_QUESTIONS_WORTH_ADVISING = 100_000


def alpha_for(confidence: float, judged_before: int) -> float:
    """Returns the risk of one comparison, which is halved for each further server that is scored.

    Half of an interval's risk is that of a false pass, so those add up to under 1 - confidence.
    """
    return (1 - confidence) * 0.5**judged_before


def compare(ours: Score, baseline: Score, gate: Gate, alpha: float) -> AccuracyVerdict:
    """Returns the verdict on two scores of one form. Against a useless baseline none passes."""
    score, baseline_score, needed = estimate(ours, alpha), estimate(baseline, alpha), None
    if baseline.outcomes:
        # A question that the baseline could not be asked shows nothing. One that only the other
        # server could not be asked is lost.
        mine = [ours.outcomes.get(name, 0.0) for name in baseline.outcomes]
        steps = [a - b for a, b in zip(baseline.outcomes.values(), mine, strict=True)]
        lost, gained = sum(s for s in steps if s > 0), -sum(s for s in steps if s < 0)
        count = len(steps)
        score = _wilson(statistics.fmean(mine), count, alpha)
        loss, basis = paired_loss(lost, gained, count, alpha), f"{count} paired questions"
        needed = questions_needed(gate.max_loss, (lost + gained) / count, alpha, loss.value)
        needed = needed if count < needed <= _MOST_QUESTIONS_WORTH_ADVISING else None
    else:
        # Newcombe's way to combine two intervals. It cannot use that the questions are the same.
        value = baseline_score.value - score.value
        below = math.hypot(baseline_score.value - baseline_score.low, score.high - score.value)
        above = math.hypot(baseline_score.high - baseline_score.value, score.value - score.low)
        loss, basis = Estimate(value, value - below, value + above), _unpaired_basis(baseline)
    outcome: Literal["passed", "failed", "inconclusive"] = "inconclusive"
    if loss.high < gate.max_loss and _is_above_chance(baseline_score, gate):
        outcome = "passed"
    elif loss.low > gate.max_loss:
        outcome = "failed"
    return AccuracyVerdict(
        outcome=outcome,
        score=score,
        baseline_score=baseline_score,
        loss=loss,
        max_loss=gate.max_loss,
        alpha=alpha,
        basis=basis,
        questions_needed=needed if outcome == "inconclusive" else None,
    )


def why_useless(baseline: Score, gate: Gate, alpha: float) -> str | None:
    """Returns why no change could be judged against this score of the baseline, if none could."""
    found = estimate(baseline, alpha)
    if not _is_above_chance(found, gate):
        floor = f"the {gate.chance:.0%} of guessing" if gate.chance else "zero"
        remark = f"; {baseline.remark}" if baseline.remark else ""
        return (
            f"the baseline scores {found.text}, too close to {floor} for a loss of "
            f"{points_text(gate.max_loss)} to mean anything{remark}"
        )
    if baseline.outcomes:
        return why_too_few(len(baseline.outcomes), gate.max_loss, alpha)
    against_itself = compare(baseline, baseline, gate, alpha)
    if against_itself.has_passed:
        return None
    return (
        f"on {against_itself.basis}, even an equal score leaves a loss of "
        f"{points_text(against_itself.loss.high)} possible, and max_loss allows "
        f"{points_text(gate.max_loss)}; print each question's score, ask more, or raise max_loss"
    )


def why_too_few(count: int, max_loss: float, alpha: float) -> str | None:
    """Returns why this many questions cannot pass even a server whose answers are all the same."""
    least_loss = paired_loss(0, 0, count, alpha).high
    if least_loss < max_loss:
        return None
    return (
        f"{counted(count, 'question')} cannot rule out a loss of {points_text(max_loss)}: "
        f"even identical answers leave one of {points_text(least_loss)} possible; give at least "
        f"{questions_needed(max_loss, 0, alpha)} questions, or raise max_loss"
    )


def estimate(score: Score, alpha: float) -> Estimate:
    """Returns one server's score with its interval."""
    if count := len(score.outcomes) or score.count:
        return _wilson(score.value, count, alpha)
    if score.stderr:
        reach = _z(alpha) * score.stderr
    else:
        from scipy.special import stdtrit

        spread = statistics.stdev(score.runs) / math.sqrt(len(score.runs))
        reach = float(stdtrit(len(score.runs) - 1, 1 - alpha / 2)) * spread
    return Estimate(score.value, max(0.0, score.value - reach), min(1.0, score.value + reach))


def paired_loss(lost: float, gained: float, count: int, alpha: float) -> Estimate:
    """Returns the loss, from how many of `count` questions became wrong and how many right."""
    value, z = (lost - gained) / count, _z(alpha)

    def is_within(loss: float) -> bool:
        variance = _variance(lost / count, gained / count, loss)
        return count * (value - loss) ** 2 <= z**2 * variance

    return Estimate(value, _last(is_within, value, -1.0), _last(is_within, value, 1.0))


def questions_needed(max_loss: float, flipping: float, alpha: float, loss: float = 0.0) -> int:
    """Returns how many questions pass a change four times in five.

    The change turns the share `flipping` of the answers from right to wrong or back, and its true
    loss is `loss`. No number does if that is not below `max_loss`, and then this returns 0.
    """
    if loss >= max_loss:
        return 0
    if_allowed = _variance((flipping + loss) / 2, (flipping - loss) / 2, max_loss)
    in_truth = max(0.0, flipping - loss**2)
    spread = _z(alpha) * math.sqrt(if_allowed) + _NORMAL.inv_cdf(POWER) * math.sqrt(in_truth)
    return math.floor((spread / (max_loss - loss)) ** 2) + 1


def chance_to_pass(count: int, max_loss: float, flipping: float, alpha: float) -> float:
    """Returns about how often a change passes that flips this share of answers, and loses none."""
    if_allowed = _variance(flipping / 2, flipping / 2, max_loss)
    room = max_loss * math.sqrt(count) - _z(alpha) * math.sqrt(if_allowed)
    return _NORMAL.cdf(room / math.sqrt(flipping))


def _variance(lost: float, gained: float, loss: float) -> float:
    """Returns one question's variance, at the likeliest rates that have exactly this loss."""
    slope = loss * (2 - lost + gained) - lost - gained
    gain_rate = (math.sqrt(max(0.0, slope**2 + 8 * gained * loss * (1 - loss))) - slope) / 4
    return max(0.0, 2 * gain_rate + loss * (1 - loss))


def _last(is_within: Callable[[float], bool], inside: float, outside: float) -> float:
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if is_within(middle) else (inside, middle)
    return inside


def _wilson(share: float, count: int, alpha: float) -> Estimate:
    weight = _z(alpha) ** 2 / count
    centre = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(share, max(0.0, centre - reach), min(1.0, centre + reach))


def _z(alpha: float) -> float:
    return -_NORMAL.inv_cdf(alpha / 2)


def _is_above_chance(baseline: Estimate, gate: Gate) -> bool:
    return baseline.low - gate.chance > _LOSSES_ABOVE_CHANCE * gate.max_loss


def _unpaired_basis(score: Score) -> str:
    if score.count:
        return f"{score.count} unpaired questions"
    if score.stderr:
        return "the command's own standard errors"
    return f"{len(score.runs)} runs each of a command that does not say how many questions it asks"
