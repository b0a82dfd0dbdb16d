"""Tunes the kernels that torch.compile generates for a function. It needs a GPU.

rocmtune tune examples/compiled_function.py --session runs/compiled
rocmtune export runs/compiled --format inductor -o inductor.json
"""

import torch

from rocmtune.core.api import CompiledFunction


def gated_norm(x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    gated = x * torch.nn.functional.silu(gate)
    return torch.nn.functional.rms_norm(gated, weight.shape, weight)


norm = CompiledFunction(
    function=gated_norm,
    inputs=lambda shape, device: [
        torch.randn(*sizes, dtype=torch.bfloat16, device=device)
        for sizes in [(int(shape["rows"]), int(shape["width"]))] * 2 + [(int(shape["width"]),)]
    ],
    shapes=[{"rows": 65536, "width": 128}, {"rows": 4096, "width": 1024}],
)
