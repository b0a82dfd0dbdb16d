"""The table of AITER's Triton GEMMs that a stack calls, each with its own family of JSON files.

A family says how the stacks call its kernel, and which tiles that kernel can take.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rocmtune.core.backends.aiter import installation
from rocmtune.core.backends.gemm_workload import Scales, StackGemm
from rocmtune.core.kernels.gemm.shape import TENSOR_SCALES
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    from torch import Tensor

_Call = Callable[[Any, StackGemm, Sequence["Tensor"]], "Tensor"]
_Layouts = Mapping[int, Callable[["Tensor"], "Tensor"]]
SHUFFLED_SCALE_ROWS = 32
"""fp4's scales are shuffled in groups of this many rows, and not at all if there are fewer."""
_SHUFFLED_WEIGHT_ROWS = 16


def _of_16_bits(function: Any, gemm: StackGemm, inputs: Sequence[Tensor]) -> Tensor:
    out: Tensor = function(*inputs[:2], bias=gemm.bias_in(inputs), dtype=gemm.output_dtype)
    return out


def _scaled_with_bias(function: Any, gemm: StackGemm, inputs: Sequence[Tensor]) -> Tensor:
    out: Tensor = function(*inputs[:4], bias=gemm.bias_in(inputs), dtype=gemm.output_dtype)
    return out


def _scaled(function: Any, gemm: StackGemm, inputs: Sequence[Tensor]) -> Tensor:
    return _plus_bias(function(*inputs[:4], dtype=gemm.output_dtype), gemm, inputs)


def _batched(function: Any, gemm: StackGemm, inputs: Sequence[Tensor]) -> Tensor:
    return _plus_bias(function(*inputs[:2], dtype=gemm.output_dtype), gemm, inputs)


def _quantising(function: Any, gemm: StackGemm, inputs: Sequence[Tensor]) -> Tensor:
    x, w, _, w_scale = inputs[:4]
    by_token = function(x, w, w_scale, dtype=gemm.output_dtype, transpose_bm=True)
    return _plus_bias(by_token.transpose(0, 1), gemm, inputs)


def _plus_bias(product: Tensor, gemm: StackGemm, inputs: Sequence[Tensor]) -> Tensor:
    return product.add_(inputs[-1]) if gemm.shape.bias else product


def _by_columns(scales: Tensor) -> Tensor:
    return scales.t().contiguous().t()


