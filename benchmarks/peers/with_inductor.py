"""Inductor's max-autotune over its Triton templates."""

import sys
from pathlib import Path

import torch

from .common import GEMMS, inputs_of, say_the_time_so_far
from .judging import judge


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight)


def main(folder: Path) -> None:
    torch._dynamo.config.recompile_limit = len(GEMMS) + 1
    options = torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    options |= {"max_autotune_gemm_backends": "TRITON"}
    compiled = torch.compile(linear, dynamic=False, fullgraph=True, options=options)
    for gemm in GEMMS:
        compiled(*inputs_of(gemm))
    say_the_time_so_far("Inductor")
    judge([compiled] * len(GEMMS), folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
