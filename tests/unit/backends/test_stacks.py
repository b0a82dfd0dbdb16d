"""Choosing the stack, the inputs that belong to one, and the table that each GEMM goes to."""

import dataclasses
import json
import logging
from pathlib import Path

import pytest
import torch
from support.readers import targets_of
from support.sessions import CPU, add_trial, amd_environment, new_session

from rocmtune.core.api import load_kernels, load_linear
from rocmtune.core.backends.aiter.tables import misses
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.inductor.backend import comparable
from rocmtune.core.backends.triton_moe.stack_kernels import StackMoe
from rocmtune.core.backends.tunableop import backend, files
from rocmtune.core.engine import resume
from rocmtune.core.errors import InputError
from rocmtune.core.hardware import identity, stacks
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import GemmShape
from rocmtune.core.measure.accuracy import Reference
from rocmtune.core.measure.contracts import WrongResultError
from rocmtune.core.reports import export_formats
from rocmtune.core.session.settings import Settings


@pytest.mark.parametrize(
    ("installed", "wanted", "environment", "stack"),
    [
        ("vllm", "auto", amd_environment(), "vllm"),
        ("vllm sglang aiter", "auto", amd_environment(), "sglang"),
        ("vllm atom aiter", "auto", amd_environment(), "atom"),
        ("aiter", "auto", amd_environment(), "builtin"),
        ("aiter", "atom", amd_environment(), "atom"),
        ("vllm", "auto", CPU, "builtin"),
        ("", "vllm", CPU, "builtin"),
        ("", "torch", CPU, "builtin"),
    ],
)
def test_the_stack_is_the_one_asked_for_or_else_the_one_installed(
    monkeypatch, installed, wanted, environment, stack
):
    monkeypatch.setattr(stacks, "is_installed", lambda name: name in installed.split())
    settled, warnings = stacks.with_stack(environment, wanted)
    is_a_surprise = stack == "builtin" and (wanted != "auto" or environment.kind == "rocm")
    assert (settled.stack, bool(warnings)) == (stack, is_a_surprise)


def test_a_stack_that_is_missing_on_a_gpu_is_an_error():
    with pytest.raises(InputError, match="--stack sglang: this Python has no sglang"):
        stacks.with_stack(amd_environment(), "sglang")


def test_a_session_keeps_its_stack_and_the_tables_that_its_baselines_ran_with(monkeypatch):
    writer = new_session(Path("s"), environment=stacks.with_stack(amd_environment(), "torch")[0])
    add_trial(writer, 5, is_baseline=True)
    assert resume.stack_for(writer.session, Settings()) == "torch"
    with pytest.raises(InputError, match="stack was torch, is builtin"):
        resume.check_environment(writer.session, amd_environment())
    monkeypatch.setenv("PYTORCH_TUNABLEOP_FILENAME", "/r.csv")
    with pytest.raises(InputError, match=r"FILENAME was None, is /r\.csv"):
        resume.check_stack_setup(writer.session)


def test_relative_tables_are_still_found_from_the_engines_folder():
    found = stacks.with_absolute_paths({"AITER_CONFIG_FMOE": "a.csv:/b.csv", "MY_DIR": "x"})
    assert found == {"AITER_CONFIG_FMOE": f"{Path.cwd()}/a.csv:/b.csv", "MY_DIR": "x"}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("GemmTunableOp_BFloat16_TN,tn_96_16_256_ld_256_256_96", "16x96x256 bf16"),
        ("GemmTunableOp_Half_TN,tn_96_16_256,Gemm_Hipblaslt_TN_1,0.1", "16x96x256 fp16"),
        ("GemmAndBiasTunableOp_Half_TN,tn_96_16_256_ld_256_256_96", "16x96x256 fp16+bias"),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_96_16_256_B_3_ld_256_256_96", "3x16x96x256 fp16"),
        ("GemmTunableOp_Half_NT,nt_96_16_256_ld_96_16_96", "16x96x256 fp16 layout nt 96 16 96"),
        ("GemmTunableOp_tf32_TN,tn_96_16_256_ld_256_256_96", "16x96x256 fp32"),
        (
            "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_BFloat16_TN,"
            "tn_96_16_256_ld_256_256_96_rw_0_bias_BFloat16",
            "16x96x256 fp8+bias scaleAB",
        ),
    ],
)
def test_tunableops_lines_name_n_first(line, name):
    Path("recorded.csv").write_text(f"Validator,PT_VERSION,2.11.0\n{line}\n")
    assert [target.name for target in targets_of("recorded.csv")] == [name]


