"""Has a small gain on a GPU confirmed a second time, later and by a new process.

A kernel's time can shift by several percent for a whole confirmation, at every placement of its
tensors, while its rival's does not. No number of samples in one confirmation shows that.
"""

from rocmtune.core.search import verdict
from rocmtune.core.session import ranking
from rocmtune.core.session.records import Target, Verdict
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.state import Session

# The same vendor GEMM has taken from 17.4 to 19.0 us on an H100, a spread of 9%.
_GAIN_BEYOND_DOUBT = 1.10
_AWAITING = "not yet repeated in a new process"


def hold_to_both_rounds(found: Verdict, earlier: Verdict | None, settings: Settings) -> None:
    """Makes a gain inconclusive until it is repeated, or if the round before did not show it."""
    if found.repeat and earlier and not earlier.disturbance and found.outcome == "faster":
        found.speedup_low = min(found.speedup_low, earlier.speedup)
        found.outcome = verdict.outcome_of(found.speedup_low, found.speedup_high, settings.margin)
    is_small_gain = found.outcome == "faster" and found.speedup_low < _GAIN_BEYOND_DOUBT
    may_become_one = (
        found.outcome == "inconclusive"
        and found.speedup > 1 + settings.margin
        and found.repeat + 1 < settings.confirm_rounds
    )
    if (is_small_gain and not found.repeat) or may_become_one:
        found.outcome, found.note = "inconclusive", _AWAITING


def is_due(found: Verdict | None) -> bool:
    """Returns whether a verdict awaits its repeat in a new process."""
    return found is not None and found.note == _AWAITING


def can_wait(session: Session, target: Target) -> bool:
    """Returns whether all that a target still needs is a repeat.

    Such targets are left until last, so that one new process serves them all.
    """
    if target.state != "confirming" or target.pinned or target.paused:
        return False
    return is_due(ranking.leaderboard_of(session, target).verdict)
