"""Runs the last two phases: it launches the verification's servers, and writes the bundle."""

import time
from pathlib import Path

from rocmtune.core.io.display import counted, first_line, number_text
from rocmtune.core.serving import argv, space
from rocmtune.core.serving.load import load_search
from rocmtune.core.session import points
from rocmtune.core.session.optimization import BUNDLE_FOLDER, Change, CheckLaunch
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import Launch
from rocmtune.core.tuning.optimize import (
    bundle,
    changes,
    gate_scores,
    live_tables,
    phase_controls,
    setup_check,
    time_plan,
    wording,
)
from rocmtune.core.tuning.optimize.checks import is_a_timed_audit
from rocmtune.core.tuning.optimize.context import PhaseContext
from rocmtune.core.tuning.optimize.facts import SettingsFacts, VerifyFacts
from rocmtune.core.tuning.optimize.time_plan import OutOfTimeError
from rocmtune.core.tuning.optimize.verification import Verification
from rocmtune.core.tuning.server import descriptions, preparation, scoring
from rocmtune.core.tuning.server.budget import typical_launch_s
from rocmtune.core.tuning.server.lifecycle import LaunchError, Server, Steps

_PURPOSES = {"audit": "answers of", "score": "accuracy of"}


def verify(context: PhaseContext) -> Steps[str]:
    """Runs the verify phase, and returns its note."""
    session, phase = context.session, context.phase
    needed_s = time_plan.FEWEST_TO_VERIFY * typical_launch_s(session)
    if session.launches and not session.checks and phase.left_s < needed_s / 2:
        raise OutOfTimeError
    yield from _check_the_flags(context)
    _note_the_setup(context)
    yield from Verification(context.writer, lambda check: _launch(context, check)).run()
    every, kept = changes.in_play(session), changes.kept(session)
    if not kept:
        if all(each.reason == changes.NOT_VERIFIED for each in every):
            return "its time ran out before a verdict"
        if len(reasons := {each.reason for each in every}) > 1:
            return f"all {len(every)} changes were dropped"
        return (
            f"{every[0].name if len(every) == 1 else 'each change'} was dropped, as {reasons.pop()}"
        )
    return (
        f"kept {len(kept)} of {counted(len(every), 'change')}, {wording.gain_text(phase.verdict)}"
    )


def write_the_bundle(context: PhaseContext) -> Steps[str]:
    """Runs the bundle phase, and returns its note."""
    yield
    folder = context.session.folder / BUNDLE_FOLDER
    bundle.write(context.session, folder)
    return f"wrote {folder}"


def _check_the_flags(context: PhaseContext) -> Steps[None]:
    """Checks the changes against the server's help, where no search has done so.

    The help also says which flags have a --no- twin.
    """
    command = context.command
    given = changes.params_of(changes.in_play(context.session), "")
    if (
        command.run.searched is None
        and any(map(argv.is_flag, given))
        and not context.session.checks
    ):
        context.say("reading the server's help")
        if found := (yield from context.watching(preparation.read_help(context.session, command))):
            space.check_against(found, command, list(given.items()))
            context.target.server = preparation.with_help(command.run, found)
            context.writer.save(context.target)


def _note_the_setup(context: PhaseContext) -> None:
    command, phase = context.command, context.phase
    is_cpu = context.environment.kind == "cpu"
    now = setup_check.facts(command.program, command.run.folder, is_cpu=is_cpu)
    if (before := VerifyFacts.of(context.session).holds_for) is None:
        VerifyFacts(holds_for=now).add_to(phase)
    elif before != now:
        context.writer.log(
            "the server's software has changed, so all is verified afresh", "warning"
        )
        phase_controls.reopen(context.writer, "verify")
        context.check()
    context.writer.save(phase)


