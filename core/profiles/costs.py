"""Computes the arithmetic and the memory traffic of an op from its inputs' shapes.

Each formula counts the least that the op can do: every input read once and every output written
once. An op whose shapes do not tell, such as paged attention, has no cost rather than a guess.
"""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from rocmtune.core.kernels.gemm.shape import GemmShape, experts_touched
from rocmtune.core.profiles.trace import TracedOp
from rocmtune.core.session.records import Cost, Params
from rocmtune.core.session.settings import Value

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
    """A tensor input of an op, as Kineto describes it."""

    dims: tuple[int, ...]
    dtype: str
    element_bytes: int
    strides: tuple[int, ...] | None

    @property
    def elements(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        """Returns the size in memory, in which an expanded dimension counts once."""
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


def required_tensor(op: TracedOp, position: int) -> Tensor:
    if tensor := tensor_at(op, position):
        return tensor
    raise ValueError(f"input {position} of {op.name} is no tensor")


def integers_at(op: TracedOp, position: int) -> list[int]:
    return [int(number) for number in re.findall(r"-?\d+", op.values[position])]


@dataclass(frozen=True)
class OpDescription:
    """An op's kind and, where its inputs tell, its shape, its cost and what could tune it."""

    kind: str
    shape: str | None = None
    cost: Cost | None = None
    gemm: GemmShape | None = None
    moe: tuple[tuple[str, Value], ...] = ()
    """Holds the spec of a layer that ran on the Triton kernel in 16 bits."""


# The positions of the query and of the causal flag, and whether heads come before the sequence.
_ATTENTION = {
    "_flash_attention_forward": (0, 8, False),
    "_flash_attention_backward": (1, 11, False),
    "_efficient_attention_forward": (0, 9, False),
    "_efficient_attention_backward": (1, 14, False),
    "_cudnn_attention_forward": (0, 10, True),
    "_scaled_dot_product_cudnn_attention": (0, 6, True),
    "_scaled_dot_product_flash_attention_for_cpu": (0, 4, True),
}
# The positions of padding, stride and dilation.
_CONVOLUTIONS = {
    "miopen_convolution": (3, 4, 5),
    "miopen_depthwise_convolution": (3, 4, 5),
    "mkldnn_convolution": (3, 4, 5),
    "cudnn_convolution": (2, 3, 4),
}
_COMPARISONS = "eq|ne|lt|le|gt|ge|logical_and|logical_or|logical_not"
_POINTWISE = (
    "add|sub|rsub|mul|div|pow|neg|abs|exp|log|sqrt|rsqrt|reciprocal|sin|cos|tanh|sigmoid|erf|silu|"
    "gelu|relu|clamp|clamp_min|clamp_max|maximum|minimum|where|masked_fill|addcmul|addcdiv|lerp|"
    f"(threshold|gelu|silu|tanh|sigmoid)_backward|{_COMPARISONS}"
)
_KINDS_BY_KERNEL = {
    "collective": r"[nr]ccl|all_?reduce|all_?gather|cross_device_reduce",
    "moe": r"moe|matmul_ogs",
    "attention": r"attn|attention|flash_[fb]wd|fmha|sdpa|\bmla_",
    "convolution": r"igemm_|conv(olution|[123]d|_)|fprop|[dw]grad",
    "gemm": r"^Cijk_|gemm|gemv|nvjet|wvSplitK",
    "norm": r"norm|softmax",
    "elementwise": r"elementwise|triton_poi|act_and_mul",
}


def kind_of_kernel(name: str) -> str:
    found = (
        k for k, pattern in _KINDS_BY_KERNEL.items() if re.search(pattern, name, re.IGNORECASE)
    )
    return next(found, "other")


def describe(op: TracedOp) -> OpDescription:
    for pattern, formula in _FORMULAS:
        if pattern.fullmatch(op.name):
            try:
                return formula(op)
            except (ArithmeticError, LookupError, StopIteration, TypeError, ValueError):
                break  # Shapes were not recorded, or this release passes other inputs.
    return OpDescription("other")


def _gemm(op: TracedOp) -> OpDescription:
    has_addend = op.name in ("aten::addmm", "aten::baddbmm", "aten::_addmm_activation")
    x, w = required_tensor(op, int(has_addend)), required_tensor(op, has_addend + 1)
    addend = tensor_at(op, 0) if has_addend else None
    *batch, m, k = x.dims
    if w.dims[-2] != k or len(w.dims) != len(x.dims):
        raise ValueError("the operands do not fit")
    shape = GemmShape(m, w.dims[-1], k, x.dtype, addend is not None, math.prod(batch))
    is_linear = (x.strides is None or (x.strides[-1] == 1 and (m == 1 or x.strides[-2] == k))) and (
        w.strides is None or (w.strides[-2] == 1 and (shape.n == 1 or w.strides[-1] == k))
    )
    if not is_linear:
        shape = replace(shape, variant="a layout other than a linear layer's")
    elif op.name == "aten::_addmm_activation" or (addend and len(addend.dims) > 1):
        shape = replace(shape, variant="a fused epilogue")
    return OpDescription("gemm", replace(shape, variant="").name, shape.cost, shape)


def _attention(op: TracedOp) -> OpDescription:
    first, causal_at, heads_first = _ATTENTION[op.name.removeprefix("aten::")]
    q, k, v = (required_tensor(op, first + offset) for offset in range(3))
    batch, queries, heads, depth = (q.dims[i] for i in ((0, 2, 1, 3) if heads_first else range(4)))
    keys = k.dims[2 if heads_first else 1]
    pairs = float(queries * keys)
    is_causal = op.values[causal_at] not in ("False", "0")
    if is_causal:
        pairs -= min(queries, keys) * (min(queries, keys) - 1) / 2
    flops = 2 * batch * heads * pairs * (depth + v.dims[-1])
    traffic = q.bytes + k.bytes + v.bytes + q.bytes * v.dims[-1] / depth
    if op.name.endswith("backward"):
        flops, traffic = 2.5 * flops, 2 * traffic
    shape = f"b{batch} h{heads} q{queries} kv{keys} d{depth} {q.dtype}"
    if is_causal:
        shape += " causal"
    return OpDescription("attention", shape, Cost(flops, traffic, q.dtype))


def _moe(op: TracedOp) -> OpDescription:
    """Describes a fused op of vLLM's or AITER's, which takes (x, w1, w2, weights, topk_ids)."""
    x, w1, w2, chosen = (required_tensor(op, position) for position in (0, 1, 2, 4))
    (tokens, hidden), (experts, _, stored_hidden), (_, top_k) = x.dims, w1.dims, chosen.dims
    values_per_element = hidden // stored_hidden
    flops = 2.0 * tokens * top_k * values_per_element * (w1.elements + w2.elements) / experts
    traffic = (
        experts_touched(experts, top_k, tokens) / experts * (w1.bytes + w2.bytes) + 2 * x.bytes
    )
    precision = w1.dtype if w1.dtype in ("fp8", "fp4", "int8") else x.dtype
    shape = f"{tokens} tokens, top {top_k} of {w1} {w1.dtype}"
    sizes: Params = {"M": tokens, "N": w2.dims[-1], "K": hidden, "E": experts, "topk": top_k}
    is_plain = "fused_experts" in op.name and w1.dtype == x.dtype and w1.dims[1] == 2 * w2.dims[-1]
    spec = tuple((sizes | {"dtype": x.dtype}).items()) if is_plain else ()
    return OpDescription("moe", shape, Cost(flops, traffic, precision), moe=spec)


def _convolution(op: TracedOp) -> OpDescription:
    x, w = required_tensor(op, 0), required_tensor(op, 1)
    settings = [integers_at(op, i) for i in _CONVOLUTIONS[op.name.removeprefix("aten::")]]
    outputs = x.dims[0] * w.dims[0]
    for size, window, padding, stride, dilation in zip(
        x.dims[2:], w.dims[2:], *map(itertools.cycle, settings), strict=False
    ):
        outputs *= (size + 2 * padding - dilation * (window - 1) - 1) // stride + 1
    cost = Cost(
        2.0 * outputs * math.prod(w.dims[1:]),
        x.bytes + w.bytes + outputs * x.element_bytes,
        x.dtype,
    )
    return OpDescription("convolution", f"{x} * {w} {x.dtype}", cost)


def _convolution_backward(op: TracedOp) -> OpDescription:
    gradient, x, w = (required_tensor(op, position) for position in range(3))
    passes = re.findall("True|False", op.values[10])[:2].count("True")
    positions = x if op.values[7] == "True" else gradient
    flops = 2.0 * passes * positions.elements * math.prod(w.dims[1:])
    cost = Cost(flops, gradient.bytes + passes * (x.bytes + w.bytes), x.dtype)
    return OpDescription("convolution", f"{x} * {w} {x.dtype} backward", cost)


def _streaming(op: TracedOp, kind: str, traffic: float) -> OpDescription:
    largest = max(tensors_of(op), key=lambda tensor: tensor.elements)
    return OpDescription(
        kind, f"{largest} {largest.dtype}", Cost(largest.elements, traffic, "fp32")
    )


def _norm(op: TracedOp) -> OpDescription:
    # Libraries differ in which outputs they pass in, so count by what the op does.
    passes = 4 if "add" in op.name else 3 if "backward" in op.name else 2
    largest = max(tensors_of(op), key=lambda tensor: tensor.bytes)
    return _streaming(op, "norm", passes * largest.bytes)


def _pointwise(op: TracedOp) -> OpDescription:
    inputs = tensors_of(op)
    sizes = itertools.zip_longest(*(reversed(tensor.dims) for tensor in inputs), fillvalue=1)
    element_bytes = max(tensor.element_bytes for tensor in inputs)
    if re.fullmatch(f"aten::({_COMPARISONS})", op.name):
        element_bytes = 1
    written = math.prod(map(max, sizes)) * element_bytes
    return _streaming(op, "elementwise", sum(tensor.bytes for tensor in inputs) + written)


def _each_tensor_once(op: TracedOp) -> OpDescription:
    """Describes an op that is passed its outputs, or whose output is negligible."""
    is_reduction = re.match(r"triton_(red|per)|aten::(?!copy_|fill_)", op.name)
    traffic = sum(tensor.bytes for tensor in tensors_of(op))
    return _streaming(op, "reduction" if is_reduction else "elementwise", traffic)


_FORMULAS: list[tuple[re.Pattern[str], Callable[[TracedOp], OpDescription]]] = [
    (re.compile(pattern), formula)
    for pattern, formula in (
        (r"aten::(mm|addmm|bmm|baddbmm|_addmm_activation|_scaled_mm|_int_mm)", _gemm),
        (f"aten::({'|'.join(_ATTENTION)})", _attention),
        (r"\w+::\w*(fused_experts|fused_moe)_?", _moe),
        (f"aten::({'|'.join(_CONVOLUTIONS)})", _convolution),
        (r"aten::convolution_backward", _convolution_backward),
        (r"triton_(poi|red|per)_\w+|\w+::\w+_and_mul", _each_tensor_once),
        (r"aten::(copy_|fill_|sum|mean|amax|amin|argmax|all|any)", _each_tensor_once),
        (r"\w+::\w*((rms|layer|batch|group)_?norm|_softmax)\w*", _norm),
        (f"aten::({_POINTWISE})_?", _pointwise),
    )
]
