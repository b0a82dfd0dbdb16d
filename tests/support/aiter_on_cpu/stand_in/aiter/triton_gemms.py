"""AITER's Triton GEMMs, which look their tiles up and then multiply on the CPU.

`LAUNCHED` holds the tiles of each call.
"""

import native_kernels as cpu
import torch

from aiter.ops.triton.utils.gemm_config_utils import get_gemm_config

LAUNCHED = []
_FP4_BOUNDS = (4, 8, 16, 31, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def _out(family, x, n, k, dtype, **named):
    LAUNCHED.append(get_gemm_config(family, x.shape[-2], n, k, **named)[0])
    return torch.empty(*x.shape[:-1], n, dtype=dtype)


def gemm_a16w16(x, w, bias=None, dtype=torch.bfloat16):
    return cpu.linear(x, w, bias, _out("GEMM-A16W16", x, *w.shape, dtype), False, 0)


def fused_gemm_a16w16_quant_x(x, w):
    return _out("GEMM-A16W16", x, *w.shape, x.dtype)


def gemm_a8w8(x, w, x_scale, w_scale, bias=None, dtype=torch.bfloat16):
    assert (x_scale.shape, w_scale.shape) == (x.shape[:1], w.shape[:1])
    out = cpu.by_rows(x, w, x_scale[:, None], w_scale, _out("GEMM-A8W8", x, *w.shape, dtype))
    return out if bias is None else out + bias


def gemm_a8w8_per_token_scale(x, w, x_scale, w_scale, dtype=torch.bfloat16):
    return cpu.by_rows(
        x, w, x_scale, w_scale, _out("GEMM-A8W8_PER_TOKEN_SCALE", x, *w.shape, dtype)
    )


def gemm_a8w8_blockscale(x, w, x_scale, w_scale, dtype=torch.bfloat16):
    return cpu.by_blocks(x, w, x_scale, w_scale, _out("GEMM-A8W8_BLOCKSCALE", x, *w.shape, dtype))


def gemm_a8w8_blockscale_preshuffle(x, w, x_scale, w_scale, dtype=torch.bfloat16):
    w = w.view(len(w) * 16, x.shape[1])
    out = _out("GEMM-A8W8_BLOCKSCALE_PRESHUFFLED", x, *w.shape, dtype)
    return cpu.by_blocks(x, w, x_scale, w_scale, out, is_shuffled=True)


def gemm_afp4wfp4(x, w, x_scales, w_scales, dtype=torch.bfloat16):
    out = _out("GEMM-AFP4WFP4", x, len(w), 2 * x.shape[1], dtype)
    return cpu.finish(cpu.of_fp4(x, x_scales) @ cpu.of_fp4(w, w_scales).t(), out, 0)


def gemm_afp4wfp4_preshuffle(x, w, x_scales, w_scales, dtype=torch.bfloat16):
    def restored(scales):
        return cpu.unshuffled(scales.view(-1, x.shape[1] // 16), "shuffle_scale")

    w = cpu.unshuffled(w.view(len(w) * 16, x.shape[1]))
    out = _out("GEMM-AFP4WFP4_PRESHUFFLED", x, len(w), 2 * x.shape[1], dtype, bounds=_FP4_BOUNDS)
    assert (LAUNCHED[-1]["BLOCK_SIZE_M"] >= 32) == (len(x) >= 32)
    x_scales = x_scales if len(x) < 32 else restored(x_scales)
    return cpu.finish(cpu.of_fp4(x, x_scales) @ cpu.of_fp4(w, restored(w_scales)).t(), out, 0)


def batched_gemm_bf16(x, w, dtype=torch.bfloat16):
    out = _out("BATCHED_GEMM-A16W16", x, *w.shape[1:], dtype, B=len(x))
    return cpu.linear(x, w, None, out, False, 0)


def batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant(
    x, w, w_scale, *, dtype, transpose_bm
):
    family = "BATCHED_GEMM-A8W8-A_PER_TOKEN_GROUP_PREQUANT_W_PER_BATCHED_TENSOR_QUANT"
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True) / torch.finfo(w.dtype).max
    rounded = ((groups / scales).to(w.dtype).float() * scales).flatten(-2)
    product = rounded @ w.float().mT * w_scale.item()
    out = cpu.finish(product, _out(family, x, *w.shape[1:], dtype), 0)
    return out.transpose(0, 1).contiguous() if transpose_bm else out


def batched_gemm_a16wfp4(x, w, w_scales, *, dtype, transpose_bm):
    out = _out("BATCHED_GEMM-A16WFP4", x, w.shape[1], x.shape[2], dtype)
    cpu.finish(x.float() @ cpu.of_fp4(w, w_scales).mT, out, 0)
    return out.transpose(0, 1).contiguous() if transpose_bm else out
