from aiter.ops.triton.gemm.basic.gemm_a16w16 import gemm_a16w16


def rocm_unquantized_gemm_impl(x, weight, bias=None):
    return gemm_a16w16(x, weight, bias, x.dtype)
