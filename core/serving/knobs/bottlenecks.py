"""Reads from a load's figures what holds a server back, as an expert would read its dashboard.

A finding is no verdict. It tells the operator where to look, and orders the search's first trials.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rocmtune.core.io.display import percent_text
from rocmtune.core.serving.knobs.knob import Limit
from rocmtune.core.serving.load.load_warnings import cache_falls_short
from rocmtune.core.session.records import Metrics
from rocmtune.core.session.traffic import Traffic

_PREEMPTED_SHARE_FROM = 0.02
_QUEUED_SHARE_FROM, _QUEUED_SHARE_OF_NO_ACCOUNT = 0.1, 0.02
_IDLE_BELOW, _ALWAYS_BUSY_FROM = 0.8, 0.97
_SHARE_OUTSIDE_GRAPHS_FROM = 0.05
_FIRST_TOKEN_SHARE_FROM = 0.4
# Above the upper bound, the server has merely sent its tokens in bursts.
_STALLED_SHARES = (0.35, 0.9)
_WEIGHT_OF_A_FINDING, _WEIGHT_OF_A_LIMIT_RULED_OUT = 3.0, 0.2
# A profile shows where the time goes, and not that a knob could save any of it.
_WEIGHT_OF_A_HEAVY_PART = 1.5
_TIME_SHARE_OF_NO_ACCOUNT = 0.05
_PARTS: dict[str, tuple[Limit, str, float]] = {
    "moe_time_share": ("experts", "the experts", 0.3),
    "attention_time_share": ("attention", "attention", 0.3),
    "gemm_time_share": ("gemm", "the linear layers", 0.3),
    "collective_time_share": ("collectives", "collectives", 0.15),
    "small_kernels_time_share": ("small kernels", "norms and other small kernels", 0.15),
}
"""By its metric, each part of a profile has its name and the share from which it is heavy."""
_FALLBACKS: dict[str, tuple[Limit, str]] = {
    "untuned_moe_log_lines": ("experts", "the MoE kernel has no tuned table"),
    "untuned_gemm_log_lines": ("gemm", "some GEMMs have no tuned entry"),
    "graph_fallback_log_lines": ("host", "whole steps cannot run in graphs"),
    "scheduling_fallback_log_lines": ("host", "asynchronous scheduling was turned off"),
    "all_reduce_fallback_log_lines": ("collectives", "the server's own all-reduce is not used"),
}


@dataclass(frozen=True)
class Finding:
    """A finding is one thing that holds a server back, in a plain phrase."""

    limits: tuple[Limit, ...]
    text: str
    weight: float = _WEIGHT_OF_A_FINDING


@dataclass(frozen=True)
class Bottlenecks:
    """A server's bottlenecks are what was found to hold it back, and what was seen not to."""

    findings: Sequence[Finding] = ()
    ruled_out: frozenset[Limit] = frozenset()

    def weight_of(self, addressed: Sequence[Limit]) -> tuple[float, Finding | None]:
        """Returns the factor on a knob's expected gain, and the finding that raises it, if any."""
        for finding in self.findings:
            if not set(addressed).isdisjoint(finding.limits):
                return finding.weight, finding
        is_idle = bool(addressed) and self.ruled_out.issuperset(addressed)
        return _WEIGHT_OF_A_LIMIT_RULED_OUT if is_idle else 1.0, None


def bottlenecks_of(traffic: Traffic, metrics: Metrics) -> Bottlenecks:
    """Returns the bottlenecks that one load's figures show, with the easiest to remove first."""
    if not metrics.get("e2e_mean_ms") or "ttft_mean_ms" not in metrics:
        return Bottlenecks()
    readers: Sequence[Callable[[Traffic, Metrics], Iterator[Finding]]] = (
        *(_of_the_cache, _of_the_queue, _of_the_host, _of_prompts, _of_fallbacks, _of_the_profile),
    )
    findings = [finding for reader in readers for finding in reader(traffic, metrics)]
    found = {limit for finding in findings for limit in finding.limits}
    return Bottlenecks(findings, frozenset(_ruled_out(metrics)) - found)


def _queued_share(metrics: Metrics) -> float | None:
    queue_ms = metrics.get("queue_mean_ms")
    return None if queue_ms is None else queue_ms / metrics["e2e_mean_ms"]


def _of_the_cache(traffic: Traffic, metrics: Metrics) -> Iterator[Finding]:
    preemptions, requests = metrics.get("preemptions", 0), metrics.get("requests", 0)
    if preemptions and preemptions >= _PREEMPTED_SHARE_FROM * requests:
        counts = f"{preemptions:.0f} preemptions in {requests:.0f} requests"
        yield Finding(("cache",), f"the KV cache runs out, with {counts}")
    if cache_falls_short(traffic, metrics):
        seen, intended = metrics["prefix_hit_rate"], metrics["prefix_hit_rate_intended"]
        shares = (
            f"{percent_text(seen)} of the prompts, where it could serve {percent_text(intended)}"
        )
        yield Finding(("cache",), f"the prefix cache serves {shares}")


