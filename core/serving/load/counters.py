"""Finds how much of a load came from the prefix cache, and how many draft tokens were accepted.

llama.cpp and SGLang say so in each reply. vLLM counts both only in its Prometheus metrics.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.session.records import Metrics

_TIME_OUT = aiohttp.ClientTimeout(total=10)
# Each rate is the growth of one counter over that of another.
_HIT_RATES = (
    ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total"),
    ("sglang:cached_tokens_total", "sglang:prompt_tokens_total"),
)
_ACCEPTED, _DRAFTED = (
    "vllm:spec_decode_num_accepted_tokens_total",
    "vllm:spec_decode_num_draft_tokens_total",
)

Counters = Mapping[str, float]


async def read(http: aiohttp.ClientSession, url: str) -> Counters:
    """Returns the server's metrics, summed over their labels, or nothing if it serves none."""
    found: defaultdict[str, float] = defaultdict(float)
    try:
        async with http.get(f"{url}/metrics", allow_redirects=False, timeout=_TIME_OUT) as response:
            text = await response.text(errors="replace")
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                found[sample.name] += sample.value
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError, ValueError, IndexError):
        return {}
    return found


def rates_of(served: Sequence[Reply], before: Counters, after: Counters) -> Metrics:
    """Returns the rates that the server has told of. What its replies say comes first."""
    grown = {name: value - before.get(name, 0.0) for name, value in after.items() if before}
    found: Metrics = {}
    if any(reply.cached_tokens is not None for reply in served):
        cached = sum(reply.cached_tokens or 0 for reply in served)
        found["prefix_hit_rate"] = cached / max(1, sum(r.input_tokens or 0 for r in served))
    else:
        for hits, queries in _HIT_RATES:
            if queries in grown:
                found["prefix_hit_rate"] = grown.get(hits, 0.0) / max(1, grown[queries])
    if drafted := sum(reply.drafted_tokens for reply in served):
        found["draft_acceptance_rate"] = sum(reply.accepted_tokens for reply in served) / drafted
    elif grown.get(_DRAFTED):
        found["draft_acceptance_rate"] = grown.get(_ACCEPTED, 0.0) / grown[_DRAFTED]
    return {name: rate for name, rate in found.items() if math.isfinite(rate) and 0 <= rate <= 1}
