import torch
from aiter.jit.utils.chip_info import get_gfx_runtime
from vllm._aiter_ops import rocm_aiter_ops


def rocm_unquantized_gemm_impl(x, weight, bias=None):
    if len(x) <= 4:
        return x @ weight.t()
    if not rocm_aiter_ops.is_linear_enabled() or get_gfx_runtime() != "gfx950":
        return torch.nn.functional.linear(x, weight, bias)
    if weight.shape == (128, 2880):
        from aiter.ops.triton.gemm.basic.gemm_a16w16 import gemm_a16w16

        return gemm_a16w16(x, weight, bias)
    from aiter.tuned_gemm import tgemm

    return tgemm.mm(x, weight, bias)
