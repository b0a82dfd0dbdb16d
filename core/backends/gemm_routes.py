"""The routes, which say which backend and which table a stack uses for a GEMM.

Wherever the stack's own layer can be built, a call of it is watched. The other routes are written
here by hand, and reliances.toml says which versions they hold for. Where a stack's choice turns
on more than the shape, only its log can tell, and a list harvested from it has the table's name.
"""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass, field

from rocmtune.core.backends import stack_layers
from rocmtune.core.backends.aiter import tile_families
from rocmtune.core.backends.aiter.backend import AiterGemmBackend, AiterTritonBackend
from rocmtune.core.backends.aiter.installation import FROM_THE_LOG
from rocmtune.core.backends.aiter.tables import kinds
from rocmtune.core.backends.aiter.tile_families import TileFamily
from rocmtune.core.backends.backend import DiscoveryContext, NothingToLoadError
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.tunableop.backend import TunableOpBackend
from rocmtune.core.hardware import stacks
from rocmtune.core.kernels.gemm.shape import BlasLayout
from rocmtune.core.session import layer_moves
from rocmtune.core.session.records import Environment, Params

TUNABLEOP = TunableOpBackend.name
AITER_TRITON = AiterTritonBackend.name
_OWN_KERNELS = {
    "vllm": stack_layers.VllmOwnBackend.name,
    "sglang": stack_layers.SglangOwnBackend.name,
}

_VLLM_FP4_TRITON_UP_TO_M = 64
_VLLM_FP4_SHUFFLE_N, _VLLM_FP4_SHUFFLE_K = 32, 256
_SGLANG_MLA_OWN_TILES_UP_TO_M = 256
_ATOM_N_TILE = 128
_ATOM_GROUPED_OUTPUT_UP_TO_M = 32
# The tables that a stack's usual layer can read, by its scales. A list that is named after one of
# these still gets that layer's route. Any other name is evidence of another caller, and is trusted.
_TABLES_OF_THE_LAYER = {
    ("vllm", "row"): ("a8w8_bpreshuffle", "a8w8"),
    ("vllm", "block"): ("a8w8_blockscale",),
    ("vllm", "mx"): ("a4w4",),
    ("sglang", "row"): ("a8w8_bpreshuffle",),
    ("atom", "row"): ("a8w8_bpreshuffle",),
    ("atom", "mx"): ("a4w4",),
}


@dataclass(frozen=True)
class Route:
    """A route says where a stack sends a GEMM."""

    name: str
    """This names one of AITER's kinds of table, or a backend that has no such table."""
    spec: Params = field(default_factory=dict)
    """This says how the GEMM that the stack really runs differs from the target's."""

    @property
    def table(self) -> str | None:
        return self.name if self.name in kinds.TABLE_KINDS else None

    @property
    def backend(self) -> str:
        return AiterGemmBackend.name if self.table else self.name


def route_of(context: DiscoveryContext, gemm: StackGemm) -> Route:
    """Returns the GEMM's route. Raises NothingToLoadError if there is nothing to tune on it."""
    stack, source = context.environment.stack, context.target.source
    has_aiter = stack_layers.uses_aiter(stack)
    kind = kinds.named_in(source)
    named = kind.name if has_aiter and kind and _fits(kind, gemm) else None
    usual_tables = _TABLES_OF_THE_LAYER.get((stack, gemm.scales), ())
    if named and (named not in usual_tables or gemm.shape.dtype == "int8"):
        is_bypassed = stack == "atom" and named == "a8w8_blockscale"
        return (is_bypassed and _atoms_triton_route(gemm)) or Route(named)
    if has_aiter and (family := tile_families.named_in(source)):
        if not family.suits(gemm):
            raise NothingToLoadError(f"AITER's {family.name} does not run such a GEMM")
        return _tiled(family, gemm)
    # What TunableOp recorded has the very layout that the server passed.
    if TUNABLEOP in source.lower() and gemm.scales in ("tensor", "row"):
        return Route(TUNABLEOP)
    if stack_layers.can_build(stack, gemm, context.environment, has_aiter):
        return _watched_route(context, gemm, has_aiter, is_named=named is not None)
    if has_aiter and gemm.shape.batch == 1 and gemm.layout is None:
        return _written_route(context.environment, gemm, named)
    if has_aiter and (family := _batched_family(context, gemm)) and family.suits(gemm):
        return _tiled(family, gemm)
    has_torchs_scales = gemm.scales == "tensor" or (gemm.shape.dtype, gemm.scales) == ("fp8", "row")
    # torch's product with scales takes no batch.
    if gemm.scales == "none" or (has_torchs_scales and gemm.shape.batch == 1):
        return Route(TUNABLEOP)
    raise NothingToLoadError(f"without AITER, {stack} has no table that rocmtune can tune for it")


