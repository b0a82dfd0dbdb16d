"""Decides which launches of a search are scored on the accuracy gate, and judges their scores.

The baseline is scored in its first launch, so that a useless gate is found at once. A lossy trial
is scored only when it is about to be confirmed. Scores are kept with the digest of their gate, so
after a change of the gate, those of the old one are simply not found.
"""

from collections.abc import Iterable, Iterator, Mapping

from rocmtune.core.errors import InputError
from rocmtune.core.serving.accuracy import gate_table, noninferiority
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.accuracy import AccuracyVerdict, Gate, Score
from rocmtune.core.session.records import Launch, Params, Target, Trial
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import Value
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.server.trimming import trial_with


def gated_changes(run: ServerRun, params: Mapping[str, Value]) -> Params:
    """Returns the changes that the gate decides on: the lossy ones, if the run has a gate."""
    names = ServerCommand(run).lossy_changes(params) if run.accuracy else []
    return {name: params[name] for name in names}


def lossless_part(run: ServerRun, params: Params) -> Params:
    """Returns the settings with the baseline's value in place of each that the gate decides on."""
    command = ServerCommand(run)
    return params | {name: command.baseline_value(name) for name in gated_changes(run, params)}


def is_in_use(session: Session) -> bool:
    """Returns whether there is a gate, and the space or the given changes hold work for it."""
    run = points.run_of(session)
    if run.accuracy is None:
        return False
    offered = [{name: value} for name, values in (run.searched or {}).items() for value in values]
    given = [each.params for each in session.changes.values() if each.state != "withdrawn"]
    return any(gated_changes(run, params) for params in offered + given)


def baseline_score_among(session: Session, scores: Iterable[Score | None]) -> Score | None:
    """Returns the first of the baseline's scores that the present gate can judge others by."""
    gate, alpha = (
        points.run_of(session).accuracy,
        noninferiority.alpha_for(session.settings.confidence, 0),
    )
    for score in filter(None, scores):
        if gate and score.is_of(gate) and not noninferiority.why_useless(score, gate, alpha):
            return score
    return None


def baseline_launches(session: Session) -> list[Launch]:
    baseline = session.baseline_of(session.server_target) if session.server_target else None
    return points.complete_launches(session, baseline) if baseline else []


def baseline_score(session: Session) -> Score | None:
    return baseline_score_among(session, (each.score for each in baseline_launches(session)))


def _scores_in(session: Session) -> list[Score]:
    of_the_search = [each.score for each in session.launches.values() if each.score]
    return of_the_search + [each.score for each in session.checks.values() if each.score]


def scoring_s(session: Session) -> float:
    """Returns how long the latest scoring took, or 0 before the first."""
    return next((score.duration_s for score in reversed(_scores_in(session))), 0.0)


def leader_s(session: Session, launch_s: float) -> float:
    """Returns the time to score a lossy leader, and to launch it without its lossy settings."""
    return 2 * launch_s + scoring_s(session)


def lacks_the_baseline(session: Session) -> bool:
    return is_in_use(session) and baseline_score(session) is None


def is_to_be_scored(session: Session, trial: Trial, launch: Launch) -> bool:
    is_first_chance = trial.is_baseline and launch.stage == "coarse"
    return launch.stage == "score" or (is_first_chance and lacks_the_baseline(session))


def verdict_on(session: Session, score: Score, baseline: Score, *, before: int) -> AccuracyVerdict:
    """Returns the verdict on a server's score, given how many others were scored before it."""
    gate = points.run_of(session).accuracy
    assert gate is not None
    alpha = noninferiority.alpha_for(session.settings.confidence, before)
    return noninferiority.compare(score, baseline, gate, alpha)


def failure_text(verdict: AccuracyVerdict) -> str:
    return f"it does not pass the accuracy gate: {verdict.text}"


def rejected_with(session: Session, params: Params) -> Trial | None:
    """Returns a trial that did not pass the gate, and all of whose lossy settings are among these.

    Scoring one such trial after another would spend launches until one passed by luck.
    """
    run = points.run_of(session)
    rejected = (t for t in session.trials.values() if t.accuracy and not t.accuracy.has_passed)
    return next(
        (t for t in rejected if gated_changes(run, t.params).items() <= params.items()), None
    )


def fallbacks(session: Session) -> Iterator[tuple[Trial, Params]]:
    """Yields each rejected trial with its settings less one lossy one, where those could pass."""
    for trial in (t for t in session.trials.values() if t.accuracy and not t.accuracy.has_passed):
        command = ServerCommand(points.run_of(session))
        for name in gated_changes(command.run, trial.params):
            params = trial.params | {name: command.baseline_value(name)}
            if not rejected_with(session, params):
                yield trial, params


