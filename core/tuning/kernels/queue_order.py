"""Orders the targets by their recoverable time, and finds those that have reached their roof."""

from collections.abc import Sequence

from rocmtune.core.hardware import roofline
from rocmtune.core.profiles import headroom
from rocmtune.core.session import ranking
from rocmtune.core.session.records import Target
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.kernels import repeats

_MOST_TIME_FOR_THE_SURVEY = 0.25


def has_roof(session: Session) -> bool:
    """Returns whether a roof is known. Without one, listed shapes keep their order."""
    return session.run.roof is not None and session.run.roof.bandwidth is not None


def reassess(session: Session, target: Target) -> None:
    """Updates the time that tuning a target could still recover."""
    if has_roof(session) or target.profiled_us:
        target.recoverable_us = headroom.recoverable_us(
            session, ranking.leaderboard_of(session, target)
        )


def saturation_note(session: Session, target: Target) -> str | None:
    """Returns why a target should take no more budget, if it is that close to its roof."""
    leaderboard = ranking.leaderboard_of(session, target)
    found = headroom.attainment_of(session, leaderboard)
    if not found or not roofline.is_saturated(found, session.settings.saturation):
        return None
    return (
        f"{target.name} is at {found.ratio:.1%} of its {found.bound} roof "
        f"({found.limit.source_text}), so it takes no more budget"
    )


def in_order(session: Session, targets: Sequence[Target]) -> list[Target]:
    """Returns the targets in the order in which they are tuned.

    Pins come first, then targets that are near their verdict, then those that need a baseline to be
    ranked, and then those with the most time to recover. Repeats of a confirmation come last.
    """
    survey_s = _MOST_TIME_FOR_THE_SURVEY * (session.settings.time_s or float("inf"))
    is_surveying = has_roof(session) and session.run.elapsed_s < survey_s
    return sorted(
        targets,
        key=lambda target: (
            not target.pinned,
            repeats.can_wait(session, target),
            target.state not in ("finalising", "confirming"),
            not (is_surveying and target.recoverable_us is None),
            -(target.recoverable_us or 0),
            target.id,
        ),
    )
