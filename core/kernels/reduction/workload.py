"""This module defines the reductions' workloads, and the ways to compute them in torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.kernels import tensors
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor

LONGEST_ROW = 32_768


@dataclass(frozen=True)
class Softmax(Workload):
    """This workload is a softmax over M rows of N elements, with its test data and reference."""

    m: int
    n: int
    dtype: str

    @classmethod
    def from_spec(cls, spec: Params) -> Softmax:
        if int(spec["N"]) > LONGEST_ROW:
            raise InputError(f"rows of over {LONGEST_ROW:,} elements do not stay in registers")
        return cls(
            int(spec["M"]), int(spec["N"]), tensors.require_16_bits(spec["dtype"], "reductions")
        )

    @property
    def input_bytes(self) -> int:
        return tensors.ELEMENT_BYTES * self.m * self.n

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.m, self.n

    @property
    def output_dtype(self) -> torch.dtype:
        return tensors.torch_dtype(self.dtype)

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        # Far enough from 0 that a kernel which does not subtract the maximum overflows.
        return [tensors.normal(generator, self.output_dtype, self.m, self.n).add_(96)]

    def reference(self, inputs: Sequence[Tensor]) -> Tensor:
        x = inputs[0].float()
        powers = (x - x.amax(dim=-1, keepdim=True)).exp_()
        return powers.div_(powers.sum(dim=-1, keepdim=True))


@dataclass(frozen=True)
class RmsNorm(Softmax):
    """This workload's outputs are the normalised sum of `x` and the residual, and that sum."""

    eps: float = 1e-6

    @property
    def input_bytes(self) -> int:
        return tensors.ELEMENT_BYTES * (2 * self.m + 1) * self.n

    @property
    def output_shape(self) -> tuple[int, ...]:
        return 2, self.m, self.n

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        x, residual = (tensors.normal(generator, self.output_dtype, self.m, self.n) for _ in "xr")
        # Rows of different sizes, so that one row's norm cannot pass for another's.
        x.mul_(tensors.normal(generator, self.output_dtype, self.m, 1).abs_().add_(0.5))
        return [x, residual, tensors.normal(generator, self.output_dtype, self.n)]

    def reference(self, inputs: Sequence[Tensor]) -> Tensor:
        import torch

        total = inputs[0].float() + inputs[1].float()
        scale = (total.square().mean(dim=-1, keepdim=True) + self.eps).rsqrt()
        return torch.stack([total * scale * inputs[2].float(), total])


def softmax_in_torch(workload: Softmax, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [inputs[0].softmax(dim=-1)]


def softmax_in_fp32(workload: Softmax, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [inputs[0].float().softmax(dim=-1).to(inputs[0].dtype)]


def rms_norm_in_torch(workload: RmsNorm, inputs: Sequence[Tensor]) -> list[Tensor]:
    import torch

    total = inputs[0] + inputs[1]
    return [torch.rms_norm(total, [workload.n], inputs[2], workload.eps), total]


def rms_norm_by_vector_norm(workload: RmsNorm, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Computes the norm without making a tensor of the squares."""
    import torch

    total = inputs[0] + inputs[1]
    length = torch.linalg.vector_norm(total, dim=-1, keepdim=True, dtype=torch.float32)
    scale = length.square_().div_(workload.n).add_(workload.eps).rsqrt_()
    return [(total * scale).to(total.dtype).mul_(inputs[2]), total]
