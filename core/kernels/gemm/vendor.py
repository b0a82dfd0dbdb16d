"""The baseline: the library that torch calls for a linear layer (hipBLASLt, cuBLAS, oneDNN)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor

_FEWEST_INT8_ROWS = 32


class VendorGemm(Provider[Gemm]):
    name = "vendor"
    revision = 1

    def space(self, workload: Gemm, environment: Environment) -> Space:
        return Space()

    def bind(self, workload: Gemm, params: Params, environment: Environment) -> Kernel:
        import torch

        if workload.is_scaled:
            return Kernel(
                lambda inputs, *_: scaled_in_torch(workload, inputs), returns_outputs=True
            )

        # The calls that F.linear makes, with `out=` so that the output can be poisoned first.
        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            if workload.bias:
                torch.addmm(inputs[2], inputs[0], inputs[1].t(), out=out)
            elif workload.batch > 1:
                torch.bmm(inputs[0], inputs[1].transpose(1, 2), out=out)
            else:
                torch.mm(inputs[0], inputs[1].t(), out=out)

        return Kernel(run)


def scaled_in_torch(gemm: Gemm, inputs: Sequence[Tensor]) -> list[Tensor]:
    """torch has a fused GEMM for fp8 only; its int8 one leaves the scales to other kernels."""
    import torch

    x, w, x_scale, w_scale = inputs[:4]
    if not x.is_cuda:
        product = x.bfloat16() @ w.bfloat16().t()
    elif gemm.dtype == "fp8":
        bias = inputs[4] if gemm.bias else None
        scales = x_scale[:, None], w_scale[None, :]
        return [torch._scaled_mm(x, w.t(), *scales, bias=bias, out_dtype=torch.bfloat16)]
    else:
        missing = max(0, _FEWEST_INT8_ROWS - gemm.m)
        padded = torch.nn.functional.pad(x, (0, 0, 0, missing)) if missing else x
        product = torch._int_mm(padded, w.t())[: gemm.m]
    return [scaled(gemm, product, inputs).bfloat16()]


def scaled(gemm: Gemm, product: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    result = (product * inputs[2][:, None]).mul_(inputs[3])
    return result.add_(inputs[4]) if gemm.bias else result
