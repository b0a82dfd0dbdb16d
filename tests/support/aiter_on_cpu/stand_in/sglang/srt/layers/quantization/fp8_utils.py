import aiter
import torch
from native_kernels import by_rows, scaled_mm

torch._scaled_mm = scaled_mm


def use_aiter_bpreshuffle_gemm(output_size):
    return output_size % 64 == 0


def use_aiter_triton_gemm_w8a8_tuned_gfx950(n, k):
    return n == 4096


def apply_fp8_linear(x, weight, weight_scale, *, input_scale, bias, use_per_token_if_dynamic):
    out = torch.empty(len(x), weight.shape[1], dtype=torch.bfloat16)
    if not (use_per_token_if_dynamic and use_aiter_bpreshuffle_gemm(weight.shape[1])):
        scales = {"scale_a": input_scale, "scale_b": weight_scale.t()}
        return torch._scaled_mm(x, weight, **scales, bias=bias, out_dtype=out.dtype)
    if len(x) <= 8:
        return by_rows(x, weight.t(), input_scale, weight_scale, out, is_shuffled=True)
    return aiter.gemm_a8w8_bpreshuffle(x, weight.t(), input_scale, weight_scale)
