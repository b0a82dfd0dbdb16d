"""Carries the tiles of gpt-oss's MXFP4 experts, on the kernel of `triton_kernels` or on AITER's.

vLLM's function for these experts shows which layer is running, and with how many tokens. While it
runs, a winner's tiles replace those that the kernel's library picks for each of the two GEMMs.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from . import hooks, winners

KIND = "mxfp4_moe"
_EXPERTS = "vllm.model_executor.layers.fused_moe.experts"
MODULE = f"{_EXPERTS}.gpt_oss_triton_kernels_moe"
A8W4, A16W4 = "moe_gemm_a8w4", "moe_gemm_a16w4"
AITER_CALLERS = {
    A8W4: (f"{_EXPERTS}.aiter_mxfp4_w4a8_moe", "aiter_triton_kernel_w4a8_moe_forward"),
    A16W4: (f"{_EXPERTS}.aiter_mxfp4_w4a16_moe", "aiter_triton_kernel_w4a16_moe_forward"),
}
"""By AITER's kernel, these are vLLM's module and function that run a whole layer on it."""
AITER_MODULES = {
    A8W4: "aiter.ops.triton.moe.moe_op_gemm_a8w4",
    A16W4: "aiter.ops.triton.moe.moe_op_gemm_a16w4",
}
AITER_LOOKUP = "get_kernel_config_triton"
GEMMS = ("w1_", "w2_")
"""On AITER's kernels, a parameter with one of these prefixes is for that GEMM alone."""
# These go to Triton's compiler. Every other parameter is a field of the library's own flags.
_COMPILER_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack", "maxnreg")


@dataclasses.dataclass
class Call:
    """A call is one run of the experts. It holds their tiles, and notes what it meets."""

    tiles: Mapping[str, Any]
    layer: dict[str, Any] = dataclasses.field(default_factory=dict)
    replaced: list[Any] = dataclasses.field(default_factory=list)
    """These are the flags that the library had picked for each GEMM."""


_Step = tuple[dict[str, Any], int]
"""A step is a layer, as an entry describes it, and a count of tokens."""

_call: ContextVar[Call | None] = ContextVar("call", default=None)
_failed: set[str] = set()


@functools.cache
def install() -> None:
    hooks.when_imported(MODULE, _attach)
    for kernel, (caller, _) in AITER_CALLERS.items():
        hooks.when_imported(caller, functools.partial(_attach_to_a_caller, kernel))
        hooks.when_imported(AITER_MODULES[kernel], _attach_to_aiter)


def tiles_of_gemm(tiles: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Returns the parameters that one of the `GEMMS` gets, without their prefix."""
    own = {name.removeprefix(prefix): value for name, value in tiles.items()}
    return {name: value for name, value in own.items() if not name.startswith(GEMMS)}


@contextlib.contextmanager
def trying(tiles: Mapping[str, Any]) -> Iterator[Call]:
    """Gives these tiles to the experts in the block, which is how a candidate is timed."""
    install()
    token = _call.set(call := Call(tiles))
    try:
        yield call
    finally:
        _call.reset(token)
    if not call.replaced:
        raise RuntimeError("vLLM did not run the experts in a way that takes tiles")


def _attach(module: Any) -> None:
    # Later releases of the library have dropped the suffix from the function's name.
    multiply = getattr(module, "matmul_ogs", None) or module.matmul
    library = multiply.__globals__
    library["make_opt_flags"] = functools.partial(_flags, library["make_opt_flags"])
    hooks.around(module, "triton_kernel_fused_experts", functools.partial(_run_experts, _step))


def _attach_to_a_caller(kernel: str, module: Any) -> None:
    run = functools.partial(_run_experts, functools.partial(_aiters_step, kernel))
    hooks.around(module, AITER_CALLERS[kernel][1], run)


def _attach_to_aiter(module: Any) -> None:
    hooks.around(module, AITER_LOOKUP, _aiters_tiles)


def _run_experts(
    step_of: Callable[..., _Step], original: Callable[..., Any], *ordered: Any, **named: Any
) -> Any:
    if trial := _call.get():
        trial.layer, _ = step_of(*ordered, **named)
        return original(*ordered, **named)
    entry = None
    with hooks.stepping_aside("MXFP4 experts"):
        entry = _entry_for(*step_of(*ordered, **named))
    if entry:
        # The experts leave their inputs alone, so they can be run again after a fault.
        with hooks.stepping_aside(entry["name"]):
            with trying(entry["tiles"]):
                result = original(*ordered, **named)
            winners.note_a_use(entry)
            return result
        _failed.add(repr(entry))
    return original(*ordered, **named)


def _step(_: Any, hidden_states: Any, w1: Any, *__: Any, **named: Any) -> _Step:
    return _layer_of(w1, **named), hidden_states.shape[0]


def _aiters_step(kernel: str, hidden_states: Any, w1: Any, *_: Any, **named: Any) -> _Step:
    layer = _layer_of(w1, **named) | {"kernel": kernel}
    if named.get("expert_map") is not None:
        # A rank's share of a larger model's experts can have the sizes of a measured layer.
        layer["is_expert_parallel"] = True
    return layer, hidden_states.shape[0]


def _layer_of(w1: Any, topk: int, quant_config: Any, **_: Any) -> dict[str, Any]:
    """Returns the layer's sizes as vLLM has padded them, and the layout that limits its tiles."""
    experts, k, both_n = w1.shape
    precision = quant_config.w1_precision
    scales = getattr(precision, "weight_scale", None) or precision.b_mx_scale
    layout = type(scales.storage.layout).__name__
    return {"E": experts, "topk": topk, "N": both_n // 2, "K": k, "layout": layout}


def _entry_for(layer: Mapping[str, Any], tokens: int) -> winners.Entry | None:
    for entry in winners.entries(KIND):
        if entry["layer"] == layer and entry["fewest_tokens"] <= tokens <= entry["most_tokens"]:
            return None if _failed and repr(entry) in _failed else entry
    return None


def _flags(original: Callable[..., Any], *ordered: Any, **named: Any) -> Any:
    flags = original(*ordered, **named)
    if (call := _call.get()) is None:
        return flags
    call.replaced.append(flags)
    fields = dict(call.tiles)
    options = {name: fields.pop(name) for name in _COMPILER_OPTIONS if name in fields}
    # A parameter cannot be None, which is how Triton is told to use no limit or modifier.
    if options.get("maxnreg") == 0:
        options["maxnreg"] = None
    if fields.get("w_cache_modifier") == "":
        fields["w_cache_modifier"] = None
    options = flags.target_kernel_kwargs | options
    return dataclasses.replace(flags, **fields, target_kernel_kwargs=options)


def _aiters_tiles(original: Callable[..., Any], *ordered: Any, **named: Any) -> Any:
    usual = original(*ordered, **named)
    if (call := _call.get()) is None:
        return usual
    tiles = usual | tiles_of_gemm(call.tiles, GEMMS[len(call.replaced)])
    call.replaced.append(usual)
    # With another height than the routing has built its tables for, the result would be wrong.
    if tiles["block_m"] != usual["block_m"]:
        raise RuntimeError(f"AITER's routing has made tiles of {usual['block_m']} rows")
    return tiles | {"w_cache_modifier": tiles["w_cache_modifier"] or None}