def judge(writer: Writer, target: Target) -> None:
    """Records what can now be said of each lossy trial, and fails those that may not be kept."""
    session, run = writer.session, points.server_of(target)
    if (gate := run.accuracy) is None:
        return
    trials = [t for t in session.trials_of(target) if t.origin == "measured" and not t.is_baseline]
    for trial in trials:
        if not trial.is_gated and gated_changes(run, trial.params):
            trial.is_gated = True
            writer.save(trial)
    scored = [
        (session.trials[launch.trial_id], launch.score)
        for launch in session.launches.values()
        if launch.state == "complete" and launch.score and launch.score.is_of(gate)
        if session.trials[launch.trial_id].is_gated
    ]
    for before, (trial, score) in enumerate(scored):
        if trial.accuracy is None and (baseline := baseline_score(session)):
            _note(writer, trial, verdict := verdict_on(session, score, baseline, before=before))
            if verdict.has_passed:
                writer.log(f"trial {trial.id}'s {verdict.line}")
    for trial in (t for t in trials if t.is_gated and t.state not in ("failed", "running")):
        if reason := _why_dropped(session, target, trial):
            trial.state, trial.failure_kind, trial.failure = "failed", "wrong", reason
            writer.save(trial)
            writer.log(f"trial {trial.id} is dropped, as {reason}", "warning")


def _why_dropped(session: Session, target: Target, trial: Trial) -> str | None:
    run = points.server_of(target)
    if trial.accuracy and not trial.accuracy.has_passed:
        return failure_text(trial.accuracy)
    part = trial_with(session, target, lossless_part(run, trial.params))
    if part and part.failure_kind == "wrong":
        return f"even without its lossy settings, as trial {part.id}, {part.failure}"
    is_chosen = trial.pinned or trial.by_operator or trial.retries
    if trial.accuracy or is_chosen or not (other := rejected_with(session, trial.params)):
        return None
    settings = ServerCommand(run).describe(gated_changes(run, other.params), with_implied=False)
    return f"it has {settings}, with which trial {other.id} did not pass the accuracy gate"


def _note(writer: Writer, trial: Trial, accuracy: AccuracyVerdict | None) -> None:
    trial.accuracy = accuracy
    writer.save(trial)
    if verdict := writer.session.verdicts.get(trial.id):
        verdict.accuracy = accuracy
        writer.save(verdict)


def gate_after(session: Session, described: ServerRun | None) -> Gate | None:
    """Returns the gate that a session goes on with, whether or not it is described again.

    Raises InputError if that would take the gate from lossy results, which nothing else checked.
    """
    old = points.run_of(session).accuracy
    if described is None:
        return old and gate_table.as_it_is_now(old)
    has_results = any(trial.is_gated and trial.results for trial in session.trials.values())
    has_results |= any(check.score and check.change_ids for check in session.checks.values())
    if described.accuracy is None and old and has_results:
        raise InputError(
            f"{session.folder} has lossy results that only its accuracy gate may judge; name a "
            "gate again, or give --session a new folder"
        )
    return described.accuracy


def _is_another(session: Session, new: Gate | None) -> bool:
    """Returns whether this gate could decide otherwise than the session's own."""
    old = points.run_of(session).accuracy
    if old is None or new is None:
        return old is not new
    has_other_files = any(each.is_of(old) != each.is_of(new) for each in _scores_in(session))
    return has_other_files or (old.digest, old.max_loss) != (new.digest, new.max_loss)


def adopt(writer: Writer, target: Target, gate: Gate | None) -> bool:
    """Stores the gate. If it is another, takes back what the old one decided, and returns True."""
    session, run = writer.session, points.server_of(target)
    if gate == run.accuracy:
        return False
    is_changed = _is_another(session, gate)
    target.server = run.model_copy(update={"accuracy": gate})
    writer.save(target)
    if not is_changed or not (session.launches or session.checks):
        return False
    writer.log("the accuracy gate has changed, so lossy changes are judged again", "warning")
    for trial in session.trials_of(target):
        if trial.origin != "measured" or not ServerCommand(run).lossy_changes(trial.params):
            continue
        unscored = [
            e for e in session.launches_of(trial) if (e.stage, e.state) == ("score", "failed")
        ]
        for launch in unscored:
            launch.state = "cancelled"
            writer.save(launch)
        if trial.state == "failed" and (unscored or trial.failure_kind == "wrong"):
            trial.state = "complete" if trial.results else "queued"
            trial.failure = trial.failure_kind = None
        trial.is_gated = gate is not None
        _note(writer, trial, None)
    judge(writer, target)
    return True
