"""Which launches are made, in what order, and what may be concluded from them."""

import random
import statistics
from dataclasses import replace

import pytest
from support.servers import command_of, launch_of
from support.sessions import add_trial
from support.simulated_server import LAUNCH_S, carry_on, figures, judged, simulate, speed_of

from rocmtune.core.client.commands import Control, Edit
from rocmtune.core.engine import controls
from rocmtune.core.errors import InputError
from rocmtune.core.reports import export_formats
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points, ranking
from rocmtune.core.session.records import Launch, LoadResult
from rocmtune.core.session.settings import Settings
from rocmtune.core.tuning.server import descriptions, early_stopping, server_verdict
from rocmtune.core.tuning.server.launch_failures import MemoryFailures
from rocmtune.core.tuning.server.sequential import SequentialTest

BEST_SPEED = 1.25 * 1.05 * 1.2


def standing_of(writer):
    return ranking.leaderboard_of(writer.session, writer.session.server_target)


def roles_of(writer, trial):
    return ServerCommand(writer.session.server_target.server).by_role(trial.params)


@pytest.mark.parametrize(("strategy", "least_share"), [("bayesian", 0.95), ("mutate", 0.88)])
def test_a_night_finds_and_proves_most_of_the_gain_within_its_time(tmp_path, strategy, least_share):
    shares = []
    for seed in range(2):
        writer = simulate(tmp_path / str(seed), strategy=strategy, seed=seed, time_s=3 * 3600)
        session, standing = writer.session, standing_of(writer)
        assert roles_of(writer, session.trials[2])["aiter"] == 1
        assert standing.outcome == "faster" and standing.best is standing.challenger
        assert session.run.elapsed_s <= 3 * 3600
        sides = [
            each.trial_id == 1 for each in session.launches.values() if each.stage == "confirm"
        ]
        assert sides in ([True, False, False, True], [True, False, False, True, True, False])
        shares.append(speed_of(roles_of(writer, standing.best)) / BEST_SPEED)
    assert statistics.fmean(shares) > least_share


def test_where_nothing_matters_the_front_stops_and_the_luckiest_trial_is_not_believed(tmp_path):
    for seed in range(3):
        writer = simulate(
            tmp_path / str(seed), lambda _: 1.0, 0.056, strategy="random", seed=seed, trials=60
        )
        standing = standing_of(writer)
        assert standing.target.search_ended_by == "front" and standing.best.is_baseline
        assert "This is the baseline, unchanged" in export_formats.text_of(writer.session, "script")


def test_the_mutation_loop_says_why_it_tries_keeps_and_discards(tmp_path):
    limits = {"limits": {"tpot_mean_ms": 15}}
    writer = simulate(tmp_path, noise=0, tables=limits, strategy="mutate", trials=8)
    events = "\n".join(event.text for event in writer.session.events)
    assert "kept trial 2: +" in events and "discarded trial" in events
    reasons = [trial.reason for trial in writer.session.trials.values()]
    assert reasons[1].startswith("trial 1 with aiter=1, as AITER")
    assert any("as TPOT mean ms is past its limit at 64 streams" in str(r) for r in reasons)


@pytest.mark.parametrize("launches", [10, 14, 25])
def test_a_short_budget_still_keeps_time_for_a_verdict(tmp_path, launches):
    writer = simulate(tmp_path, noise=0.002, time_s=launches * LAUNCH_S + 1)
    assert standing_of(writer).outcome == "faster"
    assert len(writer.session.launches) <= launches


def test_time_for_only_two_pairs_is_used_and_proves_a_large_gain(tmp_path):
    writer = simulate(tmp_path, lambda by: 1 + (by["aiter"] == 1), 0.001, time_s=6 * LAUNCH_S + 1)
    assert (standing_of(writer).outcome, standing_of(writer).verdict.pairs) == ("faster", 2)


@pytest.mark.parametrize("launches", [2, 5])
def test_a_search_that_had_no_time_for_a_verdict_names_a_time_that_gives_one(tmp_path, launches):
    writer = simulate(tmp_path, time_s=launches * LAUNCH_S + 1)
    session = writer.session
    said = descriptions.outcome_text(session, standing_of(writer))
    # Two launches are made, and the time that was left over is not asked for again.
    assert said == "trial 2 leads, unconfirmed; run it again with more time, such as --time 50m"
    session.run.settings = session.settings.overridden({"time_s": 50 * 60})
    session.server_target.search_ended_by = None
    carry_on(writer)
    assert standing_of(writer).outcome == "faster"


def test_pins_prunes_rules_and_edits_steer_a_finished_search(tmp_path):
    writer = simulate(tmp_path, trials=6)
    session, winner = writer.session, standing_of(writer).best
    controls.carry_out(writer, Control("prune", trial_id=winner.id))
    assert standing_of(writer).best.is_baseline
    assert winner.id not in {p.trial_id for p in points.front_of(session, session.server_target)}

    controls.carry_out(writer, Edit(1, {"tp": "1", "kv_dtype": "fp8", "MY_SWITCH": "1"}))
    for settings, message in [({"tp": "16"}, "needs 16 GPUs"), ({"tp": "8"}, "already has")]:
        with pytest.raises(InputError, match=message):
            controls.carry_out(writer, Edit(1, settings))
    edited = max(session.trials)
    controls.carry_out(writer, Control("pin", trial_id=edited))
    controls.carry_out(writer, Control("prune", rule="tp<=4"))
    session.run.settings = session.settings.overridden({"trials": 10})
    carry_on(writer)
    assert {roles_of(writer, t)["tp"] for t in session.trials.values() if t.id > edited} == {8}
    standing = standing_of(writer)
    assert (standing.best.id, standing.outcome) == (edited, "slower")
    script = export_formats.text_of(session, "script")
    assert all(
        part in script
        for part in ("slower, at 0.", "LOSSY: --kv-cache-dtype", "export MY_SWITCH=1")
    )


