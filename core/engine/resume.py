"""Carries a session on: with more work, with other options, or after its engine was killed."""

from collections.abc import Mapping
from dataclasses import replace

from rocmtune.core import secrets
from rocmtune.core.client.commands import Extend
from rocmtune.core.errors import InputError
from rocmtune.core.hardware import stacks
from rocmtune.core.io.display import duration_text
from rocmtune.core.session.records import Environment
from rocmtune.core.session.settings import BUILT_IN_STACK, TIMING_CONDITIONS, Settings
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.mode import INCOMPARABLE, has_timings, reopen_searches
from rocmtune.core.tuning.modes import mode_of


def _is_bound_to_its_setup(session: Session) -> bool:
    return has_timings(session) or bool(session.discoveries)


def check_stack_setup(session: Session) -> None:
    """Refuses a stack that is set up otherwise than when the session was timed.

    This much can be told at once, without a worker. Activating an export is the usual cause.
    """
    recorded = session.run.environment
    if recorded and recorded.stack != BUILT_IN_STACK and _is_bound_to_its_setup(session):
        now = replace(recorded, stack_setup=stacks.setup_of(recorded.stack))
        if differences := recorded.differences(now):
            raise InputError(
                f"{session.folder} was tuned with its stack set up otherwise "
                f"({'; '.join(differences)}); restore that, or give --session a new folder"
            )


def check_cluster(settings: Settings) -> None:
    """Refuses settings with which the Ray cluster that they name cannot be used."""
    if settings.device not in ("auto", "cpu"):
        raise InputError("with --ray, Ray says which GPUs are free; give --device auto, or cpu")
    if not stacks.is_installed("ray"):
        raise InputError("--ray needs Ray, here and on every node: pip install 'rocmtune-tui[ray]'")


def check_request(
    session: Session, request: Extend, settings: Settings, *, is_running: bool = False
) -> None:
    """Refuses a request that does not fit the session. `settings` are those that it leads to."""
    mode_of(session).check_request(session, request, settings, is_running=is_running)
    if settings.collect != session.settings.collect:
        purpose = "collects timings" if session.settings.collect else "tunes"
        raise InputError(f"{session.folder} {purpose}; give --session a new folder")


def stack_for(session: Session, settings: Settings) -> str:
    """Returns the stack to tune for. Installing another does not change a session's own."""
    recorded = session.run.environment
    is_kept = recorded and settings.stack == "auto" and _is_bound_to_its_setup(session)
    return recorded.stack if recorded and is_kept else settings.stack


def settings_with(session: Session, overrides: Mapping[str, object]) -> Settings:
    """Returns the settings after the overrides, which may not change how kernels were timed."""
    settings = session.settings.overridden(overrides)
    for name in TIMING_CONDITIONS:
        old, new = getattr(session.settings, name), getattr(settings, name)
        if old != new and has_timings(session):
            raise InputError(
                f"{session.folder} was timed with {name}={old}, not {new}, {INCOMPARABLE}"
            )
    return settings


def check_environment(session: Session, now: Environment) -> None:
    """Refuses hardware or software other than that on which the session was timed."""
    recorded = session.run.environment
    if recorded and _is_bound_to_its_setup(session) and (differences := recorded.differences(now)):
        raise InputError(
            f"{session.folder} was recorded on other hardware or software "
            f"({'; '.join(differences)}), {INCOMPARABLE}"
        )


def extend(writer: Writer, request: Extend) -> None:
    """Stores the work and the settings of a request that has been checked."""
    run, mode = writer.session.run, mode_of(writer.session)
    secrets.remember(request.secret_values)
    settings = settings_with(writer.session, request.overrides)
    with writer.transaction():
        if any(getattr(settings, n) != getattr(run.settings, n) for n in mode.search_bounds):
            reopen_searches(writer)
        if settings.time_s != run.settings.time_s and run.elapsed_s:
            limit = duration_text(settings.time_s) if settings.time_s else "none"
            writer.log(
                f"the time limit is now {limit}, and {duration_text(run.elapsed_s)} is spent"
            )
        mode.accept_request(writer, request, settings)
        run.settings = settings
        run.inputs = list(dict.fromkeys(run.inputs + request.inputs))
        writer.save(run)


def requeue_interrupted_work(writer: Writer) -> None:
    """Queues again what the last engine left unfinished.

    Failed targets get another try too, since the memory that one lacked may be free by now.
    """
    with writer.transaction():
        for trial in writer.session.trials.values():
            if trial.state in ("compiling", "running") or (
                trial.is_baseline and trial.state == "failed"
            ):
                trial.state, trial.failure, trial.failure_kind = "queued", None, None
                trial.results, trial.bundle, trial.executions, trial.disturbed = {}, None, 0, []
                writer.save(trial)
        for launch in writer.session.launches.values():
            if launch.activity != "ended":
                launch.activity = "ended"
                launch.state = "cancelled" if launch.state == "running" else launch.state
                writer.save(launch)
        for target in writer.session.targets.values():
            if target.state == "failed":
                target.state, target.failure = "queued", None
                writer.save(target)
