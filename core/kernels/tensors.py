"""This module names element types and makes random test data. It imports torch only on use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.hardware.architectures import fp8_names
from rocmtune.core.workers.jobs import CandidateError

if TYPE_CHECKING:
    import torch

TORCH_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16"}
ELEMENT_BYTES = 2
SCALE_BLOCK = 128
MX_BLOCK, MX_EXPONENT_BIAS = 32, 127
"""So many MXFP4 values share one scale, which is an exponent of two with this bias."""
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_QUANTISED_DEVIATION = 32.0


def require_16_bits(dtype: object, what: str) -> str:
    if dtype not in TORCH_DTYPE_NAMES:
        raise InputError(f"{dtype} {what} cannot be tuned yet, only bf16 and fp16 ones")
    return str(dtype)


def torch_dtype(name: str) -> torch.dtype:
    import torch

    dtype: torch.dtype = getattr(torch, TORCH_DTYPE_NAMES[name])
    return dtype


def fp8_dtype(device: torch.device) -> torch.dtype:
    import torch

    arch = "cpu"
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        arch = (
            found.gcnArchName.split(":")[0]
            if torch.version.hip
            else f"sm_{found.major}{found.minor}"
        )
    if (names := fp8_names(arch)) is None:
        raise CandidateError("error", f"{arch} has no fp8 instructions")
    dtype: torch.dtype = getattr(torch, names[1])
    return dtype


def normal(
    generator: torch.Generator, dtype: torch.dtype, *shape: int, deviation: float = 1.0
) -> torch.Tensor:
    import torch

    tensor = torch.empty(shape, dtype=dtype, device=generator.device)
    return tensor.normal_(std=deviation, generator=generator)


def quantised(
    generator: torch.Generator,
    dtype_name: str,
    shape: Sequence[int],
    scales_shape: Sequence[int],
    deviation: float,
) -> list[torch.Tensor]:
    """Returns fp8 or int8 values, and fp32 scales that bring them to about `deviation`."""
    import torch

    values = normal(generator, torch.bfloat16, *shape, deviation=_QUANTISED_DEVIATION)
    dtype = torch.int8 if dtype_name == "int8" else fp8_dtype(generator.device)
    scales = torch.empty(scales_shape, device=generator.device).uniform_(
        0.5, 1.5, generator=generator
    )
    # Some kernels take their scales in bf16.
    scales = (scales * deviation / _QUANTISED_DEVIATION).bfloat16().float()
    return [values.clamp_(-127, 127).to(dtype), scales]


def dequantised(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Returns the values in fp32, times their scales.

    Along each axis there is one scale, one for each element, or one for each block.
    """
    for axis in range(-scales.dim(), 0):
        if scales.shape[axis] not in (1, values.shape[axis]):
            scales = scales.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, values.shape[axis])
    return values.float().mul_(scales)


def dequantised_mxfp4(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Returns MXFP4 values in fp32, times their scales. A byte's low half comes first."""
    import torch

    signed = [*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)]
    table = torch.tensor(signed, device=values.device)
    codes = torch.stack([values & 15, values >> 4], dim=-1).reshape(*scales.shape, MX_BLOCK)
    factors = (scales.float() - MX_EXPONENT_BIAS).exp2()
    return table[codes.int()].mul_(factors[..., None]).flatten(-2)
