"""Sets two sessions side by side, such as before and after an upgrade.

Their timings were not taken in alternation, so every ratio is marked `~` and none is a verdict.
"""

import statistics
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text
from rocmtune.core.tuning.modes import mode_of, view_of
from rocmtune.core.tuning.view import Pair

HEADER = ("", "baseline A", "baseline B", "B gains", "best A", "best B", "B gains", "winner")


@dataclass(frozen=True)
class Comparison:
    """A comparison holds the pairs of figures of two sessions, and what else differs."""

    headline: list[str]
    differences: list[str]
    pairs: list[Pair]

    @property
    def records(self) -> list[dict[str, object]]:
        """Returns the pairs as the rows of a CSV file."""
        return [
            {
                "name": each.name,
                **dict(zip(("baseline_a", "baseline_b"), each.baselines, strict=True)),
                "baseline_gain": each.gain(each.baselines),
                **dict(zip(("best_a", "best_b"), each.bests, strict=True)),
                "best_gain": each.gain(each.bests),
                **dict(zip(("winner_a", "winner_b"), each.winners, strict=True)),
            }
            for each in self.pairs
        ]


def compare(first: Session, second: Session) -> Comparison:
    """Returns the comparison of B, the second session, against A."""
    if mode_of(first).tunes != mode_of(second).tunes:
        raise InputError("one session is of a server and the other of kernels")
    before, after = first.run.environment, second.run.environment
    differences = before.differences(after) if before and after else []
    common = view_of(first).beside(second)
    gains = [
        f"~{statistics.geometric_mean(found):.3f}x {label}"
        for label, side in (("as it runs today", "baselines"), ("tuned", "bests"))
        if (found := [gain for e in common.counted if (gain := e.gain(getattr(e, side)))])
    ]
    if not gains:
        raise InputError(f"{first.folder} and {second.folder} have no result in common")
    named = (
        f"{Path(*s.folder.resolve().parts[-2:])} ({hardware_text(s.run.environment)})"
        for s in (first, second)
    )
    headline = [
        "A is {}, B is {}".format(*named),
        f"B against A: {', '.join(gains)}; not a verdict",
    ]
    return Comparison(headline, differences + common.differences, common.pairs)
