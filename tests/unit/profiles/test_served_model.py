"""What a server's profile records beside its trace, and the targets that come of it."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.server_steps import DENSE, MOE, NORM, decoding, experts, model_pass
from support.traces import Kineto, queue, served, vllm_label

from rocmtune.core.backends.stack_attention.workload import PagedAttention
from rocmtune.core.errors import InputError
from rocmtune.core.kernels.moe.workload import Moe
from rocmtune.core.profiles import served_model
from rocmtune.core.profiles.analysis import TraceOptions, analyse
from rocmtune.core.session.routing import routing_of


def spec_of(family, label, kernels, **options):
    path = Kineto().step(label).replay(*kernels).write(Path("trace.json"))
    found = analyse([path], TraceOptions(min_share=0, **options)).targets()
    return next((target.spec for target in found if target.family == family), None)


def test_a_trace_gets_its_model_graphs_and_routing_from_the_file_beside_it():
    samples = [[4, 8, 2, 4], [16, 8, 5, 8], [16, 8, 7, 8], [16, 64, 60, 1], [16, 8, 0, 0]]
    served_model.write(served(MOE, graph_sizes=(2, 8), routing=routing_of(samples)), Path())
    spec = spec_of("moe", decoding(3), model_pass(experts()))
    assert (spec["M"], spec["active"], spec["busiest_pct"]) == (8, 4, 75)
    [row] = [e for e in queue("trace.json", min_share=0)["rows"] if e["kind"] == "moe"]
    assert row["bytes"] == pytest.approx(4 * 3 * spec["N"] * spec["K"] * 2 + 3 * 2048)
    assert "as they did" in row["assumption"]
    assert "active" not in spec_of("moe", decoding(64), model_pass(experts()))


@pytest.mark.parametrize("damage", [{"tp": 0}, {"format_version": 2}, {"routing": [{}]}])
def test_a_damaged_file_is_named(damage):
    served_model.write(served(MOE), Path())
    path = Path(served_model.FILE_NAME)
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(InputError, match=rf"served_model.json is damaged \({next(iter(damage))}"):
        spec_of("moe", decoding(3), model_pass(experts()))


@given(st.integers(1, 300), st.integers(1, 32), st.integers(1, 100), st.integers(1, 4))
def test_the_test_data_has_the_recorded_routing(tokens, active, busiest_pct, top_k):
    spec = {"M": tokens, "N": 16, "K": 16, "E": 32, "topk": top_k, "dtype": "bf16"}
    moe = Moe.from_spec(spec | {"active": active, "busiest_pct": busiest_pct})
    chosen = moe.make_inputs(torch.Generator().manual_seed(0))[4]
    assert all(len(set(row)) == top_k for row in chosen.tolist())
    counts, pairs = chosen.flatten().bincount(), tokens * top_k
    used = max(top_k, min(active, pairs))
    assert counts.count_nonzero() == used
    reachable = min(max(busiest_pct * tokens / 100, pairs / used), pairs - used + 1)
    assert abs(counts.max() - reachable) <= 1


AITERS_NORM = "_ZN5aiter24add_rmsnorm_quant_kernelIDF16bDF16bLi256ELi16ELb{}ELb{}ELb1ELi1EEEvPT0_"


@pytest.mark.parametrize(
    ("kernel", "requests", "is_a_target"),
    [
        (AITERS_NORM.format(1, 0), 16, True),
        (
            "void aiter::add_rmsnorm_quant_kernel<bf16, bf16, 256, 16, true, false, true, 1>",
            16,
            True,
        ),
        (AITERS_NORM.format(1, 0), 528, False),
        (AITERS_NORM.format(0, 0), 16, False),
        (AITERS_NORM.format(1, 1), 16, False),
        ("triton_red_fused_add_rms_norm_0", 16, False),
    ],
)
def test_a_norm_is_a_servers_target_if_aiter_adds_and_norms_it_in_a_graph(
    kernel, requests, is_a_target
):
    kernels = [(kernel, 6) if each == NORM else each for each in model_pass()]
    spec = spec_of("server_norm", decoding(requests), kernels, model=served(DENSE), stack="vllm")
    assert spec == ({"M": 16, "N": 512, "dtype": "bf16"} if is_a_target else None)


@pytest.mark.parametrize(
    ("kernel", "backend"),
    [
        ("_fwd_grouped_kernel_stage1", "triton"),
        ("_lean_attention_decode_kernel", "triton"),
        ("paged_attention_ll4mi_QKV_mfma16_kernel", None),
    ],
)
def test_sglangs_attention_is_a_target_whose_baseline_is_the_back_end_that_ran(kernel, backend):
    kernels = model_pass(mixers=([(kernel, 30)],) * 4)
    label = "step[DECODE bs=4 g_sq=4 g_sqsq=4 g_sqsk=400 g_sk=400]"
    spec = spec_of("attention", label, kernels, model=served(DENSE), stack="sglang")
    assert (spec["B"], spec["N"], spec.get("backend")) == (4, 100, backend)


@pytest.mark.parametrize("stack", ["vllm", "sglang", "atom"])
def test_a_row_is_a_target_only_if_the_chosen_stack_would_load_its_winner(stack):
    kernels = [(AITERS_NORM.format(1, 0), 6) if each == NORM else each for each in model_pass()]
    path = Kineto().step(decoding(16)).replay(*kernels).write(Path("trace.json"))
    found = analyse([path], TraceOptions(min_share=0, model=served(DENSE), stack=stack))
    others = set() if stack == "atom" else {"attention", "server_norm"}
    assert {target.family for target in found.targets()} == {"gemm"} | others
    assert any("--stack vllm" in note for note in found.profile.notes) == (stack != "vllm")


def test_a_step_of_cached_prompts_and_decodes_is_a_target_beside_a_server_alone():
    label, model = vllm_label([(30, 100), (10, 60)], [90] * 3), served(DENSE)
    assert spec_of("attention", label, model_pass(), model=model) is None
    spec = spec_of("attention", label, model_pass(), model=model, stack="vllm")
    assert [spec[name] for name in ("B", "M", "N", "decodes")] == [2, 20, 80, 3]


def test_the_reference_of_a_mixed_step_lets_each_token_see_those_before_it():
    spec = {"B": 2, "H": 2, "HKV": 1, "M": 3, "N": 5, "K": 8, "dtype": "fp16", "causal": True}
    step = PagedAttention.from_spec(spec | {"decodes": 1})
    queries, cached, new = inputs = step.make_inputs(torch.Generator().manual_seed(0))
    places = [(0, 4), *((request, at) for request in (1, 2) for at in (2, 3, 4))]
    for token, (request, at) in enumerate(places):
        keys, values = cached[:, request, : at + 1, 0].float()
        right = (queries[token].view(2, 8).float() @ keys.t() / 8**0.5).softmax(-1) @ values
        assert torch.allclose(step.reference(inputs)[token], right.flatten(), atol=1e-5)
        assert torch.equal(new[:, token], cached[:, request, at, 0])