def test_a_damaged_tunableop_line_is_named():
    Path("recorded.csv").write_text("GemmTunableOp_Half_TN,tn_8_8_8\nGemmTunableOp_Half_TN,tn_96_1")
    with pytest.raises(InputError, match=r"recorded\.csv, line 2"):
        targets_of("recorded.csv")


def test_a_spreadsheets_error_value_is_no_comment():
    header = ",".join(TABLE_KINDS["fmoe"].shape)
    Path("moe.csv").write_text(f"{header}\n# a note\n#DIV/0!,8,8,8,2,Silu,bf16,bf16,bf16,No,1,0\n")
    with pytest.raises(InputError, match="line 3: token is '#DIV/0!'"):
        targets_of("moe.csv")


@pytest.mark.parametrize(
    ("layout", "strides"),
    [("nn 24 40 24", [(40, 1), (1, 24)]), ("tt 32 16 24", [(1, 16), (32, 1)])],
)
def test_a_recorded_layout_is_made_again_with_the_same_values(layout, strides):
    gemm = StackGemm.from_spec(GemmShape(8, 24, 32, variant=f"layout {layout}").target("").spec)
    inputs = gemm.make_inputs(torch.Generator())
    packed = backend.TorchGemm().bind(gemm, {}, CPU).packed(inputs)
    assert [tensor.stride() for tensor in packed] == strides
    assert all(map(torch.equal, packed, inputs))


