"""Works out the values that depend on the machine and the load, such as the sizes of graphs."""

import json
import math
from collections.abc import Callable, Sequence

from rocmtune.core.serving.argv import count_in
from rocmtune.core.serving.knobs.context import SpaceContext
from rocmtune.core.session.settings import Value

_USUAL_GRAPH_LIMIT = 512
"""vLLM and ATOM capture graphs up to this size by default."""
_LARGEST_GRAPH_TOKENS = 8192
"""A larger step keeps the GPU busy for so long that the host's time is hidden."""
_PROMPTS_IN_A_BUSY_STEP = 2.5
"""Requests that end in one step are replaced in one, so two prompts, or a long one, often meet."""


def _power_of_two(least: float) -> int:
    return 1 << (max(math.ceil(least), 1) - 1).bit_length()


def _parallel_sizes(context: SpaceContext, today: Value) -> list[int]:
    return [size for size in (1, 2, 4, 8) if size <= context.gpus]


def _sequence_limits(context: SpaceContext, today: Value) -> list[int]:
    """Returns a limit that holds the load, unless today's does. A larger one would never bind."""
    enough = _power_of_two(context.streams)
    is_a_guess = context.traffic.is_open_loop or context.traffic.finds_its_load
    limits = [enough, 2 * enough] if is_a_guess else [enough]
    needed = limits[-1] if is_a_guess else context.streams
    present = count_in(today) or 0
    return [limit for limit in limits if present < min(limit, needed)]


def _half_the_streams(context: SpaceContext, today: Value) -> list[int]:
    half = _power_of_two(context.streams) // 2
    return [half] if half > (count_in(today) or 0) else []


def _token_budgets(context: SpaceContext, today: Value) -> list[int]:
    """Returns sizes of a step, up to the first that would hold every stream's prompt at once."""
    if context.gpu == "none":
        sizes = [256, 1024, 4096]
    else:
        # MI325X and MI355X have room for larger steps.
        sizes = [2048, 4096, 8192, 16384, 32768, *([65536] if context.memory_gib > 200 else [])]
    burst = context.streams * context.input_tokens
    binding = [size for size in sizes if size < burst]
    holds_a_burst_today = (count_in(today) or 0) >= burst
    return binding if holds_a_burst_today else sizes[: len(binding) + 1]


def _busy_step_tokens(context: SpaceContext, prompt_tokens: int) -> int | None:
    """Returns the size of a step that decodes every stream and reads the prompts of a busy moment.

    The result is None where graphs of that size cannot help.
    """
    prompts_a_step = context.streams / context.output_tokens
    prompts = min(context.streams, max(_PROMPTS_IN_A_BUSY_STEP, 2 * prompts_a_step))
    tokens = min(context.streams + math.ceil(prompts * prompt_tokens), _LARGEST_GRAPH_TOKENS)
    return tokens if tokens > _USUAL_GRAPH_LIMIT and prompt_tokens < tokens else None


def _usual_step_tokens(context: SpaceContext) -> int | None:
    """Returns the size that graphs should reach: by the baseline's steps, or else by the load."""
    if "graph_tokens" not in context.measured:
        return _busy_step_tokens(context, context.new_tokens)
    tokens = context.measured.get("outside_step_p95_tokens")
    if tokens is None or context.prompt_step_tokens >= _LARGEST_GRAPH_TOKENS:
        return None
    return min(math.ceil(tokens), _LARGEST_GRAPH_TOKENS)


def _ladder(largest: int, streams: int) -> list[int]:
    """Returns graph sizes that reach `largest`. Each graph adds to the start, so they thin out.

    Up to the load's streams they are as close as vLLM's own. Above that a step is padded by at
    most a quarter, and from 1,024 tokens by an eighth.
    """
    sizes = [1, 2, 4, 8]
    while (size := sizes[-1]) < largest:
        octave = 1 << (size.bit_length() - 1)
        if size < min(streams, _USUAL_GRAPH_LIMIT):
            sizes.append(size + (8 if size < 256 else 16))
        else:
            step = max(8, octave // (4 if size < 1024 else 8))
            sizes.append(size + step - size % step)
    return sizes


def _graph_sizes(context: SpaceContext, today: Value, largest: int | None) -> list[str]:
    """Returns a list of sizes as JSON. The operator's own sizes are kept, and added to above."""
    try:
        own = [] if not str(today).startswith("[") else sorted(map(int, json.loads(str(today))))
    except (ValueError, TypeError):
        return []
    if largest is None or (own and own[-1] >= largest):
        return []
    # A new list replaces the server's own, so it must reach as far as that does.
    largest = max(largest, 0 if own else int(context.measured.get("graph_tokens", 0)))
    added = [size for size in _ladder(largest, context.streams) if not own or size > own[-1]]
    return [json.dumps(own + added, separators=(",", ":"))]


def _graphs_of_usual_steps(context: SpaceContext, today: Value) -> list[str]:
    return _graph_sizes(context, today, _usual_step_tokens(context))


def _graphs_of_whole_prompts(context: SpaceContext, today: Value) -> list[str]:
    return _graph_sizes(context, today, _busy_step_tokens(context, context.input_tokens))


def _graphs_of_streams(context: SpaceContext, today: Value) -> list[str]:
    is_covered = not str(today).startswith("[") and context.streams <= _USUAL_GRAPH_LIMIT
    return _graph_sizes(context, today, None if is_covered else context.streams)


def _largest_step(context: SpaceContext, today: Value) -> list[int]:
    tokens = _usual_step_tokens(context) or context.streams
    is_covered = tokens <= (count_in(today) or 0)
    return [] if is_covered else _ladder(tokens, context.streams)[-1:]


DERIVED: dict[str, Callable[[SpaceContext, Value], Sequence[Value]]] = {
    "$parallel_sizes": _parallel_sizes,
    "$all_gpus": lambda context, today: _parallel_sizes(context, today)[-1:],
    "$sequence_limits": _sequence_limits,
    "$half_the_streams": _half_the_streams,
    "$token_budgets": _token_budgets,
    "$graphs_of_usual_steps": _graphs_of_usual_steps,
    "$graphs_of_whole_prompts": _graphs_of_whole_prompts,
    "$graphs_of_streams": _graphs_of_streams,
    "$largest_step": _largest_step,
    "$thread_counts": lambda context, today: sorted({max(1, context.cores // 2), context.cores}),
}
"""Each of these returns the values to try, given the context and the setting's value today."""
