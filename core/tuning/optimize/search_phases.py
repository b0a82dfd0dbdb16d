"""Runs the baseline and settings phases, through a server's own scheduler."""

import contextlib

from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.io.display import first_line
from rocmtune.core.planning.modelled_server import ModelledServer
from rocmtune.core.serving import logs
from rocmtune.core.session import points, ranking
from rocmtune.core.session.optimization import Change
from rocmtune.core.session.records import Params, Trial
from rocmtune.core.tuning.optimize import changes, time_plan
from rocmtune.core.tuning.optimize.context import PhaseContext
from rocmtune.core.tuning.optimize.facts import SettingsFacts
from rocmtune.core.tuning.optimize.time_plan import OutOfTimeError
from rocmtune.core.tuning.server import budget, descriptions, trimming
from rocmtune.core.tuning.server.lifecycle import Steps
from rocmtune.core.tuning.server.planner import Planner
from rocmtune.core.workers.jobs import Cancelled


def measure_the_baseline(context: PhaseContext) -> Steps[str]:
    """Runs the baseline phase, and returns its note."""
    session = context.session
    _use_the_estimator_if_it_can(context)
    context.say("preparing")
    while True:
        yield from _until_at_rest(context)
        baseline = session.baseline_of(context.target)
        if baseline and (point := points.operating_point_of(session, baseline)):
            noise = budget.noise_text(session, context.target) or "noise unknown after one launch"
            return f"{descriptions.point_text(session, point)}; {noise}"
        context.say("the baseline is held; resume its trial")
        yield


def search_the_settings(context: PhaseContext) -> Steps[str]:
    """Runs the settings phase, and returns its note."""
    context.say("choosing a trial")
    with contextlib.suppress(OutOfTimeError):
        yield from _until_at_rest(context)
    session, leaderboard = context.session, ranking.leaderboard_of(context.session, context.target)
    context.phase.was_short_of_time = (
        context.target.search_ended_by == "time" or context.phase.left_s < 0
    )
    tried = f"{max(0, leaderboard.trials_used - 1)} tried"
    if (leader := leaderboard.challenger) is None:
        return f"none beat the baseline, of {tried}"
    gain_text = descriptions.gain_text(session, leader)
    what = f"{gain_text} with {descriptions.settings_text(session, leader)}"
    return f"trial {leader.id} {'is pinned' if leader.pinned else 'leads'}, {what}, of {tried}"


def propose_the_leader(context: PhaseContext) -> None:
    """Turns the leader's settings into changes once the search is over, however it ended."""
    session, phase = context.session, context.session.phases.get("settings")
    if phase is None or phase.is_open or SettingsFacts.of(session).loads is not None:
        return
    leaderboard, command = ranking.leaderboard_of(session, context.target), context.command
    leader = (
        leaderboard.best if leaderboard.best and leaderboard.best.pinned else leaderboard.challenger
    )
    if leader and not leader.pinned and not time_plan.can_tell_changes_apart(session):
        leader = _without_idle_settings(context, leader)
    trial = leader or leaderboard.baseline
    point = points.operating_point_of(session, trial) if trial else None
    if trial is None or point is None:
        return
    gain = descriptions.gain_of(session, trial)
    given = [each.params for each in changes.in_play(session)]
    settings = [{n: v} for n, v in command.changes(trial.params).items() if {n: v} not in given]
    projected = gain[0] if gain and len(settings) == 1 else None
    loads = Planner(session, context.target).loads_to_confirm(trial)
    SettingsFacts(load=point.load, loads=list(loads), gain=gain[0] if gain else None).add_to(phase)
    context.writer.save(
        phase,
        *(
            Change(name=command.describe(each), source="settings", params=each, projected=projected)
            for each in settings
        ),
    )


def _without_idle_settings(context: PhaseContext, leader: Trial) -> Trial:
    """Returns a trial with fewer of the leader's settings, if the search has one that is as fast.

    Changes that are timed as one would all be kept, also one that leads only by chance.
    """
    session = context.session

    def is_measured(params: Params) -> bool:
        trial = trimming.trial_with(session, context.target, params)
        return trial is not None and trial.state == "complete"

    kept = trimming.trim(session, leader, is_measured, may_repeat=False).kept
    if kept is not leader:
        context.writer.log(
            f"trial {kept.id} is verified in place of trial {leader.id}, as it is about as fast "
            "with fewer settings, and there is no time to test the others"
        )
    return kept


def _until_at_rest(context: PhaseContext) -> Steps[None]:
    search, session = context.search, context.session
    search.reconsider()
    try:
        while search.has_work:
            context.check()
            if not search.tick():
                yield
    except (Cancelled, OutOfTimeError):
        while search.wind_down():
            yield
        raise
    if failure := context.target.failure:
        log = logs.path_of(session.folder, next(reversed(session.launches.values())))
        raise RocmtuneError(f"{first_line(failure)}; see {log}")


def _use_the_estimator_if_it_can(context: PhaseContext) -> None:
    session, phase = context.session, context.session.phases["settings"]
    choice = SettingsFacts(chooses_evaluation=SettingsFacts.of(session).chooses_evaluation)
    choice.remove_from(phase)
    if not choice.chooses_evaluation:
        return
    try:
        ModelledServer(session, context.target)
    except InputError:
        context.writer.save(phase)
    else:
        session.run.settings = session.settings.overridden({"evaluation": "hybrid"})
        context.writer.save(phase, session.run)
        context.writer.log("the estimator knows this model and GPU, so it leads the search")
