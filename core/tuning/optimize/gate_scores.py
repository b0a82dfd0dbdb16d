"""Finds the scores in a verification's launches, and the accuracy gate's verdicts on them."""

from collections.abc import Sequence

from rocmtune.core.session import points
from rocmtune.core.session.accuracy import AccuracyVerdict, Score
from rocmtune.core.session.optimization import CheckLaunch
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.optimize import changes, phase_controls
from rocmtune.core.tuning.server import gate_checks

NO_ATTEMPT = -1
"""A launch with this attempt counts for nothing, so it is made again."""


def gated(session: Session, ids: Sequence[int]) -> tuple[int, ...]:
    """Returns those of the changes that the gate decides on."""
    run = points.run_of(session)
    return tuple(e for e in ids if gate_checks.gated_changes(run, session.changes[e].params))


def is_current(session: Session, check: CheckLaunch) -> bool:
    """Returns whether the launch holds a score that counts now."""
    if not check.change_ids:
        return gate_checks.baseline_score_among(session, [check.score]) is not None
    gate = points.run_of(session).accuracy
    return bool(gate and check.score and check.score.is_of(gate))


def _scored(session: Session) -> list[CheckLaunch]:
    attempt, checks = session.phases["verify"].attempt, session.checks.values()
    return [each for each in checks if each.attempt == attempt and is_current(session, each)]


def baseline_score(session: Session) -> Score | None:
    """Returns the baseline's score. The search's own counts until verification starts afresh."""
    own = next((each.score for each in _scored(session) if not each.change_ids), None)
    is_first = session.phases["verify"].attempt == 0
    return own or (gate_checks.baseline_score(session) if is_first else None)


def verdict_on(session: Session, ids: Sequence[int]) -> AccuracyVerdict | None:
    """Returns the gate's verdict on exactly these changes, if both sides have been scored."""
    baseline = baseline_score(session)
    for before, check in enumerate(each for each in _scored(session) if each.change_ids):
        if baseline and check.score and check.change_ids == list(ids):
            return gate_checks.verdict_on(session, check.score, baseline, before=before)
    return None


def is_to_be_scored(session: Session, check: CheckLaunch) -> bool:
    if check.stage != "audit":
        return check.stage == "score"
    if not check.change_ids:
        in_play = [each.id for each in changes.in_play(session)]
        return bool(gated(session, in_play)) and baseline_score(session) is None
    return bool(gated(session, check.change_ids)) and baseline_score(session) is not None


def verify_again(writer: Writer) -> None:
    """Reopens the verification for another gate, if it has a lossy change. Its timings stay."""
    session = writer.session
    if "verify" not in session.phases or not gated(
        session, [c.id for c in changes.in_play(session)]
    ):
        return
    for check in list(session.checks.values()):
        # It may have been the old gate that failed.
        if check.failure and check.stage in ("audit", "score") and gated(session, check.change_ids):
            check.attempt = NO_ATTEMPT
            writer.save(check)
    phase_controls.reopen(writer, "verify", keep_launches=True)
