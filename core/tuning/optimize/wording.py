"""Puts a session of phases into words, for its view, its bundle and the console."""

import math
from collections.abc import Sequence

from rocmtune.core.io.display import duration_text, first_line
from rocmtune.core.session.optimization import Change, Phase
from rocmtune.core.session.records import Verdict
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize import changes, time_plan
from rocmtune.core.tuning.optimize.facts import SettingsFacts
from rocmtune.core.tuning.server import descriptions

PHASE_HEADER = ("phase", "state", "time", "budget", "")
CHANGE_HEADER = ("change", "state", "projected", "measured", "")
PURPOSES = {
    "baseline": "measures your command, and its noise",
    "settings": "searches the server's settings",
    "profile": "records which kernels the best server runs",
    "kernels": "tunes those that the stack can load",
    "verify": "keeps a change if it is used, gains, and leaves answers as they are",
    "bundle": "writes the launch script, the tables, and a script that restores your command",
}


def verdict_of(session: Session) -> Verdict | None:
    """Returns the verdict of a finished verification, if that has kept a change."""
    phase = session.phases.get("verify")
    return phase.verdict if phase and phase.state == "done" and changes.kept(session) else None


def gain_text(verdict: Verdict | None) -> str:
    if verdict is None:
        return ""
    return f"{verdict.speedup:.3f}x ({verdict.speedup_low:.3f} to {verdict.speedup_high:.3f})"


def projected_gain(session: Session) -> float | None:
    """Returns the gain of all that was proposed: the search's ratio, times the kernels'."""
    factors = [SettingsFacts.of(session).gain]
    factors += [each.projected for each in changes.in_play(session) if each.source == "kernels"]
    return math.prod(filter(None, factors)) if any(factors) else None


def outcome_text(session: Session) -> str:
    phase, projected = session.phases.get("verify"), projected_gain(session)
    if phase is None:
        return session.phases["profile"].note or "no profile yet"
    beside = f"; projected ~{projected:.3f}x" if projected else ""
    if verdict := verdict_of(session):
        label = descriptions.label_of(session, verdict.metric or "")
        return f"proven faster: {gain_text(verdict)} in {label}"
    if phase.is_open:
        return f"nothing is proven yet{beside}"
    if phase.verdict and phase.state == "done":
        return f"nothing is proven faster: measured {gain_text(phase.verdict)}{beside}"
    return f"nothing is proven faster: {_why_unverified(session, phase)}{beside}"


def _why_unverified(session: Session, verify: Phase) -> str:
    search = session.phases.get("settings")
    if verify.is_skipped_by_operator:
        return "the verification was skipped"
    baseline = session.phases.get("baseline")
    if baseline and baseline.state == "skipped" and baseline.was_short_of_time:
        return "the time ran out before the baseline was measured"
    was_left_out = search and (search.was_short_of_time or search.is_skipped_by_operator)
    if search and search.state == "skipped" and was_left_out and not changes.in_play(session):
        reason = " for lack of time" if search.was_short_of_time else ""
        return f"the search was skipped{reason}"
    return first_line(verify.note)


def shortage_text(session: Session) -> str | None:
    """Returns the phases that the lack of time has left undone, with advice on a larger --time."""
    if not (undone := time_plan.phases_left_undone(session)):
        return None
    advice = descriptions.more_time_text(time_plan.enough_s(session))
    phases = f"{' and '.join(undone)} {'phase' if len(undone) == 1 else 'phases'}"
    # The advice comes first, since a narrow console shows only the start of this.
    return f"{advice}; its time was too short for the {phases}"


def end_text(session: Session) -> str:
    limit_s = session.settings.time_s
    if limit_s is None or session.current_phase is None:
        return ""
    return f"ends within {duration_text(max(0, limit_s - session.run.elapsed_s))}"


def phase_cells(session: Session, phase: Phase) -> list[str]:
    is_running = phase.state == "running"
    state = session.state if is_running else phase.state
    activity = (descriptions.activity_text(session) or phase.activity) if is_running else None
    return [
        phase.name,
        state,
        duration_text(phase.spent_s) if phase.spent_s >= 0.5 else "",
        duration_text(phase.budget_s) if phase.budget_s and phase.is_open else "",
        first_line(activity if session.engine_pid and activity else phase.note),
    ]


def change_cells(change: Change) -> list[str]:
    projected = f"~{change.projected:.3f}x" if change.projected else ""
    remark = change.reason or (change.use and f"used: {change.use}") or ""
    return [change.name, changes.state_text(change), projected, gain_text(change.verdict), remark]


def change_details(change: Change) -> list[str]:
    verdict = change.verdict
    lines = [
        change.reason,
        verdict and f"with it against without: {gain_text(verdict)}, in {verdict.pairs} pairs",
        f"answers {change.answers}" if (change.answers or "").startswith("hold") else None,
        change.accuracy.line if change.accuracy and change.accuracy.has_passed else None,
        change.use and f"tuned entries seen in use: {change.use}",
    ]
    return [line for line in lines if isinstance(line, str) and line]


def gate_lines(session: Session) -> list[str]:
    """Returns a line for each change that the accuracy gate has rejected."""
    return [
        f"with {each.name}, {each.accuracy.line}"
        for each in changes.in_play(session)
        if each.accuracy and not each.accuracy.has_passed
    ]


def names_text(session: Session, ids: Sequence[int]) -> str:
    """Names a server of the verification by the changes that it has, or by those that it lacks."""
    in_play = [
        each for each in changes.in_play(session) if each.state != "dropped" or each.id in ids
    ]
    missing = [each.name for each in in_play if each.id not in ids]
    if not ids:
        return "the baseline"
    if len(ids) > 1 and len(missing) < len(ids):
        return f"all but {', '.join(missing)}" if missing else "all changes"
    return ", ".join(session.changes[each].name for each in ids)
