import torch
from aiter.jit.core import AITER_CONFIGS, find_row
from native_kernels import KERNELS

gemm_a4w4_blockscale_tune = KERNELS["gemm_a4w4_blockscale_tune"]


def get_GEMM_config(M, N, K):
    return find_row(AITER_CONFIGS.AITER_CONFIG_GEMM_A4W4_FILE, M, N, K)


def gemm_a4w4(x, w, x_scale, w_scale):
    get_GEMM_config(len(x), len(w), 2 * x.shape[1])
    out = torch.empty(-(-len(x) // 32) * 32, len(w), dtype=torch.bfloat16)
    return KERNELS["gemm_a4w4_asm"](x, w, x_scale, w_scale, out)[: len(x)]


def gemm_a4w4_asm(x, w, x_scale, w_scale, out, kernelName, *, bpreshuffle, log2_k_split):
    return KERNELS["gemm_a4w4_asm"](x, w, x_scale, w_scale, out)
