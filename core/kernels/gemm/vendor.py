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


class VendorGemm(Provider[Gemm]):
    name = "vendor"
    revision = 1

    def space(self, workload: Gemm, environment: Environment) -> Space:
        return Space()

    def bind(self, workload: Gemm, params: Params, environment: Environment) -> Kernel:
        import torch

        # The calls that F.linear makes, with `out=` so that the output can be poisoned first.
        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            if workload.bias:
                torch.addmm(inputs[2], inputs[0], inputs[1].t(), out=out)
            else:
                torch.mm(inputs[0], inputs[1].t(), out=out)

        return Kernel(run)
