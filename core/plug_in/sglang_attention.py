"""Gives SGLang's Triton attention the options that `attention` has for a step.

On AMD, SGLang decodes large batches with its Lean kernel. That keeps its own options, since its
programs wait for each other, and its worth shows only on requests of unequal lengths.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import attention, hooks

DECODING_MODULE = "sglang.kernels.ops.attention.decode_attention"
PREFILL_MODULE = "sglang.kernels.ops.attention.extend_attention"
# A winner was checked and timed with none of these given, and with none of the next ones positive.
_ADDED_INPUTS = ("custom_mask", "sinks", "score_mod", "lse_extend", "block_boundaries")
_SWITCHES = ("logit_cap", "xai_temperature_len", "sliding_window_size", "has_mla")

_of_the_call: dict[str, int] = {}
"""This holds the options of the launcher that is running."""


def install() -> None:
    hooks.when_imported(DECODING_MODULE, _attach_to_decoding)
    hooks.when_imported(PREFILL_MODULE, _attach_to_prefill)


def _attach_to_decoding(module: Any) -> None:
    kernels = module._fwd_kernel_stage1, module._fwd_grouped_kernel_stage1
    _watch(module, "_decode_att_m_fwd", is_decoding=True)
    _watch(module, "_decode_grouped_att_m_fwd", is_decoding=True)
    module._fwd_kernel_stage1 = hooks.Relaunched(kernels[0], _launch)
    module._fwd_grouped_kernel_stage1 = hooks.Relaunched(kernels[1], _launch)


def _attach_to_prefill(module: Any) -> None:
    relaunched = hooks.Relaunched(module._fwd_kernel, _launch)
    # The launcher computes its grid from these sizes, so they cannot wait for the launch.
    hooks.around(module, "_get_block_sizes_for_extend_attention", _block_sizes)
    _watch(module, "extend_attention_fwd", is_decoding=False)
    module._fwd_kernel = relaunched


def _watch(module: Any, launcher: str, *, is_decoding: bool) -> None:
    names = list(inspect.signature(getattr(module, launcher)).parameters)
    hooks.around(module, launcher, functools.partial(_with_options, names, is_decoding))


def _with_options(
    names: Sequence[str],
    is_decoding: bool,
    launcher: Callable[..., Any],
    /,
    *ordered: Any,
    **named: Any,
) -> Any:
    given = dict(zip(names, ordered, strict=False)) | named
    queries, keys, values = given[names[0]], given["k_buffer"], given["v_buffer"]
    if _is_plain(given) and queries.dtype == keys.dtype and keys.shape == values.shape:
        _of_the_call.update(attention.options_for(queries, keys.shape[-2], is_decoding=is_decoding))
    try:
        return launcher(*ordered, **named)
    finally:
        _of_the_call.clear()


def _is_plain(given: Mapping[str, Any]) -> bool:
    return (
        given.get("is_causal", True)
        and given["k_buffer"] is not None
        and all(given.get(name) is None for name in _ADDED_INPUTS)
        and not any((given.get(name) or 0) > 0 for name in _SWITCHES)
    )


def _block_sizes(usual: Callable[..., tuple[int, ...]], *ordered: Any, **named: Any) -> Any:
    *of_a_head, rows, keys, warps = usual(*ordered, **named)
    return *of_a_head, _of_the_call.get("BLOCK_M", rows), _of_the_call.get("BLOCK_N", keys), warps


def _launch(kernel: Any, grid: tuple[int, ...], *ordered: Any, **named: Any) -> Any:
    return kernel[grid](*ordered, **named | _of_the_call)
