"""Inductor's max-autotune over its Triton templates. As a script, it tunes every shape."""

import torch

from .common import GEMMS, Linear, inputs_of


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight)


def compiled() -> Linear:
    """It tunes each shape at its first call, unless the cache has that shape's winner."""
    torch._dynamo.config.recompile_limit = len(GEMMS) + 1
    options = torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    options |= {"max_autotune_gemm_backends": "TRITON"}
    return torch.compile(linear, dynamic=False, fullgraph=True, options=options)


if __name__ == "__main__":
    tuning = compiled()
    for gemm in GEMMS:
        tuning(*inputs_of(gemm))
    torch.cuda.synchronize()
