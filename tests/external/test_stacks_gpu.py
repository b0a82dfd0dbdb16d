"""TunableOp, Inductor and vLLM's MoE kernel on a real GPU, AMD or NVIDIA."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rocmtune.core.hardware import stacks
from rocmtune.core.session import ranking

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_THE_GPU = ["--device", "0", "--cache", "cold"]

RECORD_GEMMS = """
import torch
new = lambda *shape: torch.randn(*shape, device="cuda", dtype=torch.bfloat16)
torch.nn.functional.linear(new(16, 256), new(96, 256), new(96))
torch.nn.functional.linear(new(17, 512)[:, :256], new(96, 256))
new(18, 256) @ new(256, 96)
new(256, 24).t() @ new(96, 256).t()
new(3, 20, 256) @ new(3, 96, 256).mT
print(sorted(result[:3] for result in torch.cuda.tunable.get_results()))
"""

COMPILED = """
import torch
from rocmtune.core.api import CompiledFunction

def awkward(x, y):
    z = (x + y).masked_fill(x > 2, -torch.inf)
    square = z.softmax(-1) @ x.t()
    in_place = torch.nn.functional.gelu(square @ x)
    return z, square.sum(0), in_place, x.argmax(1), square + square.t()

def inputs(shape, device):
    return [torch.randn(*sizes, device=device).bfloat16() for sizes in ([2000, 200], [200])]

f = CompiledFunction(function=awkward, inputs=inputs)
"""

RUN_COMPILED = """
import json, compiled
from torch._inductor.runtime import triton_heuristics
kernels, run = {}, triton_heuristics.CachingAutotuner.run
def watched(kernel, *arguments, **options):
    kernels[kernel.fn.__name__] = kernel
    return run(kernel, *arguments, **options)
triton_heuristics.CachingAutotuner.run = watched
compiled.torch.compile(compiled.awkward)(*compiled.inputs({}, "cuda"))
configs = {name: kernel.launchers[0].config for name, kernel in kernels.items()}
print(json.dumps({name: {**c.kwargs, "num_warps": c.num_warps} for name, c in configs.items()}))
"""


def output_of(program, before=""):
    command = ["bash", "-c", f'{before}\nexec "$0" -c "$1"', sys.executable, program]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


def pin_each_leader(cli):
    session = cli.load()
    assert [t.failure for t in session.trials.values() if t.failure] == []
    leaders = {
        target.id: ranking.leaderboard_of(session, target).challenger
        for target in session.targets.values()
    }
    for leader in leaders.values():
        cli("pin", cli.session, leader.id)
    return session, leaders


def test_recorded_gemms_of_every_layout_are_tuned_and_a_new_process_loads_them(cli):
    switches = ["ENABLED=1", "TUNING=0", "RECORD_UNTUNED=1"]
    output_of(RECORD_GEMMS, "export " + " ".join(f"PYTORCH_TUNABLEOP_{s}" for s in switches))
    recorded = sorted(Path("tunableop_untuned0.csv").read_text().split())
    cli.tune("tunableop_untuned0.csv", *ON_THE_GPU, "--stack", "torch")
    session, leaders = pin_each_leader(cli)
    assert sorted(found.spec["table"] for found in session.discoveries.values()) == recorded

    activation = cli("export", cli.session, "--format", "tunableop", "-o", "out/r.csv").stdout
    expected = [
        (*session.discoveries[target].spec["table"].split(","), leader.params["solution"])
        for target, leader in leaders.items()
    ]
    assert output_of(RECORD_GEMMS, activation) == str(sorted(expected))


def test_shapes_in_the_tunableop_file_in_use_are_skipped_and_kept(cli, monkeypatch):
    output_of(RECORD_GEMMS, "export PYTORCH_TUNABLEOP_ENABLED=1 PYTORCH_TUNABLEOP_FILENAME=r.csv")
    before = Path("r0.csv").read_text()
    monkeypatch.setenv("PYTORCH_TUNABLEOP_ENABLED", "1")
    monkeypatch.setenv("PYTORCH_TUNABLEOP_FILENAME", "r.csv")
    cli.tune("gemm:M=16,40,N=96,K=256,bias=true", *ON_THE_GPU, "--stack", "torch")
    assert [target.state for target in cli.load().targets.values()] == ["skipped", "done"]
    cli("pin", cli.session, 2)
    cli("export", cli.session, "--format", "tunableop", "-o", "new.csv")
    added = set(Path("new0.csv").read_text().split()) - set(before.split())
    assert [line.split(",")[1] for line in added] == ["tn_96_40_256_ld_256_256_96"]
    assert len(Path("new0.csv").read_text().split()) == len(before.split()) + 1
    assert Path("r0.csv").read_text() == before


def test_a_new_process_runs_inductors_winners_whatever_it_has_cached(cli):
    Path("compiled.py").write_text(COMPILED)
    untuned = json.loads(output_of(RUN_COMPILED))
    cli.tune("compiled.py", *ON_THE_GPU, "--trials", 5)
    session, leaders = pin_each_leader(cli)
    winners = {session.targets[t].spec["kernel"]: leader.params for t, leader in leaders.items()}
    assert winners.keys() == untuned.keys() and winners != untuned

    activation = cli("export", cli.session, "--format", "inductor", "-o", "table.json").stdout
    for _ in ("compiling", "from its cache"):
        assert json.loads(output_of(activation + RUN_COMPILED)) == winners


@pytest.mark.skipif(not stacks.is_installed("vllm"), reason="needs vLLM")
def test_vllm_takes_each_winner_near_its_token_count_and_its_own_choice_elsewhere(cli):
    layer = "N=256,K=512,E=6,topk=2"
    names = [
        f"moe:M=64,{layer}",
        f"moe:M=3,{layer},dtype=fp8",
        f"moe:M=64,{layer},dtype=fp8,scales=block",
    ]
    cli("tune", *names, "--session", cli.session, *ON_THE_GPU, "--stack", "vllm", "--trials", 4)
    _, leaders = pin_each_leader(cli)
    activation = cli("export", cli.session, "--format", "moe", "-o", "moe").stdout
    assert len(list(Path("moe").iterdir())) == 3

    program = """
import json
from vllm.model_executor.layers.fused_moe.fused_moe import try_get_optimal_moe_config as pick
kinds = [(None, None), ("fp8_w8a8", None), ("fp8_w8a8", [128, 128])]
shapes = (6, 512, 512), (6, 512, 256)
print(json.dumps([[pick(*shapes, 2, d, m, b) for m in range(1, 3000)] for d, b in kinds]))"""
    before, after = (json.loads(output_of(program, lines)) for lines in ("", activation))
    reaches = [range(43, 97), range(2, 5), range(43, 97)]
    for old, new, leader, reach in zip(before, after, leaders.values(), reaches, strict=True):
        assert new == [leader.params if m in reach else c for m, c in enumerate(old, start=1)]


@pytest.mark.skipif(not stacks.is_installed("vllm"), reason="needs vLLM")
def test_vllms_attention_back_ends_decode_a_batch_and_read_a_long_prompt(cli):
    heads = "H=32,HKV=8,K=128"
    names = [
        f"attention:B=64,M=1,N=2048,{heads}",
        f"attention:B=1,M=8192,N=8192,{heads},causal=true",
    ]
    result = cli(
        "tune", *names, "--session", cli.session, "--stack", "vllm", "--set", "saturation=none"
    )
    print(result.stdout)
    _, leaders = pin_each_leader(cli)
    activation = cli("export", cli.session, "--format", "attention", "-o", "out").stdout
    assert activation.endswith(f" --attention-backend {leaders[2].params['backend']}\n")
