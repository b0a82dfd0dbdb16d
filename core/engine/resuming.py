"""Carrying a session on: with more work, other options, or after its engine was killed."""

from collections.abc import Mapping, Sequence

from rocmtune.core.engine.commands import Extend
from rocmtune.core.errors import InputError
from rocmtune.core.session.records import Environment, Profile, Target
from rocmtune.core.session.settings import TIMING_CONDITIONS, Settings
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer

_ADVICE = "so old and new timings could not be compared; give --session a new folder"


def _has_timings(session: Session) -> bool:
    return any(trial.results for trial in session.trials.values())


def settings_with(session: Session, overrides: Mapping[str, object]) -> Settings:
    settings = session.settings.overridden(overrides)
    for name in TIMING_CONDITIONS:
        old, new = getattr(session.settings, name), getattr(settings, name)
        if old != new and _has_timings(session):
            raise InputError(f"{session.folder} was timed with {name}={old}, not {new}, {_ADVICE}")
    return settings


def check_environment(session: Session, now: Environment) -> None:
    recorded = session.run.environment
    if recorded and _has_timings(session) and (differences := recorded.differences(now)):
        raise InputError(
            f"{session.folder} was recorded on other hardware or software "
            f"({'; '.join(differences)}), {_ADVICE}"
        )


def extend(writer: Writer, request: Extend) -> None:
    session, run = writer.session, writer.session.run
    settings = settings_with(session, request.overrides)
    known = {target.key for target in session.targets.values()}
    added = [target for target in request.targets if target.key not in known]
    with writer.transaction():
        if (settings.time_s, settings.saturation) != (run.settings.time_s, run.settings.saturation):
            _reopen_searches(writer)
        run.settings = settings
        run.inputs = list(dict.fromkeys(run.inputs + request.inputs))
        writer.save(run, *added)
        if request.profile:
            _adopt_profile(writer, request.profile, request.targets)
        if added:
            writer.log(f"added {len(added)} target(s) to the {len(known)} in this session")


def _adopt_profile(writer: Writer, profile: Profile, its_targets: Sequence[Target]) -> None:
    """It replaces an earlier one, whose times would not add up with its own."""
    session = writer.session
    profile.id = session.profile.id if session.profile else 0
    profiled = {target.key: target for target in its_targets}
    for target in session.targets.values():
        found = profiled.get(target.key)
        if target.profiled_us != (found and found.profiled_us):
            target.profiled_us = found.profiled_us if found else None
            target.recoverable_us = found.recoverable_us if found else None
            writer.save(target)
    writer.save(profile)


def _reopen_searches(writer: Writer) -> None:
    for target in writer.session.targets.values():
        if target.search_ended_by:
            target.search_ended_by = None
            writer.save(target)
    for trial in writer.session.trials.values():
        if trial.state == "skipped":
            trial.state = "queued"
            writer.save(trial)


def requeue_interrupted_work(writer: Writer) -> None:
    """Also gives failed targets another try: the memory that one lacked may be free by now."""
    with writer.transaction():
        for trial in writer.session.trials.values():
            if trial.state in ("compiling", "running") or (
                trial.is_baseline and trial.state == "failed"
            ):
                trial.state, trial.failure, trial.failure_kind = "queued", None, None
                trial.results, trial.bundle, trial.executions, trial.disturbed = {}, None, 0, []
                writer.save(trial)
        for target in writer.session.targets.values():
            if target.state == "failed":
                target.state, target.failure = "queued", None
                writer.save(target)
