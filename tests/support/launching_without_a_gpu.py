"""Launches Triton kernels through Triton's own JIT, on a driver that only names its target."""

import sys

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


@triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
@triton.jit
def scale(
    x_ptr, unused_ptr, n, stride, BLOCK: tl.constexpr, TYPE: tl.constexpr, EVEN: tl.constexpr
):
    tl.static_assert(tl.target_info.is_cuda() or tl.target_info.is_hip())
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        x_ptr + at * stride, (2 * tl.load(x_ptr + at * stride, mask=at < n)).to(TYPE), mask=at < n
    )


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGETS[sys.argv[1]]


def launch(block, **how):
    named = {"x_ptr": torch.ones(64), "unused_ptr": None, "n": 64, "stride": 1}
    return scale.run(**named, BLOCK=block, TYPE=tl.float32, num_warps=2, grid=(1,), **how)