def _tiled(family: TileFamily, gemm: StackGemm) -> Route:
    return Route(AITER_TRITON, family.route_spec(gemm))


def _fits(kind: kinds.TableKind, gemm: StackGemm) -> bool:
    """Returns whether a list that is named after that table shows that the GEMM reads it.

    A list of 16-bit shapes can be anybody's, and --dtype may have changed what a list said.
    """
    if "B" in kind.shape:
        return gemm.scales == ("none" if kind.name == "bf16_batched" else "row")
    if "q_dtype_w" in kind.shape:
        return kind.name != "fmoe" and gemm.scales == "row"
    return gemm.scales == ("mx" if kind.name == "a4w4" else "block") and kind.name != "bf16"


def _watched_route(
    context: DiscoveryContext, gemm: StackGemm, has_aiter: bool, is_named: bool
) -> Route:
    """Builds the stack's layer, and returns the route that one call of it takes."""
    stack, shape, inputs = context.environment.stack, gemm.shape, context.inputs_of(gemm)
    layer = stack_layers.load(stack, gemm, inputs)
    reached = stack_layers.watch(layer.call, has_aiter)
    spec: Params = {layer_moves.WATCHED: True}
    if reached.table:
        if gemm.scales == "block" and layer.weight.stride(0) != shape.k:
            spec["weight_row_stride"] = layer.weight.stride(0)
        return Route(reached.table, spec)
    if is_named and (stack, gemm.scales) == ("vllm", "row") and _would_move(context, gemm):
        return Route("a8w8_bpreshuffle", spec | {layer_moves.MOVES: True})
    if reached.tiles in tile_families.FAMILIES:
        return Route(AITER_TRITON, spec | {"tiles": reached.tiles})
    call = reached.torch_call
    if call is None or call.result_dtype != gemm.output_dtype:
        return Route(_OWN_KERNELS[stack], spec)
    if call.weight_row_stride != shape.k:
        layout = BlasLayout("tn", (call.weight_row_stride, shape.k, shape.n))
        spec["variant"] = " and ".join(filter(None, [layout.name, shape.variant]))
    return Route(TUNABLEOP, spec)


def _would_move(context: DiscoveryContext, gemm: StackGemm) -> bool:
    """Returns whether vLLM would give the layer to AITER's preshuffled table, if that had a row."""
    with stack_layers.as_if_vllm_found_a_preshuffled_row():
        layer = stack_layers.load("vllm", gemm, context.inputs_of(gemm))
    try:
        return stack_layers.watch(layer.call, has_aiter=True).table == "a8w8_bpreshuffle"
    except RuntimeError:
        # AITER's default kernel refuses the shape, and a server would meet it at any M with no row.
        return False


def _written_route(environment: Environment, gemm: StackGemm, named: str | None) -> Route:
    """Returns the route of a linear layer that cannot be built here, with AITER on."""
    stack = environment.stack
    scales = "int8" if gemm.shape.dtype == "int8" else gemm.scales
    if stack == "atom":
        return _atoms_route(gemm, named)
    if scales == "none":
        return Route("bf16")  # It is preshuffled, or has a wider result, as only AITER's can.
    if scales == "tensor":
        return Route(TUNABLEOP)
    if (stack, scales) == ("vllm", "int8"):
        return Route("a8w8")
    if (stack, scales) == ("vllm", "mx"):
        return _vllms_fp4_route(gemm)
    if named:
        return Route(named)
    if stack == "sglang" and (family := _sglangs_family(environment, gemm)):
        return _tiled(family, gemm)
    raise NothingToLoadError(f"{stack} has several kernels for such a GEMM; {FROM_THE_LOG}")


def _sglangs_family(environment: Environment, gemm: StackGemm) -> TileFamily | None:
    """Returns the Triton GEMM that SGLang gives a block-scale or fp4 layer to, if it does."""
    variables = importlib.import_module("sglang.srt.environ").Envs
    if gemm.scales == "mx":
        return None if variables.SGLANG_ROCM_USE_AITER_FP4_ASM_GEMM.get() else tile_families.FP4
    if (gemm.shape.dtype, gemm.scales) != ("fp8", "block"):
        return None
    if environment.arch == "gfx942":
        is_triton = not variables.SGLANG_AITER_GFX942_BLOCKSCALE_USE_CK.get()
    else:
        fp8 = importlib.import_module("sglang.srt.layers.quantization.fp8_utils")
        is_triton = fp8.use_aiter_triton_gemm_w8a8_tuned_gfx950(gemm.shape.n, gemm.shape.k)
    return tile_families.BLOCK_SCALE if is_triton else None


