"""As much of AITER as rocmtune and the stacks call, on a CPU. It imports nothing of rocmtune's.

Its modules are laid out as in AITER's releases of late 2026. The tests that use it also run against
AITER's own source, where that is given.
"""

import logging
import types

import torch
from native_kernels import KERNELS

from aiter.ops.gemm_op_a4w4 import *  # noqa: F403
from aiter.ops.gemm_op_a8w8 import *  # noqa: F403

logging.getLogger("aiter").setLevel(logging.INFO)
dtypes = types.SimpleNamespace(fp4x2=torch.uint8, fp8_e8m0=torch.uint8)


def hipb_findallsols(x, w_t, *, bias, out_dtype, scaleA, scaleB, bpreshuffle):
    return KERNELS["hipb_findallsols"]()


def getHipblasltKernelName(*solution):
    return KERNELS["getHipblasltKernelName"](*solution)


def rmsnorm2d_fwd_with_add(out, x, residual, residual_out, weight, epsilon):
    total = x.float() + residual
    out.copy_(torch.rms_norm(total, weight.shape, weight.float(), epsilon))
    residual_out.copy_(total)
