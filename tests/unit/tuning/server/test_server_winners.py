"""A server's winner is a drop-in replacement, and is neither found nor lost by chance."""

import random
import statistics
from collections import Counter

import pytest
from support.commands import rows_of
from support.servers import command_of, launch_of, model_folder
from support.simulated_server import LAUNCH_S, carry_on, simulate

from rocmtune.core.client.commands import Edit, Retry
from rocmtune.core.engine import controls, resume
from rocmtune.core.errors import InputError
from rocmtune.core.hardware.parts import PARTS
from rocmtune.core.reports import export_formats
from rocmtune.core.serving import space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.load import agreement
from rocmtune.core.session import ranking
from rocmtune.core.session.records import Answer
from rocmtune.core.tuning.server import comparison, descriptions, server_verdict
from rocmtune.core.tuning.server.recorder import LaunchRecorder
from rocmtune.core.tuning.server.sequential import SequentialTest
from rocmtune.core.tuning.server.view import ServerView

AITER, TP = "VLLM_ROCM_USE_AITER", "--tensor-parallel-size"


def standing_of(writer):
    return ranking.leaderboard_of(writer.session, writer.session.server_target)


def changes_of_the_winner(writer):
    return ServerCommand(writer.session.server_target.server).changes(
        standing_of(writer).best.params
    )


def only_aiter(by_role):
    return 1.3 if by_role["aiter"] == 1 else 1.0


def default_space(text, **tables):
    command = command_of(text, **tables)
    return space.resolve(command, space.context_on_part(command.run, PARTS["mi300x"], 8), None)


def test_a_smaller_server_is_measured_and_exported_as_replicas_on_the_same_gpus(tmp_path):
    writer = simulate(tmp_path, tables={"space": {"tp": [2]}})
    assert {launch.gpus for launch in writer.session.launches.values()} == {8}
    script = export_formats.text_of(writer.session, "script")
    assert "--tensor-parallel-size 2" in script and "--data-parallel-size 4" in script
    command = command_of(f"vllm serve {model_folder(num_attention_heads=12)} -tp 6")
    assert "cannot fill the baseline's 6" in space.why_invalid(command, {TP: 4}, 8)


def test_a_stored_winner_that_left_gpus_idle_is_no_longer_exported(tmp_path):
    writer = simulate(tmp_path, tables={"space": {"tp": [2]}})
    for launch in writer.session.launches_of(writer.session.trials[2]):
        launch.gpus = 2
    assert "This is the baseline" in export_formats.text_of(writer.session, "script")


@pytest.mark.parametrize(
    ("flags", "reported", "context"),
    [("-c 1024 -np 1", {}, "4096"), ("-c 1024 -np 2", {}, "2048"), ("", {"context": 700}, "2800")],
)
def test_more_slots_keep_each_requests_context(flags, reported, context):
    run = command_of(
        f"llama-server -m m.gguf {flags}", load={"input_tokens": 8, "output_tokens": 8}
    ).run
    command = ServerCommand(run.model_copy(update={"capacities": reported}))
    assert command.deployed({"--parallel": 4}).argv[-4:] == [
        "--parallel",
        "4",
        "--ctx-size",
        context,
    ]
    assert command.deployed({"--parallel": 4, "--ctx-size": 512}).argv[-1] == "512"


def test_speculation_keeps_the_requests_that_sglang_ran_at_once():
    run = command_of(f"python -m sglang.launch_server --model {model_folder()}").run
    command = ServerCommand(run.model_copy(update={"capacities": {"max_seqs": 512}}))
    assert command.by_role({"--speculative-algorithm": "NEXTN"})["max_seqs"] == 512


def test_the_default_space_lowers_no_capacity_unless_it_is_asked_to():
    model, seqs, fraction = model_folder(), "--max-num-seqs", "--gpu-memory-utilization"
    assert not {seqs, fraction} & default_space(f"vllm serve {model}")[0].keys()
    searched, _ = default_space(f"vllm serve {model} {seqs} 32 {fraction} 0.9")
    assert (searched[seqs], searched[fraction]) == ((32, 64), (0.9, 0.95))
    assert default_space(f"vllm serve {model}", space={"max_seqs": [8]})[0][seqs] == (8, "default")


def test_sparse_attention_is_offered_no_back_end_that_vllm_refuses():
    model = model_folder(kv_lora_rank=512, index_topk=2048)
    assert "--attention-backend" not in default_space(f"vllm serve {model}")[0]


