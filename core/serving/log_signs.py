"""Finds in a running server's log the size of its graphs, and the kernels that it runs untuned."""

import re
from pathlib import Path

from rocmtune.core.session.records import Metrics

_GRAPH_TOKENS = re.compile(rb"'max_cudagraph_capture_size': (\d{1,9})")
# These are the words of vLLM, SGLang and AITER.
_UNTUNED = {
    "untuned_moe_log_lines": re.compile(rb"Using default MoE (kernel )?config"),
    "untuned_gemm_log_lines": re.compile(rb"Using default W8A8 |not found tuned config in "),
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


def untuned_kernels(log: Path) -> Metrics:
    """Returns how many lines tell of each kind of untuned kernel, for the kinds that have any."""
    text = _start_of(log)
    counts = {name: len(pattern.findall(text)) for name, pattern in _UNTUNED.items()}
    return {name: count for name, count in counts.items() if count}
