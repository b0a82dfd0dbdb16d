"""Reads what a server says of a load: its cache's hits, its drafts, its queue and its steps.

llama.cpp and SGLang tell of the first two in each reply. The rest comes from Prometheus counters,
which are read before and after the load, so that reading them cannot slow it.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import aiohttp
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.session.records import Metrics

_TIME_OUT = aiohttp.ClientTimeout(total=10)
# Each pair is a counter, and the one whose growth divides its own.
_HIT_RATES = (
    ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"),
    ("sglang:cached_tokens_total", "sglang:prompt_tokens_total"),
)
_ACCEPTANCE = (
    "vllm:spec_decode_num_accepted_tokens_total",
    "vllm:spec_decode_num_draft_tokens_total",
)
_QUEUE_TIMES = ("vllm:request_queue_time_seconds", "sglang:queue_time_seconds")
_PREEMPTIONS = ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total")
_STEP_SIZES, _STEPS = "vllm:iteration_tokens_total_bucket", "vllm:iteration_tokens_total_count"
_STEP_TOKENS = "vllm:iteration_tokens_total_sum"
_STEP_KINDS = "sglang:cuda_graph_passes_total"

Counters = Mapping[tuple[str, str], float]
"""Counters are keyed by their name, and by their bucket or mode if they have one."""


async def read(http: aiohttp.ClientSession, url: str) -> Counters:
    """Returns the server's counters, summed over its engines, or nothing if it serves none."""
    found: defaultdict[tuple[str, str], float] = defaultdict(float)
    try:
        async with http.get(f"{url}/metrics", allow_redirects=False, timeout=_TIME_OUT) as response:
            text = await response.text(errors="replace")
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                part = sample.labels.get("le") or sample.labels.get("mode", "")
                found[sample.name, part] += sample.value
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError, ValueError, IndexError):
        return {}
    return found


class Growth:
    """A growth is how much a server's counters have risen during a load."""

    def __init__(self, before: Counters, after: Counters) -> None:
        self._parts: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for (name, part), value in after.items() if before else ():
            self._parts[name][part] = value - before.get((name, part), 0.0)

    def parts_of(self, name: str) -> dict[str, float]:
        return self._parts.get(name, {})

    def of(self, name: str) -> float | None:
        return sum(parts.values()) if (parts := self.parts_of(name)) else None

    def ratio(self, name: str, divisor: str) -> float | None:
        return (self.of(name) or 0.0) / whole if (whole := self.of(divisor)) else None


def metrics_of(served: Sequence[Reply], growth: Growth, graph_tokens: int | None) -> Metrics:
    """Returns what the server has told of. `graph_tokens` is the size of its largest graph."""
    queue_s = _first(*(growth.ratio(f"{name}_sum", f"{name}_count") for name in _QUEUE_TIMES))
    found = {
        "prefix_hit_rate": _hit_rate(served, growth),
        "draft_acceptance_rate": _acceptance_rate(served, growth),
        "queue_mean_ms": queue_s and 1000 * queue_s,
        "preemptions": _first(*map(growth.of, _PREEMPTIONS)),
        "outside_graphs_share": _share_outside_graphs(growth, graph_tokens),
        **_sizes_outside_graphs(growth, graph_tokens),
    }
    # A counter that has fallen belongs to a server that was restarted.
    return {n: value for n, value in found.items() if value is not None and 0 <= value < math.inf}


def _first(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


def _hit_rate(served: Sequence[Reply], growth: Growth) -> float | None:
    if any(reply.cached_tokens is not None for reply in served):
        cached = sum(reply.cached_tokens or 0 for reply in served)
        return cached / max(1, sum(reply.input_tokens or 0 for reply in served))
    # A cache that is turned off is never asked.
    known = (pair for pair in _HIT_RATES if growth.of(pair[1]) is not None)
    return next((growth.ratio(*pair) or 0.0 for pair in known), None)


def _acceptance_rate(served: Sequence[Reply], growth: Growth) -> float | None:
    if drafted := sum(reply.drafted_tokens for reply in served):
        return sum(reply.accepted_tokens for reply in served) / drafted
    return growth.ratio(*_ACCEPTANCE)


def _share_outside_graphs(growth: Growth, graph_tokens: int | None) -> float | None:
    """Returns the share of steps that ran without a graph, or a lower bound on it."""
    if steps := growth.of(_STEP_KINDS):
        kinds = growth.parts_of(_STEP_KINDS)
        return sum(count for kind, count in kinds.items() if kind.endswith("_none")) / steps
    if graph_tokens is None or not (steps := growth.of(_STEPS)):
        return None
    buckets = growth.parts_of(_STEP_SIZES)
    within = (count for edge, count in buckets.items() if float(edge) >= graph_tokens)
    return 1 - min(within, default=steps) / steps if graph_tokens else 1.0


def _sizes_outside_graphs(growth: Growth, graph_tokens: int | None) -> Metrics:
    """Returns the largest graph's size, and the sizes of the steps that are larger still.

    vLLM's buckets double in width, so a bucket's steps are taken to lie evenly on a log scale.
    """
    buckets = {float(edge): count for edge, count in growth.parts_of(_STEP_SIZES).items()}
    edges = sorted(edge for edge in buckets if 0 < edge < math.inf)
    if not (graph_tokens and edges and (steps := growth.of(_STEPS))):
        return {}
    logs, counts = np.log(edges), [buckets[edge] for edge in edges]
    within = float(np.interp(math.log(graph_tokens), logs, counts))
    found: Metrics = {"graph_tokens": graph_tokens}
    for percentile in (50, 95) if within < steps else ():
        rank = within + (steps - within) * percentile / 100
        tokens = math.exp(np.interp(rank, counts, logs))
        found[f"outside_step_p{percentile}_tokens"] = round(tokens)
    if within < steps and (all_tokens := growth.of(_STEP_TOKENS)):
        # Prompts of one length can all lie just above an edge, far from their bucket's middle. The
        # histogram's sum shows that, and few steps are much smaller than the usual one.
        ranks = np.linspace(0, within, 1000)
        tokens_within = within * float(np.exp(np.interp(ranks, counts, logs)).mean())
        mean = max((all_tokens - tokens_within) / (steps - within), graph_tokens)
        found["outside_step_p50_tokens"] = min(found["outside_step_p50_tokens"], round(mean))
    return found
