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
from rocmtune.core.backends.aiter import triton_gemm
from rocmtune.core.backends.aiter.backend import AiterGemmBackend, AiterTritonBackend
from rocmtune.core.backends.aiter.installation import FROM_THE_LOG
from rocmtune.core.backends.aiter.tables import kinds
from rocmtune.core.backends.backend import DiscoveryContext, NothingToLoadError
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.tunableop.backend import TunableOpBackend
from rocmtune.core.hardware import stacks
from rocmtune.core.kernels.gemm.shape import BlasLayout
from rocmtune.core.session import layer_moves
from rocmtune.core.session.records import Params

TUNABLEOP = TunableOpBackend.name
AITER_TRITON = AiterTritonBackend.name
_OWN_KERNELS = {
    "vllm": stack_layers.VllmOwnBackend.name,
    "sglang": stack_layers.SglangOwnBackend.name,
}

_VLLM_FP4_TRITON_UP_TO_M = 64
_ATOM_N_TILE = 128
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
        if stack == "atom" and named == "a8w8_blockscale":
            _refuse_if_atom_uses_triton(gemm)
        return Route(named)
    # What TunableOp recorded has the very layout that the server passed.
    if TUNABLEOP in source.lower() and gemm.scales in ("tensor", "row"):
        return Route(TUNABLEOP)
    if stack_layers.can_build(stack, gemm, context.environment, has_aiter):
        return _watched_route(context, gemm, has_aiter, is_named=named is not None)
    if has_aiter and gemm.shape.batch == 1 and gemm.layout is None:
        return _written_route(stack, gemm, named)
    if gemm.scales in ("none", "tensor") or (gemm.shape.dtype, gemm.scales) == ("fp8", "row"):
        return Route(TUNABLEOP)
    raise NothingToLoadError(f"without AITER, {stack} has no table that rocmtune can tune for it")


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
    if reached.tiles == triton_gemm.CONFIG_NAME and shape.dtype == "bf16":
        return Route(AITER_TRITON, spec | {"table": "bf16"})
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


def _written_route(stack: str, gemm: StackGemm, named: str | None) -> Route:
    """Returns the route of a linear layer that cannot be built here, with AITER on."""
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
    raise NothingToLoadError(f"{stack} has several kernels for such a GEMM; {FROM_THE_LOG}")


def _vllms_fp4_route(gemm: StackGemm) -> Route:
    """Returns the route that vLLM's predicates give.

    Its layer cannot be watched, as it quantises inside one operator with the GEMM.
    """
    ops = importlib.import_module("vllm._aiter_ops").rocm_aiter_ops
    n, k_bytes = gemm.shape.n, gemm.shape.k // 2
    has_tiles = ops.is_triton_gemm_afp4wfp4_presh_ws_tuned(n, k_bytes)
    if is_tuned := getattr(ops, "is_asm_fp4_gemm_tuned", None):
        reads_the_table = has_tiles and is_tuned(n, k_bytes)
    else:
        reads_the_table = getattr(ops, "is_asm_fp4_gemm_dynamic_quant_enabled")()  # noqa: B009
    if not reads_the_table or (has_tiles and gemm.shape.m <= _VLLM_FP4_TRITON_UP_TO_M):
        raise NothingToLoadError("vLLM gives this fp4 GEMM to a Triton kernel that reads no CSV")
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
    _refuse_if_atom_uses_triton(gemm)
    if gemm.scales != "row":
        return Route({"tensor": "bf16", "block": "a8w8_blockscale", "mx": "a4w4"}[gemm.scales])
    # ATOM pads such a layer's outputs. A list from a log has the padded size already.
    padding = -gemm.shape.n % _ATOM_N_TILE if stacks.is_installed("atom") and not named else 0
    return Route("a8w8_bpreshuffle", {"N": gemm.shape.n + padding} if padding else {})


def _refuse_if_atom_uses_triton(gemm: StackGemm) -> None:
    variables = ["ATOM_USE_TRITON_GEMM"]
    if gemm.scales == "mx":
        variables.append("ATOM_USE_FP4_NON_SHUFFLE_TRITON_GEMM")
    if variable := next((name for name in variables if os.environ.get(name) == "1"), None):
        raise NothingToLoadError(f"with {variable}=1, ATOM runs a Triton kernel that reads no CSV")
