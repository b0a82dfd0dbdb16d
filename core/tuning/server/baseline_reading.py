"""Says what holds a session's baseline back, from the figures of its launches."""

from rocmtune.core.serving.knobs.bottlenecks import Bottlenecks, bottlenecks_of
from rocmtune.core.session import points
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import Target
from rocmtune.core.session.state import Session


def _telling_point(session: Session, target: Target) -> Point | None:
    """Returns the first load past the limits, which is the one to win, or else the best load."""
    baseline = session.baseline_of(target)
    swept = points.points_of(session, baseline, points.SEARCH_STAGES) if baseline else []
    best = points.operating_point(swept, target.objective)
    return next((p for p in swept if best and p.load > best.load and not p.meets_limits), best)


def of(session: Session, target: Target) -> Bottlenecks:
    point = _telling_point(session, target)
    return bottlenecks_of(points.server_of(target).traffic, point.metrics if point else {})


def text_of(session: Session, target: Target) -> str | None:
    """Returns one line with the findings, or None if there are none."""
    point, findings = _telling_point(session, target), of(session, target).findings
    if point is None or not findings:
        return None
    at = points.server_of(target).traffic.load_text(point.load)
    return f"what limits the baseline at {at}: {'; '.join(each.text for each in findings)}"
