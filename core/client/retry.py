"""Gives a trial that has failed another run."""

from rocmtune.core.errors import InputError
from rocmtune.core.session.records import Trial
from rocmtune.core.session.store import Writer


def retry(writer: Writer, trial_id: int) -> str:
    """Carries out the operator's `retry`."""
    session = writer.session
    if (trial := session.trials.get(trial_id)) is None:
        raise InputError(
            f"there is no trial {trial_id}; `rocmtune export --format trials` lists them"
        )
    if trial.state != "failed":
        raise InputError(f"trial {trial.id} has not failed; it is {session.trial_status(trial)}")
    search = session.phases.get("settings")
    is_late = search is not None and not search.is_open and not trial.is_baseline
    message = f"queued trial {trial.id} again"
    with writer.transaction():
        trial.retries += 1
        requeue(writer, trial)
        writer.log(message)
    return message + ("; `rocmtune redo DIR settings` goes back to the search" if is_late else "")


def requeue(writer: Writer, trial: Trial) -> None:
    """Queues a trial again. Its failures stay in the records, but no longer count against it."""
    session = writer.session
    target, launches = session.targets[trial.target_id], session.launches_of(trial)
    for launch in launches:
        if launch.state == "failed" or (launch.answers and trial.failure_kind == "wrong"):
            launch.state = "cancelled" if launch.state == "failed" else launch.state
            launch.answers = {}
            writer.save(launch)
    trial.state, trial.failure, trial.failure_kind = "queued", None, None
    if not target.server:
        trial.results, trial.bundle, trial.executions, trial.disturbed = {}, None, 0, []
    if trial.is_baseline or target.state != "failed":
        target.state, target.failure = "queued", None
    writer.save(trial, target)
