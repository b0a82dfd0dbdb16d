"""The table that each stack reads for a GEMM, with stand-ins for the stacks' own layers."""

import dataclasses
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import installed_aiter
from support.commands import rows_of
from support.sessions import add_trial, add_verdict, amd_environment, new_session

from rocmtune.core.backends import gemm_routes, stack_layers
from rocmtune.core.backends.aiter import quantised, triton_gemm
from rocmtune.core.backends.backend import DiscoveryContext, NothingToLoadError
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.triton_moe import stack_kernels
from rocmtune.core.backends.triton_moe.stack_kernels import StackMoe
from rocmtune.core.hardware import stacks
from rocmtune.core.inputs.detection import InputOptions, read_inputs
from rocmtune.core.measure.buffers import BenchmarkBuffers
from rocmtune.core.reports import export_formats
from rocmtune.core.session.records import Discovery
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.summary import summarise

PRESHUFFLED = "a8w8_bpreshuffle_untuned_gemm.csv"
BLOCKS = "a8w8_blockscale_untuned_gemm.csv"
FP4 = "a4w4_blockscale_untuned_gemm.csv"
SIZES = [2**exponent for exponent in range(15)]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a stack beside AITER, and afterwards undoes what importing them changed."""

    def with_stack(stack):
        beside = stack if stack in ("vllm", "sglang") else None
        installed_aiter.install("stand_in", tmp_path / "site", monkeypatch, beside)
        monkeypatch.syspath_prepend(installed_aiter.HERE)
        monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
        monkeypatch.setenv("SGLANG_USE_AITER", "1")
        return tmp_path / "site"

    monkeypatch.setattr(torch, "_scaled_mm", torch._scaled_mm)
    with mock.patch.dict("os.environ"):
        yield with_stack
    for name in [n for n in sys.modules if n.split(".")[0] in ("aiter", "vllm", "sglang")]:
        del sys.modules[name]
    stack_layers.use_the_tables_of.cache_clear()
    stack_layers._sglangs_defaults.cache_clear()
    stack_layers._vllm_defaults.cache_clear()


def route_of(stack, shape, source=""):
    """The route, and the GEMM as it is then tuned. The stack's layer must give the right result."""
    family = "batched_gemm" if "B=" in shape else "gemm"
    name = f"{family}:{shape}" if "K=" in shape else f"{family}:{shape},K=256"
    target = dataclasses.replace(read_inputs([name], InputOptions()).targets[0], source=source)
    arch = os.environ.get("STAND_IN_GFX", "gfx950")
    environment = dataclasses.replace(amd_environment(arch), stack=stack)
    timer = mock.Mock(device=torch.device("cpu"))
    inquiry = DiscoveryContext(
        target, Settings(), environment, timer, lambda: None, Path("journal")
    )
    try:
        route = gemm_routes.route_of(inquiry, StackGemm.from_spec(target.spec))
    except NothingToLoadError:
        return None, None
    gemm = StackGemm.from_spec(target.spec | route.spec | {"table": route.name, "stack": stack})
    if gemm.is_watched:
        BenchmarkBuffers(gemm, timer.device, 1, 1).check_alone(
            stack_layers.kernel_of(stack, gemm), 3
        )
    elif gemm.tiles:
        kernel = triton_gemm.TilesToday().bind(gemm, {}, environment)
        BenchmarkBuffers(gemm, timer.device, 1, 1).check_alone(kernel, 3)
    return gemm.tiles or route.name, gemm


MI300X, NO_AITER = {"STAND_IN_GFX": "gfx942"}, {"VLLM_ROCM_USE_AITER": "0"}
TRITON, FP4_TRITON = {"ATOM_USE_TRITON_GEMM": "1"}, {"ATOM_USE_FP4_NON_SHUFFLE_TRITON_GEMM": "1"}
NO_CK = MI300X | {"SGLANG_AITER_GFX942_BLOCKSCALE_USE_CK": "0"}
PER_TOKEN = "GEMM-A8W8_PER_TOKEN_SCALE.csv, line 2"
MLA_FP8 = "BATCHED_GEMM-A8W8-A_PER_TOKEN_GROUP_PREQUANT_W_PER_BATCHED_TENSOR_QUANT"
UNSHUFFLED = {"ATOM_FP8_BLOCKSCALE_WEIGHT_PRESHUFFLE": "0"}


