"""Carries the tiles and launch options of vLLM's Triton attention, which vLLM has in its code.

The choice is made as a kernel is launched, so a graph has it from its capture on.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import hooks, winners

MODULE = "vllm.v1.attention.ops.triton_unified_attention"
_DTYPES = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}
# A winner was checked and timed without any of these.
_FEATURES = (
    *("SLIDING_WINDOW", "KV_QUANT_MODE", "USE_ALIBI_SLOPES", "USE_QQ_BIAS", "USE_SOFTCAP"),
    *("USE_SINKS", "USE_MM_PREFIX", "USE_PER_SEQ_CAUSAL", "USE_R_SWA", "USE_FP8", "USE_TD"),
)
# The kernel that adds up a split context must divide it as the first kernel did.
_SHARED_WITH_THE_SUM = ("TILE_SIZE", "BLOCK_Q")

_Launch = Callable[..., Any]
_trials: list[Mapping[str, int]] = []
_for_the_sum: dict[str, int] = {}


@functools.cache
def install() -> None:
    hooks.when_imported(MODULE, _attach)


@contextlib.contextmanager
def trying(options: Mapping[str, int]) -> Iterator[None]:
    """Gives these options to the one launch in the block, which is how a candidate is timed."""
    install()
    _trials[:] = [options]
    try:
        yield
        if _trials:
            raise RuntimeError("vLLM did not launch its Triton kernel in a way that takes options")
    finally:
        _trials.clear()


class _Relaunched:
    """This stands for a Triton kernel, and passes each of its launches through a function."""

    def __init__(self, kernel: Any, launch: _Launch) -> None:
        self._kernel, self._launch = kernel, launch

    def __getitem__(self, grid: tuple[int, ...]) -> _Launch:
        return functools.partial(self._launch, self._kernel, grid)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    @property
    def fn(self) -> Any:
        """Returns the kernel, under the name that Triton's own wrappers give to theirs."""
        return self._kernel


def _attach(module: Any) -> None:
    attending, summing = module.kernel_unified_attention, module.reduce_segments
    module.kernel_unified_attention = _Relaunched(attending, _attend)
    module.reduce_segments = _Relaunched(summing, _add_up)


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


def _options_for(grid: tuple[int, ...], named: Mapping[str, Any]) -> Mapping[str, int] | None:
    queries, cache = named["query_ptr"], named["key_cache_ptr"]
    if cache.dtype != queries.dtype or any(named.get(name) for name in _FEATURES):
        return None
    if _trials:
        return _trials.pop()
    tokens, heads, head_size = queries.shape
    layer = heads, grid[1], head_size, _DTYPES.get(str(queries.dtype))
    is_decoding = tokens == named["num_seqs"]
    for entry in winners.entries("attention"):
        is_alike = (entry["H"], entry["HKV"], entry["K"], entry["dtype"]) == layer
        is_near = entry["fewest_tokens"] <= tokens <= entry["most_tokens"]
        if is_alike and is_near and entry["is_decoding"] == is_decoding:
            winners.note_a_use(entry)
            options: Mapping[str, int] = entry["params"]
            return options
    return None
