"""Gives vLLM's Triton attention the options that `attention` has for a step."""

from collections.abc import Mapping
from typing import Any

from . import attention, hooks

MODULE = "vllm.v1.attention.ops.triton_unified_attention"
# A winner was checked and timed without any of these.
_FEATURES = (
    *("SLIDING_WINDOW", "KV_QUANT_MODE", "USE_ALIBI_SLOPES", "USE_QQ_BIAS", "USE_SOFTCAP"),
    *("USE_SINKS", "USE_MM_PREFIX", "USE_PER_SEQ_CAUSAL", "USE_R_SWA", "USE_FP8", "USE_TD"),
)
# The kernel that adds up a split context must divide it as the first kernel did.
_SHARED_WITH_THE_SUM = ("TILE_SIZE", "BLOCK_Q")

_for_the_sum: dict[str, int] = {}


def install() -> None:
    hooks.when_imported(MODULE, _attach)


def _attach(module: Any) -> None:
    attending, summing = module.kernel_unified_attention, module.reduce_segments
    module.kernel_unified_attention = hooks.Relaunched(attending, _attend)
    module.reduce_segments = hooks.Relaunched(summing, _add_up)


def _attend(kernel: Any, grid: tuple[int, ...], *ordered: Any, **named: Any) -> Any:
    _for_the_sum.clear()
    if not ordered and (options := _options_for(grid, named)):
        queries = options["BLOCK_M"] // named["num_queries_per_kv"]
        named |= {**options, "BLOCK_Q": queries}
        named.pop("maxnreg", None)  # vLLM chose it for its own tiles.
        grid = (named["query_ptr"].shape[0] // queries + named["num_seqs"], *grid[1:])
        _for_the_sum.update({name: named[name] for name in _SHARED_WITH_THE_SUM})
    return kernel[grid](*ordered, **named)


def _add_up(kernel: Any, grid: tuple[int, ...], *ordered: Any, **named: Any) -> Any:
    return kernel[grid](*ordered, **named | _for_the_sum)


def _options_for(grid: tuple[int, ...], named: Mapping[str, Any]) -> attention.Options:
    queries, cache = named["query_ptr"], named["key_cache_ptr"]
    if cache.dtype != queries.dtype or any(named.get(name) for name in _FEATURES):
        return {}
    return attention.options_for(queries, grid[1], is_decoding=len(queries) == named["num_seqs"])
