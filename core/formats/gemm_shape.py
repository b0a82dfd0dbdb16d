"""A GEMM as the readers find it, and the target that it becomes."""

from dataclasses import dataclass

from rocmtune.core.session.records import Params, Target
from rocmtune.core.session.store import storable

LARGEST_DIMENSION = 2**31 - 1

_DTYPE_SPELLINGS = {
    "bf16": ("bfloat16", "bf16", "b16"),
    "fp16": ("float16", "fp16", "f16", "half"),
    "fp32": ("float32", "fp32", "f32", "float"),
    "int8": ("int8", "i8"),
    "int4": ("int4", "i4"),
}


def dtype_named(text: str) -> str | None:
    """Our name for `torch.bfloat16`, `BF16` and the like."""
    name = text.lower().removeprefix("torch.").removeprefix("dtypes.")
    for bits in (4, 8):
        if name.startswith((f"float{bits}", f"fp{bits}", f"mxfp{bits}")):
            return f"fp{bits}"
    return next((dtype for dtype, names in _DTYPE_SPELLINGS.items() if name in names), None)


@dataclass(frozen=True)
class GemmShape:
    m: int
    n: int
    k: int
    dtype: str = "bf16"
    bias: bool = False
    batch: int = 1
    variant: str = ""
    """What makes it more than a plain GEMM, such as AITER's `bpreshuffle`."""

    def target(self, source: str) -> Target:
        spec: Params = {"M": self.m, "N": self.n, "K": self.k, "dtype": self.dtype}
        spec["bias"] = self.bias
        name = f"{self.m}x{self.n}x{self.k} {self.dtype}{'+bias' if self.bias else ''}"
        if self.batch > 1:
            spec["B"], name = self.batch, f"{self.batch}x{name}"
        if self.variant:
            spec["variant"], name = self.variant, f"{name} {self.variant}"
        family = "batched_gemm" if self.batch > 1 else "gemm"
        return Target(family=family, spec=spec, name=name, source=storable(source))
