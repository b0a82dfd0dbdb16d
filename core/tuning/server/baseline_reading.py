"""Says what holds a session's baseline back, from the figures of its launches."""

from collections.abc import Sequence
from dataclasses import replace

from rocmtune.core.serving.knobs.bottlenecks import Bottlenecks, bottlenecks_of
from rocmtune.core.serving.knobs.context import SpaceContext
from rocmtune.core.serving.space import context_on
from rocmtune.core.session import points
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import Launch, Target
from rocmtune.core.session.state import Session


def _launches(session: Session, target: Target) -> list[Launch]:
    baseline = session.baseline_of(target)
    return points.complete_launches(session, baseline, points.SEARCH_STAGES) if baseline else []


def telling_point(target: Target, launches: Sequence[Launch]) -> Point | None:
    """Returns the first load past the limits, which is the one to win, or else the best load."""
    swept = points.pooled(points.server_of(target), launches)
    best = points.operating_point(swept, target.objective)
    return next((p for p in swept if best and p.load > best.load and not p.meets_limits), best)


def of(session: Session, target: Target) -> Bottlenecks:
    point = telling_point(target, _launches(session, target))
    return bottlenecks_of(points.server_of(target).traffic, point.metrics if point else {})


def text_of(session: Session, target: Target) -> str | None:
    """Returns one line with the findings, or None if there are none."""
    point, findings = (
        telling_point(target, _launches(session, target)),
        of(session, target).findings,
    )
    if point is None or not findings:
        return None
    at = points.server_of(target).traffic.load_text(point.load)
    return f"what limits the baseline at {at}: {'; '.join(each.text for each in findings)}"


def context_of(session: Session, target: Target) -> SpaceContext:
    """Returns the context of the session's space, with whatever the baseline has shown so far.

    Values are derived from its first launch alone, so that later launches do not move them.
    """
    assert session.run.environment is not None
    context = context_on(points.server_of(target), session.run.environment)
    first = telling_point(target, _launches(session, target)[:1])
    return replace(
        context, bottlenecks=of(session, target), measured=first.metrics if first else {}
    )
