"""Ranks kernels by the time that tuning could give back, by the rules of Hyperloom PR 1075."""

from collections.abc import Sequence
from dataclasses import dataclass

from rocmtune.core.hardware import roofline
from rocmtune.core.hardware.roofline import Attainment
from rocmtune.core.session.records import ProfileRow, Roof

DEFAULT_MIN_SHARE = 0.01


def recoverable(amount: float, found: Attainment | None) -> float:
    """Of a time or a share. Where the attainment is unknown, all of it may be."""
    return amount * (1 - (found.value or 0.0 if found else 0.0))


@dataclass(frozen=True)
class RankedRow:
    row: ProfileRow
    share: float
    found: Attainment | None

    @property
    def attainment(self) -> float | None:
        return self.found.value if self.found else None

    @property
    def priority(self) -> float:
        return recoverable(self.share, self.found)


def rank(
    rows: Sequence[ProfileRow], total_us: float, roof: Roof, min_share: float
) -> tuple[list[RankedRow], list[RankedRow]]:
    """The rows in order, and apart from them those whose raw share is under the floor."""
    ranked = [
        RankedRow(
            row,
            row.time_us / total_us if total_us else 0.0,
            roofline.attainment(roof, row.cost, row.time_us / max(row.calls, 1)),
        )
        for row in rows
    ]
    ranked.sort(key=lambda entry: (-entry.priority, -entry.share))
    return [r for r in ranked if r.share >= min_share], [r for r in ranked if r.share < min_share]