@pytest.mark.parametrize(
    ("stack", "shape", "source", "variables", "table"),
    [
        ("vllm", "M=16,N=64", "", MI300X, "tunableop"),
        ("vllm", "M=16,N=64", "bf16_untuned_gemm.csv, line 2", MI300X, "tunableop"),
        ("vllm", "M=16,N=64", "", {}, "bf16"),
        ("vllm", "M=16,N=64", "", NO_AITER, "tunableop"),
        ("vllm", "M=2,N=64", "", {}, "vllm_own"),
        ("vllm", "M=16,N=128,K=2880", "", {}, "GEMM-A16W16"),
        ("vllm", "M=16,N=64,dtype=fp8", "", {}, "tunableop"),
        ("vllm", "M=16,N=64,dtype=fp8,bias=true", PRESHUFFLED, {}, "a8w8_bpreshuffle"),
        ("vllm", "M=16,N=64,dtype=fp8,scales=tensor", "", {}, "tunableop"),
        ("vllm", "M=4,N=64,dtype=fp8,scales=tensor", "", {}, "vllm_own"),
        ("vllm", "M=16,N=256,dtype=fp8,scales=block", "", {}, "a8w8_blockscale"),
        ("vllm", "M=16,N=2048,dtype=fp8,scales=block", BLOCKS, {}, "vllm_own"),
        ("vllm", "M=16,N=2048,K=256,dtype=fp8,scales=block", "", {}, "vllm_own"),
        ("vllm", "M=16,N=384,K=512,dtype=fp8,scales=block", BLOCKS, {}, "GEMM-A8W8_BLOCKSCALE"),
        ("vllm", "M=16,N=64,dtype=int8", "", {}, "a8w8"),
        ("vllm", "M=16,N=64,dtype=int8", "", NO_AITER, None),
        ("vllm", "M=128,N=256,dtype=fp4", "", {}, "a4w4"),
        ("vllm", "M=64,N=256,dtype=fp4", FP4, {}, "GEMM-AFP4WFP4_PRESHUFFLED"),
        ("vllm", "M=8,N=256,dtype=fp4,bias=true", "", {}, "GEMM-AFP4WFP4_PRESHUFFLED"),
        ("vllm", "M=8,N=256,K=128,dtype=fp4", "", {}, "GEMM-AFP4WFP4"),
        ("vllm", "M=128,N=512,dtype=fp4", FP4, {}, "GEMM-AFP4WFP4"),
        ("vllm", "B=2,M=16,N=64,dtype=fp8", "", {}, MLA_FP8),
        ("vllm", "B=2,M=16,N=64,dtype=fp8", "", {"VLLM_ROCM_USE_AITER_FP8BMM": "0"}, None),
        ("vllm", "B=2,M=16,N=64,dtype=fp4", "", {}, "BATCHED_GEMM-A16WFP4"),
        ("vllm", "B=2,M=16,N=128", "", {}, "BATCHED_GEMM-A16W16"),
        ("vllm", "B=2,M=16,N=64", "", {}, "tunableop"),
        ("vllm", "M=16,N=64,dtype=fp8", PER_TOKEN, {}, "GEMM-A8W8_PER_TOKEN_SCALE"),
        ("vllm", "M=16,N=64", PER_TOKEN, {}, None),
        ("vllm", "M=16,N=64,dtype=fp8", PER_TOKEN, NO_AITER, "tunableop"),
        ("sglang", "M=16,N=64", "", {}, "bf16"),
        ("sglang", "M=8192,N=64", "", {}, "tunableop"),
        ("sglang", "M=16,N=64,dtype=fp8", "", {}, "a8w8_bpreshuffle"),
        ("sglang", "M=8,N=64,dtype=fp8", PRESHUFFLED, {}, "sglang_own"),
        ("sglang", "M=16,N=96,dtype=fp8", PRESHUFFLED, {}, "tunableop"),
        ("sglang", "M=16,N=64,dtype=fp8,scales=tensor", "", {}, "tunableop"),
        ("sglang", "M=16,N=64,dtype=fp4", "", {}, "GEMM-AFP4WFP4"),
        ("sglang", "M=16,N=64,dtype=fp4", "", {"SGLANG_ROCM_USE_AITER_FP4_ASM_GEMM": "1"}, None),
        ("sglang", "M=16,N=4096,dtype=fp8,scales=block", "", {}, "GEMM-A8W8_BLOCKSCALE"),
        ("sglang", "M=16,N=256,dtype=fp8,scales=block", "", {}, None),
        ("sglang", "M=16,N=4096,dtype=fp8,scales=block", "", MI300X, None),
        ("sglang", "M=16,N=256,dtype=fp8,scales=block", "", NO_CK, "GEMM-A8W8_BLOCKSCALE"),
        ("sglang", "B=2,M=256,N=64,dtype=fp8", "", {}, None),
        ("sglang", "B=2,M=257,N=64,dtype=fp8", "", {}, MLA_FP8),
        ("sglang", "M=16,N=64,dtype=fp4", FP4, {}, "a4w4"),
        ("atom", "M=16,N=64", FP4, TRITON, "bf16"),
        ("atom", "M=16,N=64,dtype=fp8,scales=tensor", "", {}, "bf16"),
        ("atom", "M=16,N=64,dtype=fp8,scales=tensor", "", TRITON, "GEMM-A8W8"),
        ("atom", "M=16,N=64,dtype=fp8", "", FP4_TRITON, "a8w8_bpreshuffle"),
        ("atom", "M=16,N=64,dtype=fp8", PRESHUFFLED, TRITON, "GEMM-A8W8"),
        ("atom", "M=16,N=64,dtype=int8", "", TRITON, "a8w8"),
        ("atom", "M=16,N=64,dtype=fp4", "", {}, "a4w4"),
        ("atom", "M=16,N=64,dtype=fp4", "", TRITON, "GEMM-AFP4WFP4_PRESHUFFLED"),
        ("atom", "M=16,N=64,dtype=fp4", FP4, FP4_TRITON, "GEMM-AFP4WFP4"),
        ("atom", "M=16,N=64,dtype=fp8,scales=block", "", TRITON, "a8w8_blockscale_bpreshuffle"),
        ("atom", "M=16,N=64,dtype=fp8,scales=block", "", UNSHUFFLED, "a8w8_blockscale"),
        (
            "atom",
            "M=16,N=64,dtype=fp8,scales=block",
            "",
            UNSHUFFLED | TRITON,
            "GEMM-A8W8_BLOCKSCALE",
        ),
        ("atom", "M=16,N=64,dtype=fp8,scales=block", BLOCKS, TRITON, "GEMM-A8W8_BLOCKSCALE"),
        ("atom", "B=2,M=32,N=64", "DeepSeek-V4 wo_a", {}, "BATCHED_GEMM-A16W16"),
        ("atom", "B=2,M=33,N=64", "DeepSeek-V4 wo_a", {}, "tunableop"),
        ("atom", "B=2,M=16,N=64", "batched_gemm-a16w16.csv, line 2", {}, "BATCHED_GEMM-A16W16"),
        ("torch", "M=16,N=64,dtype=fp8", "a8w8_untuned_gemm.csv", {}, "tunableop"),
        ("torch", "B=2,M=16,N=64", "", {}, "tunableop"),
        ("torch", "B=2,M=16,N=64,dtype=fp8", "", {}, None),
    ],
)
def test_a_gemm_goes_to_the_table_that_its_stack_reads(
    install, monkeypatch, stack, shape, source, variables, table
):
    install(stack)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert route_of(stack, shape, source)[0] == table


