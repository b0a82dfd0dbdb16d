from aiter.ops.triton.moe.moe_op_gemm_a8w4 import moe_gemm_a8w4
from aiter.ops.triton.moe.quant_moe import downcast_to_static_fp8

from . import both_gemms


def aiter_triton_kernel_w4a8_moe_forward(
    hidden_states, w1, w2, gating_output, topk, renormalize, quant_config, **sizes
):
    x = downcast_to_static_fp8(hidden_states, quant_config.w1_precision.input_scale)
    options = [{f"unpadded_{n}": sizes[f"unpadded_{n}_{w}"] for n in "NK"} for w in ("w1", "w2")]
    options[0] |= {"alpha": 1.702, "limit": 7.0, "out_dtype": x.dtype}
    options[0]["quant_static_scale"] = quant_config.w2_precision.input_scale
    return both_gemms.run(moe_gemm_a8w4, x, (w1, w2), gating_output, topk, quant_config, options)