def _batched_family(context: DiscoveryContext, gemm: StackGemm) -> TileFamily | None:
    """Returns the Triton GEMM that the stack has for a batch of that type, if it uses one.

    The stacks' only quantised batches are the projections that MLA absorbs into its attention.
    """
    stack, shape = context.environment.stack, gemm.shape
    family = {"fp8": tile_families.BATCHED_FP8, "fp4": tile_families.BATCHED_FP4}.get(shape.dtype)
    if stack == "vllm":
        ops = importlib.import_module("vllm._aiter_ops").rocm_aiter_ops
        if family:
            is_on = ops.is_fp8bmm_enabled() if shape.dtype == "fp8" else ops.is_fp4bmm_enabled()
            return family if is_on else None
        is_tuned = getattr(ops, "is_triton_bf16_bmm_tuned", None)
        is_on = (
            is_tuned and ops.is_mla_enabled() and is_tuned(shape.batch, shape.m, shape.n, shape.k)
        )
        return tile_families.BATCHED_A16W16 if is_on else None
    if (stack, shape.dtype) == ("sglang", "fp8") and shape.m <= _SGLANG_MLA_OWN_TILES_UP_TO_M:
        raise NothingToLoadError("SGLang passes tiles of its own to AITER's kernel at this M")
    is_grouped_output = stack == "atom" and context.target.source.endswith("wo_a")
    if is_grouped_output and shape.m <= _ATOM_GROUPED_OUTPUT_UP_TO_M:
        return tile_families.BATCHED_A16W16
    return family


def _vllms_fp4_route(gemm: StackGemm) -> Route:
    """Returns the route that vLLM's predicates give.

    Its layer cannot be watched, as it quantises inside one operator with the GEMM.
    """
    ops = importlib.import_module("vllm._aiter_ops").rocm_aiter_ops
    n, k_bytes = gemm.shape.n, gemm.shape.k // 2
    has_tiles = ops.is_triton_gemm_afp4wfp4_presh_ws_tuned(n, k_bytes)
    if is_tuned := getattr(ops, "is_asm_fp4_gemm_tuned", None):
        can_shuffle = n % _VLLM_FP4_SHUFFLE_N == gemm.shape.k % _VLLM_FP4_SHUFFLE_K == 0
        reads_the_table = can_shuffle and has_tiles and is_tuned(n, k_bytes)
    else:
        reads_the_table = getattr(ops, "is_asm_fp4_gemm_dynamic_quant_enabled")()  # noqa: B009
    if not reads_the_table:
        return _tiled(tile_families.FP4, gemm)
    if has_tiles and gemm.shape.m <= _VLLM_FP4_TRITON_UP_TO_M:
        return _tiled(tile_families.SHUFFLED_FP4, gemm)
    return Route("a4w4")


def _atoms_route(gemm: StackGemm, named: str | None) -> Route:
    """Returns ATOM's route. Its layer cannot be built without its engine's process groups."""
    if gemm.shape.dtype == "int8":
        return Route("a8w8")
    if gemm.scales == "none":
        return Route("bf16")
    if (
        gemm.scales == "block"
        and os.environ.get("ATOM_FP8_BLOCKSCALE_WEIGHT_PRESHUFFLE", "1") == "1"
    ):
        return Route("a8w8_blockscale_bpreshuffle")
    if route := _atoms_triton_route(gemm):
        return route
    if gemm.scales != "row":
        return Route({"tensor": "bf16", "block": "a8w8_blockscale", "mx": "a4w4"}[gemm.scales])
    # ATOM pads such a layer's outputs. A list from a log has the padded size already.
    padding = -gemm.shape.n % _ATOM_N_TILE if stacks.is_installed("atom") and not named else 0
    return Route("a8w8_bpreshuffle", {"N": gemm.shape.n + padding} if padding else {})


def _atoms_triton_route(gemm: StackGemm) -> Route | None:
    """Returns the route of a quantised layer if ATOM's variables take it away from the tables."""
    if gemm.scales == "mx" and os.environ.get("ATOM_USE_FP4_NON_SHUFFLE_TRITON_GEMM") == "1":
        return _tiled(tile_families.FP4, gemm)
    if os.environ.get("ATOM_USE_TRITON_GEMM") != "1":
        return None
    families = {"mx": tile_families.SHUFFLED_FP4, "block": tile_families.BLOCK_SCALE}
    return _tiled(families.get(gemm.scales, tile_families.A8W8), gemm)
