"""Targets that are named on the command line, such as `rms_norm:M=1,64,N=8192`."""

import itertools
import re
from collections.abc import Iterator

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.gemm_shape import (
    BLOCK_SCALES,
    ELEMENT_BYTES,
    TENSOR_SCALES,
    GemmShape,
    dtype_named,
    experts_touched,
)
from rocmtune.core.inputs.shape_list import BOOLEANS
from rocmtune.core.io.display import parse_counts
from rocmtune.core.session.records import Cost, Params, Target
from rocmtune.core.session.settings import Value

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
SIZES = {
    "gemm": ("M", "N", "K"),
    "batched_gemm": ("B", "M", "N", "K"),
    "rms_norm": ("M", "N"),
    "softmax": ("M", "N"),
    "moe": ("M", "N", "K", "E", "topk"),
    "attention": ("B", "H", "HKV", "M", "N", "K"),
    **dict.fromkeys(COLLECTIVES, ("ranks", "bytes")),
}
_SCALES = {"row": "", "tensor": TENSOR_SCALES, "block": BLOCK_SCALES}
_NAME = re.compile(r"(\w+):(\w+=.*)")


def is_kernel_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def targets_named(text: str, dtype: str | None = None) -> Iterator[Target]:
    """Every combination of the values. `dtype` replaces any that is named."""
    family, _, rest = text.partition(":")
    try:
        if family not in SIZES:
            raise InputError(f"there is no family {family}; there are {', '.join(SIZES)}")
        choices = _choices(family, rest) | ({"dtype": [dtype]} if dtype else {})
    except InputError as error:
        raise InputError(f"{text}: {error}") from None
    for values in itertools.product(*choices.values()):
        spec = dict(zip(choices, values, strict=True))
        if (variant := spec.pop("scales", "")) and spec["dtype"] == "fp8":
            spec["variant"] = variant
        elif variant and not dtype:
            raise InputError(f"{text}: only dtype=fp8 has a choice of scales")
        yield target_of(family, spec, text)


def _choices(family: str, text: str) -> dict[str, list[Value]]:
    choices: dict[str, list[Value]] = {name: [] for name in SIZES[family]} | {"dtype": ["bf16"]}
    if family.endswith("gemm"):
        choices["bias"] = [False]
    if family in ("gemm", "moe"):
        choices["scales"] = [""]
    if family == "attention":
        choices["causal"] = [False]
    known = {name.lower(): name for name in choices}
    seen: set[str] = set()
    for part in re.split(r",(?=\w+=)", text):
        given, _, values = part.partition("=")
        if (name := known.get(given.lower())) is None:
            raise InputError(f"{family} has no {given}; it has {', '.join(choices)}")
        if name in seen:
            raise InputError(f"{name} is given twice; list its values as in M=1,16")
        seen.add(name)
        choices[name] = (
            list(parse_counts(values))
            if name in SIZES[family]
            else [_word(name, v) for v in values.split(",")]
        )
    if missing := [name for name, values in choices.items() if not values]:
        raise InputError(f"{family} needs {', '.join(missing)} too")
    return choices


def _word(name: str, text: str) -> Value:
    if name == "scales":
        if text.lower() not in _SCALES:
            raise InputError(f"scales is {text!r}; write {', '.join(_SCALES)}")
        return _SCALES[text.lower()]
    value = dtype_named(text) if name == "dtype" else BOOLEANS.get(text.lower())
    if value is None:
        wanted = "bf16, fp16, fp8, int8 or fp4" if name == "dtype" else "true or false"
        raise InputError(f"{name} is {text!r}; write {wanted}")
    return value


def target_of(family: str, spec: Params, source: str) -> Target:
    if family.endswith("gemm"):
        return GemmShape.of(spec).target(source)
    sizes = {name: int(spec[name]) for name in SIZES[family]}
    if family in COLLECTIVES:
        name = f"{family} {sizes['bytes']} B on {sizes['ranks']} {spec['dtype']}"
        return Target(
            family=family, spec=spec, name=name, source=source, device_count=sizes["ranks"]
        )
    m, n, dtype = sizes["M"], sizes["N"], str(spec["dtype"])
    name, element_bytes = f"{family} {m}x{n}", ELEMENT_BYTES[dtype]
    if family == "moe":
        k, experts, top_k = sizes["K"], sizes["E"], sizes["topk"]
        name += f"x{k} {top_k}/{experts}"
        elements = 2 * m * k + 3 * n * k * experts_touched(experts, top_k, m)
        cost = Cost(6.0 * m * top_k * n * k, elements * element_bytes, dtype)
    elif family == "attention":
        batch, heads, kv_heads, k = (sizes[size] for size in ("B", "H", "HKV", "K"))
        name = f"{family} {batch}x{m}x{n}x{k} {heads}/{kv_heads}{' causal' * bool(spec['causal'])}"
        pairs = m * n - (m * (m - 1) / 2 if spec["causal"] and m <= n else 0)
        elements = 2 * batch * (heads * m + kv_heads * n) * k
        cost = Cost(4.0 * batch * heads * pairs * k, elements * element_bytes, dtype)
    else:
        elements = (4 * m + 1) * n if family == "rms_norm" else 2 * m * n
        cost = Cost(5.0 * m * n, elements * element_bytes, "fp32")
    name = f"{name} {dtype} {spec.get('variant', '')}".strip()
    return Target(family=family, spec=spec, name=name, source=source, cost=cost)
