import torch
from aiter.ops.triton.utils.gemm_config_utils import get_gemm_config
from native_kernels import linear


def gemm_a16w16(x, w, bias=None, dtype=torch.bfloat16, config=None):
    if config is None:
        get_gemm_config("GEMM-A16W16", len(x), *w.shape)
    return linear(x, w, bias, torch.empty(len(x), len(w), dtype=dtype), False, 0)
