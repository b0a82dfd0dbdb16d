"""Finds in a server's log the sizes of its graphs and cache, and the slow paths that it takes."""

import re
from pathlib import Path

from rocmtune.core.session.records import Metrics

_GRAPH_TOKENS = re.compile(rb"'max_cudagraph_capture_size': (\d{1,9})")
# These are the words of vLLM, SGLang and AITER.
_CACHE_TOKENS = re.compile(rb"(?:KV cache size: |\] max_total_num_tokens=)(\d[\d,]{0,14})")
_FALLBACKS = {
    "untuned_moe_log_lines": re.compile(rb"Using default MoE (kernel )?config"),
    "untuned_gemm_log_lines": re.compile(rb"Using default W8A8 |not found tuned config in "),
    "graph_fallback_log_lines": re.compile(
        rb"(setting cudagraph_mode=|Overriding cudagraph_mode (\S+ ){0,2}to )(NONE|PIECEWISE)"
        rb"|Disabling CUDA Graphs since"
    ),
    "scheduling_fallback_log_lines": re.compile(
        rb"Async scheduling (is disabled (for|because)|will be disabled|not supported with)"
    ),
    "all_reduce_fallback_log_lines": re.compile(
        rb"Custom allreduce is disabled|Setup Custom allreduce failed"
    ),
}
_MOST_BYTES = 16 << 20
"""Servers say all of this as they start and warm up, so the rest of a long log is not read."""


def _start_of(log: Path) -> bytes:
    try:
        with log.open("rb") as file:
            return file.read(_MOST_BYTES)
    except OSError:
        return b""


def graph_tokens(log: Path) -> int | None:
    """Returns the tokens in the largest step that vLLM runs in a graph, if its log says."""
    match = _GRAPH_TOKENS.search(_start_of(log))
    return int(match[1]) if match else None


def metrics_of(log: Path) -> Metrics:
    """Returns the KV cache's size, and how many lines tell of each kind of fallback, if any do."""
    text = _start_of(log)
    counts = {name: len(pattern.findall(text)) for name, pattern in _FALLBACKS.items()}
    # Each replica logs the size of its own cache.
    sizes = (int(size.replace(b",", b"")) for size in _CACHE_TOKENS.findall(text))
    counts["kv_cache_tokens"] = sum(sizes)
    return {name: count for name, count in counts.items() if count}
