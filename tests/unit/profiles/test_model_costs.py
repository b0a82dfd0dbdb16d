"""A server's trace gets its costs, layers and targets from the model's config."""

from pathlib import Path

import pytest
from support.model_configs import DENSE, HYBRID, LATENT, SLIDING
from support.server_steps import (
    ATTENTION,
    EXPERT_WEIGHTS,
    GEMM,
    MLP,
    MOE,
    NORM,
    decoding,
    experts,
    model_pass,
)
from support.traces import BF16, Kineto, queue, served, vllm_label

from rocmtune.core.inputs.detection import InputOptions
from rocmtune.core.profiles.analysis import TraceOptions
from rocmtune.core.profiles.kernel_roles import role_of
from rocmtune.core.profiles.work import read_work


def report_of(config, *steps, **options):
    trace = Kineto()
    for label, kernels in steps:
        trace.step(label).replay(*kernels)
    model = served(config, **options.pop("settings", {}))
    return queue(trace.write(Path("trace.json")), model=model, min_share=0, **options)


def by_layer(report):
    return {row["layer"]: row for row in report["rows"]}


def test_a_graph_without_a_capture_gets_its_shapes_from_the_model():
    report = report_of(DENSE, (decoding(13), [*model_pass(), NORM, GEMM]))
    rows = by_layer(report)
    assert {
        layer: (row["shape"], row["calls"]) for layer, row in rows.items() if row["kind"] == "gemm"
    } == {
        "qkv_proj": ("16x768x512 bf16", 4),
        "o_proj": ("16x512x512 bf16", 4),
        "mlp.gate_up_proj": ("16x2800x512 bf16", 4),
        "mlp.down_proj": ("16x512x1400 bf16", 4),
        "lm_head": ("16x1024x512 bf16", 1),
    }
    assert "default sizes" in rows["o_proj"]["assumption"]
    assert rows["mlp.act_fn"]["bytes"] == 16 * 3 * 1400 * 2
    assert report["roofline_share"] > 0.99


def test_no_gemm_is_guessed_where_the_step_has_others_than_the_model():
    kernels = model_pass((*MLP, GEMM))
    rows = by_layer(report_of(DENSE, (decoding(8), kernels)))
    assert set(rows) == {None, "self_attn"}


def test_attention_counts_each_pair_that_the_mask_keeps_and_the_cache_once():
    prompts, contexts = [(5, 5), (3, 10)], [7, 20]
    row = by_layer(report_of(DENSE, (vllm_label(prompts, contexts), model_pass())))["self_attn"]
    pairs = sum(k - q + i + 1 for q, k in prompts for i in range(q)) + sum(contexts)
    assert row["flops"] == pairs * 8 * 4 * 64
    assert row["bytes"] == (5 + 10 + 7 + 20) * 2 * 2 * 64 * 2 + 10 * 2 * 8 * 64 * 2
    assert (row["calls"], row["time_us"]) == (4, 4 * 35)
    assert "--stack vllm" in row["next_step"]


def test_layers_with_a_window_read_only_the_window_though_their_kernel_is_the_same():
    rows = by_layer(report_of(SLIDING, (decoding(4, 1000), model_pass(experts()))))
    window, whole = rows["self_attn window 32"], rows["self_attn"]
    assert (window["flops"], whole["flops"]) == (4 * 32 * 8 * 256, 4 * 1000 * 8 * 256)
    assert whole["bytes"] - window["bytes"] == 4 * (1000 - 32) * 256 * 2
    assert (window["calls"], window["target"], whole["target"]) == (2, None, None)


def test_plain_attention_is_a_target_at_the_batch_that_ran():
    whole = by_layer(report_of(DENSE, (decoding(4, 1000), model_pass())))["self_attn"]
    sizes = {"B": 4, "H": 8, "HKV": 2, "M": 1, "N": 1000, "K": 64}
    assert whole["target"] == {"family": "attention", **sizes, "dtype": "bf16", "causal": False}


@pytest.mark.parametrize(
    ("writer", "settings"),
    [
        ("reshape_and_cache<(vllm::Fp8KVCacheDataType)1>", {}),
        ("reshape_and_cache", {"kv_dtype": "fp8"}),
    ],
)
def test_an_fp8_cache_has_half_the_bytes(writer, settings):
    kernels = model_pass(mixers=[((writer, 3), *ATTENTION[1:])] * 4)
    row = by_layer(report_of(DENSE, (decoding(1, 1000), kernels), settings=settings))["self_attn"]
    assert row["bytes"] == 1000 * 256 + 2 * 512 * 2


