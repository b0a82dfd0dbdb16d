"""The order in which a search tries the catalogue's suggestions, and what it learns from each."""

import pytest
from support.servers import model_folder
from support.simulated_server import LAUNCH_S, carry_on, simulate

from rocmtune.core.client.commands import Control, Edit
from rocmtune.core.engine import controls
from rocmtune.core.serving import space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import ranking


def searched(folder, speed, flags="-tp 8", **settings):
    """Returns the changes of each candidate by their labels, and the session."""
    server = {"command": f"vllm serve {model_folder()} {flags}"}
    session = simulate(folder, speed, 0, {"server": server}, **settings).session
    command = ServerCommand(session.server_target.server)
    trials = [t for t in session.trials.values() if not (t.is_baseline or t.trimmed_from)]
    return [
        {command.label(n): v for n, v in command.changes(t.params).items()} for t in trials
    ], session


def test_what_seldom_loses_is_tried_at_once_and_then_one_by_one_if_that_lost(tmp_path):
    def speed(by_role):
        return (0.5 if by_role["aiter"] else 1) * (1.5 if by_role["max_seqs"] == 64 else 1)

    tries, session = searched(tmp_path, speed, "-tp 8 --max-num-seqs 8", trials=5)
    assert tries[:3] == [{"aiter": 1, "max_seqs": 64}, {"aiter": 1}, {"max_seqs": 64}]
    assert "AITER's kernels" in session.trials[2].reason
    assert "more streams than the server runs" in session.trials[2].reason
    # AITER's back ends are not tried once AITER has lost.
    assert tries[3] == {"max_seqs": 64, "tp": 4}


def test_a_direction_is_followed_while_it_gains_and_left_when_it_loses(tmp_path):
    def speed(by_role):
        budget = by_role["max_batched_tokens"]
        return {8: 1, 4: 0.8}.get(by_role["tp"], 0.5) * {8192: 1.1, 4096: 1.2}.get(budget, 1)

    tries, _ = searched(tmp_path, speed, strategy="mutate", trials=8)
    assert [each["tp"] for each in tries if "tp" in each] == [4]
    budgets = [each.get("max_batched_tokens") for each in tries]
    assert budgets[budgets.index(8192) + 1] == 4096


def test_two_gains_that_were_found_apart_are_put_together(tmp_path):
    def speed(by_role):
        return (1.5 if by_role["aiter"] else 1) * (1.2 if by_role["tp"] == 4 else 1)

    writer = simulate(tmp_path, speed, 0, trials=2, strategy="mutate")
    controls.carry_out(writer, Edit(1, {"tp": "4"}))
    writer.session.run.settings = writer.session.settings.overridden({"trials": 5})
    carry_on(writer, speed, 0)
    reasons = [trial.reason or "" for trial in writer.session.trials.values()]
    assert any(reason.startswith("trial 2 with tp=4, as") for reason in reasons)


@pytest.mark.parametrize("strategy", ["bayesian", "mutate", "grid", "random"])
def test_each_trial_says_why_it_was_tried_and_none_has_an_idle_switch(tmp_path, strategy):
    tries, session = searched(tmp_path, lambda _: 1.0, strategy=strategy, trials=10, patience=None)
    assert len(tries) == 9
    for trial in list(session.trials.values())[1:]:
        start, _, why = trial.reason.partition(", as ")
        assert start.startswith("trial 1 with ") and "=" in start and why
    assert all("aiter" in each for each in tries if "AITER" in str(each))


def test_a_grid_begins_with_single_changes_in_the_order_of_their_promise(tmp_path):
    tries, _ = searched(tmp_path, lambda _: 1.0, strategy="grid", trials=8)
    assert tries[0] == {"aiter": 1} and {len(each) for each in tries} == {1}


def test_a_rule_can_name_a_label_and_closing_a_huge_space_ends_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr(space, "_MOST_POINTS_WALKED", 100)
    writer = simulate(tmp_path, trials=1, strategy="mutate")
    for rule in ("graph_partition=true", "graph_partition!=true"):
        controls.carry_out(writer, Control("prune", rule=rule))
    writer.session.run.settings = writer.session.settings.overridden({"trials": 5})
    carry_on(writer)
    assert len(writer.session.trials) == 1


def test_fourteen_launches_of_the_whole_catalogue_prove_more_than_aiter_and_a_back_end(tmp_path):
    for seed in range(3):
        session = simulate(tmp_path / str(seed), seed=seed, time_s=14.5 * LAUNCH_S).session
        standing = ranking.leaderboard_of(session, session.server_target)
        by_role = ServerCommand(session.server_target.server).by_role(standing.best.params)
        assert standing.outcome == "faster" and by_role["tp"] < 8 and by_role["aiter"] == 1
