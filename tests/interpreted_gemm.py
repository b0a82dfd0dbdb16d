"""Runs the Triton GEMM's real launch code in Triton's interpreter, and prints the errors as JSON.

A program of its own, because TRITON_INTERPRET must be set before the kernel is imported.
"""

import json
import sys

import torch
from support import amd_environment

from rocmtune.core.kernels.gemm.triton_provider import TritonGemm
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.measure.workbench import Workbench


def interpret(binary, grid):
    return lambda *arguments: binary.source()[grid](*arguments, **dict(binary.constants))


errors = []
for shape, params in json.load(sys.stdin):
    # The interpreter's bf16 dot is wrong, so bf16 results are checked on GPUs only.
    gemm = Gemm(*shape[:3], "fp16", bias=shape[3])
    kernel = TritonGemm(interpret).bind(gemm, params, amd_environment())
    bench = Workbench(gemm, torch.device("cpu"), copies=1, seed=0)
    workspace = bench.workspace_for(kernel)
    errors.append(bench.check(bench.calls(kernel, workspace, 1)[0], workspace, tolerance_eps=1))
print(json.dumps(errors))
