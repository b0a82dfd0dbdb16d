"""A search's first candidate comes from the baseline's steps, or from an earlier session."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.servers import model_folder
from support.simulated_optimize import (
    CHAT,
    GRAPH_SIZES,
    MOE,
    ONE_GPU,
    Optimize,
    new_session,
    steps_of,
)
from support.simulated_server import simulate

from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import places
from rocmtune.core.session.optimization import Change
from rocmtune.core.tuning.optimize import changes
from rocmtune.core.tuning.server import preparation, study

BUDGET = "--max-num-batched-tokens"
CHAT_STEPS = steps_of(500, 1500)


def first_candidate(writer, steps=CHAT_STEPS):
    """Returns its changes and its reason."""
    session = Optimize(writer, steps).run(["baseline", "settings"])
    trial = session.trials[2]
    return ServerCommand(session.server_target.server).changes(trial.params), trial.reason


@pytest.mark.parametrize(
    ("stated", "shortest", "longest"), [(1500, 500, 1500), (100, 500, 1500), (1500, 520, 600)]
)
def test_graphs_reach_the_steps_that_were_seen_whatever_the_load_suggests(
    tmp_path, stated, shortest, longest
):
    steps = steps_of(shortest, longest)
    writer = new_session(tmp_path / "session", CHAT | {"input_tokens": stated}, trials=2)
    changed, reason = first_candidate(writer, steps)
    largest = json.loads(changed[GRAPH_SIZES])[-1]
    assert sum(each > largest for each in steps) <= 3 and largest < 1.5 * max(steps)
    assert "of the steps run outside graphs (they have about" in reason
    assert "the largest graph has 512" in reason


def test_no_launch_goes_to_larger_graphs_where_every_step_has_one(tmp_path):
    changed, _ = first_candidate(new_session(tmp_path / "session", trials=2), steps_of(50, 200))
    assert GRAPH_SIZES not in changed


def test_a_resumed_session_derives_the_same_space_though_the_baseline_has_run_again(tmp_path):
    writer = new_session(tmp_path / "session", trials=2)
    first_candidate(writer)
    target = writer.session.server_target
    before = target.server.searched
    writer.session.launches[2].results[0].metrics["outside_step_p95_tokens"] = 8000
    preparation.settle(writer, target, None)
    assert target.server.searched == before


@pytest.mark.parametrize(("prompts", "first"), [((500, 1500), GRAPH_SIZES), ((50, 200), BUDGET)])
def test_a_remedy_for_what_was_seen_comes_before_the_estimators_choice(tmp_path, prompts, first):
    writer = new_session(tmp_path / "session", trials=3)
    session = Optimize(writer, steps_of(*prompts)).run(["baseline"])
    target = session.server_target
    preparation.fit_to_the_baseline(writer, target, None)
    choice = session.trials[1].params | {BUDGET: 4096}
    guide = SimpleNamespace(promising=lambda: [(choice, "estimated")], allows=lambda _: True)
    writer.save(trial := study.propose(session, target, 1, guide))
    assert list(ServerCommand(target.server).changes(trial.params)) == [first]
    assert choice in (trial.params, study.propose(session, target, 1, guide).params)


def earlier(folder, params, state="kept", **options):
    writer = new_session(folder, trials=1, **options)
    Optimize(writer, CHAT_STEPS).run(["baseline"])
    writer.save(Change(name="earlier", source="settings", params=params, state=state))
    places.remember(folder)


def test_an_earlier_winner_is_tried_first_with_graphs_for_this_loads_own_steps(tmp_path):
    own, _ = first_candidate(new_session(tmp_path / "cold", trials=2))
    earlier(tmp_path / "old", {BUDGET: 4096, GRAPH_SIZES: "[1,2,600]"})
    like = new_session(tmp_path / "new", CHAT | {"output_tokens": 128}, trials=2)
    changed, reason = first_candidate(like)
    assert changed == {BUDGET: 4096, GRAPH_SIZES: own[GRAPH_SIZES]}
    assert "proven faster" in reason and reason.endswith("old")


def test_the_session_with_the_nearest_load_comes_before_a_later_one(tmp_path):
    earlier(tmp_path / "near", {BUDGET: 4096})
    earlier(tmp_path / "far", {BUDGET: 2048}, load=CHAT | {"concurrency": [24]})
    assert first_candidate(new_session(tmp_path / "new", trials=2))[0] == {BUDGET: 4096}


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ({"state": "dropped"}, {}),
        ({"load": CHAT | {"concurrency": [64]}}, {}),
        ({"load": CHAT | {"prefix_tokens": 0}}, {}),
        ({"model": MOE | {"num_hidden_layers": 48}}, {}),
        ({"environment": replace(ONE_GPU, name="H200")}, {}),
        ({}, {"warm_start": False}),
    ],
)
def test_nothing_is_taken_from_an_unlike_or_unproven_session(tmp_path, then, now):
    earlier(tmp_path / "old", {BUDGET: 4096}, **then)
    assert BUDGET not in first_candidate(new_session(tmp_path / "new", trials=2, **now))[0]


def test_neither_a_lossy_setting_nor_one_from_outside_the_space_is_taken(tmp_path):
    foreign = {"--kv-cache-dtype": "fp8", "--otlp-traces-endpoint": "http://a:${PASSWORD}@b"}
    earlier(tmp_path / "old", {BUDGET: 4096, **foreign})
    writer = new_session(tmp_path / "new", search={"allow_lossy": True}, trials=2)
    assert "fp8" in writer.session.server_target.server.searched["--kv-cache-dtype"]
    assert first_candidate(writer)[0] == {BUDGET: 4096}


def test_an_earlier_winner_that_gains_nothing_here_is_not_kept(tmp_path):
    earlier(tmp_path / "old", {BUDGET: 4096})
    (broken := tmp_path / "broken").mkdir()
    (broken / "session.db").write_text("not a store")
    places.remember(broken)
    session = Optimize(new_session(tmp_path / "new", trials=2), CHAT_STEPS, noise=0).run()
    assert session.trials[2].params[BUDGET] == 4096 and not changes.kept(session)


def test_a_search_opens_with_the_confirmed_winner_of_an_earlier_tune(tmp_path):
    tables = {"server": {"command": f"vllm serve {model_folder()} -tp 8"}}
    old = simulate(tmp_path / "old", tables=tables, trials=6).session
    places.remember(old.folder)
    [winner] = [old.trials[i] for i, each in old.verdicts.items() if each.outcome == "faster"]
    new = simulate(tmp_path / "new", tables=tables, trials=2).session
    command = ServerCommand(new.server_target.server)
    assert command.changes(new.trials[2].params) == command.changes(winner.params)
    assert len(command.changes(winner.params)) > 1
