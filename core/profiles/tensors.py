"""An op's tensor inputs, as Kineto describes them."""

import math
import re
from dataclasses import dataclass

from rocmtune.core.profiles.trace import TracedOp

_TYPES = {
    "c10::BFloat16": ("bf16", 2),
    "c10::Half": ("fp16", 2),
    "float": ("fp32", 4),
    "double": ("fp64", 8),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
    "short int": ("int16", 2),
    "int": ("int32", 4),
    "long int": ("int64", 8),
    "long": ("int64", 8),
}


@dataclass(frozen=True)
class Tensor:
    dims: tuple[int, ...]
    dtype: str
    element_bytes: int
    strides: tuple[int, ...] | None

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        """An expanded dimension is read once."""
        strides = self.strides or self.dims
        return self.element_bytes * math.prod(
            d for d, s in zip(self.dims, strides, strict=True) if s or not d
        )

    def __str__(self) -> str:
        return "x".join(map(str, self.dims))


def tensor_at(op: TracedOp, position: int) -> Tensor | None:
    if position >= min(len(op.dims), len(op.types)):
        return None
    name = op.types[position]
    narrow = re.match(r"c10::Float([48])_", name)
    dtype = (f"fp{narrow[1]}", 1) if narrow else _TYPES.get(name)
    if dtype is None or not op.dims[position]:
        return None
    dims = tuple(map(int, op.dims[position]))
    strides = tuple(map(int, op.strides[position])) if position < len(op.strides) else ()
    return Tensor(dims, *dtype, strides if len(strides) == len(dims) else None)


def tensors_of(op: TracedOp) -> list[Tensor]:
    return [tensor for position in range(len(op.dims)) if (tensor := tensor_at(op, position))]


def required(op: TracedOp, position: int) -> Tensor:
    if tensor := tensor_at(op, position):
        return tensor
    raise ValueError(f"input {position} of {op.name} is no tensor")


def integers_at(op: TracedOp, position: int) -> list[int]:
    return [int(number) for number in re.findall(r"-?\d+", op.values[position])]
