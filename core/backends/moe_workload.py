"""A MoE layer as vLLM and SGLang take it. In fp8, the scales of w1 and of w2 come last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, TENSOR_SCALES
from rocmtune.core.kernels.moe.workload import Moe
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_FP8_EPS = 0.125


@dataclass(frozen=True)
class StackMoe(Moe):
    """`dtype` is that of the tokens."""

    stack: str = ""
    is_fp8: bool = False
    has_block_scales: bool = False
    today: str = "{}"
    """The configuration that the stack picks, as JSON."""

    @classmethod
    def from_spec(cls, spec: Params) -> StackMoe:
        if spec["dtype"] not in (*tensors.TORCH_DTYPE_NAMES, "fp8"):
            raise InputError(f"{spec['dtype']} experts cannot be tuned; only bf16, fp16 and fp8")
        if (variant := spec.get("variant")) and variant not in (BLOCK_SCALES, TENSOR_SCALES):
            raise InputError(f"experts with {variant} cannot be tuned")
        is_fp8 = spec["dtype"] == "fp8"
        moe = Moe.from_spec(spec | {"dtype": "bf16"} if is_fp8 else spec)
        has_blocks = is_fp8 and spec.get("variant") == BLOCK_SCALES
        if has_blocks and (moe.n % tensors.SCALE_BLOCK or moe.k % tensors.SCALE_BLOCK):
            raise InputError(f"block scales need N and K to be multiples of {tensors.SCALE_BLOCK}")
        found = cls(**vars(moe), is_fp8=is_fp8, has_block_scales=has_blocks)
        return replace(found, stack=str(spec.get("stack", "")), today=str(spec.get("today", "{}")))

    @property
    def block_shape(self) -> list[int] | None:
        return [tensors.SCALE_BLOCK] * 2 if self.has_block_scales else None

    @property
    def weight_shapes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        return (self.experts, 2 * self.n, self.k), (self.experts, self.k, self.n)

    @property
    def least_eps(self) -> float:
        """With fp8 weights, the stack rounds the tokens to fp8 before each GEMM."""
        return _FP8_EPS if self.is_fp8 else super().least_eps

    def _bytes_with(self, experts: float) -> int:
        return super()._bytes_with(experts / 2 if self.is_fp8 else experts)

    def _make_weights(self, generator: torch.Generator) -> list[Tensor]:
        if not self.is_fp8:
            return super()._make_weights(generator)
        made = []
        for experts, rows, columns in self.weight_shapes:
            blocks = [math.ceil(size / tensors.SCALE_BLOCK) for size in (rows, columns)]
            scales = (experts, *blocks) if self.has_block_scales else (experts,)
            made.append(
                tensors.quantised(generator, "fp8", (experts, rows, columns), scales, columns**-0.5)
            )
        return [made[0][0], made[1][0], made[0][1], made[1][1]]

    def _expert(self, inputs: Sequence[Tensor], expert: int) -> list[Tensor]:
        if not self.is_fp8:
            return super()._expert(inputs, expert)
        return [tensors.dequantised(inputs[1 + i][expert], inputs[5 + i][expert]) for i in (0, 1)]
