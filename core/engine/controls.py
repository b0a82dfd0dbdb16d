"""Carries out the commands that change only the store, such as pause, prune, pin and undo.

The engine calls this module. When no engine is running, the process that gives the command does.
"""

import time
from typing import Literal

from rocmtune.core.client import retry
from rocmtune.core.client.commands import (
    Batch,
    Control,
    Edit,
    Import,
    Retry,
    Steer,
    StoreCommand,
    Undo,
)
from rocmtune.core.errors import InputError
from rocmtune.core.io.display import counted, first_line
from rocmtune.core.session import ranking, rules
from rocmtune.core.session.records import (
    Action,
    Condition,
    Rule,
    Run,
    SubjectKind,
    Target,
    Trial,
    Verb,
)
from rocmtune.core.session.settings import Value
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.modes import mode_of
from rocmtune.core.tuning.optimize import phase_controls
from rocmtune.core.tuning.server import additions

ControlSubject = Run | Target | Trial | Rule
Marks = dict[Literal["paused", "pruned", "pinned"], bool]

# Pinned and pruned exclude each other, and the later word counts.
_EFFECTS: dict[Verb, Marks] = {
    "pause": {"paused": True},
    "resume": {"paused": False},
    "prune": {"pruned": True, "pinned": False},
    "unprune": {"pruned": False},
    "pin": {"pinned": True, "pruned": False},
    "unpin": {"pinned": False},
}
_PAST_TENSE: dict[Verb, str] = {
    "pause": "paused",
    "resume": "resumed",
    "prune": "pruned",
    "unprune": "restored",
    "pin": "pinned",
    "unpin": "unpinned",
}
_KINDS: dict[type, SubjectKind] = {Run: "session", Target: "target", Trial: "trial", Rule: "rule"}


def carry_out(writer: Writer, command: StoreCommand) -> str:
    """Applies a command to the store, and returns the message for the operator."""
    match command:
        case Control():
            return apply(writer, command)
        case Batch():
            return _apply_all(writer, command.controls)
        case Undo():
            return undo(writer)
        case Edit():
            return additions.edit(writer, command)
        case Retry():
            return retry.retry(writer, command.trial_id)
        case Import():
            return additions.add_imported(writer, command)
        case Steer():
            return phase_controls.steer(writer, command)


def _apply_all(writer: Writer, controls: list[Control]) -> str:
    """Applies the controls as one action. One that is refused does not hold up the others."""
    taken_at, before, refusals = time.time(), len(writer.session.actions), []
    with writer.transaction():
        for control in controls:
            try:
                apply(writer, control, taken_at)
            except InputError as error:
                refusals.append(str(error))
        count = len(writer.session.actions) - before
        noun = "trial" if controls[0].trial_id else "target"
        message = f"{_PAST_TENSE[controls[0].verb]} {count} {noun}{'' if count == 1 else 's'}"
        writer.log(message)
    return message + (f"; not {len(refusals)}: {refusals[0]}" if refusals else "")


def apply(writer: Writer, control: Control, with_others_at: float | None = None) -> str:
    """Applies one control. Those that share a time in `with_others_at` are undone together."""
    subject = _find(writer.session, control)
    marks = {mark: on for mark, on in _EFFECTS[control.verb].items() if hasattr(subject, mark)}
    if next(iter(_EFFECTS[control.verb])) not in marks:
        raise InputError(f"{_name(subject)} cannot be {_PAST_TENSE[control.verb]}")
    if isinstance(subject, Trial):
        _check_trial(writer.session, subject, control.verb)
    before = {mark: getattr(subject, mark) for mark in marks}
    if before == marks:
        return f"nothing to do: {_name(subject)} needs no {control.verb}"

    message = f"{_PAST_TENSE[control.verb]} {_name(subject)}"
    # A batch has one message of its own, and would rank the target again for each of its trials.
    if isinstance(subject, Trial) and control.verb == "pin" and with_others_at is None:
        message += _remark_on_a_pin(writer.session, subject)
    if isinstance(subject, Rule):
        message += (
            f", which holds {counted(len(_trials_under(writer.session, subject)), 'trial')} so far"
        )
    with writer.transaction():
        _set_marks(writer, subject, marks)
        kind = _KINDS[type(subject)]
        action = Action(verb=control.verb, subject_kind=kind, subject_id=subject.id, before=before)
        action.taken_at = with_others_at or action.taken_at
        writer.save(action)
        if with_others_at is None:
            writer.log(message)
    return message


def _remark_on_a_pin(session: Session, trial: Trial) -> str:
    """Warns of a kernel that will be exported although it has been timed as slower."""
    board = ranking.leaderboard_of(session, session.targets[trial.target_id])
    ours_us, theirs_us = board.value_of(trial), board.value_of(board.baseline)
    if board.target.server or not (ours_us and theirs_us) or ours_us <= theirs_us:
        return ""
    return f", which will be exported although it is slower so far, at {theirs_us / ours_us:#.2g}x"