def _launch(context: PhaseContext, check: CheckLaunch) -> Steps[None]:
    session = context.session
    applied = [session.changes[each] for each in check.change_ids]
    params = changes.params_of(applied, session.folder)
    is_audit = check.stage == "audit"
    params |= changes.logging_for(applied) if is_audit else {}
    number = len(session.checks) + 1
    log = session.folder / "logs" / f"check-{number}.log"
    purpose = _PURPOSES.get(check.stage, f"round {check.repeat + 1},")
    label = f"check {number}: {purpose} {wording.names_text(session, check.change_ids)}"
    context.say(label)
    started_at = time.monotonic()
    if judged := live_tables.to_judge(context, applied) if is_audit else []:
        # Should this launch fail, the next is made without the plug-in's live changes.
        live_tables.note_a_try(context, {change.id: [] for change in judged})

    def work(server: Server) -> Steps[None]:
        nonlocal started_at
        check.version = (yield from server.wait_for_a_token()).version
        check.gpus = server.gpus
        if is_a_timed_audit(session, check):
            yield from _time(context, server, check)
        if is_audit:
            yield from _audit(context, server, check, applied, log)
        elif check.stage != "score":
            yield from _time(context, server, check)
        if gate_scores.is_to_be_scored(session, check):
            context.say(f"{label}, running the accuracy gate")
            baseline = gate_scores.baseline_score(session) if applied else None
            check.score = yield from scoring.score(context.writer, server, baseline)
        if used := [change for change in judged if check.signs_seen.get(change.id)]:
            judging_from = time.monotonic()
            yield from live_tables.judge(context, server, applied, used, _best_load(context, check))
            started_at += time.monotonic() - judging_from

    try:
        yield from context.launch(params, log, work, with_a_channel=bool(judged))
    except LaunchError as error:
        if judged:
            context.writer.log(
                f"{label} runs again without live changes: {first_line(str(error))}", "warning"
            )
            return
        check.failure, check.cause, check.results = str(error), error.cause, []
    # Few launches are scored, so that time is kept out of what a launch is said to take.
    started_at += check.score.duration_s if check.score else 0.0
    check.wall_s, check.ended_at = time.monotonic() - started_at, time.time()
    with context.writer.transaction():
        context.writer.save(check)
        if check.failure:
            context.writer.log(f"{label} failed: {first_line(check.failure)}; see {log}", "warning")
        elif check.results:
            context.writer.log(f"{label}: {_figure_text(context, check)}")


def _loads(context: PhaseContext) -> list[float]:
    """Returns the loads at which the search's leader and the baseline are best, or else all."""
    return list(SettingsFacts.of(context.session).loads or context.command.run.traffic.loads)


def _best_load(context: PhaseContext, check: CheckLaunch) -> float:
    """Returns the load at which a server with the changes is best, or else the highest."""
    best = points.operating_point(_points_of(context, check), context.command.run.objective)
    return SettingsFacts.of(context.session).load or (best.load if best else _loads(context)[-1])


def _must_find_the_loads(context: PhaseContext) -> bool:
    """Returns whether neither the run file nor a search has said where to compare."""
    known = SettingsFacts.of(context.session).loads or VerifyFacts.of(context.session).loads
    return context.command.run.traffic.finds_its_load and not known


def _loads_to_time(context: PhaseContext) -> list[float]:
    """Returns the loads of every timed launch. Any that the audits have found are then fixed."""
    session, run = context.session, context.command.run
    if _must_find_the_loads(context):
        baseline, changed = _audited_points(context, changed=False), _audited_points(context)
        best = points.operating_point(changed or baseline, run.objective)
        assert best is not None
        is_rate = run.traffic.is_open_loop
        loads = load_search.loads_to_compare(best, baseline, is_rate, run.objective)
        VerifyFacts(loads=loads).add_to(context.phase)
        context.writer.save(context.phase)
    return VerifyFacts.of(session).loads or _loads(context)


def _audited_points(context: PhaseContext, *, changed: bool = True) -> list[Point]:
    """Returns the points of the latest audit that has searched, with changes or without."""
    audits = [
        check
        for check in context.session.checks.values()
        if check.stage == "audit" and check.results and bool(check.change_ids) == changed
    ]
    return _points_of(context, audits[-1]) if audits else []


def _points_of(context: PhaseContext, check: CheckLaunch) -> list[Point]:
    launch = Launch(trial_id=0, stage="confirm", results=check.results)
    return points.pooled(context.command.run, [launch])


def _audit(
    context: PhaseContext, server: Server, check: CheckLaunch, applied: list[Change], log: Path
) -> Steps[None]:
    check.answers = yield from server.answer(_loads(context))
    if _must_find_the_loads(context):
        earlier = _audited_points(context, changed=False)
        best = points.operating_point(earlier, context.command.run.objective)
        start = best.load if best else None
        check.results = yield from context.passes(server).find_the_highest_load(start)
    check.signs_seen = changes.count_log_matches(log, applied, context.session.folder)
    if any(check.signs_seen[each.id] < len(each.signs) for each in applied if each.signs):
        for load in _loads(context):
            yield from server.measure(load)
        check.signs_seen = changes.count_log_matches(log, applied, context.session.folder)


def _time(context: PhaseContext, server: Server, check: CheckLaunch) -> Steps[None]:
    for load in _loads_to_time(context):
        _, result = yield from context.passes(server).measure(load)
        check.results.append(result)


def _figure_text(context: PhaseContext, check: CheckLaunch) -> str:
    run = context.command.run
    point = points.operating_point(_points_of(context, check), run.objective)
    assert point is not None
    figure = number_text(point.metrics[run.objective])
    label = descriptions.label_of(context.session, run.objective)
    past = "" if point.meets_limits else ", past the limits"
    return f"{figure} {label} at {run.traffic.load_text(point.load)}{past}"
