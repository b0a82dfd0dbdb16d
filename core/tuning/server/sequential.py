"""Decides how many pairs of launches a comparison of two servers takes.

The pairs are judged after each one. Every such look is another chance of a false gain, so the looks
divide one risk among them. Their intervals then all hold together, and the comparison may end at
any look and for any reason, such as a proof, a poor outlook or the end of the time.
"""

import math
from dataclasses import dataclass

from rocmtune.core.session.records import Verdict
from rocmtune.core.session.settings import Settings

FIRST_LOOK = 2
"""Two pairs prove a large gain only if they agree closely."""
FEWEST_PAIRS = 3
"""Time is kept for this many pairs, and no comparison is given up on fewer."""

# Large gains end at the first two looks, and close calls at the last.
_SHARES_OF_THE_FIRST_LOOKS = {2: 0.15, 3: 0.2}
_SHARE_OF_THE_LOOKS_BETWEEN, _MOST_SHARE_OF_ONE_BETWEEN = 0.35, 0.07
_HOPEFUL_QUANTILE = 0.9
_POWER = 0.8


@dataclass(frozen=True)
class SequentialTest:
    """A sequential test holds the rules of one comparison."""

    risk: float
    """This is the chance that the interval of any look misses the truth, on either side."""
    most_pairs: int
    margin: float

    @classmethod
    def of(cls, settings: Settings, judged_before: int = 0, choices: int = 1) -> "SequentialTest":
        """Returns the test of a session's next comparison, or of one of several `choices`.

        The risk is halved for each further trial. Half of an interval's risk is that of a false
        gain, so those risks add up to less than 1 - confidence, however many trials are judged.
        """
        risk = (1 - settings.confidence) * 0.5**judged_before / choices
        return cls(risk, settings.confirm_pairs * settings.confirm_rounds, settings.margin)

    def alpha_at(self, pairs: int) -> float:
        """Returns the part of the risk that the look after this many pairs takes."""
        first = {n: s for n, s in _SHARES_OF_THE_FIRST_LOOKS.items() if n < self.most_pairs}
        if pairs in first:
            return self.risk * first[pairs]
        between = self.most_pairs - FIRST_LOOK - len(first)
        each = min(_SHARE_OF_THE_LOOKS_BETWEEN / max(between, 1), _MOST_SHARE_OF_ONE_BETWEEN)
        last = 1 - sum(first.values()) - between * each
        return self.risk * (each if pairs < self.most_pairs else last)

    def is_within_reach(self, verdict: Verdict) -> bool:
        """Returns whether the last look would prove the gain, on a hopeful view of its size."""
        last = self.most_pairs
        reach = t_quantile(1 - self.alpha_at(last) / 2, last) * spread_of(verdict) / math.sqrt(last)
        return _hoped_for(verdict) - reach > math.log1p(self.margin)

    def rules_out_a_gain(self, verdict: Verdict) -> bool:
        """Returns whether even a hopeful view of the gain is within the margin."""
        return _hoped_for(verdict) <= math.log1p(self.margin)

    def detectable_gain(self, relative_sd: float, pairs: int) -> float:
        """Returns the true gain that so many pairs prove about four times in five."""
        return min(self._gain_at(n, relative_sd) for n in range(FEWEST_PAIRS, pairs + 1))

    def pairs_to_prove(self, gain: float, relative_sd: float) -> int | None:
        """Returns the pairs that a true gain is likely to need, or None if it needs too many."""
        looks = range(FEWEST_PAIRS, self.most_pairs + 1)
        return next((n for n in looks if self._gain_at(n, relative_sd) <= gain), None)

    def _gain_at(self, pairs: int, relative_sd: float) -> float:
        errors = t_quantile(1 - self.alpha_at(pairs) / 2, pairs) + t_quantile(_POWER, pairs)
        return (1 + self.margin) * math.exp(errors * relative_sd * math.sqrt(2 / pairs)) - 1


def t_quantile(share: float, pairs: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(pairs - 1, share))


def spread_of(verdict: Verdict) -> float:
    """Returns the standard deviation of the pairs' log ratios, which the interval implies."""
    reach = math.log(verdict.speedup_high / verdict.speedup)
    return reach * math.sqrt(verdict.pairs) / t_quantile(1 - verdict.alpha / 2, verdict.pairs)


def _hoped_for(verdict: Verdict) -> float:
    error = spread_of(verdict) / math.sqrt(verdict.pairs)
    return math.log(verdict.speedup) + t_quantile(_HOPEFUL_QUANTILE, verdict.pairs) * error
