"""Tells from a kernel's name what it does in a model."""

import functools
import re
from typing import Literal

Role = Literal[
    "gemm",
    "gemm helper",
    "experts",
    "routing",
    "experts helper",
    "attention",
    "attention helper",
    "linear attention",
    "cache write",
    "collective",
    "convolution",
    "norm",
    "reduction",
    "elementwise",
    "other",
]

FP8_KERNEL = re.compile(r"[_x\d]fp8|^fp8|_F8|e4m3|e5m2|a8w[48]|nvjet_(sm\d+_)?qq|f8_(fnuz|ocp)")
# AITER's kernels for RMSNorm say in their template arguments whether they add a residual, and
# whether they quantise. These only add one. A trace may have the names mangled or not.
AITERS_ADD_AND_NORM = re.compile(
    r"add_rmsnorm_quant_kernel(I\w+?Li\d+ELi\d+ELb1ELb0E|<[^<>]*\d, true, false,)"
    r"|Rmsnorm2dFusedAddEnum(E1E|\)1,).*Rmsnorm2dFusedQuantEnum(E0E|\)0,)"
)

# The first match counts. Inductor names its kernels after the ops around them, and Tensile after a
# hundred abbreviations, so theirs come first.
_PATTERNS: tuple[tuple[Role, str], ...] = (
    ("norm", r"^triton_(red|per)_.*(norm|rsqrt|softmax)"),
    ("reduction", r"^triton_(red|per)_"),
    ("elementwise", r"^triton_poi_"),
    ("gemm", r"Cijk_A"),
    ("gemm helper", r"^Cijk_"),
    ("collective", r"[mnr]s?ccl|all_?reduce|all_?gather|reduce_?scatter|cross_device_reduce"),
    ("collective", r"quick_?reduce|all_?(to_?|2)all|deep_ep|EpDispatch|EpCombine"),
    ("other", r"kv_indices|metadata|mqa_logits|indexer|attn_res|topk_topp|slot_mapping"),
    ("cache write", r"_and_cache|store_(kv)?cache|set_(mla_)?kv_buffer|cache_update"),
    ("cache write", r"rope\w{0,24}cache"),
    ("routing", r"moe_?sort|moe_align|count_and_sort|routing|bitmatrix|moe_fused_gate|expt_data"),
    ("routing", r"_topk_forward|topk_?(softmax|gating|sigmoid)|grouped_?topk|moeTopK|moeSoftmax"),
    ("routing", r"writeback_idx|ragged_tensor|^_topk$"),
    ("experts helper", r"finalize_?(matmul|moe)|moe_?(sum|reduc)|reduce_grouped|moe_\w*_sort"),
    ("experts", r"moe|matmul_ogs|^_(p_)?matmul_[NT]{3}_|grouped_?gemm|GroupProblemShape"),
    ("linear attention", r"delta_rule|gated_delta|gdn_|kda_|fused_recurrent|causal_conv1d|l2norm"),
    ("linear attention", r"chunk_(fwd|scaled|local|scan|state|cumsum)|recompute_w_u|solve_tril"),
    ("linear attention", r"merge_16x16|selective_(scan|state)|state_passing|bmm_chunk"),
    (
        "attention helper",
        r"reduce_segments|(attention|mla|\bpa)\w{0,24}_reduce|merge_?(attn_)?state",
    ),
    ("attention helper", r"FwdCombine|splitkv_?combine|prepare_varlen|^_fwd_kernel_stage2"),
    (
        "attention",
        r"attn|attention|flash_[fb]wd|fmha|\bmha_|sdpa|(\b|_|\d)(mla|pa)_|^_fwd_(grouped_)?kernel",
    ),
    ("attention", r"Batch(Prefill|Decode)With"),
    ("convolution", r"igemm_|conv(olution|[123]d|_)|fprop|[dw]grad"),
    ("gemm helper", r"splitK_?reduce|PostGSU|gemm\w{0,32}_reduce"),
    ("gemm", r"gemm(?!a)|gemv|nvjet|wvSplitK|marlin|machete|scaled_mm|^triton_tem_"),
    ("norm", r"norm|softmax"),
    ("elementwise", r"elementwise|(act|silu|gelu)\w*_mul|rotary|rope|quant"),
)
_COMPILED = [(role, re.compile(pattern, re.IGNORECASE)) for role, pattern in _PATTERNS]
_KINDS: dict[Role, str] = {
    "gemm helper": "gemm",
    **dict.fromkeys(("experts", "routing", "experts helper"), "moe"),
    "attention helper": "attention",
    "cache write": "elementwise",
}


@functools.lru_cache(maxsize=4096)
def role_of(kernel: str) -> Role:
    """Returns the role that a kernel's or an op's name tells, or else its template arguments."""
    whole = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    own = re.split(r"[<(]", whole)[0]
    found = (role for text in (own, whole) for role, name in _COMPILED if name.search(text))
    return next(found, "other")


def kind_of(kernel: str) -> str:
    """Returns the category under which the queue counts a kernel whose op is not understood."""
    role = role_of(kernel)
    return _KINDS.get(role, role)
