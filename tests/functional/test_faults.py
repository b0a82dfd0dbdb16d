"""Candidates that misbehave, and processes that are killed, in a real engine."""

import psutil
import pytest
from support.commands import our_processes, wait_for

GRID = ["--sampler", "grid"]


def test_each_kind_of_fault_costs_one_trial(cli, faults):
    expected = {
        "wrong_corner": ("wrong", "1 of 128 elements are wrong, first at [3, 31]"),
        "unwritten": ("wrong", "never written"),
        "changes_input": ("wrong", "changed its inputs"),
        "overrun": ("wrong", "wrote outside its output"),
        "raises": ("error", "ValueError: =HYPERLINK"),
        "oom": ("memory", "out of memory"),
        "segfault": ("crash", "Segmentation fault"),
        "hang": ("timeout", "no progress for 5 s"),
        "compile_error": ("compile", "no such instruction"),
        "compile_crash": ("compile", "Aborted"),
        "compile_hang": ("compile", "no progress for 3 s"),
    }
    faults(*expected, "right")
    cli.tune(cli.shapes(), *GRID, "--set", "run_timeout_s=5", "--set", "compile_timeout_s=3")

    trials = cli.by_mode()
    for mode, (kind, text) in expected.items():
        assert (mode, trials[mode].state, trials[mode].failure_kind) == (mode, "failed", kind)
        assert text in trials[mode].failure
    assert trials["wrong_corner"].error > 0.1
    assert "11 trials failed" in cli("status", cli.session).stdout
    assert cli.export("best")[0]["challenger"] == str(trials["right"].id)
    assert "wrong result" in cli("pin", cli.session, trials["unwritten"].id, code=2).stderr
    assert not our_processes()


def test_a_finalist_that_fails_late_is_found_and_the_next_is_promoted(cli, faults):
    # With a bundle of 1, the check, the estimate and the coarse timing take 7 runs.
    faults("segfault_after-7", "raises_after-7", "wrong_after-7", "ms-8", "ms-60", baseline="ms-30")
    cli.tune(
        cli.shapes(), *GRID, "--set", "finalists=3", "--set", "bundle=1", "--set", "coarse_ms=999"
    )

    trials = cli.by_mode()
    assert [(trial.failure_kind, trial.stage) for trial in trials.values()] == [
        (None, "precise"),
        ("crash", "coarse"),
        ("error", "coarse"),
        ("wrong", "precise"),
        (None, "precise"),
        (None, "precise"),
    ]
    (best,) = cli.export("best")
    assert (best["trial"], best["verdict"]) == (str(trials["ms-8"].id), "faster")


def test_a_binary_is_compiled_once_for_all_shapes(cli, faults):
    builds = faults("compile_a", "compile_b")
    cli.tune(cli.shapes("1,8,8", "2,8,8", "3,8,8"), "--set", "compile_workers=2")
    assert [row["state"] for row in cli.export("trials")] == ["complete"] * 9
    assert (builds("built-compile_a"), builds("built-compile_b")) == (1, 1)


def test_a_failed_baseline_fails_its_target_and_is_tried_again_on_resume(cli, faults):
    faults("right", baseline="oom")
    source = cli.shapes()
    assert "every target failed" in cli.tune(source, code=1).stderr
    faults("right", baseline="fine")
    cli.tune(source)
    assert cli.export("best")[0]["state"] == "complete"


def test_a_killed_engine_takes_hung_workers_and_their_children_with_it(cli, faults):
    faults("compile_hang", "hang")
    tune = cli.tune_in_background(cli.shapes(), *GRID)
    wait_for(lambda: sum(process.name() == "sleep" for process in our_processes()) == 2)
    psutil.Process(cli.status()["engine_pid"]).kill()
    assert tune.wait() == 1
    wait_for(lambda: not our_processes())
    assert (cli.status()["state"], cli.status()["engine_pid"]) == ("stopped", None)


def test_a_worker_that_is_killed_while_it_starts_is_replaced(cli, faults):
    faults("right")
    tune = cli.tune_in_background(cli.shapes())
    engine = psutil.Process(cli.load().engine_pid)
    wait_for(engine.children)[0].kill()
    assert tune.wait() == 0
    assert [row["state"] for row in cli.export("trials")] == ["complete"] * 2


@pytest.mark.parametrize(("placements", "is_a_gain"), [(1, True), (4, False)])
def test_a_gain_that_holds_at_one_place_in_memory_is_not_reported(
    cli, faults, placements, is_a_gain
):
    faults("ms-5", baseline="slow_in_one_place")
    cli.tune(cli.shapes(), "--set", f"placements={placements}", "--set", "confirm_rounds=1")
    [verdict] = cli.load().verdicts.values()
    assert (verdict.outcome == "faster") == is_a_gain
