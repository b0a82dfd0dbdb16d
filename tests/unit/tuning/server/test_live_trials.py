"""Which trials a running server takes, and what the budget makes of them."""

from dataclasses import replace

from support.servers import launch_of, model_folder, server_session
from support.simulated_server import NODE, figures

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.live_channel import LiveSettings
from rocmtune.core.session.records import Trial
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.server import answer_checks, forecasts, live_trials, study
from rocmtune.core.tuning.server.budget import Budget
from rocmtune.core.tuning.server.live_search import LiveSearch
from rocmtune.core.tuning.server.planner import LaunchStep, Planner
from rocmtune.core.tuning.server.recorder import LaunchRecorder
from rocmtune.core.tuning.server.scheduler import ServerScheduler
from rocmtune.core.tuning.server.trimming import launches_to_trim

TOKENS, AITER = "--max-num-batched-tokens", "VLLM_ROCM_USE_AITER"


class Search:
    """A search whose baseline has run at speed 1."""

    def __init__(self, folder, **settings):
        tables = {
            "server": {"command": f"vllm serve {model_folder()} -tp 8"},
            "search": {"default_space": False},
            "space": {"max_batched_tokens": [1024, 2048, 4096, 8192], "aiter": [0, 1]},
        }
        self.writer = server_session(folder, tables, NODE, **{"time_s": 8 * 3600} | settings)
        self.session, self.target = self.writer.session, self.writer.session.server_target
        self.command = ServerCommand(self.target.server)
        self.measure(self.session.trials[1], 1)

    def trial(self, tokens, aiter=1):
        return Trial(target_id=1, provider="vllm", params={AITER: aiter, TOKENS: tokens})

    def measure(self, trial, speed, host=None):
        self.writer.save(trial)
        launch = launch_of(trial.id, {4: figures(4, speed)}, "coarse")
        launch.gpus, launch.host_id = 8, host and host.launch.id
        launch.start_s, launch.wall_s = (None, 100) if host else (300, 400)
        LaunchRecorder(self.writer).finish(self.target, launch, [])
        return launch

    def host(self, tokens, speed, aiter=1):
        launch = self.measure(trial := self.trial(tokens, aiter), speed)
        launch.live_settings, limits = [TOKENS], {TOKENS: 4096 if tokens == "default" else tokens}
        return live_trials.Host(self.command, launch, trial.params, LiveSettings(limits, limits))

    def budgets_tried_in(self, host, speeds):
        tried = []
        while trial := self.live.next_in(host):
            tried.append(trial.params[TOKENS])
            self.measure(trial, speeds[tried[-1]], host)
        return tried

    @property
    def live(self):
        return LiveSearch(self.session, self.target, 8, None)


def test_a_server_takes_only_lower_values_of_its_live_settings(tmp_path):
    search = Search(tmp_path)
    unset, given = search.host("default", 1), search.host(2048, 1)
    assert unset.values_for({AITER: 1, TOKENS: 1024}) == {TOKENS: 1024}
    assert unset.values_for({AITER: 1}) == {TOKENS: 4096}
    assert unset.values_for({AITER: 1, TOKENS: 8192}) is None
    assert unset.values_for({AITER: 0, TOKENS: 1024}) is None
    assert given.values_for({AITER: 1, TOKENS: "default"}) is None


def test_a_setting_that_the_server_reports_otherwise_than_its_flag_is_not_live(tmp_path):
    found = LiveSettings({TOKENS: 1024, "--max-num-seqs": 256, "--block-size": 16}, {})
    names = live_trials.changeable(Search(tmp_path).command, {TOKENS: 2048}, found)
    assert names == ["--max-num-seqs"]


def test_a_leader_finds_its_best_value_and_a_loser_does_not_repeat_the_curve(tmp_path):
    search = Search(tmp_path)
    assert 4096 in search.budgets_tried_in(search.host(8192, 1.2), {4096: 1.3, 2048: 1.1, 1024: 1})
    loser = search.host(8192, 0.9, aiter=0)
    assert search.live.next_in(loser) is None


def test_no_trial_is_added_where_trials_are_counted(tmp_path):
    search = Search(tmp_path, trials=10)
    assert search.live.next_in(search.host(8192, 1.2)) is None


def test_one_forecast_serves_both_the_live_choice_and_the_strategys(tmp_path, monkeypatch):
    search, built = Search(tmp_path, trials=10), []
    monkeypatch.setattr(forecasts, "guide_of", lambda *given: built.append(given))
    quiet = InterferenceMonitor(search.writer, NODE.devices, is_watched=False)
    ServerScheduler(search.writer, NODE, search.target, quiet)._next_in(search.host(8192, 1.2))
    assert len(built) == 1 and search.session.trials[3].state == "queued"


def test_a_launch_for_a_live_setting_alone_gets_its_largest_value(tmp_path):
    search = Search(tmp_path)
    assert search.live.roomiest_for(search.trial(4096, aiter=0)) is None
    search.host(1024, 1.2)
    assert search.live.roomiest_for(search.trial(4096)).params == {AITER: 1, TOKENS: 8192}


def test_live_trials_do_not_wear_out_the_patience(tmp_path):
    search = Search(tmp_path, time_s=3600)
    search.measure(search.trial(1024), 1, search.host(8192, 1.2))
    assert study.trials_since_the_front_moved(search.session, search.target) == 0


def test_a_live_trial_never_takes_the_confirmations_time(tmp_path):
    search = Search(tmp_path)
    host = search.host(8192, 1.2)
    search.writer.save(search.trial(1024))
    assert isinstance(Planner(search.session, search.target).in_a_running_server(host), LaunchStep)
    search.session.run.elapsed_s = 8 * 3600 - Budget.of(search.session, search.target).reserve_s
    assert Planner(search.session, search.target).in_a_running_server(host) is None


def test_the_search_leaves_time_for_the_winners_answers(tmp_path):
    search = Search(tmp_path)
    session, target, host = search.session, search.target, search.host(8192, 1.2)
    search.writer.save(search.trial(1024))
    answering_s = answer_checks.expected_s(session, target)
    assert answering_s > 0.2
    budget = Budget.of(session, target)
    launches_s = budget.reserve_s + launches_to_trim(2) * budget.launch_s
    last_start_s = 8 * 3600 - launches_s - answering_s - host.trial_s
    for late_s, is_tried in [(-0.1, True), (0.1, False)]:
        session.run.elapsed_s = last_start_s + late_s
        assert (Planner(session, target).in_a_running_server(host) is not None) == is_tried


def test_the_budget_counts_live_trials(tmp_path):
    search = Search(tmp_path)
    budget = replace(Budget.of(search.session, search.target), space_size=None)
    # 56 launches of 400 s are left: 28 servers, each with four more trials of 100 s.
    assert (replace(budget, live_trials=0).candidates, budget.candidates) == (56, 140)
    assert "up to 56 to try settings" in budget.text() and "tries up to 140" in budget.text()
