"""AITER's native kernels, which need an AMD GPU, as CPU functions of the same names and layouts.

Each takes 2 ms, except for the kernel numbered FAST. Among hipBLASLt's solutions, one is wrong and
two refuse the shape. With STAND_IN_ABORTS set, one of those two kills its process instead, which
costs the start of a worker for each shape. With STAND_IN_WRONG_LEADS set, the wrong one is faster
than all the others.
"""

import functools
import math
import mmap
import os
import sys
import time
from pathlib import Path

import torch

FAST, WRONG, REFUSING, ABORTING = 7, 8, 9, 10
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@functools.cache
def origins(shape, dtype, shuffle_name):
    """Learns the permutation by shuffling the digits of each element's position."""
    from aiter.ops import shuffle

    positions, move = torch.arange(shape.numel()).view(shape), getattr(shuffle, shuffle_name)
    digits = (move(((positions >> bits) & 255).to(dtype)).long() << bits for bits in (0, 8, 16))
    return sum(digits).flatten()


def unshuffled(tensor, shuffle_name="shuffle_weight"):
    raw = tensor.view({1: torch.uint8, 2: torch.int16}[tensor.element_size()])
    places = origins(raw.shape, raw.dtype, shuffle_name)
    restored = torch.empty_like(raw).flatten().index_copy_(0, places, raw.flatten())
    return restored.view(raw.shape).view(tensor.dtype)


def padded_m(m, n, k, level):
    """AITER's getPaddedM, which is native code too."""
    if level == 0:
        step = 16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 4096 else 128
        return math.ceil(m / step) * step
    return 8192 if m > 8192 and n > 4096 else 2 ** math.ceil(math.log2(m))


@functools.cache
def load_hipblaslt():
    """Maps the file that stands for the library, as the loader would."""
    if path := os.environ.get("STAND_IN_HIPBLASLT"):
        with Path(path).open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def finish(product, out, number):
    time.sleep(0 if number == FAST else float(os.environ.get("SLOW_KERNEL_S", 0.002)))
    if number == FAST and product.shape[-2] == int(os.environ.get("FAST_KERNEL_STALLS_AT_M", 0)):
        time.sleep(0.05)
    if number == FAST and product.shape[-2] == int(os.environ.get("FAST_KERNEL_ERRS_AT_M", 0)):
        product = product * 2
    out[..., : product.shape[-2], :] = product
    return out


def linear(x, w, bias, out, is_shuffled, number):
    product = x.float() @ (unshuffled(w) if is_shuffled else w).float().mT
    return finish(product if bias is None else product + bias, out, number)


def by_rows(x, w, x_scale, w_scale, out, number=0, *, is_shuffled=False):
    product = x.float() @ (unshuffled(w) if is_shuffled else w).float().mT
    return finish(product * x_scale * w_scale.reshape(*w.shape[:-2], 1, -1), out, number)


def by_blocks(x, w, x_scale, w_scale, out, number=0, *, is_shuffled=False):
    if is_shuffled:
        w, x_scale = unshuffled(w), x_scale.view(x_scale.shape[::-1]).t()
    w_scale = w_scale.repeat_interleave(128, 0)[: len(w)]
    x, w = (t.float() * s.repeat_interleave(128, 1) for t, s in ((x, x_scale), (w, w_scale)))
    return finish(x @ w.t(), out, number)


