"""This module describes a GEMM as the readers find it: its sizes, dtype, scales and layout."""

import re
from dataclasses import dataclass

from rocmtune.core.session.records import Cost, Params, Target
from rocmtune.core.session.store import storable

LARGEST_DIMENSION = 2**31 - 1
BLOCK_SCALES = "block scales"
# As AITER's bf16 table names them.
TENSOR_SCALES = "scaleAB"
PRESHUFFLED = "bpreshuffle"
FP8_ACTIVATIONS = "fp8 activations"
"""This variant of MXFP4 weights is given fp8 tokens, which share one fixed scale."""
ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1, "fp4": 0.5, "int4": 0.5}

_LAYOUT = re.compile(r"layout ([nt]{2}) (\d+) (\d+) (\d+)")
_STEPS_BY_LARGEST_M = ((256, 16), (1024, 32), (4096, 64))
_DTYPE_SPELLINGS = {
    "bf16": ("bfloat16", "bf16", "b16"),
    "fp16": ("float16", "fp16", "f16", "half"),
    "fp32": ("float32", "fp32", "f32", "float"),
    "int8": ("int8", "i8"),
    "int4": ("int4", "i4"),
}


def dtype_named(text: str) -> str | None:
    """Returns our name for `torch.bfloat16`, `BF16` and the like, or None for an unknown type."""
    name = text.lower().removeprefix("torch.").removeprefix("dtypes.")
    for bits in (4, 8):
        if name.startswith((f"float{bits}", f"fp{bits}", f"mxfp{bits}")):
            return f"fp{bits}"
    return next((dtype for dtype, names in _DTYPE_SPELLINGS.items() if name in names), None)


@dataclass(frozen=True)
class GemmShape:
    """A shape is a GEMM of any type and variant, whether or not a provider can run it."""

    m: int
    n: int
    k: int
    dtype: str = "bf16"
    bias: bool = False
    batch: int = 1
    variant: str = ""
    """This names what makes it more than a plain GEMM, such as AITER's `bpreshuffle`."""

    @classmethod
    def of(cls, spec: Params) -> "GemmShape":
        m, n, k, batch = (int(spec.get(name, 1)) for name in "MNKB")
        return cls(
            m, n, k, str(spec["dtype"]), bool(spec["bias"]), batch, str(spec.get("variant", ""))
        )

    @property
    def name(self) -> str:
        batch = f"{self.batch}x" if self.batch > 1 else ""
        bias = "+bias" if self.bias else ""
        return f"{batch}{self.m}x{self.n}x{self.k} {self.dtype}{bias} {self.variant}".strip()

    @property
    def cost(self) -> Cost | None:
        if self.dtype not in ELEMENT_BYTES:
            return None
        m, n, k, size = self.m, self.n, self.k, ELEMENT_BYTES[self.dtype]
        # Narrower types give a 16-bit result.
        traffic = (m + n) * k * size + (m + self.bias) * n * max(size, 2)
        return Cost(self.batch * m * n * (2.0 * k + self.bias), self.batch * traffic, self.dtype)

    @property
    def family(self) -> str:
        return "batched_gemm" if self.batch > 1 else "gemm"

    @property
    def spec(self) -> Params:
        spec: Params = {"M": self.m, "N": self.n, "K": self.k, "dtype": self.dtype}
        spec["bias"] = self.bias
        if self.batch > 1:
            spec["B"] = self.batch
        if self.variant:
            spec["variant"] = self.variant
        return spec

    def target(self, source: str) -> Target:
        """Returns the target that the GEMM's family makes of it, without importing a provider."""
        return Target(
            family=self.family,
            spec=self.spec,
            name=self.name,
            source=storable(source),
            cost=self.cost,
        )


def experts_touched(experts: int, top_k: int, tokens: int) -> float:
    """Returns how many experts' weights a batch reads, if each token picks its own at random."""
    return experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)


@dataclass(frozen=True)
class BlasLayout:
    """A layout gives the transposes and the leading dimensions of w, x and the result.

    They are stated as BLAS has them, by columns.
    """

    transposes: str
    leading: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"layout {self.transposes} {' '.join(map(str, self.leading))}"


def layout_named(text: str) -> BlasLayout | None:
    """Returns the layout that has this `name`, or None for any other text."""
    found = _LAYOUT.fullmatch(text)
    return BlasLayout(found[1], tuple(map(int, found.groups()[1:]))) if found else None


def aiter_paddings(m: int, n: int) -> list[tuple[int, str]]:
    """Returns the values of M that AITER looks up after the exact one, each with its reason."""
    step = next((step for most, step in _STEPS_BY_LARGEST_M if m <= most), 128)
    rounded = -(-m // step) * step, f"rounded up to a multiple of {step}"
    if m > 8192 and n > 4096:
        return [rounded, (8192, "the largest M for so wide an N")]
    return [rounded, (1 << (m - 1).bit_length(), "the next power of two")]
