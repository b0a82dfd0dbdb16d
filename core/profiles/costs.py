"""Computes the arithmetic and the memory traffic of an op from its inputs' shapes.

Each formula counts the least that the op can do: every input read once and every output written
once. An op whose shapes do not tell, such as paged attention, gets its cost from the model.
"""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES, GemmShape, experts_touched
from rocmtune.core.profiles.trace import OpDescription, TracedOp
from rocmtune.core.session.records import Cost, Params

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


UNIFORM_ROUTING = "tokens pick their experts uniformly at random"
RECORDED_ROUTING = "tokens pick their experts as they did in the same launch, just after the trace"
SKEWED_ROUTING = (
    "all tokens pick the same experts, the least possible, since the kernels are too fast for "
    "any other routing"
)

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
_LIBRARY_GEMMS = (
    r"(?!aten::|\w+::\w*(moe|batched|grouped|fused|gated))"
    r"\w+::\w*(gemm(?!a)|scaled_(fp4_)?mm|hipb_mm|wvSplitK|LLMM1)\w*"
)
_COMPARISONS = "eq|ne|lt|le|gt|ge|logical_and|logical_or|logical_not"
_POINTWISE = (
    "add|sub|rsub|mul|div|pow|neg|abs|exp|log|sqrt|rsqrt|reciprocal|sin|cos|tanh|sigmoid|erf|silu|"
    "gelu|relu|clamp|clamp_min|clamp_max|maximum|minimum|where|masked_fill|addcmul|addcdiv|lerp|"
    f"(threshold|gelu|silu|tanh|sigmoid)_backward|{_COMPARISONS}"
)


def describe(op: TracedOp) -> OpDescription:
    if op.description:
        return op.description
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


def _library_gemm(op: TracedOp) -> OpDescription:
    """Describes a GEMM of AITER's, vLLM's or SGLang's, whose weights are [N, K] or [K, N]."""
    matrices = [tensor for tensor in tensors_of(op) if len(tensor.dims) == 2]
    if op.name.endswith(("cutlass_scaled_mm", "cutlass_scaled_fp4_mm")):
        matrices = matrices[1:]  # The output comes first.
    if any(t.element_bytes < matrices[0].element_bytes or t.dtype == "int32" for t in matrices[:2]):
        raise ValueError("the weights are packed, in a way that the op's inputs do not tell")
    # Any scales between the two operands have another type.
    x, w = [tensor for tensor in matrices if tensor.dtype == matrices[0].dtype][:2]
    if re.search("wvSplitK|LLMM1", op.name):
        x, w = w, x
    is_fp4 = w.dtype == "fp4" or (w.dtype == "uint8" and re.search("fp4|w4", op.name) is not None)
    dtype = "fp4" if is_fp4 else w.dtype
    m, k = x.dims
    n = w.dims[0] if w.dims[1] == k else w.dims[1] if w.dims[0] == k else 0
    if not n:
        raise ValueError("the operands do not fit")
    has_bias = any(t.dims == (n,) and t.element_bytes == 2 for t in tensors_of(op))
    variant = BLOCK_SCALES if dtype == "fp8" and "block" in op.name else ""
    shape = GemmShape(m, n, k * (1 + is_fp4), dtype, has_bias, variant=variant)
    return OpDescription("gemm", shape.name, shape.cost, shape)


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
    found = OpDescription("attention", shape, Cost(flops, traffic, q.dtype))
    if op.name.endswith("backward") or v.dims[-1] != depth:
        return found
    spec: Params = {"B": batch, "H": heads, "HKV": k.dims[1 if heads_first else 2], "M": queries}
    spec |= {"N": keys, "K": depth, "dtype": q.dtype, "causal": is_causal}
    return replace(found, family="attention", spec=tuple(spec.items()))