def _shuffled_weight(w: Tensor) -> Tensor:
    shuffled: Tensor = installation.module("ops.shuffle").shuffle_weight(w)
    return shuffled.view(len(w) // _SHUFFLED_WEIGHT_ROWS, -1)


def _shuffled_scales(scales: Tensor) -> Tensor:
    padded: Tensor = installation.module("ops.shuffle").shuffle_scale(scales)
    return padded.view(len(padded) // SHUFFLED_SCALE_ROWS, -1)


def _scale_vectors(gemm: StackGemm) -> _Layouts:
    """Returns a scale for each row, which is how a stack passes even a single one."""
    return {
        2: lambda scales: scales.flatten().expand(gemm.shape.m).contiguous(),
        3: lambda scales: scales.flatten().expand(gemm.shape.n).contiguous(),
    }


def _shuffled_blocks(gemm: StackGemm) -> _Layouts:
    return {1: _shuffled_weight, 2: lambda scales: scales.t().contiguous().view(scales.shape)}


def _plain_fp4(gemm: StackGemm) -> _Layouts:
    """Returns the scales by columns where the stack has them so, as that changes the speed."""
    return dict.fromkeys({"vllm": (2, 3), "sglang": (2,)}.get(gemm.stack, ()), _by_columns)


def _shuffled_fp4(gemm: StackGemm) -> _Layouts:
    places = (2, 3) if gemm.shape.m >= SHUFFLED_SCALE_ROWS else (3,)
    return {1: _shuffled_weight, **dict.fromkeys(places, _shuffled_scales)}


def _tokens_first(gemm: StackGemm) -> _Layouts:
    """Returns the activations as attention leaves them, with each token's heads side by side."""
    return {0: lambda x: x.transpose(0, 1).contiguous().transpose(0, 1)}


@dataclass(frozen=True)
class TileFamily:
    """A family is one of AITER's Triton GEMMs, under the name of the files that hold its tiles."""

    name: str
    module: str
    function: str
    scales: tuple[Scales, ...]
    """It takes GEMMs with any of these scales."""
    call: _Call
    layouts: Callable[[StackGemm], _Layouts] = lambda gemm: {}
    block_k: tuple[int, ...] = (64, 128, 256, 512)
    """This is empty if the kernel sets BLOCK_SIZE_K itself."""
    lacks: tuple[str, ...] = ()
    """Its kernel takes none of these parameters."""
    splits_k: bool = True
    splits_unevenly: bool = False
    """If true, its kernel masks the end of K. The others would read past it."""
    has_shuffled_scales: bool = False
    quantises_inside: bool = False
    """If true, it is given 16-bit activations."""
    bounds: tuple[int, ...] | None = None
    """These are the bounds of its buckets of M, if they are not AITER's usual ones."""
    has_files_by_batch: bool = False

    @property
    def module_name(self) -> str:
        return f"ops.triton.gemm.{self.module}"

    @property
    def is_batched(self) -> bool:
        return self.module.startswith("batched.")

    def suits(self, gemm: StackGemm) -> bool:
        is_alike = gemm.scales in self.scales and (gemm.shape.batch > 1) == self.is_batched
        return is_alike and gemm.layout is None

    def route_spec(self, gemm: StackGemm) -> Params:
        """Returns what a route to this family adds to the GEMM's spec."""
        spec: Params = {"tiles": self.name}
        if self.quantises_inside:
            spec["has_16_bit_activations"] = True
        if self.quantises_inside and gemm.scales == "row":
            spec["variant"] = " and ".join(filter(None, [gemm.shape.variant, TENSOR_SCALES]))
        return spec


A16W16 = TileFamily(
    "GEMM-A16W16",
    "basic.gemm_a16w16",
    "gemm_a16w16",
    ("none",),
    _of_16_bits,
    block_k=(32, 64, 128, 256),
    splits_unevenly=True,
)
A8W8 = TileFamily(
    "GEMM-A8W8",
    "basic.gemm_a8w8",
    "gemm_a8w8",
    ("tensor", "row"),
    _scaled_with_bias,
    layouts=_scale_vectors,
)
PER_TOKEN = TileFamily(
    "GEMM-A8W8_PER_TOKEN_SCALE",
    "basic.gemm_a8w8_per_token_scale",
    "gemm_a8w8_per_token_scale",
    ("row",),
    _scaled,
)
BLOCK_SCALE = TileFamily(
    "GEMM-A8W8_BLOCKSCALE",
    "basic.gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale",
    ("block",),
    _scaled,
    block_k=(128,),
)
SHUFFLED_BLOCK_SCALE = TileFamily(
    "GEMM-A8W8_BLOCKSCALE_PRESHUFFLED",
    "basic.gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_preshuffle",
    ("block",),
    _scaled,
    _shuffled_blocks,
    block_k=(128,),
)
FP4 = TileFamily(
    "GEMM-AFP4WFP4",
    "basic.gemm_afp4wfp4",
    "gemm_afp4wfp4",
    ("mx",),
    _scaled,
    _plain_fp4,
    block_k=(128, 256, 512, 1024),
)
SHUFFLED_FP4 = TileFamily(
    "GEMM-AFP4WFP4_PRESHUFFLED",
    "basic.gemm_afp4wfp4",
    "gemm_afp4wfp4_preshuffle",
    ("mx",),
    _scaled,
    _shuffled_fp4,
    block_k=(256, 512, 1024),
    has_shuffled_scales=True,
    bounds=(4, 8, 16, 31, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192),
)
BATCHED_A16W16 = TileFamily(
    "BATCHED_GEMM-A16W16",
    "batched.batched_gemm_bf16",
    "batched_gemm_bf16",
    ("none",),
    _batched,
    _tokens_first,
    block_k=(32, 64, 128, 256),
    has_files_by_batch=True,
)
_PREQUANT = "a_per_token_group_prequant_w_per_batched_tensor_quant"
BATCHED_FP8 = TileFamily(
    f"BATCHED_GEMM-A8W8-{_PREQUANT.upper()}",
    f"batched.batched_gemm_a8w8_{_PREQUANT}",
    f"batched_gemm_a8w8_{_PREQUANT}",
    ("tensor", "row"),
    _quantising,
    _tokens_first,
    block_k=(),
    lacks=("NUM_KSPLIT",),
    quantises_inside=True,
)
BATCHED_FP4 = TileFamily(
    "BATCHED_GEMM-A16WFP4",
    "batched.batched_gemm_a16wfp4",
    "batched_gemm_a16wfp4",
    ("mx",),
    _quantising,
    _tokens_first,
    block_k=(128, 256, 512),
    # The kernel that adds up its splits swaps the two layouts of the result that stacks ask for.
    splits_k=False,
    quantises_inside=True,
)
FAMILIES = {
    family.name: family
    for family in (
        *(A16W16, A8W8, PER_TOKEN, BLOCK_SCALE, SHUFFLED_BLOCK_SCALE, FP4, SHUFFLED_FP4),
        *(BATCHED_A16W16, BATCHED_FP8, BATCHED_FP4),
    )
}
OF_TABLES = {"bf16": A16W16, "a8w8_blockscale_bpreshuffle": SHUFFLED_BLOCK_SCALE}
"""A `triton` row of one of these tables runs that family."""
ROW_CELLS = {
    "bf16": {"solidx": 0, "splitK": 0, "kernelName": "auto"},
    "a8w8_blockscale_bpreshuffle": {"kernelId": 0, "splitK": 0, "kernelName": "triton"},
}


def family_of(gemm: StackGemm) -> TileFamily | None:
    """Returns the family that the GEMM is routed to, or that a row of its table could select."""
    if gemm.tiles:
        return FAMILIES.get(gemm.tiles)
    is_plain = not gemm.is_preshuffled and gemm.shape.dtype == gemm.result_dtype == "bf16"
    return OF_TABLES.get(gemm.table) if gemm.table != "bf16" or is_plain else None


def named_in(source: str) -> TileFamily | None:
    """Returns the family with whose name a list's name ends, before its suffix."""
    found = [each for each in FAMILIES.values() if f"{each.name}.CSV" in source.upper()]
    return max(found, key=lambda each: len(each.name), default=None)
