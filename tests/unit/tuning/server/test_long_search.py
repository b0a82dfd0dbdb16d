"""A search with time for many launches changes many settings in each, and trims them in few."""

import random

import pytest
from support.servers import command_of, launch_of, measured_by, model_folder, server_session
from support.simulated_optimize import GRAPH_SIZES, Optimize, new_session, steps_of
from support.simulated_server import LAUNCH_S, NODE, figures

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.optimization import Phase
from rocmtune.core.session.records import Trial
from rocmtune.core.tuning.server import early_stopping, preparation, study, trimming
from rocmtune.core.tuning.server.launcher import Launcher
from rocmtune.core.tuning.server.planner import LaunchStep, Planner
from rocmtune.core.tuning.server.recorder import LaunchRecorder

NIGHT_S = 8 * 3600
SWITCHES = [f"SWITCH_{letter}" for letter in "ABCDEFGHIJ"]


class Search:
    """A search of ten switches, of which the first two gain, and whose baseline has run."""

    def __init__(self, folder, **settings):
        tables = {
            "server": {"command": f"vllm serve {model_folder()} -tp 8"},
            "search": {"default_space": False},
            "space": {name: [1] for name in SWITCHES},
        }
        self.writer = server_session(folder, tables, NODE, **{"time_s": NIGHT_S} | settings)
        self.session, self.target = self.writer.session, self.writer.session.server_target
        self.changes = ServerCommand(self.target.server).changes
        self.measure(self.session.trials[1])

    def trial(self, params):
        return Trial(target_id=1, provider="vllm", params=self.session.trials[1].params | params)

    def measure(self, trial, stage="coarse"):
        self.writer.save(trial)
        speed = 1.2 ** len(self.changes(trial.params).keys() & SWITCHES[:2])
        launch = launch_of(trial.id, {load: figures(load, speed) for load in (4, 16, 64)}, stage)
        launch.gpus, launch.wall_s = 8, LAUNCH_S
        LaunchRecorder(self.writer).finish(self.target, launch, [])
        return trial

    def propose(self):
        return study.propose(self.session, self.target, 8)

    def next_step(self):
        return Planner(self.session, self.target).plan(can_propose=True)[1]


@pytest.mark.parametrize(
    ("settings", "is_bold"), [({}, True), ({"time_s": 1200}, False), ({"trials": 8}, False)]
)
def test_only_a_long_search_opens_with_many_changes(tmp_path, settings, is_bold):
    search = Search(tmp_path, **settings)
    assert (len(search.changes(search.propose().params)) > 1) == is_bold


def test_a_long_search_still_opens_with_the_remedy_for_what_it_measured(tmp_path):
    writer = new_session(tmp_path / "session", time_s=NIGHT_S)
    session = Optimize(writer, steps_of(500, 1500)).run(["baseline"])
    preparation.fit_to_the_baseline(writer, target := session.server_target, None)
    first = study.propose(session, target, 1)
    assert list(ServerCommand(target.server).changes(first.params)) == [GRAPH_SIZES]


@pytest.mark.parametrize("is_a_phase", [True, False])
def test_only_a_search_that_confirms_keeps_time_from_a_leaders_second_launch(tmp_path, is_a_phase):
    search = Search(tmp_path)
    leader = search.measure(search.trial(dict.fromkeys(SWITCHES[:2], 1)))
    search.target.search_ended_by = "time"
    search.session.run.elapsed_s = spent_s = NIGHT_S - 1.5 * LAUNCH_S
    if is_a_phase:
        # Later phases trim and confirm, in time of their own.
        phase = Phase(name="settings", state="running", budget_s=NIGHT_S, spent_s=spent_s)
        search.writer.save(phase)
    is_launched_again = search.next_step() == LaunchStep(leader, "precise", (4, 16, 64))
    assert is_launched_again == is_a_phase


def test_a_value_that_an_error_names_is_not_tried_again(tmp_path):
    search = Search(tmp_path)
    failed = search.trial(dict.fromkeys(SWITCHES, 1))
    failed.state, failed.failure = "failed", f"{SWITCHES[0]} is not supported"
    search.writer.save(failed)
    tried = [search.changes(search.measure(search.propose()).params) for _ in range(3)]
    assert min(map(len, tried)) > 1 and not any(SWITCHES[0] in each for each in tried)