def test_a_model_gives_its_experts_only_to_a_serving_stack():
    sizes = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_attention_heads": 32}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 64, "moe_intermediate_size": 768}
    sizes |= {"num_experts": 128, "num_experts_per_tok": 8}
    sizes["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    Path("config.json").write_text(json.dumps(sizes))
    plain = targets_of("config.json", tp=2, tokens=(16,))
    *gemms, experts = targets_of("config.json", tp=2, tokens=(16,), stack="vllm")
    assert (gemms, experts.name) == (plain, "moe 16x384x2048 8/128 fp8 block scales")


@pytest.mark.parametrize("scales", ["tensor", "block"])
def test_an_fp8_layers_reference_is_that_of_its_weights_in_full(scales):
    [target] = targets_of(f"moe:M=5,N=128,K=256,E=3,topk=2,dtype=fp8,scales={scales}")
    fp8, plain = (StackMoe.from_spec(target.spec | {"dtype": name}) for name in ("fp8", "bf16"))
    x, w1, w2, weights, chosen, *factors = inputs = fp8.make_inputs(torch.Generator())
    spread = [
        f[:, None, None] if scales == "tensor" else torch.kron(f, torch.ones(1, 128, 128))
        for f in factors
    ]
    in_full = [x, w1.float() * spread[0], w2.float() * spread[1], weights, chosen]
    torch.testing.assert_close(fp8.reference(inputs), plain.reference(in_full))


@pytest.mark.parametrize("environment", [amd_environment(), amd_environment("gfx950")])
@pytest.mark.parametrize(
    "sizes", ["M=1,N=256,K=7168,E=256,topk=8", "M=4096,N=1792,K=4096,E=8,topk=2"]
)
def test_the_moe_space_has_amds_options_and_starts_from_valid_points(environment, sizes):
    spec = targets_of(f"moe:{sizes}")[0].spec | {"today": '{"BLOCK_SIZE_N": 64}'}
    [space] = registry.spaces("moe_json", spec, environment).values()
    assert {"waves_per_eu", "matrix_instr_nonkdim", "kpack"} <= space.choices.keys()
    assert sum(point in space for point in space.starting_points) >= 3


def test_inductors_space_starts_from_the_tiny_tile_and_goes_past_the_cap():
    spec = dict.fromkeys(("_file", "_digest", "definition", "shape", "_key"), "")
    spec |= {"_largest": '{"XBLOCK": 4096}', "_sizes": '{"x": 65536, "r0_": 64}'}
    [space] = registry.spaces("inductor", spec, amd_environment()).values()
    assert space.starting_points[0] in space
    assert space.starting_points[0]["XBLOCK"] == 2 * (256 // 64)
    assert max(point["XBLOCK"] for point in space) * 64 > 4096


@pytest.mark.parametrize("spoilt", range(3))
def test_no_output_of_an_inductor_kernel_hides_a_fault_in_another(spoilt):
    expected = [torch.tensor([1e4, -torch.inf]), torch.tensor([1e-4, 2e-4]), torch.tensor([9000])]
    faults = [torch.tensor([1e4, 0]), torch.tensor([1e-4, 3e-4]), torch.tensor([9001])]
    reference = Reference(comparable(expected, expected))
    assert reference.check(comparable(expected, expected), 0.02) == 0
    found = [faults[i] if i == spoilt else right for i, right in enumerate(expected)]
    with pytest.raises(WrongResultError):
        reference.check(comparable(found, expected), 0.02)


@pytest.mark.parametrize("queries", [1, 16, 50])
def test_attention_without_a_winner_is_torchs_own(queries):
    export_formats.write(new_session(Path("s")).session, "best", Path("best.csv"))
    inputs = [torch.randn(1, 4, tokens, 32).bfloat16() for tokens in (queries, 50, 50)]
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    assert torch.equal(load_kernels("best.csv").attention(*inputs, is_causal=True), expected)


def test_our_dispatch_pads_m_when_asked_and_logs_hits_and_misses(monkeypatch, caplog):
    environment = dataclasses.replace(identity.inspect("cpu")[0], providers=registry.revisions())
    for name, m in (("a", 32), ("b", 64)):
        writer = new_session(Path(name), [(m, 24, 40)], environment)
        space = registry.spaces("gemm", writer.session.targets[1].spec, environment)["cpu"]
        add_trial(writer, 5, params=next(iter(space)), pinned=True)
        export_formats.write(writer.session, "best", Path(f"{name}.csv"))
    monkeypatch.setenv("AITER_LOG_TUNED_CONFIG", "1")
    weight = torch.randn(24, 40).bfloat16()
    with caplog.at_level(logging.INFO):
        for pad_m in (False, True):
            linear = load_linear("a.csv:b.csv", pad_m=pad_m)
            for x in [torch.randn(m, 40).bfloat16() for m in (20, 20, 64)]:
                torch.testing.assert_close(linear(x, weight), x @ weight.t(), rtol=0.02, atol=0.05)

    assert ["is tuned" in line for line in caplog.messages] == [False, True, True, True]
    assert "as M:32 in a.csv, line 2" in caplog.messages[2]
    Path("log").write_text(caplog.text)
    [shapes] = misses.harvest([Path("log")])[0].values()
    assert [(shape["M"], shape["N"]) for shape in shapes] == [("20", "24")]


@pytest.mark.parametrize("sizes", ["tn_96_8_64", "tn_96_8_64_ld_64_64_96"])
def test_tunableop_results_of_both_generations_are_written_back_as_they_were(sizes):
    text = "Validator,PT_VERSION,2.11.0\nValidator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-\n"
    text += f"GemmTunableOp_Half_TN,{sizes},Gemm_Rocblas_-12345,0.0123456\n"
    text += f"GemmTunableOp_tf32_TN,{sizes},Default,14.5\n"
    Path("results.csv").write_text(text)
    results = files.read_results(Path("results.csv"))
    assert files.as_text(results.validators, results.entries) == text
    assert all(entry.shape for entry in results.entries)


def test_a_moe_list_is_an_input_that_keeps_aiters_key():
    types = "torch.bfloat16,torch.bfloat16,torch.float4_e2m1fn_x2,QuantType.per_1x32"
    header = ",".join(TABLE_KINDS["fmoe"].shape)
    Path("moe.csv").write_text(f"{header}\n2,256,256,8,4,ActivationType.Swiglu,{types},1,0\n")
    [target] = targets_of("moe.csv")
    assert target.name == "moe 2x256x256 4/8 fp4"
    assert target.spec["aiter_key"].startswith("ActivationType.Swiglu torch.bfloat16")
