"""Makes Triton's interpreter compute what a GPU does, where AITER's kernels need that."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_NARROW_TYPES = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}


def _rounding(values, source, target, mode, _convert=interpreter._convert_float):
    """The interpreter's own conversion truncates, or loses the carry of a value that rounds up."""
    if source != tl.float32 or target not in _NARROW_TYPES:
        return _convert(values, source, target, mode)
    narrow, bits = _NARROW_TYPES[target]
    return torch.from_numpy(np.array(values)).to(narrow).view(bits).numpy()


def _on_values(builder, left, right, operation, _operate=InterpreterBuilder.binary_op):
    """The interpreter keeps bf16 as integers, and would compute with those."""
    if left.dtype.scalar != tl.bfloat16:
        return _operate(builder, left, right, operation)
    result = operation(*(builder.cast_impl(each, tl.float32).data for each in (left, right)))
    if result.dtype == bool:
        return TensorHandle(result, tl.int1)
    return builder.cast_impl(TensorHandle(result, tl.float32), tl.bfloat16)


def _empty_on_the_cpu(*sizes, _empty=torch.empty, **named):
    return _empty(*sizes, **named | ({"device": "cpu"} if named.get("device") == "cuda" else {}))


def install():
    # One kernel assumes a positive stride for a bias that it does not have, and never uses it.
    InterpreterBuilder.create_assume = lambda builder, condition: None
    InterpreterBuilder.binary_op, interpreter._convert_float = _on_values, _rounding
    torch.empty = _empty_on_the_cpu
