"""Runs the Triton kernels' real launch code in Triton's interpreter, and prints the errors as JSON.

A program of its own, because TRITON_INTERPRET must be set before the kernels are imported.
"""

import json
import os
import subprocess
import sys

import torch
from support.paths import TESTS
from support.sessions import amd_environment

from rocmtune.core.kernels import registry
from rocmtune.core.measure.buffers import BenchmarkBuffers


def errors_of(cases):
    """Each case is a family, a spec, a candidate's parameters, and perhaps a provider."""
    result = subprocess.run(
        [sys.executable, "-m", "support.interpreted"],
        cwd=TESTS,
        input=json.dumps(cases),
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    errors = json.loads(result.stdout)
    assert len(errors) == len(cases)
    return errors


def interpret(binary, grid):
    return lambda *arguments: binary.source()[grid](*arguments, **dict(binary.constants))


def error_of(family, spec, params, provider="triton"):
    # The interpreter's bf16 dot is wrong, so bf16 products are checked on GPUs only.
    workload = registry.workload(family, {"dtype": "fp16", "bias": False} | spec)
    provider = type(registry.provider(family, provider))(interpret)
    kernel = provider.bind(workload, params, amd_environment("gfx950"))
    bench = BenchmarkBuffers(workload, torch.device("cpu"), copies=1, seed=0)
    workspace = bench.workspace_for(kernel)
    return bench.check(bench.calls(kernel, workspace, 1)[0], workspace, tolerance_eps=2)


if __name__ == "__main__":
    print(json.dumps([error_of(*case) for case in json.load(sys.stdin)]))