def _of_the_queue(traffic: Traffic, metrics: Metrics) -> Iterator[Finding]:
    if (share := _queued_share(metrics) or 0.0) < _QUEUED_SHARE_FROM:
        return
    text = f"requests wait in the queue for {percent_text(share)} of their time"
    held, needed = metrics.get("kv_cache_tokens", math.inf), _tokens_in_flight(metrics)
    if needed < held:
        yield Finding(("queue",), text)
    else:
        # A server that admits only what fits never preempts, and a higher limit would not help it.
        sizes = f"holds {held:,.0f} tokens of the {_roughly(needed)} that they need"
        yield Finding(("cache",), f"{text}, as the KV cache {sizes}")


def _tokens_in_flight(metrics: Metrics) -> float:
    """Returns the cache that the load's unfinished requests would fill, if all were admitted."""
    requests = metrics.get("completed_req_s", 0) * metrics["e2e_mean_ms"] / 1000
    own_prompt = metrics.get("input_tokens_mean", 0) * (1 - metrics.get("prefix_hit_rate", 0))
    return requests * (own_prompt + metrics.get("output_tokens_mean", 0))


def _of_the_host(traffic: Traffic, metrics: Metrics) -> Iterator[Finding]:
    busy, outside = metrics.get("gpu_busy_share"), metrics.get("outside_graphs_share", 0.0)
    signs = []
    # Between arrivals, or while users think, a GPU is idle for want of work.
    has_work = not (traffic.is_open_loop or traffic.think_time_s)
    if busy is not None and busy < _IDLE_BELOW and has_work:
        signs.append(f"the GPUs are idle for {percent_text(1 - busy)} of the time")
    if outside >= _SHARE_OUTSIDE_GRAPHS_FROM and (busy or 0.0) < _ALWAYS_BUSY_FROM:
        signs.append(
            f"{percent_text(outside)} of the steps run outside graphs{_sizes_text(metrics)}"
        )
    if signs:
        yield Finding(("host",), " and ".join(signs))


def _sizes_text(metrics: Metrics) -> str:
    if not (tokens := metrics.get("outside_step_p50_tokens")):
        return ""
    usual, largest = _roughly(tokens), metrics["graph_tokens"]
    return f" (they have about {usual} tokens, and the largest graph has {largest:,.0f})"


def _roughly(tokens: float) -> str:
    """Returns an estimate to two significant figures."""
    rounded = float(f"{tokens:.2g}")
    return f"{rounded:,.0f}"


def _of_prompts(traffic: Traffic, metrics: Metrics) -> Iterator[Finding]:
    queued = _queued_share(metrics)
    before_a_token = metrics["ttft_mean_ms"] / metrics["e2e_mean_ms"] - (queued or 0.0)
    share = percent_text(before_a_token)
    if before_a_token >= _FIRST_TOKEN_SHARE_FROM and queued is None:
        yield Finding(
            ("queue", "prefill"), f"{share} of a request's time is before its first token"
        )
    elif before_a_token >= _FIRST_TOKEN_SHARE_FROM:
        yield Finding(("prefill",), f"reading its prompt takes {share} of a request's time")
    elif mean_ms := metrics.get("itl_mean_ms"):
        # The usual gap is a step that only decodes, so the rest is lost to steps with prompts.
        stalled = 1 - metrics.get("itl_p50_ms", mean_ms) / mean_ms
        # A busy host makes gaps too. Prompts can take only the time that it takes to read them all.
        e2e_s = metrics["e2e_mean_ms"] / 1000
        could_take = metrics.get("completed_req_s", math.inf) * e2e_s * max(before_a_token, 1e-9)
        if _STALLED_SHARES[0] <= stalled <= min(_STALLED_SHARES[1], could_take):
            text = f"replies wait for {percent_text(stalled)} of their time while prompts are read"
            yield Finding(("prefill",), text)


def _of_fallbacks(traffic: Traffic, metrics: Metrics) -> Iterator[Finding]:
    for metric, (limit, text) in _FALLBACKS.items():
        if metrics.get(metric):
            yield Finding((limit,), f"the log says that {text}")


def _of_the_profile(traffic: Traffic, metrics: Metrics) -> Iterator[Finding]:
    # While the GPUs wait for the host, a faster kernel only makes them wait longer.
    weight = 1.0 if any(_of_the_host(traffic, metrics)) else _WEIGHT_OF_A_HEAVY_PART
    for metric in sorted(_PARTS, key=lambda name: -metrics.get(name, 0)):
        limit, name, heavy_from = _PARTS[metric]
        if (share := metrics.get(metric, 0)) >= heavy_from:
            text = f"{percent_text(share)} of the kernels' time goes to {name}"
            yield Finding((limit,), text, weight)


def _ruled_out(metrics: Metrics) -> Iterator[Limit]:
    for metric, (limit, *_) in _PARTS.items():
        if metrics.get(metric, 1) < _TIME_SHARE_OF_NO_ACCOUNT:
            yield limit
    queued = _queued_share(metrics)
    if queued is not None and queued < _QUEUED_SHARE_OF_NO_ACCOUNT:
        yield "queue"
        # A cache that is too small also shows as a queue.
        if metrics.get("preemptions") == 0:
            yield "cache"
    # A sensor of utilisation may miss the short gaps between the kernels of a step without a graph.
    is_in_graphs = metrics.get("outside_graphs_share", 0.0) < _SHARE_OUTSIDE_GRAPHS_FROM
    if metrics.get("gpu_busy_share", 0.0) >= _ALWAYS_BUSY_FROM and is_in_graphs:
        yield "host"