def test_a_memory_failure_closes_only_what_keeps_its_likely_cause(tmp_path):
    writer = simulate(tmp_path, trials=1)
    session, tp, seqs = writer.session, "--tensor-parallel-size", "--max-num-seqs"
    for params in ({seqs: 8, "--kv-bytes": 5}, {tp: 2, "VLLM_ROCM_USE_AITER": 1}):
        trial = add_trial(writer, params=params, state="failed")
        writer.save(Launch(trial_id=trial.id, stage="coarse", state="failed", cause="no room"))
    target = session.server_target
    dooms = MemoryFailures(session, target, ServerCommand(target.server)).dooms
    assert dooms({seqs: 16, "--kv-bytes": 5}) and dooms({tp: 1}) and dooms({tp: 2})
    assert (
        not dooms({seqs: 8})
        and not dooms({tp: 4})
        and not dooms({tp: 2, "--kv-cache-dtype": "fp8"})
    )


def test_a_baseline_that_sits_on_a_limit_gives_no_false_gain():
    run = command_of("any {port}", limits={"tpot_mean_ms": 26}).run
    luck = random.Random(0)

    def launches():
        factors = [luck.lognormvariate(0, 0.03) for _ in range(5)]
        return [{load: figures(load, factor) for load in (16, 64)} for factor in factors]

    outcomes = [judged(run, launches(), launches()).outcome for _ in range(400)]
    assert outcomes.count("faster") <= 0.025 * 400


def test_a_small_gain_that_gets_one_more_load_under_a_limit_is_not_called_a_large_one(tmp_path):
    def speed(by_role):
        return 1.06 if by_role["aiter"] == 1 else 1.0

    # The baseline needs 26 ms at 64 streams, and 14 ms at 16, where it does under half as much.
    writer = simulate(tmp_path, speed, 0.002, {"limits": {"tpot_mean_ms": 25}}, trials=2)
    verdict = standing_of(writer).verdict
    assert verdict.outcome == "faster" and 1.06 < verdict.speedup < 1.13
    assert verdict.load == 64 and 55 < verdict.baseline_load <= 60


def test_limits_decide_which_loads_are_compared():
    run = command_of("any {port}", limits={"tpot_mean_ms": 20}).run

    def launches(factor):
        return [
            {load: figures(load, factor * wobble) for load in (16, 64)}
            for wobble in (1, 1.004, 0.996)
        ]

    gain = judged(run, launches(1.4), launches(1))
    assert (gain.outcome, gain.load, gain.baseline_load) == ("faster", 64, 16)
    rescue = judged(run, launches(1), launches(0.5))
    assert (rescue.outcome, rescue.metric, rescue.speedup) == (
        "faster",
        "tpot_mean_ms",
        pytest.approx(2),
    )
    assert judged(run, launches(0.6), launches(0.3)).outcome == "inconclusive"


@pytest.mark.parametrize(("growth", "gpus", "speedup"), [(1, 8, 1), (3, 8, 1.05)])
def test_a_rate_that_the_baseline_keeps_up_with_shows_no_gain(growth, gpus, speedup):
    run = command_of("any {port}", load={"rate": [10]}).run

    def launches(tok_s, gpus):
        metrics = {"tok_s_per_gpu": tok_s / gpus, "latency_growth": growth}
        return [replace(launch_of(1, {10: metrics}), gpus=gpus)] * 3

    found = server_verdict.judge(
        run, launches(105, gpus), launches(100, 8), SequentialTest.of(Settings())
    )
    assert (found.speedup, found.outcome) == (
        pytest.approx(speedup),
        "faster" if speedup > 1 else "tie",
    )


def test_with_nothing_to_confirm_the_search_goes_on_to_the_end_of_the_time(tmp_path):
    writer = simulate(tmp_path, lambda _: 1.0, 0, time_s=8 * LAUNCH_S + 1)
    assert len(writer.session.launches) == 8


@pytest.mark.parametrize(
    ("factors", "is_cut"),
    [((0.6, 0.6), True), ((0.5, 0.7), False), ((0.6,), False), ((0.9, 0.8), False)],
)
def test_a_sweep_is_cut_only_when_far_behind_and_not_catching_up(factors, is_cut):
    run = command_of("any {port}").run
    baseline = points.pooled(run, [launch_of(1, {load: figures(load, 1) for load in (4, 16, 64)})])
    results = [
        LoadResult(load, figures(load, f)) for load, f in zip((4, 16), factors, strict=False)
    ]
    assert bool(early_stopping.far_behind(run, results, baseline, 0.25, 0.01)) == is_cut


def test_launches_of_one_configuration_are_not_called_a_gain_though_some_are_far_off():
    run, luck = command_of("any {port}").run, random.Random(0)

    def launches():
        speeds = (luck.lognormvariate(0, 0.03) * luck.choice([1] * 9 + [0.7]) for _ in range(5))
        return [{1: {"tok_s_per_gpu": speed}} for speed in speeds]

    outcomes = [judged(run, launches(), launches()).outcome for _ in range(400)]
    assert outcomes.count("faster") <= 5


def test_a_trial_whose_launches_take_too_long_fails_as_a_timeout(tmp_path):
    faults = {"fails": lambda step: "timeout" if step.trial.id == 2 else None}
    trial = simulate(tmp_path, faults=faults, strategy="random", trials=3).session.trials[2]
    assert (trial.state, trial.failure_kind) == ("failed", "timeout")
