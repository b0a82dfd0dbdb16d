"""The whole path on a real GPU, AMD or NVIDIA."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.commands import wait_for
from support.paths import EXAMPLES

from rocmtune.core.api import load_linear
from rocmtune.core.session import store

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_THE_GPU = ["--device", "0", "--cache", "cold"]


def test_awkward_shapes_are_tuned_and_their_winners_run_from_python(cli):
    source = cli.folder / "awkward.csv"
    source.write_text(
        "M,N,K,bias,dtype\n1,128,2880,True,bf16\n37,1001,1003,True,fp16\n"
        "300,520,4104,False,fp16\n2000000,2000000,64,False,bf16\n"
    )
    cli.tune(source, *ON_THE_GPU, "--trials", "12")

    session = cli.load()
    *fitting, too_large = session.targets.values()
    assert "out of memory" in too_large.failure
    assert any(reading.metrics for readings in session.readings.values() for reading in readings)
    for target in fitting:
        trials = session.trials_of(target)
        assert [(trial.state, trial.failure) for trial in trials] == [("complete", None)] * 12
        split = next(trial for trial in trials if trial.params.get("split_k", 1) > 1)
        cli("pin", cli.session, split.id)

    cli("export", cli.session, "-o", "best.csv")
    linear = load_linear("best.csv")
    assert len(linear.shapes) == 3
    for m, n, k, dtype_name, has_bias in linear.shapes:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype_name]
        x, weight = (torch.randn(rows, k, device="cuda", dtype=dtype) / k**0.25 for rows in (m, n))
        bias = torch.randn(n, device="cuda", dtype=dtype) if has_bias else None
        with torch.profiler.profile() as profile:
            result = linear(x, weight, bias)
        assert not any(event.name == "aten::linear" for event in profile.events())
        expected = x.double() @ weight.double().t() + (bias.double() if has_bias else 0)
        torch.testing.assert_close(result.double(), expected, rtol=0.01, atol=0.01)


def test_a_gpu_fault_or_hang_costs_one_trial(cli, faults):
    faults("gpu_fault", "oom", "gpu_hang", "unwritten", "right")
    cli.tune(cli.shapes(), *ON_THE_GPU, "--sampler", "grid", "--set", "run_timeout_s=15")

    assert {mode: trial.failure_kind for mode, trial in cli.by_mode().items()} == {
        "baseline": None,
        "gpu_fault": "crash",
        "oom": "memory",
        "gpu_hang": "timeout",
        "unwritten": "wrong",
        "right": None,
    }
    assert cli.load().verdicts


def test_replayed_kernels_get_their_shapes_from_the_capture(cli):
    program = """
import torch
x, weight = (torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16) for rows in (32, 8192))
torch.nn.functional.linear(x, weight)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    torch.nn.functional.linear(x * 2, weight).relu()
for _ in range(50):
    graph.replay()
"""
    cli("profile", "--", sys.executable, "-c", program)
    rows = json.loads(cli("queue", "trace.json.gz", "--json").stdout)["rows"]
    assert [(row["shape"], row["calls"]) for row in rows if row["target"]] == [
        ("32x8192x4096 bf16", 51)
    ]


def test_timings_under_foreign_load_are_flagged_and_taken_again(cli):
    program = """
import sys, time, torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
print(flush=True)
sys.stdin.readline()
until = time.time() + 4
while time.time() < until:
    (a @ a).sum().item()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as neighbour:
        neighbour.stdout.readline()
        source = cli.shapes(*(f"{m},8192,8192" for m in (8192, 16384)))
        tune = cli.tune_in_background(
            source, *ON_THE_GPU, "--trials", "24", "--set", "confirm_samples=200"
        )
        wait_for(lambda: len(store.measurements_of(cli.session)) > 5)
        assert not any(m.disturbance for m in store.measurements_of(cli.session))
        neighbour.stdin.close()
        assert tune.wait() == 0, tune.stderr.read()

    assert any(m.disturbance == "foreign load" for m in store.measurements_of(cli.session))
    assert not any(trial.is_disturbed for trial in cli.load().trials.values())
    assert len(cli.load().verdicts) >= 2


def test_the_self_test_passes_with_every_available_provider(cli):
    print(cli("doctor", "--selftest").stdout)
    outcomes = json.loads(Path("rocmtune-selftest.json").read_text())["outcomes"]
    assert {"triton", "sdpa", "blocks", "tunableop"} <= {each["provider"] for each in outcomes}
    assert {each["problem"] for each in outcomes} == {None}


def test_a_users_autotuned_kernel_is_held_to_each_candidate(cli):
    example = EXAMPLES / "triton_kernel.py"
    print(cli("tune", example, "--session", cli.session).stdout)
    session = cli.load()
    assert [trial.state for trial in session.trials.values()] == ["complete"] * 50
    # A program for every 128 elements of 58 million is slow, whatever the autotuner would choose.
    times_us = [t.metrics["time_us"] for t in session.trials_of(session.targets[2]) if t.params]
    assert max(times_us) > 1.5 * min(times_us)
