from aiter.ops.triton.moe.moe_op_gemm_a16w4 import moe_gemm_a16w4

from . import both_gemms


def aiter_triton_kernel_w4a16_moe_forward(
    hidden_states, w1, w2, gating_output, topk, renormalize, quant_config
):
    activation = {"alpha": quant_config.gemm1_alpha, "limit": quant_config.gemm1_clamp_limit}
    options = [own | {"backend": "triton"} for own in (activation, {})]
    arguments = hidden_states, (w1, w2), gating_output, topk, quant_config, options
    return both_gemms.run(moe_gemm_a16w4, *arguments)
