"""Skips a phase, or goes back to one. Both change only the store."""

import math

from rocmtune.core.client.commands import Steer
from rocmtune.core.errors import InputError
from rocmtune.core.session.optimization import PHASES, Phase, PhaseName
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer

_NEVER_SKIPPED = ("baseline", "bundle")


def steer(writer: Writer, command: Steer) -> str:
    """Carries out `skip` or `redo`, and returns what to tell the operator."""
    session = writer.session
    if not session.phases:
        raise InputError("only a session of `optimize`, `profile` or `verify` has phases")
    phase = session.phases.get(command.phase) if command.phase else session.current_phase
    if phase is None:
        problem = f"it has no phase {command.phase}" if command.phase else "all phases have ended"
        raise InputError(f"{problem}; it has {', '.join(session.phases)}")
    with writer.transaction():
        message = _skip(writer, phase) if command.verb == "skip" else _redo(writer, phase)
        writer.log(message)
    return message


def reopen(writer: Writer, name: PhaseName, *, keep_launches: bool = False) -> None:
    """Makes a phase and all after it run again, and takes back what they proposed or decided."""
    session, later = writer.session, PHASES[PHASES.index(name) :]
    with writer.transaction():
        for phase in (session.phases[each] for each in later if each in session.phases):
            is_skipped = phase.is_skipped_by_operator and phase.name != name
            if phase.state == "waiting" or (is_skipped and not phase.facts):
                continue
            if not (keep_launches and phase.name == name):
                phase.attempt, phase.facts = phase.attempt + 1, {}
            if not is_skipped:
                phase.state, phase.note, phase.is_skipped_by_operator = "waiting", None, False
            phase.spent_s, phase.verdict, phase.was_short_of_time = 0.0, None, False
            writer.save(phase)
        for change in list(session.changes.values()) if "verify" in later else ():
            is_gone = change.source in later or change.state == "withdrawn"
            change.state = "withdrawn" if is_gone else "proposed"
            change.reason = change.answers = change.use = change.verdict = None
            change.accuracy = None
            writer.save(change)
        if "settings" in later and (target := session.server_target):
            target.search_ended_by = None
            writer.save(target)
        if session.run.ending == "finished":
            session.run.ending = "stopped"
            writer.save(session.run)


def phase_for_more_time(session: Session, settings: Settings) -> Phase | None:
    """Returns the first phase that was short of time, if these settings give the session more."""
    if (settings.time_s or math.inf) <= (session.settings.time_s or math.inf):
        return None
    return next((e for e in session.phases.values() if e.was_short_of_time and not e.is_open), None)


def go_on_with_more_time(writer: Writer, settings: Settings) -> None:
    """Reopens the phase that can use the time which these settings add, if there is one."""
    if phase := phase_for_more_time(writer.session, settings):
        reopen(writer, phase.name, keep_launches=phase.name == "verify")
        writer.log(f"with more time, the session goes back to its {phase.name} phase")


def _skip(writer: Writer, phase: Phase) -> str:
    if phase.name in _NEVER_SKIPPED or len(writer.session.phases) == 1:
        raise InputError(f"the {phase.name} phase cannot be skipped; `stop` ends the session")
    if not phase.is_open:
        raise InputError(f"the {phase.name} phase has ended; `redo` runs it again")
    has_begun = phase.state == "running"
    phase.note = "by the operator, with what it had found" if has_begun else "by the operator"
    phase.state, phase.is_skipped_by_operator, phase.activity = "skipped", True, None
    writer.save(phase)
    warning = "; the bundle will have no change" if phase.name == "verify" else ""
    return f"skipped the {phase.name} phase{warning}"


def _redo(writer: Writer, phase: Phase) -> str:
    if phase.state == "waiting":
        return f"nothing to do: the {phase.name} phase has yet to run"
    if "settings" not in writer.session.phases and phase.name != "bundle":
        # All of it is done again, so it has all of its time again.
        writer.session.run.elapsed_s = 0.0
        writer.save(writer.session.run)
    reopen(writer, phase.name)
    return f"the {phase.name} phase will run, and those after it"
