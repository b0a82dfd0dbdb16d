"""The families beyond the plain GEMM: on a CPU, in Triton's interpreter, and compiled for AMD."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
from interpreted import errors_of
from support import CPU, amd_environment

from rocmtune.core.api import load_kernels
from rocmtune.core.errors import InputError
from rocmtune.core.formats.inputs import InputOptions, read_inputs
from rocmtune.core.kernels import registry, torch_routes
from rocmtune.core.kernels.moe import workload as moe
from rocmtune.core.measure.accuracy import WrongResultError
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.measure.triton_binary import compile_binary
from rocmtune.core.measure.workbench import Workbench


def targets_of(*names):
    return read_inputs(names, InputOptions()).targets


@pytest.mark.long
def test_the_self_test_takes_every_family_from_tuning_to_a_new_process(cli):
    listed = cli("doctor", "--device", "cpu", "--selftest", "-o", "report.json").stdout
    assert re.search(r"moe +triton +no: it needs a GPU\nmoe +cpu +yes", listed)
    outcomes = json.loads(Path("report.json").read_text())["outcomes"]
    assert [(o["provider"], o["problem"]) for o in outcomes] == [
        *[("cpu", None)] * 7,
        ("sdpa", None),
    ]
    assert all(0 < outcome["error"] < 0.024 for outcome in outcomes)


@pytest.mark.long
def test_the_self_test_fails_with_a_provider_that_is_wrong(cli, faults):
    faults("ms-1", "raises")
    result = cli("doctor", "--device", "cpu", "--selftest", code=1)
    assert re.search(r"gemm, 16 bits .*FAILED", result.stdout)
    assert json.loads(Path("rocmtune-selftest.json").read_text())["failures"]


def test_a_winner_runs_on_its_own_shape_alone_and_with_the_callers_eps(cli, monkeypatch):
    cli.tune("rms_norm:M=6,N=100", "--trials", 2)
    cli("pin", cli.session, 2)
    ran, real = [], torch_routes.threads
    monkeypatch.setattr(torch_routes, "threads", lambda count: ran.append(count) or real(count))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    kernels, weight = load_kernels(cli.session), torch.ones(100, dtype=torch.bfloat16)
    for shape, winners_run in [((2, 3, 100), 1), ((5, 100), 1), ((6, 100), 2)]:
        x = torch.randn(shape).bfloat16() / 100
        normed, total = kernels.rms_norm(x, x, weight, eps=1.0)
        assert len(ran) == winners_run
        assert torch.equal(total, 2 * x) and torch.allclose(normed, 2 * x, rtol=0.02)


def test_results_are_right_in_the_interpreter():
    pytest.importorskip("triton")
    tiles = {"block_m": 16, "block_n": 16, "block_k": 32, "split_k": 1, "group_m": 1}
    rows = {"rows": 4, "stream": 0}
    cases = [
        ("gemm", {"M": 19, "N": 48, "K": 80, "dtype": "int8"}, tiles),
        ("batched_gemm", {"B": 3, "M": 19, "N": 33, "K": 70}, tiles),
        ("softmax", {"M": 7, "N": 100}, rows),
        ("softmax", {"M": 1, "N": 1}, rows),
        ("rms_norm", {"M": 7, "N": 100}, rows | {"stream": 1}),
        ("moe", {"M": 1, "N": 16, "K": 32, "E": 1, "topk": 1}, tiles),
        ("moe", {"M": 2, "N": 48, "K": 80, "E": 9, "topk": 3}, tiles),  # experts with no token
        ("moe", {"M": 37, "N": 48, "K": 80, "E": 3, "topk": 2}, tiles),  # several tiles each
    ]
    assert max(errors_of(cases)[1:]) < 2**-9


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("gemm:M=64,N=1280,K=8192,dtype=fp8,bias=true", "v_mfma.*(fp8|f8f6f4)"),
        ("gemm:M=64,N=1280,K=8192,dtype=int8", "v_mfma_i32.*i8"),
        ("batched_gemm:B=16,M=32,N=1280,K=8192", "v_mfma.*bf16"),
        ("moe:M=64,N=768,K=2048,E=128,topk=8", "v_mfma.*bf16"),
        ("rms_norm:M=4096,N=5120", "v_rsq_f32"),
        ("softmax:M=4096,N=96", "v_exp_f32"),
    ],
)
def test_each_compiles_for_amd_to_the_instructions_meant(arch, name, instruction):
    triton = pytest.importorskip("triton")
    [target], environment = targets_of(name), amd_environment(arch, triton.__version__)
    space = registry.spaces(target.family, target.spec, environment).get("triton")
    assert (space is None) == (arch == "gfx90a" and "fp8" in name)
    if space is None:
        return
    params = next(point for point in space.starting_points if point in space)
    workload = registry.workload(target.family, target.spec)
    binaries = registry.provider(target.family, "triton").binaries(workload, params, environment)
    compiled = list(map(compile_binary, binaries))
    assert max(kernel.metadata.shared for kernel in compiled) <= environment.lds_bytes
    assert any(re.search(instruction, kernel.asm["amdgcn"]) for kernel in compiled)


def test_a_reduction_is_searched_past_inductors_cap_and_from_the_tiny_tile():
    space = registry.spaces("softmax", {"M": 10**5, "N": 64, "dtype": "bf16"}, amd_environment())[
        "triton"
    ]
    assert max(point["rows"] for point in space) * 64 > 4096
    assert space.starting_points[0]["rows"] == 2 * (256 // 64) and space.starting_points[0] in space


def error_on(bench, layer, route):
    kernel = torch_routes.TorchBaseline(route).bind(layer, {}, CPU)
    workspace = bench.workspace_for(kernel)
    return bench.check(bench.calls(kernel, workspace, 1)[0], workspace, 3)


def test_the_routes_that_a_gpu_baseline_takes_are_right():
    layer = moe.Moe(9, 48, 80, 5, 2, "bf16")
    bench = Workbench(layer, torch.device("cpu"), copies=1, seed=0)
    error_of = functools.partial(error_on, bench, layer)

    assert 0 < error_of(moe.every_expert) < 0.02
    if hasattr(torch, "_grouped_mm"):
        assert 0 < error_of(moe.grouped) < 0.02
    # The outputs that one kernel returned must not stand in for another's that writes nothing.
    idle = Kernel(lambda *_: None)
    with pytest.raises(WrongResultError, match="never written"):
        bench.check(lambda: None, bench.workspace_for(idle), 3)


def test_names_expand_and_count_their_work():
    one, many, layer = targets_of("rms_norm:m=1,64,N=8", "moe:M=1,N=16,K=32,E=8,topk=2")
    assert (one.name, many.cost.bytes) == ("rms_norm 1x8 bf16", 2 * (4 * 64 * 8 + 8))
    assert (layer.cost.flops, layer.cost.bytes) == (2 * 2 * 3 * 16 * 32, 2 * (2 * 3 * 16 * 32 + 64))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("layer_norm:M=1,N=8", "there is no family layer_norm"),
        ("softmax:M=1", "softmax needs N too"),
        ("softmax:M=1,N=8,K=2", "softmax has no K"),
        ("softmax:M=0,N=8", "not a list of positive whole numbers"),
        ("softmax:M=1,N=8,dtype=int3", "dtype is 'int3'"),
        ("softmax:M=1,N=99999", "do not stay in registers"),
        ("moe:M=1,N=16,K=16,E=2,topk=3", "cannot take 3 of 2 experts"),
    ],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        [target] = targets_of(name)
        registry.workload(target.family, target.spec)


def test_block_scales_are_not_tuned_as_row_scales(tmp_path):
    (tmp_path / "a8w8_blockscale_untuned_gemm.csv").write_text("M,N,K\n16,128,128\n")
    [target] = targets_of("a8w8_blockscale_untuned_gemm.csv")
    with pytest.raises(InputError, match="GEMMs with block scales cannot be tuned"):
        registry.workload(target.family, target.spec)


def test_a_large_moe_layer_may_round_three_times_but_not_lose_an_expert():
    layer = moe.Moe(20000, 32, 64, 4, 2, "bf16")
    bench = Workbench(layer, torch.device("cpu"), copies=1, seed=0)
    error_of = functools.partial(error_on, bench, layer)

    def one_pair_short(layer, inputs):
        weights = inputs[3].clone()
        weights[7, 1] = 0
        return moe.expert_by_expert(layer, [*inputs[:3], weights, inputs[4]])

    assert error_of(moe.expert_by_expert) > 2 * torch.finfo(torch.bfloat16).eps
    with pytest.raises(WrongResultError, match=r"first at \[7, "):
        error_of(one_pair_short)