def test_attention_has_no_cost_without_the_contexts_lengths():
    label = "execute_context_0(0)_generation_8(8)"
    rows = [r for r in report_of(MOE, (label, model_pass(experts())))["rows"] if r["layer"]]
    attention = [row for row in rows if row["layer"] == "self_attn"]
    assert {row["flops"] for row in attention} == {None}
    assert "detailed annotations" in attention[0]["next_step"]
    assert all(row["flops"] for row in rows if row not in attention)


def test_latent_attention_decodes_on_one_shared_entry_a_token():
    latent = GEMM, ("batched_gemm", 5), ("mla_decode_stage1", 30), ("batched_gemm", 5)
    kernels = model_pass(mixers=[latent]) + model_pass((*MLP, *experts()), [latent] * 3)
    rows = by_layer(report_of(LATENT, (decoding(2, 500), kernels), settings={"tp": 2}))
    assert rows["self_attn latent"]["flops"] == 2 * 500 * 4 * 2 * ((64 + 16) + 64)
    assert rows["self_attn latent"]["bytes"] == 2 * 500 * 80 * 2 + 2 * 4 * (80 + 64) * 2
    assert (rows["o_proj"]["shape"], rows["o_proj"]["calls"]) == ("2x512x160 bf16", 4)
    assert (rows["q_b_proj"]["shape"], rows["mlp.experts"]["calls"]) == ("2x192x96 bf16", 3)


def test_linear_attention_reads_and_writes_each_requests_state():
    linear = (
        GEMM,
        ("_causal_conv1d_update_kernel", 5),
        ("fused_recurrent_gated_delta_rule", 20),
        NORM,
    )
    rows = by_layer(report_of(HYBRID, (decoding(4), model_pass(mixers=[linear, ATTENTION] * 2))))
    state = 8 * 16 * 32
    assert rows["linear_attn"]["flops"] == 4 * 6 * state
    assert rows["linear_attn"]["bytes"] == 4 * 2 * state * 2 + 4 * 2 * 8 * 32 * 2
    assert [rows[layer]["calls"] for layer in ("linear_attn", "self_attn", "in_proj_ba")] == [
        2,
        2,
        2,
    ]


@pytest.mark.parametrize(
    ("tp", "config", "weight_bytes"), [(1, MOE, 2), (2, MOE, 2), (1, SLIDING, 17 / 32)]
)
def test_experts_cost_the_weights_that_uniform_routing_touches(tp, config, weight_bytes):
    row = by_layer(report_of(config, (decoding(4), model_pass(experts())), settings={"tp": tp}))[
        "mlp.experts"
    ]
    touched = 8 * (1 - 0.75**4)
    assert row["flops"] == 2 * 4 * 2 * EXPERT_WEIGHTS / tp
    assert row["bytes"] == pytest.approx(touched * EXPERT_WEIGHTS / tp * weight_bytes + 4 * 2048)
    assert (row["calls"], row["precision"]) == (4, "bf16")
    assert "uniformly" in row["assumption"]


def test_data_parallel_ranks_share_the_experts_and_all_of_their_tokens():
    trace = (
        Kineto(distributedInfo={"world_size": 4}).step(decoding(4)).replay(*model_pass(experts()))
    )
    row = by_layer(queue(trace.write(Path("trace.json")), model=served(MOE, tp=1)))["mlp.experts"]
    assert row["flops"] == 2 * 16 * 2 * EXPERT_WEIGHTS / 4
    assert row["bytes"] == pytest.approx(8 * (1 - 0.75**16) * EXPERT_WEIGHTS / 4 * 2 + 4 * 2048)
    assert row["target"] is None and "each replica" in row["assumption"]


def test_every_kernel_of_the_experts_op_shares_one_cost():
    kernels = {"scaled_fp8_quant": 2, "moe_align_block_size": 3, "fused_moe_kernel": 50, "sum": 4}
    dims = [[4, 512], [8, 512, 512], [8, 512, 256], [4, 2], [4, 2]]
    trace = Kineto().op("vllm::inplace_fused_experts", dims, kernels).write(Path("trace.json"))
    rows = by_layer(queue(trace, model=served(MOE)))
    assert {layer: row["time_us"] for layer, row in rows.items()} == {
        "mlp.experts": 56,
        "mlp.routing": 3,
    }
    assert rows["mlp.experts"]["precision"] == "fp8"


