"""Decides which launches of a search are asked the fixed prompts, and judges their answers.

A launch answers after its timed loads, so a check costs no launch of its own. Only harm needs one:
it is believed once a second launch of the baseline has shown how the baseline itself varies.
A lossy trial is left to the accuracy gate, if the run has one.
"""

from rocmtune.core.serving.load import agreement
from rocmtune.core.session import points
from rocmtune.core.session.records import Launch, Target, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.server import gate_checks

_BASELINES_FOR_HARM = 2


def answers_of(session: Session, trial: Trial | None) -> list[agreement.Passes]:
    launches = points.complete_launches(session, trial) if trial else []
    return [launch.answers for launch in launches if launch.answers]


def expected_s(session: Session, target: Target) -> float:
    """Returns how long one launch should take to answer, by the baseline's latencies so far."""
    baseline = session.baseline_of(target)
    if baseline is None or (point := points.operating_point_of(session, baseline)) is None:
        return 0.0
    return agreement.expected_answering_s(
        points.server_of(target).traffic, point.load, point.metrics
    )


def awaiting_the_baseline(session: Session, target: Target) -> list[Trial]:
    """Returns the candidates that have answered, and have yet to be judged."""
    return [
        trial
        for trial in session.trials_of(target)
        if trial.state == "complete" and not trial.is_baseline and trial.answers is None
        if answers_of(session, trial) and not session.is_pruned(trial) and not trial.is_gated
    ]


def is_to_be_asked(session: Session, trial: Trial, launch: Launch) -> bool:
    """Returns whether this launch is to answer the fixed prompts.

    A candidate is asked once it could be exported, and the baseline when a candidate needs it.
    """
    target, given = session.targets[trial.target_id], len(answers_of(session, trial))
    run = points.server_of(target)
    if launch.stage == "score" or gate_checks.gated_changes(run, trial.params):
        return False
    if trial.is_baseline:
        is_needed = bool(awaiting_the_baseline(session, target))
        return given < (_BASELINES_FOR_HARM if is_needed else 1 if run.searched else 0)
    if launch.stage == "confirm":
        # What a server said with the plug-in in it only steers the search.
        launches = points.complete_launches(session, trial)
        return not any(each.answers and not each.has_plug_in for each in launches)
    if given or launch.stage == "trim":
        return False
    baseline = session.baseline_of(target)
    theirs = (
        points.operating_point_of(session, baseline, points.SEARCH_STAGES) if baseline else None
    )
    ours = points.operating_point(points.pooled(run, [launch]), run.objective)
    meets_limits, value = points.merit(ours, run.objective)
    is_ahead = (meets_limits, value / (1 + session.settings.margin)) > points.merit(
        theirs, run.objective
    )
    is_chosen = trial.pinned or trial.by_operator or launch.stage != "coarse"
    return is_chosen or (meets_limits and is_ahead)


def judge(writer: Writer, target: Target) -> None:
    """Records what can now be said of each candidate's answers, and fails those that are harmed."""
    session = writer.session
    baselines = answers_of(session, session.baseline_of(target))
    for trial in awaiting_the_baseline(session, target) if baselines else ():
        ours = answers_of(session, trial)[-1]
        finding = agreement.compare(ours, baselines, session.settings.answer_tolerance)
        if not finding.is_harmed:
            trial.answers = finding.text
        elif len(baselines) >= _BASELINES_FOR_HARM:
            trial.state, trial.failure_kind = "failed", "wrong"
            trial.failure = f"it harms answers: {finding.text}"
            writer.log(f"trial {trial.id} is dropped, as {trial.failure}", "warning")
        writer.save(trial)
    gate_checks.judge(writer, target)