def test_per_tensor_fp8_under_vllm_has_tunableops_key_for_the_padded_weight(install):
    install("vllm")
    shape = "M=16,N=64,K=512,dtype=fp8,scales=tensor"
    assert route_of("vllm", shape)[1].shape.variant == "layout tn 768 512 64 and scaleAB"
    assert route_of("vllm", shape, "tunableop_untuned0.csv, line 1")[1].layout is None


def test_block_scale_candidates_get_the_weight_with_vllms_padding(install):
    install("vllm")
    _, gemm = route_of("vllm", "M=16,N=256,K=512,dtype=fp8,scales=block")
    kernel = quantised.candidate(gemm, "ck", {"kernelId": 7, "splitK": 0, "kernelName": "ck_7"})
    assert kernel.packed(gemm.make_inputs(torch.Generator()))[1].stride() == (768, 1)
    BenchmarkBuffers(gemm, torch.device("cpu"), 1, 1).check_alone(kernel, 3)


@pytest.mark.parametrize(("is_rocm", "strides"), [(True, [384, 64]), (False, [256, 64])])
def test_16_bit_experts_get_vllms_padding(monkeypatch, is_rocm, strides):
    platform = types.SimpleNamespace(is_rocm=lambda: is_rocm)
    modules = mock.Mock(current_platform=platform, VLLM_ROCM_MOE_PADDING=True)
    monkeypatch.setattr(stack_kernels, "importlib", mock.Mock(import_module=lambda name: modules))
    moe = StackMoe.from_spec({"M": 4, "N": 64, "K": 256, "E": 2, "topk": 1, "dtype": "bf16"})
    prepack, inputs = stack_kernels._Vllm().prepack(moe), moe.make_inputs(torch.Generator())
    packed = [prepack.get(i, lambda w: w)(inputs[i]) for i in (1, 2)]
    assert [w.stride(1) for w in packed] == strides and all(map(torch.equal, packed, inputs[1:3]))