def test_a_head_that_is_padded_in_another_way_does_not_disown_the_model():
    trace = Kineto().step(decoding(4)).replay(*model_pass()).linear(4, 1280, 512, {"Cijk_A": 9})
    assert by_layer(queue(trace.write(Path("t.json")), model=served(DENSE)))["self_attn"]["flops"]


def test_an_assumption_that_the_time_disproves_is_withdrawn():
    def experts_row(time_us):
        report = report_of(MOE, (decoding(16), model_pass(experts(time_us=time_us))))
        assert not any(row["above_roof"] for row in report["rows"])
        return next(row for row in report["rows"] if row["name"] == "fused_moe_kernel")

    skewed, impossible = experts_row(0.8), experts_row(0.1)
    assert skewed["bytes"] == 2 * EXPERT_WEIGHTS * 2 + 16 * 2048
    assert "same experts" in skewed["assumption"]
    assert (impossible["bytes"], impossible["target"]) == (None, None)


def test_batches_of_about_one_size_make_one_target_at_the_size_that_took_the_time():
    times_us = {1100: 100, 1500: 900, 2000: 200, 8: 50}
    steps = [(vllm_label([(m, m)]), model_pass(experts(time_us=us))) for m, us in times_us.items()]
    report = report_of(MOE, *steps)
    rows = [row for row in report["rows"] if row["layer"] == "mlp.experts"]
    assert [(row["target"]["M"], row["time_us"], row["calls"]) for row in rows] == [
        (1504, 4 * 1200, 12),
        (8, 4 * 50, 4),
    ]
    assert rows[0]["flops"] == pytest.approx(2 * 2 * EXPERT_WEIGHTS * (1100 + 1500 + 2000) / 3)
    assert report["categories"][0]["kind"] == "moe"
    assert report["recoverable_share"] == pytest.approx(
        sum(row["priority"] for row in report["rows"] if row["target"])
    )


@pytest.mark.parametrize(
    ("kernel", "settings", "advice"),
    [
        ("_matmul_ogs_NNT_bf16xbf16xbf16", {}, "another MoE back end"),
        ("ck::kernel_moe_gemm", {}, "in the log"),
        ("fused_moe_kernel", {"is_expert_parallel": True}, "expert parallelism"),
    ],
)
def test_experts_that_no_search_can_reach_name_what_can(kernel, settings, advice):
    report = report_of(MOE, (decoding(4), model_pass(experts(kernel))), settings=settings)
    row = by_layer(report)["mlp.experts"]
    assert row["attainment"] and row["target"] is None and advice in row["next_step"]


@pytest.mark.parametrize(("hidden_size", "is_a_target"), [(2880, True), (512, False)])
def test_gpt_osss_experts_on_matmul_ogs_are_a_target(hidden_size, is_a_target):
    config = MOE | {"hidden_size": hidden_size, "quantization_config": {"quant_method": "mxfp4"}}
    kernels = model_pass(experts("_matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1"))
    row = by_layer(report_of(config, (decoding(4), kernels)))["mlp.experts"]
    target = {"family": "moe", "M": 4, "N": 256, "K": 2880, "E": 8, "topk": 2, "dtype": "fp4"}
    assert row["target"] == (target if is_a_target else None)


@pytest.mark.parametrize(
    ("kernel", "variant"),
    [
        ("_moe_gemm_a8w4_BLOCK_M_16_BLOCK_N_64", {"variant": "fp8 activations"}),
        ("_moe_gemm_a16w4", {}),
        ("_moe_gemm_a4w4", None),
    ],
)
def test_gpt_osss_experts_on_aiters_triton_kernels_need_no_key(kernel, variant):
    config = MOE | {"hidden_size": 2880, "quantization_config": {"quant_method": "mxfp4"}}
    row = by_layer(report_of(config, (decoding(4), model_pass(experts(kernel)))))["mlp.experts"]
    target = {"family": "moe", "M": 4, "N": 256, "K": 2880, "E": 8, "topk": 2, "dtype": "fp4"}
    assert row["target"] == (None if variant is None else target | variant)
    assert "in the log" not in (row["next_step"] or "")