@pytest.mark.parametrize(
    ("program", "flag", "value"),
    [
        ("vllm serve", "--enable-prefix-caching", False),
        ("vllm serve", "--no-enable-prefix-caching", True),
        ("python -m sglang.launch_server --model", "--disable-radix-cache", True),
        ("python -m atom.entrypoints.openai_server --model", "--enable_prefix_caching", False),
        ("llama-server -m", "--cache-prompt", False),
    ],
)
def test_the_prefix_cache_is_never_turned_off(program, flag, value):
    searched, notes = default_space(f"{program} {model_folder()}", space={flag: [value]})
    assert not searched and "no prompt of the load shares a prefix" in notes[0]
    assert default_space(f"{program} {model_folder()}", space={flag: [not value]})[0]


def test_nor_is_it_by_an_edit(tmp_path):
    with pytest.raises(InputError, match="shares a prefix"):
        controls.carry_out(
            simulate(tmp_path, trials=1), Edit(1, {"--enable-prefix-caching": "false"})
        )


@pytest.mark.parametrize(
    ("text", "config"),
    [
        ("vllm serve {} --max-model-len 1k", {}),
        ("vllm serve {}", {"max_position_embeddings": 1024}),
        ("llama-server -m m.gguf -c 4096 -np 4", {}),
    ],
)
def test_a_load_longer_than_the_context_is_refused_before_any_launch(text, config):
    text = text.format(model_folder(**config))
    with pytest.raises(InputError, match=r"1024 input and 256 output tokens.*holds 10\d\d"):
        command_of(text)
    assert command_of(text, load={"input_tokens": 700})


def test_only_the_settings_that_matter_are_exported(tmp_path):
    def speed(by_role):
        return only_aiter(by_role) * (1.15 if by_role["max_batched_tokens"] == 4096 else 1)

    wanted = {
        "aiter": [1],
        "max_batched_tokens": [4096],
        "max_seqs": [64, 128],
        "X": [1, 2],
        "Y": [1],
    }
    winners = Counter()
    for seed in range(5):
        writer = simulate(
            tmp_path / str(seed),
            speed,
            0.01,
            {"space": wanted},
            strategy="random",
            trials=24,
            patience=None,
            seed=seed,
        )
        assert standing_of(writer).outcome == "faster"
        winners[tuple(changes_of_the_winner(writer))] += 1
        assert "timed as one" not in export_formats.text_of(writer.session, "script")
        writer.close()
    assert winners[AITER, "--max-num-batched-tokens"] >= 4


def test_a_setting_that_another_needs_goes_once_that_has_gone(tmp_path):
    def speed(by_role):
        return 1.3 if by_role["max_batched_tokens"] == 4096 else 1

    writer = simulate(tmp_path, speed, 0, trials=1)
    edit = {"aiter": "1", "attention": "ROCM_AITER_FA", "max_batched_tokens": "4096"}
    controls.carry_out(writer, Edit(1, edit))
    carry_on(writer, speed, 0)
    assert changes_of_the_winner(writer) == {"--max-num-batched-tokens": 4096}
    LaunchRecorder(writer).report_idle_settings(writer.session.server_target)
    idle = [event.text.split()[0] for event in writer.session.events if "no effect" in event.text]
    assert sorted(idle) == ["aiter", "attention"]


def test_a_time_limit_leaves_room_to_trim_the_leader(tmp_path):
    wanted = {"aiter": [1], "X": [1, 2], "Y": [1, 2]}
    for seed in range(4):
        writer = simulate(
            tmp_path / str(seed),
            only_aiter,
            0.002,
            {"space": wanted},
            strategy="random",
            seed=seed,
            time_s=18 * LAUNCH_S + 1,
        )
        assert changes_of_the_winner(writer) == {AITER: 1} and len(writer.session.launches) <= 18


def test_a_server_that_answers_nonsense_is_dropped_and_the_next_wins(tmp_path):
    def speed(by_role):
        return only_aiter(by_role) * (1.1 if by_role["tp"] == 4 else 1)

    faults = {"lies": lambda by_role: by_role["aiter"] == 1}
    writer = simulate(tmp_path, speed, tables={"space": {"aiter": [1], "tp": [4]}}, faults=faults)
    assert changes_of_the_winner(writer) == {TP: 4} and standing_of(writer).best.answers
    liars = [trial for trial in writer.session.trials.values() if trial.params[AITER] == 1]
    assert [trial.failure_kind for trial in liars] == ["wrong", "wrong"]


@pytest.mark.parametrize(
    ("own_share", "share", "least", "most"),
    [(0, 0.7, 0.95, 1), (0.1, 0.7, 0.95, 1), (0, 0.3, 0, 0.01), (0.3, 0.3, 0, 0.01)],
)
def test_harm_is_found_without_log_probabilities(own_share, share, least, most):
    luck, count = random.Random(0), len(agreement.FIXED_PROMPTS) * len(agreement.LEAD_INS)

    def replies(differing):
        partings = [luck.randrange(10) if luck.random() < differing else 10 for _ in range(count)]
        words = [[" right"] * at + [f" w{luck.random():.9f}"] * (10 - at) for at in partings]
        return [Answer(prompt, each) for prompt, each in enumerate(words)]

    def is_harmed():
        baseline = {1: replies(0), 4: replies(own_share)}
        return agreement.compare({1: replies(share)}, [baseline], 0.06).is_harmed

    assert least <= statistics.fmean(is_harmed() for _ in range(200)) <= most