@pytest.mark.parametrize(("time_s", "count"), [(NIGHT_S, 0), (3600, 8)])
def test_a_long_searchs_first_launches_do_not_wear_out_its_patience(tmp_path, time_s, count):
    search = Search(tmp_path, time_s=time_s)
    for name in SWITCHES[2:]:
        search.measure(search.trial({name: 1}))
    assert study.trials_since_the_front_moved(search.session, search.target) == count


def test_a_candidate_runs_at_the_deciding_load_and_the_baselines_repeats_are_spread(tmp_path):
    search = Search(tmp_path)
    search.writer.save(search.propose())
    step = search.next_step()
    assert (step.trial.id, step.loads, step.lower_loads) == (2, (64,), (16, 4))
    search.session.run.elapsed_s = NIGHT_S / 2
    step = search.next_step()
    assert (step.trial.id, step.loads) == (1, (4, 16, 64))


@pytest.mark.parametrize(
    ("tables", "loads"),
    [
        ({"limits": {"tpot_mean_ms": 20}}, (16, 64)),
        ({"limits": {"tpot_mean_ms": 5}}, (4, 16, 64)),
        ({"search": {"objective": "tok_s_per_user"}}, (4, 16)),
    ],
)
def test_a_load_decides_if_a_candidate_could_win_there(tables, loads):
    run = command_of("any {port}", load={"concurrency": [4, 16, 64]}, **tables).run
    known = points.pooled(run, [launch_of(1, {load: figures(load, 1) for load in (4, 16, 64)})])
    assert early_stopping.deciding_loads(run, known, 0.25) == loads


@pytest.mark.parametrize(("limit_ms", "measured"), [(30, [64]), (20, [64, 16]), (5, [64, 16, 4])])
def test_lower_loads_are_measured_until_one_meets_the_limits(tmp_path, limit_ms, measured):
    search = Search(tmp_path, hopeless=None)
    search.target.server = search.target.server.model_copy(
        update={"limits_ms": {"tpot_mean_ms": limit_ms}}
    )
    search.writer.save(trial := search.trial({SWITCHES[0]: 1}))
    step = LaunchStep(trial, "coarse", (64,), lower_loads=(16, 4))
    launcher = Launcher(search.writer, LaunchRecorder(search.writer), step, None, (), lambda: 0.0)

    server = measured_by(lambda load: figures(load, 1) | {"duration_s": 60})
    launcher._warn_of = lambda report: None
    list(launcher._sweep(server))
    assert [each.load for each in launcher._launch.results] == measured


def trimmed(search, leader):
    """Returns the settings that are kept, and the launches that it took."""
    before = len(search.session.launches)
    while params := (
        found := trimming.trim(search.session, leader, lambda _: True, may_repeat=False)
    ).new_params:
        search.measure(search.trial(params), "trim")
    return list(search.changes(found.kept.params)), len(search.session.launches) - before


def test_eight_idle_settings_are_trimmed_in_one_launch(tmp_path):
    search, luck = Search(tmp_path), random.Random(0)
    for _ in range(14):
        search.measure(search.trial(dict.fromkeys(luck.sample(SWITCHES, 5), 1)))
    leader = search.measure(search.trial(dict.fromkeys(SWITCHES, 1)))
    assert trimmed(search, leader) == (SWITCHES[:2], 1)
    gainers = trimming.settings_that_gained(search.session, search.target, leader.params)
    assert gainers == set(SWITCHES[:2])


def test_a_group_that_was_taken_for_idle_and_is_not_is_halved(tmp_path, monkeypatch):
    idle = dict.fromkeys(SWITCHES, trimming.Effect(0, 0.01))
    monkeypatch.setattr(trimming, "effects_of", lambda *_: idle)
    search = Search(tmp_path)
    kept, launches = trimmed(search, search.measure(search.trial(dict.fromkeys(SWITCHES, 1))))
    assert kept == SWITCHES[:2] and launches < len(SWITCHES)