def test_atom_pads_a_per_token_layers_outputs(install, monkeypatch):
    install("atom")
    monkeypatch.setattr(stacks, "is_installed", lambda name: True)
    assert route_of("atom", "M=16,N=320,dtype=fp8")[1].shape.n == 384


def test_a_layer_that_would_move_to_aiter_is_compared_with_what_vllm_runs_today(cli, install):
    site = install("vllm")
    Path(PRESHUFFLED).write_text("M,N,K,q_dtype_w,bias\n16,64,128,torch.float8_e4m3fn,True\n")
    cli.tune(PRESHUFFLED, "--stack", "vllm", "--trials", 4)
    session = cli.load()
    assert {trial.state for trial in session.trials.values()} == {"complete"}
    assert session.discoveries[1].spec["moves_the_layer"]
    assert (site / "scaled_mm.log").stat().st_size > 10

    cli("pin", cli.session, max(session.trials))
    said = cli("export", cli.session, "--format", "aiter", "-o", "t.csv").stderr
    assert (
        "the fp8 layer N=64 K=128 is left out" in said and "not tuned at M=1, 2, 4, 8, 32" in said
    )
    assert [row["kernelName"] for row in rows_of(Path("t.csv").read_text())] == ["shipped"]


def layer_session(outcomes, spec):
    Path("base.csv").write_text(
        "gfx,cu_num,M,N,K,q_dtype_w,libtype,kernelId,splitK,us,kernelName\n"
    )
    environment = dataclasses.replace(amd_environment(), stack="vllm")
    writer = new_session(Path("session"), [(m, 64, 128) for m in outcomes], environment)
    for number, (m, outcome) in enumerate(outcomes.items(), start=1):
        key = {"gfx": "gfx942", "cu_num": "304", "M": str(m), "N": "64", "K": "128"}
        key["q_dtype_w"] = "torch.float8_e4m3fnuz"
        facts = {"family": "a8w8_bpreshuffle", "key": key, "base": "base.csv", "today": None}
        writer.save(Discovery(target_id=number, consumer="aiter", spec=spec, facts=facts))
        add_trial(writer, 12, 12, target_id=number, is_baseline=True)
        params = {"kernelId": 3, "splitK": 0, "kernelName": "ck_3"}
        rival = add_trial(writer, 10, 10, target_id=number, provider="ck", params=params)
        add_verdict(writer, rival, outcome)
    return writer.session


MOVING = {"is_watched": True, "moves_the_layer": True}
WON = dict.fromkeys(SIZES, "faster")


@pytest.mark.parametrize(
    ("outcomes", "spec", "sizes", "warning"),
    [
        (WON | {4096: "tie"}, MOVING, SIZES, None),
        (WON | {4096: "slower"}, MOVING, [], "not shown to keep up at M=4096"),
        (WON | {48: "inconclusive"}, MOVING, [], "not shown to keep up at M=48"),
        (dict.fromkeys(SIZES, "tie"), MOVING, [], "no confirmed win"),
        (WON, {}, [], "did not compare AITER with what vLLM runs"),
        ({16: "faster"}, {"is_watched": True}, [16], None),
    ],
)
def test_such_a_layer_is_exported_whole_or_not_at_all(outcomes, spec, sizes, warning):
    session = layer_session(outcomes, spec)
    written = export_formats.write(session, "aiter", Path("t.csv"))
    assert [int(row["M"]) for row in rows_of(Path("t.csv").read_text())] == sizes
    assert warning in written.warnings[0] if warning else not written.warnings
    assert (summarise(session).confirmed_speedup > 1) == bool(sizes)


def test_sglangs_own_rows_are_in_the_baseline_and_stay_in_the_export(cli, install):
    site = install("sglang")
    cli.tune(cli.shapes("64,320,256", "16,320,256"), "--stack", "sglang", "--trials", 3)
    session = cli.load()
    assert session.discoveries[1].is_tuned
    (site / "temporary.csv").unlink()
    # The screening may put hipBLASLt's wrong solution first, as it is as fast as the right one.
    right = max(trial.id for trial in session.trials.values() if trial.state == "complete")
    cli("pin", cli.session, right)
    export_formats.write(cli.load(), "aiter", Path("t.csv"))
    assert [row["M"] for row in rows_of(Path("t.csv").read_text())] == ["128", "64", "16"]
