"""Tunes a Triton kernel that already has @triton.autotune, over a wider space. It needs a GPU.

rocmtune tune examples/triton_kernel.py
"""

import torch
import triton
import triton.language as tl

from rocmtune.core.api import Tunable


@triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 256)], key=["n"])
@triton.jit
def swiglu_kernel(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + offsets, mask=offsets < n).to(tl.float32)
    y = tl.load(up + offsets, mask=offsets < n).to(tl.float32)
    tl.store(out + offsets, x * tl.sigmoid(x) * y, mask=offsets < n)


def launch(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out, n = torch.empty_like(gate), gate.numel()
    swiglu_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](gate, up, out, n)
    return out


swiglu = Tunable(
    shapes=[{"tokens": 16}, {"tokens": 4096}],
    space={"BLOCK": [128, 256, 512, 1024, 2048, 4096], "num_warps": [1, 2, 4, 8]},
    inputs=lambda shape, device: [
        torch.randn(int(shape["tokens"]), 14336, device=device, dtype=torch.bfloat16)
        for _ in range(2)
    ],
    reference=lambda gate, up: torch.nn.functional.silu(gate.float()) * up.float(),
    # A kernel without @triton.autotune would take the configuration here: kernel[grid](…, **config)
    run=lambda config, gate, up: launch(gate, up),
    autotuned=swiglu_kernel,
)
