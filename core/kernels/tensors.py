"""Element types, and random test data. Torch is imported only when a function is called."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.hardware.architectures import fp8_names
from rocmtune.core.measure.contracts import CandidateError

if TYPE_CHECKING:
    import torch

TORCH_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16"}
ELEMENT_BYTES = 2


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
