"""Carrying a session on: with more work, other options, or after its engine was killed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rocmtune.core import secrets
from rocmtune.core.client.commands import Extend
from rocmtune.core.errors import InputError
from rocmtune.core.hardware import stacks
from rocmtune.core.session import points
from rocmtune.core.session.records import Environment, Profile, Target
from rocmtune.core.session.settings import BUILT_IN_STACK, TIMING_CONDITIONS, Settings
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.optimize import bundle_copy, phase_controls

_ADVICE = "so old and new timings could not be compared; give --session a new folder"


def _has_timings(session: Session) -> bool:
    return any(trial.results for trial in session.trials.values()) or any(
        not check.failure for check in session.checks.values()
    )


def _is_bound_to_its_setup(session: Session) -> bool:
    return _has_timings(session) or bool(session.discoveries)


def check_stack_setup(session: Session) -> None:
    """This much can be told at once, without a worker. Activating an export is the usual cause."""
    recorded = session.run.environment
    if recorded and recorded.stack != BUILT_IN_STACK and _is_bound_to_its_setup(session):
        now = replace(recorded, stack_setup=stacks.setup_of(recorded.stack))
        if differences := recorded.differences(now):
            raise InputError(
                f"{session.folder} was tuned with its stack set up otherwise "
                f"({'; '.join(differences)}); restore that, or give --session a new folder"
            )


def check_cluster(session: Session, settings: Settings) -> None:
    if not settings.ray:
        return
    if session.server_target:
        raise InputError("--ray is for kernels; a server is tuned on the node that it runs on")
    if settings.device not in ("auto", "cpu"):
        raise InputError("with --ray, Ray says which GPUs are free; give --device auto, or cpu")
    if not stacks.is_installed("ray"):
        raise InputError("--ray needs Ray, here and on every node: pip install 'rocmtune-tui[ray]'")


def check_purpose(session: Session, settings: Settings) -> None:
    if settings.collect != session.settings.collect:
        purpose = "collects timings" if session.settings.collect else "tunes"
        raise InputError(f"{session.folder} {purpose}; give --session a new folder")
    if settings.evaluation == "model" and session.phases:
        raise InputError("--evaluation model launches nothing, so nothing could be verified")
    if settings.evaluation != "real" and not session.server_target:
        raise InputError("--evaluation is for servers; kernels are always measured")


def stack_for(session: Session, settings: Settings) -> str:
    """Installing another stack does not change the one that a session began with."""
    recorded = session.run.environment
    is_kept = recorded and settings.stack == "auto" and _is_bound_to_its_setup(session)
    return recorded.stack if recorded and is_kept else settings.stack


def settings_with(session: Session, overrides: Mapping[str, object]) -> Settings:
    settings = session.settings.overridden(overrides)
    for name in TIMING_CONDITIONS:
        old, new = getattr(session.settings, name), getattr(settings, name)
        if old != new and _has_timings(session):
            raise InputError(f"{session.folder} was timed with {name}={old}, not {new}, {_ADVICE}")
    return settings


def check_environment(session: Session, now: Environment) -> None:
    recorded = session.run.environment
    if recorded and _is_bound_to_its_setup(session) and (differences := recorded.differences(now)):
        raise InputError(
            f"{session.folder} was recorded on other hardware or software "
            f"({'; '.join(differences)}), {_ADVICE}"
        )


def check_targets(session: Session, request: Extend, *, is_running: bool = False) -> None:
    """A server's session keeps its command, load and limits once anything is measured."""
    ours = session.server_target
    theirs = next((target for target in request.targets if target.server), None)
    if request.targets and (ours is None) != (theirs is None):
        kind = "a server" if ours else "kernels"
        raise InputError(f"{session.folder} tunes {kind}; give --session a new folder")
    if ours and theirs and (_has_timings(session) or is_running):
        old, new = points.server_of(ours).identity(), points.server_of(theirs).identity()
        if changed := [name.removesuffix("_digest") for name in old if old[name] != new[name]]:
            raise InputError(
                f"{session.folder} was measured with another {', '.join(changed)}, {_ADVICE}"
            )


def _adopt_server(writer: Writer, target: Target, described: Target) -> None:
    """The space may change. What was exported when the first result was taken stays."""
    old, new = points.server_of(target), points.server_of(described)
    if _has_timings(writer.session):
        if new.inherited_env != old.inherited_env:
            writer.log(
                "your shell exports other server variables now; the session keeps its own",
                "warning",
            )
        traits = old.traits.model_copy(update={"config": old.traits.config or new.traits.config})
        kept = {
            name: getattr(old, name) for name in ("inherited_env", "inherited_masks", "capacities")
        }
        secret_env = tuple(dict.fromkeys([*old.secret_env, *new.secret_env]))
        new = new.model_copy(update={**kept, "secret_env": secret_env, "traits": traits})
    settled = {name: getattr(old, name) for name in ("searched", "negatable", "listed_flags")}
    if new.model_copy(update=settled) != old:
        target.server, target.spec, target.name = new, described.spec, described.name
        target.objective, target.device_count = described.objective, described.device_count
        _reopen_searches(writer)
        writer.save(target)


def extend(writer: Writer, request: Extend) -> None:
    session, run = writer.session, writer.session.run
    secrets.remember(request.secret_values)
    settings = settings_with(session, request.overrides)
    known = {target.key for target in session.targets.values()}
    added = [t for t in request.targets if t.key not in known and not t.server]
    server = session.server_target
    bounds = (
        ["time_s", "patience", "strategy", "evaluation"]
        if server
        else ["time_s", "saturation", "retune"]
    )
    with writer.transaction():
        if any(getattr(settings, name) != getattr(run.settings, name) for name in bounds):
            _reopen_searches(writer)
        if server and request.targets:
            _adopt_server(writer, server, request.targets[0])
        if (settings.time_s or math.inf) > (run.settings.time_s or math.inf):
            phase_controls.go_on_with_more_time(writer)
        if request.bundle_output:
            bundle_copy.order_a_copy(writer, request.bundle_output)
        run.settings = settings
        run.inputs = list(dict.fromkeys(run.inputs + request.inputs))
        writer.save(run, *added)
        _drop_other_versions(writer, request.targets)
        if request.profile:
            _adopt_profile(writer, request.profile, request.targets)
        if added:
            writer.log(f"added {len(added)} target(s) to the {len(known)} in this session")


def _drop_other_versions(writer: Writer, given: Sequence[Target]) -> None:
    """Of a user's file, only the version that was given last counts."""
    digests = {t.spec["_file"]: t.spec["_digest"] for t in given if "_file" in t.spec}
    for file, digest in digests.items():
        its = [t for t in writer.session.targets.values() if t.spec.get("_file") == file]
        if any(not target.pruned and target.spec["_digest"] != digest for target in its):
            for target in its:
                target.pruned = target.spec["_digest"] != digest
            writer.save(*its)
            writer.log(f"{its[0].source} has changed, so its earlier targets are pruned")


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
        for launch in writer.session.launches.values():
            if launch.state == "running":
                launch.state, launch.activity = "cancelled", "ended"
                writer.save(launch)
        for target in writer.session.targets.values():
            if target.state == "failed":
                target.state, target.failure = "queued", None
                writer.save(target)
