"""This module defines the GEMM's workload.

The inputs are x [M, K] and w [N, K], each with a leading batch if there is one. Those of 8 bits are
followed by a scale for each row of x and of w, and give bf16. Any bias comes last.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.tensors import ELEMENT_BYTES, TORCH_DTYPE_NAMES
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    import torch

_SCALED_DTYPES = ("fp8", "int8")
_SCALED_DEVIATION = 32.0
_MOST_BATCH = 65_535


@dataclass(frozen=True)
class Gemm(Workload):
    """This workload is one GEMM shape, with its test data and its reference."""

    m: int
    n: int
    k: int
    dtype: str
    bias: bool
    batch: int = 1

    @classmethod
    def from_spec(cls, spec: Params) -> Gemm:
        m, n, k, batch = (int(spec.get(name, 1)) for name in "MNKB")
        gemm = cls(m, n, k, str(spec["dtype"]), bool(spec["bias"]), batch)
        if gemm.dtype not in (*TORCH_DTYPE_NAMES, *_SCALED_DTYPES):
            raise InputError(
                f"{gemm.dtype} GEMMs cannot be tuned yet, only bf16, fp16, fp8 and int8 ones; "
                "--stack tunes AITER's fp4, and --dtype bf16 the same sizes in bf16"
            )
        if spec.get("variant"):
            plain = gemm.dtype if gemm.dtype in TORCH_DTYPE_NAMES else "bf16"
            raise InputError(
                f"GEMMs with {spec['variant']} cannot be tuned yet; "
                f"--stack tunes your stack's own, and --dtype {plain} the same sizes as plain GEMMs"
            )
        if batch > 1 and (gemm.is_scaled or gemm.bias or batch > _MOST_BATCH):
            raise InputError(
                f"batched GEMMs are tuned in 16 bits, with no bias, and up to B={_MOST_BATCH}"
            )
        if gemm.is_scaled and (n % 16 or k % 16):
            raise InputError(f"torch's {gemm.dtype} GEMM needs N and K to be multiples of 16")
        return gemm

    @property
    def is_scaled(self) -> bool:
        return self.dtype in _SCALED_DTYPES

    @property
    def element_bytes(self) -> int:
        return 1 if self.is_scaled else ELEMENT_BYTES

    @property
    def result_dtype(self) -> str:
        return "bf16" if self.is_scaled else self.dtype

    @property
    def input_bytes(self) -> int:
        operands = self.element_bytes * self.batch * (self.m + self.n) * self.k
        return operands + ELEMENT_BYTES * self.bias * self.n

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self._leading, self.m, self.n

    @property
    def output_dtype(self) -> torch.dtype:
        return tensors.torch_dtype(self.result_dtype)

    @property
    def _leading(self) -> tuple[int, ...]:
        return (self.batch,) if self.batch > 1 else ()

    def make_inputs(self, generator: torch.Generator) -> list[torch.Tensor]:
        import torch

        normal = functools.partial(tensors.normal, generator, self.output_dtype)
        # The product and the bias are then both of size 1, so neither can hide a fault in the
        # other, and fp16 stays clear of its subnormals, which some matrix cores flush.
        deviation = self.k**-0.25
        inputs = [
            normal(
                *self._leading,
                rows,
                self.k,
                deviation=_SCALED_DEVIATION if self.is_scaled else deviation,
            )
            for rows in (self.m, self.n)
        ]
        if self.is_scaled:
            dtype = torch.int8 if self.dtype == "int8" else tensors.fp8_dtype(generator.device)
            inputs = [operand.clamp_(-127, 127).to(dtype) for operand in inputs]
            for rows in (self.m, self.n):
                scale = torch.empty(rows, device=generator.device).uniform_(
                    0.5, 1.5, generator=generator
                )
                inputs.append(scale * deviation / _SCALED_DEVIATION)
        return [*inputs, normal(self.n)] if self.bias else inputs

    def reference(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        import torch

        torch.set_float32_matmul_precision("highest")
        product = inputs[0].float() @ inputs[1].float().transpose(-1, -2)
        if self.is_scaled:
            product.mul_(inputs[2][:, None]).mul_(inputs[3])
        return product.add_(inputs[-1]) if self.bias else product