def failing(times, cause, when):
    left = [times]

    def fails(step):
        left[0] -= (is_hit := when(step))
        return cause if is_hit and left[0] >= 0 else None

    return {"fails": fails}


@pytest.mark.parametrize(("stage", "times"), [("coarse", 1), ("precise", 2), ("confirm", 2)])
def test_a_chance_failure_does_not_cost_the_winner(tmp_path, stage, times):
    faults = failing(times, "other", lambda step: (step.trial.id, step.stage) == (2, stage))
    writer = simulate(tmp_path, tables={"space": {"aiter": [1]}}, faults=faults)
    assert standing_of(writer).outcome == "faster"
    assert f"{times} of its launches failed" in export_formats.text_of(writer.session, "script")


def test_a_leader_that_keeps_failing_is_named_and_can_be_retried(tmp_path):
    faults = failing(99, "fault", lambda step: (step.trial.id, step.stage) == (2, "confirm"))
    writer = simulate(tmp_path, tables={"space": {"aiter": [1]}}, faults=faults)
    assert "trial 2 led, but then failed" in descriptions.outcome_text(
        writer.session, standing_of(writer)
    )
    with pytest.raises(InputError, match="has not failed"):
        controls.carry_out(writer, Retry(1))
    controls.carry_out(writer, Retry(2))
    carry_on(writer)
    assert standing_of(writer).outcome == "faster"


def test_a_bad_flag_is_not_launched_twice(tmp_path):
    faults = failing(99, "flag", lambda step: not step.trial.is_baseline)
    session = simulate(tmp_path, faults=faults, trials=5, baseline_repeats=1).session
    assert len(session.launches) == 5 and not session.server_target.failure


@pytest.mark.parametrize("cause", ["occupied", "out of memory", "other"])
def test_a_broken_machine_stops_the_session_and_its_victims_run_again(tmp_path, cause):
    launches = iter(range(999))
    faults = {"fails": lambda step: cause if next(launches) else None}
    writer = simulate(tmp_path, faults=faults, trials=8, baseline_repeats=1)
    session = writer.session
    assert cause in session.server_target.failure and len(session.launches) < 9
    assert not [trial for trial in session.trials.values() if trial.state == "failed"]
    resume.requeue_interrupted_work(writer)
    carry_on(writer)
    assert session.trials[2].state == "complete" and standing_of(writer).outcome == "faster"


def test_every_figure_beside_a_gain_is_one_that_it_came_from(tmp_path):
    calls = iter(range(999))

    def lucky_at_first(by_role):
        return 1 if by_role["aiter"] == 0 else 2 if next(calls) < 2 else 0.87

    session = (
        writer := simulate(tmp_path, lucky_at_first, 0.005, {"space": {"aiter": [1]}})
    ).session
    standing = standing_of(writer)
    speedup = pytest.approx(standing.verdict.speedup, rel=0.001)
    assert standing.outcome == "slower"
    rows = {row[0]: row for row in ServerView(session).trial_table()}
    assert float(rows["2"][3]) / float(rows["1"][3]) == speedup
    lines = comparison.compare(session, session.trials[2], session.trials[1], None)
    assert 1 + next(line.change for line in lines if line.label == "tok/s/GPU") == speedup
    row = rows_of(export_formats.text_of(session, "trials"))[1]
    assert float(row["tok_s_per_gpu"]) / float(row["baseline_tok_s_per_gpu"]) == speedup


def test_a_verdict_says_what_its_gain_costs_in_latency(tmp_path):
    session = simulate(tmp_path, tables={"space": {"aiter": [1]}}).session
    verdict = session.verdicts[2]
    verdict.metrics["tpot_mean_ms"] = 3.6 * verdict.baseline_metrics["tpot_mean_ms"]
    script = " ".join(export_formats.text_of(session, "script").replace("#", "").split())
    assert script.count("TPOT mean ms") == 2 and "3.6 times the baseline's TPOT" in script


def test_serving_fewer_users_faster_is_no_gain():
    run = command_of("any {port}", search={"objective": "tok_s_per_user"}).run

    def launches(per_user, total):
        wobbles = (1, 1.004, 0.996)
        return [
            launch_of(2, {4: {"tok_s_per_user": per_user * w, "output_tok_s": total * w}})
            for w in wobbles
        ]

    def outcome(total):
        return server_verdict.judge(
            run, launches(2, total), launches(1, 1), SequentialTest(0.05, 10, 0.01)
        ).outcome

    assert (outcome(0.5), outcome(2)) == ("inconclusive", "faster")
