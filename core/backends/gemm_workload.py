"""A GEMM in any form that a stack's libraries take, with its test data and its reference.

The inputs are x [M, K] and w [N, K], each with a leading batch if there is one; then the scales of
x and of w, if it has them; then any bias. fp4 has two values to a byte, the low bits first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from rocmtune.core.errors import InputError
from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.gemm.shape import (
    BLOCK_SCALES,
    ELEMENT_BYTES,
    PRESHUFFLED,
    TENSOR_SCALES,
    BlasLayout,
    GemmShape,
    layout_named,
)
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.layer_moves import WATCHED
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Scales = Literal["none", "tensor", "row", "block", "mx"]
_FP4_DEVIATION = 2.9
_RESULTS = {"bf16 output": "bf16", "fp16 output": "fp16", "fp32 output": "fp32"}


@dataclass(frozen=True)
class StackGemm(Workload):
    """This workload is a GEMM with the scales, layout and result type that a stack gives it."""

    shape: GemmShape
    scales: Scales
    result_dtype: str
    is_preshuffled: bool
    layout: BlasLayout | None
    """This is None for the layout of a linear layer."""
    table: str = ""
    """This names AITER's kind of table, or TunableOp's op and signature."""
    has_triton: bool = True
    """This is false if the discovery found that AITER's Triton GEMM cannot be used."""
    tiles: str = ""
    """This names the family of AITER's Triton GEMMs that the stack calls without any table."""
    tiles_today: str = ""
    """These are the tiles that AITER has for it today, as JSON."""
    has_16_bit_activations: bool = False
    """If true, the kernel quantises x itself. Its scales are then in the inputs, but unused."""
    stack: str = ""
    is_watched: bool = False
    """If true, the stack's own layer was seen to run it, and is its baseline."""
    takes_our_gemm: bool = False
    """If true, the plug-in could run rocmtune's own GEMM in its place."""
    weight_row_stride: int = 0
    """This is set if the stack pads the weight's rows, which can change the fastest kernel."""

    @classmethod
    def from_spec(cls, spec: Params) -> StackGemm:
        shape = GemmShape.of(spec)
        traits = set(filter(None, shape.variant.split(" and ")))
        layout = next(filter(None, map(layout_named, traits)), None)
        known = {BLOCK_SCALES, TENSOR_SCALES, PRESHUFFLED, *_RESULTS, layout and layout.name}
        if unknown := traits - known:
            raise InputError(f"GEMMs with {unknown.pop()} cannot be tuned")
        scales = _scales_of(shape.dtype, traits)
        if shape.k % {"block": tensors.SCALE_BLOCK, "mx": tensors.MX_BLOCK}.get(scales, 1):
            raise InputError(f"K is {shape.k}, which its blocks of scales do not divide")
        usual = shape.dtype if scales == "none" else "bf16"
        result = next((_RESULTS[name] for name in traits & _RESULTS.keys()), usual)
        return cls(
            *(shape, scales, result, PRESHUFFLED in traits, layout),
            table=str(spec.get("table", "")),
            has_triton=bool(spec.get("has_triton", True)),
            tiles=str(spec.get("tiles", "")),
            tiles_today=str(spec.get("tiles_today", "")),
            has_16_bit_activations=bool(spec.get("has_16_bit_activations")),
            stack=str(spec.get("stack", "")),
            is_watched=bool(spec.get(WATCHED)),
            takes_our_gemm=bool(spec.get("takes_our_gemm")),
            weight_row_stride=int(spec.get("weight_row_stride", 0)),
        )

    @property
    def input_bytes(self) -> int:
        shape = self.shape
        w_bytes = ELEMENT_BYTES[shape.dtype]
        x_bytes = tensors.ELEMENT_BYTES if self.has_16_bit_activations else w_bytes
        return math.ceil(shape.batch * shape.k * (shape.m * x_bytes + shape.n * w_bytes))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self._leading, self.shape.m, self.shape.n

    @property
    def output_dtype(self) -> torch.dtype:
        import torch

        is_fp32 = self.result_dtype == "fp32"
        return torch.float32 if is_fp32 else tensors.torch_dtype(self.result_dtype)

    @property
    def least_eps(self) -> float:
        """This is fp16's epsilon, even for an fp32 result.

        Such a result is asked for its range, and matrix cores sum narrow inputs less finely.
        """
        return 2.0**-10

    @property
    def _leading(self) -> tuple[int, ...]:
        return (self.shape.batch,) if self.shape.batch > 1 else ()

    def bias_in(self, inputs: Sequence[Tensor]) -> Tensor | None:
        return inputs[-1] if self.shape.bias else None

    def scales_in(self, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        return [None, None] if self.scales == "none" else inputs[2:4]

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        shape = self.shape
        x, w = (
            self._operand(generator, shape.m, rows_per_scale=1),
            self._operand(generator, shape.n, rows_per_scale=tensors.SCALE_BLOCK),
        )
        if self.has_16_bit_activations:
            x[0] = self._exactly_quantisable(*x)
        inputs = [x[0], w[0], *x[1:], *w[1:]]
        if shape.bias:
            dtype = x[0].dtype if self.scales == "none" else self.output_dtype
            inputs.append(tensors.normal(generator, dtype, shape.n))
        return inputs

    def reference(self, inputs: Sequence[Tensor]) -> Tensor:
        import torch

        torch.set_float32_matmul_precision("highest")
        x_scales, w_scales = self.scales_in(inputs)
        x = self._dequantised(inputs[0], None if self.has_16_bit_activations else x_scales)
        w = self._dequantised(inputs[1], w_scales)
        product = x @ w.transpose(-1, -2)
        return product.add_(inputs[-1]) if self.shape.bias else product

    def _operand(self, generator: torch.Generator, rows: int, rows_per_scale: int) -> list[Tensor]:
        """Returns an operand and its scales.

        The product is of magnitude 1, as the bias is, so that neither hides a fault in the other.
        """
        import torch

        k, deviation = self.shape.k, self.shape.k**-0.25
        if self.scales == "none":
            dtype = tensors.torch_dtype(self.shape.dtype)
            return [tensors.normal(generator, dtype, *self._leading, rows, k, deviation=deviation)]
        if self.scales == "mx":
            exponent = tensors.MX_EXPONENT_BIAS + round(math.log2(deviation / _FP4_DEVIATION))
            pairs, exponents = (
                torch.empty(
                    *self._leading, rows, columns, dtype=torch.uint8, device=generator.device
                )
                for columns in (k // 2, k // tensors.MX_BLOCK)
            )
            return [
                pairs.random_(0, 256, generator=generator),
                exponents.random_(exponent - 1, exponent + 2, generator=generator),
            ]
        scales_shape = {
            "tensor": (1,),
            "row": (*self._leading, rows, 1),
            "block": (math.ceil(rows / rows_per_scale), k // tensors.SCALE_BLOCK),
        }
        values_shape = *self._leading, rows, k
        return tensors.quantised(
            generator, self.shape.dtype, values_shape, scales_shape[self.scales], deviation
        )

    def _exactly_quantisable(self, values: Tensor, scales: Tensor) -> Tensor:
        """Returns 16-bit activations that a kernel quantises without loss.

        Otherwise that loss, which is far above the tolerance, would fail every candidate.
        """
        import torch

        if self.scales == "mx":
            return self._dequantised(values, scales).to(self.output_dtype)
        # A group's scale comes from its largest value, and must be a power of two.
        largest = torch.finfo(values.dtype).max / 4
        clamped = values.float().clamp_(-largest, largest)
        clamped[..., :: tensors.SCALE_BLOCK] = largest
        return clamped.mul_(scales.log2().round().exp2()).to(self.output_dtype)

    def _dequantised(self, values: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return values.float()
        if self.scales != "mx":
            return tensors.dequantised(values, scales)
        return tensors.dequantised_mxfp4(values, scales)


def with_row_stride(tensor: Tensor, stride: int) -> Tensor:
    """Returns the same values, with each row padded to that many elements."""
    padded = tensor.new_zeros(*tensor.shape[:-1], stride)[..., : tensor.shape[-1]]
    return padded.copy_(tensor)


def _scales_of(dtype: str, traits: set[str]) -> Scales:
    if dtype in tensors.TORCH_DTYPE_NAMES:
        return "none"
    if dtype == "fp4":
        return "mx"
    if dtype not in ("fp8", "int8"):
        raise InputError(f"{dtype} GEMMs cannot be tuned")
    return "block" if BLOCK_SCALES in traits else "tensor" if TENSOR_SCALES in traits else "row"