def _moe(op: TracedOp) -> OpDescription:
    """Describes a fused op of vLLM's or AITER's, which takes (x, w1, w2, weights, topk_ids)."""
    x, w1, w2, chosen = (required_tensor(op, position) for position in (0, 1, 2, 4))
    (tokens, hidden), (experts, _, stored_hidden), (_, top_k) = x.dims, w1.dims, chosen.dims
    values_per_element = hidden // stored_hidden
    flops = 2.0 * tokens * top_k * values_per_element * (w1.elements + w2.elements) / experts
    precision = w1.dtype if w1.dtype in ("fp8", "fp4", "int8") else x.dtype
    shape = f"{tokens} tokens, top {top_k} of {w1} {w1.dtype}"
    sizes: Params = {"M": tokens, "N": w2.dims[-1], "K": hidden, "E": experts, "topk": top_k}
    is_plain = "fused_experts" in op.name and w1.dtype == x.dtype and w1.dims[1] == 2 * w2.dims[-1]
    spec = tuple((sizes | {"dtype": x.dtype}).items()) if is_plain else ()
    usual, least = (
        Cost(flops, touched / experts * (w1.bytes + w2.bytes) + 2 * x.bytes, precision)
        for touched in (experts_touched(experts, top_k, tokens), min(top_k, experts))
    )
    return OpDescription(
        "moe",
        shape,
        usual,
        family="moe" if spec else None,
        spec=spec,
        assumption=UNIFORM_ROUTING,
        least=(least, SKEWED_ROUTING),
    )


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
    found = _streaming(op, "norm", passes * largest.bytes)
    if not ("add" in op.name and "rms" in op.name) or "quant" in op.name:
        return found
    width = largest.dims[-1]
    spec = ("M", largest.elements // width), ("N", width), ("dtype", largest.dtype)
    return replace(found, family="rms_norm", spec=spec)


def _per_token(op: TracedOp) -> OpDescription:
    """Describes an op that rotates, quantises or caches each token's values.

    It is also passed tables and caches, of which it touches only those tokens' rows.
    """
    tensors = [tensor for tensor in tensors_of(op) if len(tensor.dims) > 1]
    own = [tensor for tensor in tensors if tensor.dims[0] == tensors[0].dims[0]]
    traffic = sum(tensor.bytes for tensor in own)
    if "quant" not in op.name:
        # What it writes is a rotation in place, or a copy in the cache's type.
        written = tensors[len(own)] if "cache" in op.name else own[0]
        traffic += sum(tensor.elements for tensor in own) * written.element_bytes
    cost = Cost(sum(tensor.elements for tensor in own), traffic, "fp32")
    return OpDescription("elementwise", f"{own[0]} {own[0].dtype}", cost)


def _inductor(op: TracedOp) -> OpDescription:
    """Describes a kernel of Inductor's. With indices, it reads only their rows of a table."""
    tensors, found = tensors_of(op), _each_tensor_once(op)
    indices = [tensor.elements for tensor in tensors if tensor.dtype in ("int32", "int64")]
    if not indices:
        return replace(found, assumption="the kernel touches the whole of each of its tensors")
    rows = max(indices)
    traffic = sum(
        t.bytes * min(1, rows / t.dims[0]) if len(t.dims) > 1 else t.bytes for t in tensors
    )
    return replace(
        found,
        cost=Cost(traffic / max(tensor.element_bytes for tensor in tensors), traffic, "fp32"),
        assumption="the kernel touches one row of each of its tables for each index",
    )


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
        (_LIBRARY_GEMMS, _library_gemm),
        (f"aten::({'|'.join(_ATTENTION)})", _attention),
        (r"\w+::\w*(fused_experts|fused_moe)_?", _moe),
        (f"aten::({'|'.join(_CONVOLUTIONS)})", _convolution),
        (r"aten::convolution_backward", _convolution_backward),
        (r"triton_(poi|red|per)_\w+", _inductor),
        (r"\w+::\w+_and_mul", _each_tensor_once),
        (
            r"\w+::(rotary_embedding|reshape_and_cache\w*|store_cache|concat_and_cache_mla)",
            _per_token,
        ),
        (r"\w+::(dynamic|static)_\w*_quant|\w+::\w*per_token\w*_quant\w*", _per_token),
        (r"aten::(copy_|fill_|sum|mean|amax|amin|argmax|all|any)", _each_tensor_once),
        (r"\w+::\w*((rms|layer|batch|group)_?norm|_softmax)\w*", _norm),
        (f"aten::({_POINTWISE})_?", _pointwise),
    )
]