def test_aiters_experts_give_their_time_to_the_listed_layer_that_aiter_looks_up():
    Kineto().step(decoding(24)).replay(*model_pass(experts("fmoe_bf16_g1u1"))).write(Path("t.json"))
    header = "token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,"
    header += "q_type,use_g1u1,doweight_stage1"
    key = "512,256,8,2,ActivationType.Silu," + "torch.bfloat16," * 3 + "QuantType.No,1,0"
    Path("untuned_fmoe.csv").write_text(f"{header}\n16,{key}\n32,{key}\n")
    options = InputOptions(stack="vllm"), TraceOptions(model=served(MOE))
    targets = read_work(["t.json", "untuned_fmoe.csv"], *options).targets
    assert {t.spec["M"]: t.profiled_us for t in targets if t.family == "moe"} == {32: 200, 16: None}


@pytest.mark.parametrize("kernel", ["cross_device_reduce_2stage", "ncclDevKernel_Generic_4"])
def test_an_all_reduce_is_bound_by_the_links(kernel):
    kernels = [*model_pass(reduce=[(kernel, 10)]), GEMM, ("ncclDevKernel_Generic_4", 10)]
    row = by_layer(report_of(DENSE, (decoding(16), kernels), settings={"tp": 4}))["all_reduce"]
    assert (row["calls"], row["bound"], row["link_bytes"]) == (8, "link", 1.5 * 16 * 512 * 2)
    assert row["attainment"] == pytest.approx(row["link_bytes"] / 448e9 / 10e-6)
    assert "lower TP" in row["next_step"]


def eager_trace(tp):
    trace = Kineto().step(decoding(3))
    for _ in range(4):
        trace.linear(3, 768 // tp, 512, {"Cijk_Alik": 5})
        trace.op(
            "vllm::unified_attention_with_output", [[3, 8 // tp, 64]], {"new_kernel": 9}, [BF16]
        )
        for n, k in (512, 512 // tp), (2800 // tp, 512), (512, 1400 // tp):
            trace.linear(3, n, k, {"Cijk_Alik": 5})
    return trace.write(Path("trace.json"))


def test_the_traces_gemms_give_its_tensor_parallelism_and_get_their_layers_names():
    rows = by_layer(queue(eager_trace(2), model=served(DENSE)))
    assert (rows["qkv_proj"]["shape"], rows["qkv_proj"]["assumption"]) == ("3x384x512 bf16", None)
    assert (rows["self_attn"]["name"], rows["self_attn"]["flops"]) == ("new_kernel", 300 * 4 * 256)
    notes = queue(eager_trace(2), model=served(DENSE, tp=1))["notes"]
    assert "the costs are for --tp 1, but the trace's GEMMs fit --tp 2" in notes


@pytest.mark.parametrize(
    ("changed", "note"),
    [
        ({"hidden_size": 1024}, "is not used"),
        ({"num_hidden_layers": 5}, "no step has the 5 layers"),
    ],
)
def test_another_models_config_gives_no_costs(changed, note):
    report = queue(eager_trace(1), model=served(DENSE | changed))
    assert note in " ".join(report["notes"])
    assert [row["flops"] for row in report["rows"] if row["name"] == "new_kernel"] == [None]


@pytest.mark.parametrize(
    ("kernel", "role"),
    [
        ("triton_poi_fused_constant_pad_nd_moe_forward_0", "elementwise"),
        ("_gemma_rmsnorm_kernel", "norm"),
        ("void paged_attention_ll4mi_reduce_kernel<bf16>(float*)", "attention helper"),
        ("void cutlass::device_kernel<flash::FlashAttnFwdSm90<Softmax>>(P)", "attention"),
        ("void cutlass::device_kernel<flash::FlashAttnFwdCombine<T>>(P)", "attention helper"),
        ("aiter::pa_bf16_noquant_gqa8_1tg_4w", "attention"),
        ("create_flashinfer_kv_indices_triton", "other"),
        ("_fused_qk_rope_cat_and_cache_mla_kernel", "cache write"),
        ("void ck_tile::kentry<ck_tile::MoeSortingKernel<P>>(K)", "routing"),
        ("Cijk_SB_BiasS_HAS_ScaleAlphaVec_PostGSU8_VW1", "gemm helper"),
        (
            "_ZN7ck_tile16FmhaBatchPrefillINS_10PropertiesINS_29BlockTileShapeILi128EEE7KVCache",
            "attention",
        ),
        ("nvjet_tst_128x8_64x12_2x1_v_bz_TNT", "gemm"),
    ],
)
def test_a_kernels_role_is_told_by_its_name(kernel, role):
    assert role_of(kernel) == role
