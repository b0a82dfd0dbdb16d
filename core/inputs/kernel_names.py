"""This module reads targets that are named on the command line, as in `softmax:M=1,64,N=96`."""

import itertools
import re
from collections.abc import Iterator

from rocmtune.core.errors import InputError
from rocmtune.core.inputs.shape_list import BOOLEANS
from rocmtune.core.io.display import parse_counts
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.shape import (
    BLOCK_SCALES,
    FP8_ACTIVATIONS,
    TENSOR_SCALES,
    dtype_named,
)
from rocmtune.core.session.records import Target
from rocmtune.core.session.settings import Value

# Each of these options chooses among the variants of one type.
_VARIANTS = {
    "scales": ("fp8", {"row": "", "tensor": TENSOR_SCALES, "block": BLOCK_SCALES}),
    "activations": ("fp4", {"bf16": "", "fp8": FP8_ACTIVATIONS}),
}
_NAME = re.compile(r"(\w+):(\w+=.*)")


def is_kernel_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def targets_named(text: str, dtype: str | None = None) -> Iterator[Target]:
    """Yields a target for every combination of the values. `dtype` replaces any that is named."""
    family_name, _, assignments = text.partition(":")
    try:
        if not registry.sizes(family_name):
            known = ", ".join(family.name for family in registry.families().nameable())
            raise InputError(f"there is no family {family_name}; there are {known}")
        family = registry.family(family_name)
        choices = _choices(family, assignments) | ({"dtype": [dtype]} if dtype else {})
    except InputError as error:
        raise InputError(f"{text}: {error}") from None
    for values in itertools.product(*choices.values()):
        spec = dict(zip(choices, values, strict=True))
        for option, (its_dtype, _) in _VARIANTS.items():
            if (variant := spec.pop(option, "")) and spec["dtype"] == its_dtype:
                spec["variant"] = variant
            elif variant and not dtype:
                raise InputError(f"{text}: only dtype={its_dtype} has a choice of {option}")
        yield family.target(spec, text)


def _choices(family: Family, text: str) -> dict[str, list[Value]]:
    """Returns the values that the text gives each size and option, or else their defaults."""
    choices: dict[str, list[Value]] = {name: [] for name in family.sizes}
    choices |= {name: [value] for name, value in {"dtype": "bf16", **family.options}.items()}
    known = {name.lower(): name for name in choices}
    seen: set[str] = set()
    for part in re.split(r",(?=\w+=)", text):
        given, _, values = part.partition("=")
        if (name := known.get(given.lower())) is None:
            raise InputError(f"{family.name} has no {given}; it has {', '.join(choices)}")
        if name in seen:
            raise InputError(f"{name} is given twice; list its values as in M=1,16")
        seen.add(name)
        choices[name] = (
            list(parse_counts(values))
            if name in family.sizes
            else [_option_value(family, name, v) for v in values.split(",")]
        )
    if missing := [name for name, values in choices.items() if not values]:
        raise InputError(f"{family.name} needs {', '.join(missing)} too")
    return choices


def _option_value(family: Family, name: str, text: str) -> Value:
    value: Value | None
    if name == "dtype":
        value, wanted = dtype_named(text), "bf16, fp16, fp8, int8 or fp4"
    elif name in _VARIANTS:
        _, variants = _VARIANTS[name]
        value, wanted = variants.get(text.lower()), ", ".join(variants)
    elif isinstance(family.options[name], bool):
        value, wanted = BOOLEANS.get(text.lower()), "true or false"
    else:
        return text
    if value is None:
        raise InputError(f"{name} is {text!r}; write {wanted}")
    return value
