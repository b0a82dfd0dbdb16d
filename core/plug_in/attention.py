"""Carries the tiles and launch options of Triton attention, which the stacks have in their code.

The choice is made as a kernel is launched, so a graph has it from its capture on.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from . import winners

Options = Mapping[str, int]

_trials: list[Options] = []


@functools.cache
def install() -> None:
    for name in (".vllm_attention", ".sglang_attention"):
        importlib.import_module(name, __package__).install()


@contextlib.contextmanager
def trying(options: Options) -> Iterator[None]:
    """Gives these options to the one launch in the block, which is how a candidate is timed."""
    install()
    _trials[:] = [options]
    try:
        yield
        if _trials:
            raise RuntimeError("the Triton back end gives this step to a kernel that is not tuned")
    finally:
        _trials.clear()


def options_for(queries: Any, kv_heads: int, *, is_decoding: bool) -> Options:
    """Returns the options for a step whose queries are [tokens, heads, size], if there are any."""
    if _trials:
        return _trials.pop()
    tokens, heads, head_size = queries.shape
    layer = heads, kv_heads, head_size, winners.DTYPE_NAMES.get(str(queries.dtype)), is_decoding
    for entry in winners.entries("attention"):
        its_layer = entry["H"], entry["HKV"], entry["K"], entry["dtype"], entry["is_decoding"]
        if its_layer == layer and entry["fewest_tokens"] <= tokens <= entry["most_tokens"]:
            winners.note_a_use(entry)
            options: Options = entry["params"]
            return options
    return {}