def undo(writer: Writer) -> str:
    """Takes back the latest control, or batch of controls, that has not been undone."""
    session = writer.session
    action = next((a for a in reversed(session.actions.values()) if not a.undone), None)
    if action is None:
        raise InputError("there is nothing to undo")
    batch = [a for a in session.actions.values() if a.taken_at == action.taken_at and not a.undone]
    what = (
        _name(subject_of(session, action))
        if len(batch) == 1
        else f"{len(batch)} {action.subject_kind}s"
    )
    message = f"undid the {action.verb} of {what}"
    with writer.transaction():
        for each in reversed(batch):
            each.undone = True
            _set_marks(writer, subject_of(session, each), each.before)
            writer.save(each)
        writer.log(message)
    return message


def subject_of(session: Session, action: Action) -> ControlSubject:
    match action.subject_kind:
        case "session":
            return session.run
        case "target":
            return session.targets[action.subject_id]
        case "trial":
            return session.trials[action.subject_id]
        case "rule":
            return session.rules[action.subject_id]


def _set_marks(writer: Writer, subject: ControlSubject, marks: Marks) -> None:
    for mark, value in marks.items():
        setattr(subject, mark, value)
    if isinstance(subject, Trial) and subject.pinned and subject.state == "skipped":
        subject.state = "queued"
    writer.save(subject)


def _find(session: Session, control: Control) -> ControlSubject:
    if control.target_id is not None and control.target_id not in session.targets:
        raise InputError(_missing("target", control.target_id, len(session.targets)))
    if control.trial_id is not None:
        if control.trial_id not in session.trials:
            raise InputError(_missing("trial", control.trial_id, len(session.trials)))
        return session.trials[control.trial_id]
    if control.rule is not None:
        return _find_rule(session, control.rule, control.target_id)
    return session.run if control.target_id is None else session.targets[control.target_id]


def _missing(noun: str, number: int, count: int) -> str:
    known = f"they are numbered 1 to {count}" if count else "the session has none yet"
    return f"there is no {noun} {number}; {known}"


def _find_rule(session: Session, text: str, target_id: int | None) -> Rule:
    mode = mode_of(session)
    conditions = [mode.stored_condition(session, each) for each in rules.parse(text)]
    for rule in session.rules.values():
        if set(rule.conditions) == set(conditions) and rule.target_id == target_id:
            return rule
    # Before the first candidate is proposed, there is nothing to check a rule against.
    if any(trial.params for trial in session.trials.values()):
        for condition in conditions:
            _check_condition(session, condition)
    return Rule(conditions=conditions, target_id=target_id)


def _check_condition(session: Session, condition: Condition) -> None:
    """Refuses a condition that no candidate meets, as a mistyped rule would go unnoticed."""
    known = session.parameter_names()
    if condition.name not in known:
        raise InputError(
            f"no candidate has a parameter {condition.name!r}; they have {', '.join(known)}"
        )
    values = _possible_values(session, condition.name)
    if not any(rules.matches([condition], {condition.name: value}) for value in values):
        raise InputError(
            f"{rules.as_text([condition])} holds for no candidate; "
            f"{condition.name} can be {', '.join(map(str, values))}"
        )


def _possible_values(session: Session, name: str) -> list[Value]:
    if name == "provider":
        return list({trial.provider: None for trial in session.trials.values()})
    tried = [
        value
        for trial in session.trials.values()
        for each, value in trial.params.items()
        if rules.word(each) == name
    ]
    return list(dict.fromkeys([*tried, *mode_of(session).possible_values(session, name)]))


def _trials_under(session: Session, rule: Rule) -> list[Trial]:
    return [
        trial
        for trial in session.trials.values()
        if rules.covers(rule, trial.target_id, trial.provider, trial.params)
    ]


def _check_trial(session: Session, trial: Trial, verb: Verb) -> None:
    if verb == "pin" and trial.state == "failed":
        cause = "gave a wrong result" if trial.failure_kind == "wrong" else "failed"
        detail = first_line(trial.failure)
        raise InputError(f"trial {trial.id} cannot be pinned: it {cause} ({detail})")
    if verb == "pin" and trial.origin == "imported" and session.server_target:
        raise InputError(f"trial {trial.id} cannot be pinned: it was imported, and has no command")
    if verb == "unprune" and not trial.pruned and session.is_pruned(trial):
        raise InputError(f"trial {trial.id} is pruned by a rule; lift the rule, or pin the trial")


def _name(subject: ControlSubject) -> str:
    match subject:
        case Run():
            return "the session"
        case Target():
            return f"target {subject.id} ({subject.name})"
        case Trial():
            return f"trial {subject.id}"
        case Rule():
            scope = "" if subject.target_id is None else f" on target {subject.target_id}"
            return f"the region {rules.as_text(subject.conditions)}{scope}"
