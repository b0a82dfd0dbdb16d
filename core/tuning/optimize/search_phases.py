"""The first two phases, which a server's own scheduler carries out."""

import contextlib

from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.io.display import first_line
from rocmtune.core.planning.subject import Subject
from rocmtune.core.serving import logs
from rocmtune.core.session import points, ranking
from rocmtune.core.session.optimization import CHOOSES_EVALUATION, Change
from rocmtune.core.tuning.optimize import changes
from rocmtune.core.tuning.optimize.context import PhaseContext
from rocmtune.core.tuning.optimize.verification import OutOfTimeError
from rocmtune.core.tuning.server import budget, descriptions
from rocmtune.core.tuning.server.lifecycle import Steps
from rocmtune.core.tuning.server.planner import Planner
from rocmtune.core.workers.jobs import Cancelled


def measure_the_baseline(site: PhaseContext) -> Steps[str]:
    session = site.session
    _use_the_estimator_if_it_can(site)
    site.say("preparing")
    while True:
        yield from _until_at_rest(site)
        baseline = session.baseline_of(site.target)
        if baseline and (point := points.operating_point_of(session, baseline)):
            noise = budget.noise_text(session, site.target) or "noise unknown after one launch"
            return f"{descriptions.point_text(session, point)}; {noise}"
        site.say("the baseline is held; resume its trial")
        yield


def search_the_settings(site: PhaseContext) -> Steps[str]:
    site.say("choosing a trial")
    with contextlib.suppress(OutOfTimeError):
        yield from _until_at_rest(site)
    session, standing = site.session, ranking.leaderboard_of(site.session, site.target)
    site.phase.was_short_of_time = site.target.search_ended_by == "time" or site.phase.left_s < 0
    tried = f"{max(0, standing.trials_used - 1)} tried"
    if (leader := standing.challenger) is None:
        return f"none beat the baseline, of {tried}"
    gain_text = descriptions.gain_text(session, leader)
    what = f"{gain_text} with {descriptions.settings_text(session, leader)}"
    return f"trial {leader.id} {'is pinned' if leader.pinned else 'leads'}, {what}, of {tried}"


def propose_the_leader(site: PhaseContext) -> None:
    """Once the search is over, also if it was cut short or skipped."""
    session, phase = site.session, site.session.phases.get("settings")
    if phase is None or phase.is_open or "loads" in phase.facts:
        return
    standing, command = ranking.leaderboard_of(session, site.target), site.command
    leader = standing.best if standing.best and standing.best.pinned else standing.challenger
    trial = leader or standing.baseline
    point = points.operating_point_of(session, trial) if trial else None
    if trial is None or point is None:
        return
    gain = descriptions.gain_of(session, trial)
    given = [each.params for each in changes.in_play(session)]
    settings = [{n: v} for n, v in command.changes(trial.params).items() if {n: v} not in given]
    projected = gain[0] if gain and len(settings) == 1 else None
    loads = Planner(session, site.target).loads_to_confirm(trial)
    phase.facts |= {"load": point.load, "loads": list(loads), "gain": gain and gain[0]}
    site.writer.save(
        phase,
        *(
            Change(name=command.describe(each), source="settings", params=each, projected=projected)
            for each in settings
        ),
    )


def _until_at_rest(site: PhaseContext) -> Steps[None]:
    search, session = site.search, site.session
    search.reconsider()
    try:
        while search.has_work:
            site.check()
            if not search.tick():
                yield
    except (Cancelled, OutOfTimeError):
        while search.wind_down():
            yield
        raise
    if failure := site.target.failure:
        log = logs.path_of(session.folder, next(reversed(session.launches.values())))
        raise RocmtuneError(f"{first_line(failure)}; see {log}")


def _use_the_estimator_if_it_can(site: PhaseContext) -> None:
    session, phase = site.session, site.session.phases["settings"]
    if not phase.facts.pop(CHOOSES_EVALUATION, False):
        return
    try:
        Subject(session, site.target)
    except InputError:
        site.writer.save(phase)
    else:
        session.run.settings = session.settings.overridden({"evaluation": "hybrid"})
        site.writer.save(phase, session.run)
        site.writer.log("the estimator knows this model and GPU, so it leads the search")
