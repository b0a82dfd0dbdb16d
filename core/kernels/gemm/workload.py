"""One GEMM shape, its test data and its reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    import torch

TORCH_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16"}
ELEMENT_BYTES = 2


@dataclass(frozen=True)
class Gemm:
    m: int
    n: int
    k: int
    dtype: str
    bias: bool

    @classmethod
    def from_spec(cls, spec: Params) -> Gemm:
        if spec["dtype"] not in TORCH_DTYPE_NAMES:
            raise InputError(
                f"{spec['dtype']} GEMMs cannot be tuned yet, only bf16 and fp16 ones; "
                "use --dtype bf16 to tune the same sizes in bf16"
            )
        if spec.get("variant"):
            raise InputError(
                f"GEMMs with {spec['variant']} cannot be tuned yet; "
                f"use --dtype {spec['dtype']} to tune the same sizes as plain GEMMs"
            )
        m, n, k = (int(spec[name]) for name in "MNK")
        return cls(m, n, k, str(spec["dtype"]), bool(spec["bias"]))

    @property
    def input_bytes(self) -> int:
        return ELEMENT_BYTES * ((self.m + self.n) * self.k + self.bias * self.n)

    @property
    def output_shape(self) -> tuple[int, int]:
        return self.m, self.n

    @property
    def output_dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, TORCH_DTYPE_NAMES[self.dtype])
        return dtype

    def make_inputs(self, generator: torch.Generator) -> list[torch.Tensor]:
        import torch

        def normal(*shape: int, deviation: float) -> torch.Tensor:
            tensor = torch.empty(shape, dtype=self.output_dtype, device=generator.device)
            return tensor.normal_(std=deviation, generator=generator)

        # The product and the bias are then both of size 1, so neither can hide a fault in the
        # other, and fp16 stays clear of its subnormals, which some matrix cores flush.
        deviation = self.k**-0.25
        inputs = [normal(rows, self.k, deviation=deviation) for rows in (self.m, self.n)]
        return [*inputs, normal(self.n, deviation=1.0)] if self.bias else inputs

    def reference(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        import torch

        torch.set_float32_matmul_precision("highest")
        product = inputs[0].float() @ inputs[1].float().t()
        return product.add_(inputs[2]) if self.bias else product
