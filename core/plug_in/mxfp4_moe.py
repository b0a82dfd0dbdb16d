"""Carries the tiles of gpt-oss's MXFP4 experts, which `triton_kernels` computes in its code.

vLLM's function for these experts shows which layer is running, and with how many tokens. While it
runs, a winner's tiles replace those that `triton_kernels` picks for each of the two GEMMs.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from . import hooks, winners

KIND = "mxfp4_moe"
MODULE = "vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe"
# These go to Triton's compiler. Every other parameter is a field of the library's own flags.
_COMPILER_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack", "maxnreg")


@dataclasses.dataclass
class Call:
    """A call is one run of the experts. It holds their tiles, and notes what it meets."""

    tiles: Mapping[str, Any]
    layer: dict[str, Any] = dataclasses.field(default_factory=dict)
    replaced: list[Any] = dataclasses.field(default_factory=list)
    """These are the flags that the library had picked for each GEMM."""


_call: ContextVar[Call | None] = ContextVar("call", default=None)
_failed: set[str] = set()


@functools.cache
def install() -> None:
    hooks.when_imported(MODULE, _attach)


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
    hooks.around(module, "triton_kernel_fused_experts", _run_experts)


def _run_experts(original: Callable[..., Any], *ordered: Any, **named: Any) -> Any:
    if trial := _call.get():
        trial.layer = _layer_of(*ordered, **named)
        return original(*ordered, **named)
    entry = None
    with hooks.stepping_aside("MXFP4 experts"):
        entry = _entry_for(_layer_of(*ordered, **named), ordered[1].shape[0])
    if entry:
        # The experts leave their inputs alone, so they can be run again after a fault.
        with hooks.stepping_aside(entry["name"]):
            with trying(entry["tiles"]):
                result = original(*ordered, **named)
            winners.note_a_use(entry)
            return result
        _failed.add(repr(entry))
    return original(*ordered, **named)


def _layer_of(*ordered: Any, topk: int, quant_config: Any, **_: Any) -> dict[str, Any]:
    """Returns the layer's sizes as vLLM has padded them, and the layout that limits its tiles."""
    experts, k, both_n = ordered[2].shape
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