def of_fp4(packed, scales):
    packed = packed.view(torch.uint8).long()
    numbers = torch.stack([FP4[packed % 16], FP4[packed // 16]], -1).flatten(-2)
    factors = (2 ** (scales.view(torch.uint8).float() - 127)).repeat_interleave(32, -1)
    return numbers * factors[..., : numbers.shape[-2], : numbers.shape[-1]]


def in_fp4(x, w, x_scale, w_scale, out, number=0):
    def values(packed, scales):
        return of_fp4(packed, unshuffled(scales, "shuffle_scale"))

    assert len(out) % 32 == 0
    return finish(values(x, x_scale) @ values(unshuffled(w), w_scale).t(), out, number)


def hipb_mm(x, w_t, solution, bias, dtype, x_scale, w_scale, out_scale, is_shuffled, *_):
    load_hipblaslt()
    if solution == ABORTING and os.environ.get("STAND_IN_ABORTS"):
        os.abort()
    if solution in (REFUSING, ABORTING):
        raise RuntimeError("HIPBLAS_STATUS_INVALID_VALUE")
    out = torch.empty(len(x), w_t.shape[1], dtype=dtype)
    if x_scale is not None:
        x = x.float() * x_scale * w_scale
    as_fast_as = {WRONG: FAST, FAST: 0 if os.environ.get("STAND_IN_WRONG_LEADS") else FAST}
    linear(x, w_t.t(), bias, out, is_shuffled, as_fast_as.get(solution, solution))
    return out * 2 if solution == WRONG else out


def scaled_mm(x, w_t, scale_a, scale_b, bias=None, out_dtype=None):
    """torch._scaled_mm with scales by rows, which it lacks on a CPU. It counts its calls."""
    with Path(sys.modules["aiter"].__file__).parent.with_name("scaled_mm.log").open("a") as log:
        log.write(".")
    product = x.float() @ w_t.float() * scale_a * scale_b
    out = torch.empty_like(product, dtype=out_dtype)
    return finish(product if bias is None else product + bias, out, 0)


def shuffled(kernel):
    return lambda *arguments: kernel(*arguments, is_shuffled=True)


def numbered(kernel):
    return lambda *arguments: kernel(*arguments[:6])


def unnumbered(kernel):
    return lambda *arguments: kernel(*arguments[:5])


_PREQUANT = "a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"
TRITON_MODULES = (
    *(f"basic.gemm_{name}" for name in ("a16w16", "a8w8", "a8w8_per_token_scale")),
    *(f"basic.gemm_{name}" for name in ("a8w8_blockscale", "afp4wfp4")),
    *(f"batched.batched_gemm_{name}" for name in ("bf16", "a16wfp4", _PREQUANT)),
)

# Each takes every parameter of AITER's function, by position.
KERNELS = {
    "hipb_create_extension": lambda: None,
    "hipb_findallsols": lambda *_: [5, ABORTING, REFUSING, WRONG, FAST, 6],
    "hipb_mm": hipb_mm,
    "getHipblasltKernelName": lambda solution: f"Cijk_{solution}" if solution >= 0 else os.abort(),
    "gemm_a16w16_asm": lambda x, w, out, bias, split, name, is_shuffled: linear(
        x, w, bias, out, is_shuffled, 0
    ),
    "wv_splitk_small_fp16_bf16": lambda w, x, out, *_: linear(x, w, None, out, False, 0),
    "gemm_a8w8_ck": unnumbered(by_rows),
    "gemm_a8w8_tune": numbered(by_rows),
    "gemm_a8w8_asm": unnumbered(shuffled(by_rows)),
    "gemm_a8w8_bpreshuffle_ck": unnumbered(shuffled(by_rows)),
    "gemm_a8w8_bpreshuffle_cktile": unnumbered(shuffled(by_rows)),
    "gemm_a8w8_bpreshuffle_tune": numbered(shuffled(by_rows)),
    "gemm_a8w8_bpreshuffle_cktile_tune": numbered(shuffled(by_rows)),
    "gemm_a8w8_blockscale_ck": unnumbered(by_blocks),
    "gemm_a8w8_blockscale_cktile": unnumbered(by_blocks),
    "gemm_a8w8_blockscale_tune": numbered(by_blocks),
    "gemm_a8w8_blockscale_cktile_tune": numbered(by_blocks),
    "gemm_a8w8_blockscale_bpreshuffle_ck": unnumbered(shuffled(by_blocks)),
    "gemm_a8w8_blockscale_bpreshuffle_cktile": unnumbered(shuffled(by_blocks)),
    "gemm_a8w8_blockscale_bpreshuffle_tune": numbered(shuffled(by_blocks)),
    "gemm_a8w8_blockscale_bpreshuffle_cktile_tune": numbered(shuffled(by_blocks)),
    "gemm_a8w8_blockscale_bpreshuffle_asm": lambda x, w, out, x_scale, w_scale, *_: by_blocks(
        x, w, x_scale, w_scale, out, is_shuffled=True
    ),
    "gemm_a4w4_asm": unnumbered(in_fp4),
    "gemm_a4w4_blockscale": unnumbered(in_fp4),
    "gemm_a4w4_blockscale_tune": numbered(in_fp4),
    "batched_gemm_a8w8": unnumbered(by_rows),
    "batched_gemm_a8w8_tune": numbered(by_rows),
    "batched_gemm_bf16": lambda x, w, out, *_: linear(x, w, None, out, False, 0),
    "batched_gemm_bf16_tune": lambda x, w, out, number, _: linear(x, w, None, out, False, number),
}
