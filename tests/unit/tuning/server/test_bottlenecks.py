"""What is read from a baseline's figures, and how that orders the first trials."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.caching_server import CachingServer
from support.servers import launch_of, model_folder, server_session
from support.simulated_optimize import step_metrics
from support.simulated_server import NODE, figures
from support.traffic import job_for, traffic_of

from rocmtune.core.serving import log_signs
from rocmtune.core.serving.knobs.bottlenecks import bottlenecks_of
from rocmtune.core.serving.load import counters, load_generator
from rocmtune.core.tuning.server import study
from rocmtune.core.tuning.server.recorder import LaunchRecorder

HEALTHY = {
    **{"requests": 80, "ttft_mean_ms": 100, "e2e_mean_ms": 2000, "queue_mean_ms": 1},
    **{"itl_mean_ms": 11, "itl_p50_ms": 10, "preemptions": 0, "gpu_busy_share": 0.99},
}

QUEUED = {
    **{"queue_mean_ms": 900, "ttft_mean_ms": 1000, "completed_req_s": 8},
    **{"input_tokens_mean": 900, "output_tokens_mean": 100},
}
"""Sixteen requests of 1,000 tokens are in flight, and each waits for 45% of its time."""


@pytest.mark.parametrize(
    ("signs", "limit", "words"),
    [
        ({"preemptions": 12}, "cache", "12 preemptions in 80 requests"),
        ({"prefix_hit_rate": 0.2, "prefix_hit_rate_intended": 0.9}, "cache", "serves 20%"),
        (QUEUED, "queue", "queue for 45%"),
        (QUEUED | {"kv_cache_tokens": 17_000}, "queue", "queue for 45%"),
        (QUEUED | {"kv_cache_tokens": 9000}, "cache", "holds 9,000 tokens of the 16,000"),
        (QUEUED | {"kv_cache_tokens": 9000, "prefix_hit_rate": 0.8}, "queue", "queue for 45%"),
        ({"gpu_busy_share": 0.6}, "host", "idle for 40%"),
        ({"gpu_busy_share": 0.9, "outside_graphs_share": 0.2}, "host", "20% of the steps"),
        ({"ttft_mean_ms": 1201}, "prefill", "takes 60%"),
        ({"itl_mean_ms": 20}, "prefill", "wait for 50%"),
        ({"untuned_moe_log_lines": 1}, "experts", "no tuned table"),
        ({"graph_fallback_log_lines": 1}, "host", "cannot run in graphs"),
        ({"scheduling_fallback_log_lines": 1}, "host", "asynchronous scheduling"),
        ({"all_reduce_fallback_log_lines": 8}, "collectives", "own all-reduce"),
    ],
)
def test_each_sign_gives_its_finding_and_no_other(signs, limit, words):
    found = bottlenecks_of(traffic_of(), HEALTHY | signs)
    [finding] = found.findings
    assert finding.limits == (limit,) and words in finding.text and limit not in found.ruled_out


def test_a_healthy_server_has_no_finding_and_only_what_was_seen_is_ruled_out():
    found = bottlenecks_of(traffic_of(), HEALTHY)
    assert not found.findings and found.ruled_out == {"queue", "cache", "host"}
    assert not bottlenecks_of(traffic_of(), {"ttft_mean_ms": 1, "e2e_mean_ms": 9}).ruled_out


def test_a_gpu_that_waits_for_arrivals_is_not_held_back_by_its_host():
    assert not bottlenecks_of(traffic_of(rate=1), HEALTHY | {"gpu_busy_share": 0.3}).findings


@pytest.mark.parametrize(
    ("graph_tokens", "outside"), [(512, 0.3), (768, 0.1), (0, 1), (None, None)]
)
def test_vllms_counters_are_read_for_this_load_alone(graph_tokens, outside):
    with CachingServer("metrics") as server:
        job = job_for(server, 2, input_tokens=8, output_tokens=2)
        job = replace(job, endpoint=replace(job.endpoint, graph_tokens=graph_tokens))
        found = load_generator.measure(job).metrics
    assert (found["preemptions"], found["queue_mean_ms"]) == (20, 250)
    assert found.get("outside_graphs_share") == pytest.approx(outside)


def test_sglang_counts_its_own_steps_outside_graphs():
    name = "sglang:cuda_graph_passes_total"
    after = {(name, "decode_cuda_graph"): 100, (name, "prefill_none"): 30}
    growth = counters.Growth({(name, "decode_cuda_graph"): 10}, after)
    assert counters.metrics_of([], growth, None) == {"outside_graphs_share": 0.25}


def test_the_log_gives_the_graphs_size_and_the_untuned_kernels():
    Path("log").write_text(
        "compilation_config={'mode': 3, 'max_cudagraph_capture_size': 512}\n"
        "WARNING Using default MoE config. Performance might be sub-optimal!\n"
    )
    assert log_signs.graph_tokens(Path("log")) == 512
    assert log_signs.metrics_of(Path("log")) == {"untuned_moe_log_lines": 1}


@pytest.mark.parametrize(
    "text",
    [
        "INFO [kv_cache_utils.py:2177] GPU KV cache size: 1,200,000 tokens",
        "[10:00:00 DP0] max_total_num_tokens=600000, chunked_prefill_size=8192\n" * 2,
    ],
)
def test_the_log_gives_the_size_of_all_replicas_caches(text):
    Path("log").write_text(f"server_args=ServerArgs(max_total_num_tokens=5)\n{text}")
    assert log_signs.metrics_of(Path("log")) == {"kv_cache_tokens": 1_200_000}


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("; setting cudagraph_mode=PIECEWISE because attention is compiled piecewise", "graph"),
        ("Overriding cudagraph_mode from FULL_AND_PIECEWISE to PIECEWISE.", "graph"),
        ("Overriding cudagraph_mode FULL to NONE.", "graph"),
        ("Overriding cudagraph_mode to PIECEWISE.", "graph"),
        ("; setting cudagraph_mode=FULL_AND_PIECEWISE", None),
        ("Async scheduling will be disabled because it is not supported", "scheduling"),
        ("Asynchronous scheduling is enabled.", None),
        ("Custom allreduce is disabled due to an unsupported world size: 3.", "all_reduce"),
    ],
)
def test_a_logged_fallback_is_counted_by_its_kind(line, kind):
    Path("log").write_text(f"WARNING {line}\n")
    assert list(log_signs.metrics_of(Path("log"))) == [f"{kind}_fallback_log_lines"] * bool(kind)


@pytest.mark.parametrize("graph_tokens", [256, 512, 768])
def test_the_sizes_of_steps_outside_graphs_are_read_from_the_histogram(graph_tokens):
    luck = random.Random(0)
    steps = [16] * 4000 + [luck.lognormvariate(7, 0.5) for _ in range(1000)]
    outside = [each for each in steps if each > graph_tokens]
    found = step_metrics(steps, graph_tokens)
    for percentile in (50, 95):
        truth = np.percentile(outside, percentile)
        assert found[f"outside_step_p{percentile}_tokens"] == pytest.approx(truth, rel=0.25)


def test_steps_just_above_an_edge_of_the_histogram_are_not_put_in_the_middle_of_their_bucket():
    found = step_metrics([16] * 880 + [1040] * 120, 512)
    assert found["outside_step_p50_tokens"] == pytest.approx(1040, rel=0.05)


def test_steps_that_all_fit_have_no_size_outside_and_huge_ones_have_the_last_edge():
    assert step_metrics([16, 500], 512) == {"outside_graphs_share": 0, "graph_tokens": 512}
    assert step_metrics([16, 40000], 512)["outside_step_p50_tokens"] == 16384


def test_a_sensor_that_reads_busy_does_not_rule_out_the_host_while_steps_miss_the_graphs():
    found = bottlenecks_of(traffic_of(), HEALTHY | {"outside_graphs_share": 0.2})
    assert not found.findings and "host" not in found.ruled_out


def test_the_first_trial_goes_for_what_limits_the_baseline_and_says_so(tmp_path):
    def first_trial(name, signs):
        command = f"VLLM_ROCM_USE_AITER=1 vllm serve {model_folder()} --gpu-memory-utilization 0.5"
        writer = server_session(tmp_path / name, {"server": {"command": command}}, NODE)
        session = writer.session
        launch = launch_of(1, {16: figures(16, 1) | HEALTHY | signs}, "coarse")
        LaunchRecorder(writer).finish(session.server_target, launch, [])
        return study.propose(session, session.server_target, 1), session

    usual, _ = first_trial("healthy", {})
    trial, session = first_trial("cramped", {"preemptions": 40})
    fraction = "--gpu-memory-utilization"
    assert usual.params[fraction] == 0.5 < trial.params[fraction]
    assert "in the baseline the KV cache runs out" in trial.reason
    assert any("what limits the baseline at 16 streams" in each.text for each in session.events)


@pytest.mark.parametrize(("requests_a_second", "is_blamed"), [(10, True), (1, False)])
def test_long_gaps_are_blamed_on_prompts_only_if_those_take_enough_time(
    requests_a_second, is_blamed
):
    times = {"ttft_mean_ms": 100, "e2e_mean_ms": 2000, "itl_mean_ms": 20, "itl_p50_ms": 10}
    found = bottlenecks_of(traffic_of(), times | {"completed_req_s": requests_a_second})
    assert any("while prompts are read" in each.text for each in found.findings) == is_blamed
