"""Computes a load's figures from its replies, as vLLM's benchmark client defines them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.serving.load.replies import Reply
from rocmtune.core.serving.load.throughput import totals, with_interactivity
from rocmtune.core.session.records import Metrics
from rocmtune.core.session.server_run import LATENCY

_STATISTICS = ("mean", "p50", "p90", "p95", "p99")


def served(replies: Sequence[Reply]) -> list[Reply]:
    """Returns the replies without those to requests that were refused as too long."""
    return [reply for reply in replies if not reply.is_too_long]


def rejection_reason(replies: Sequence[Reply], blank_share_allowed: float) -> str | None:
    """Returns why these replies must not rank, or None if they may."""

    def share(faulty: Sequence[Reply]) -> str:
        return f"{len(faulty)} of {len(replies)} replies"

    if not (replies := served(replies)):
        return "each request was longer than the server's context"
    if failed := [reply for reply in replies if reply.error]:
        return f"{share(failed)} failed: {failed[0].error}"
    if silent := [reply for reply in replies if reply.first_at is None or reply.output_tokens == 0]:
        return f"{share(silent)} were empty"
    if uncounted := [reply for reply in replies if reply.output_tokens is None]:
        return f"{share(uncounted)} had no usage, so their tokens cannot be counted"
    forced = [reply for reply in replies if not reply.may_end_early]
    if short := [reply for reply in forced if (reply.output_tokens or 0) < reply.wanted_tokens]:
        return (
            f"{share(short)} were short ({short[0].output_tokens} of {short[0].wanted_tokens} "
            "tokens); is the context long enough, and is ignore_eos obeyed?"
        )
    # A reply of a trace can be one token long, and that may be a part of a character.
    blank = [reply for reply in replies if not reply.has_text and reply.wanted_tokens > 1]
    if len(blank) > blank_share_allowed * len(replies):
        return f"{share(blank)} were empty"
    if long := [
        reply for reply in replies if (reply.output_tokens or 0) > 2 * reply.wanted_tokens + 8
    ]:
        return (
            f"{share(long)} claim {long[0].output_tokens} tokens of {long[0].wanted_tokens} asked"
        )
    return None


def per_request(replies: Sequence[Reply]) -> dict[str, NDArray[Any]]:
    """Returns columns of times and lengths, with one entry for each reply."""
    sent, first, last, inputs, outputs = np.array(
        [(r.sent_at, r.first_at, r.last_at, r.input_tokens, r.output_tokens) for r in replies]
    ).T
    return {
        "sent_s": sent - sent.min(),
        "ttft_ms": (first - sent) * 1000,
        "tpot_ms": (last - first) / np.maximum(outputs - 1, 1) * 1000,
        "e2e_ms": (last - sent) * 1000,
        "input_tokens": inputs,
        "output_tokens": outputs,
    }


def _longest_stall_s(replies: Sequence[Reply]) -> float:
    """Returns the longest time in which some request was under way and no stream got a token."""
    arrivals = [(r.first_at or 0.0) + np.cumsum([0.0, *r.gaps_s]) for r in replies]
    sent, ended = np.sort([r.sent_at for r in replies]), np.sort([each[-1] for each in arrivals])
    ends = np.sort(np.concatenate(arrivals))
    starts = np.concatenate([sent[:1], ends[:-1]])
    # If all that were sent had ended, the wait began only when the next one was sent.
    done = np.searchsorted(ended, starts, side="right").clip(max=len(sent) - 1)
    return float((ends - np.maximum(starts, sent[done])).max())


def summarise(replies: Sequence[Reply], gpus: int, limits_ms: Mapping[str, float]) -> Metrics:
    """Returns the throughput, latencies and goodput of replies that were not rejected."""
    columns = per_request(replies)
    duration_s = float((columns["sent_s"] + columns["e2e_ms"] / 1000).max())
    outputs = columns["output_tokens"]
    latencies_ms = {
        "ttft": columns["ttft_ms"],
        "tpot": columns["tpot_ms"][outputs > 1],
        "itl": np.concatenate([reply.gaps_s for reply in replies]) * 1000,
        "e2e": columns["e2e_ms"],
    }
    metrics = totals(len(replies), columns["input_tokens"].sum(), outputs.sum(), duration_s, gpus)
    wanted = [f"{kind}_{statistic}_ms" for kind in latencies_ms for statistic in _STATISTICS]
    for match in filter(None, map(LATENCY.fullmatch, [*wanted, *limits_ms])):
        if len(values := latencies_ms[match[1]]):
            is_mean = match[2] == "mean"
            found = values.mean() if is_mean else np.percentile(values, float(match[2][1:]))
            metrics[match[0]] = float(found)

    metrics["longest_stall_ms"] = 1000 * _longest_stall_s(replies)
    if third := len(replies) // 3:
        early, late = np.median(columns["e2e_ms"][:third]), np.median(columns["e2e_ms"][-third:])
        metrics["latency_growth"] = float(late / early)

    is_good = np.ones(len(replies), dtype=bool)
    for metric, limit_ms in limits_ms.items():
        if (column := f"{metric.partition('_')[0]}_ms") in columns:
            is_good &= columns[column] <= limit_ms
    metrics["goodput_req_s"] = float(is_good.sum() / duration_s)
    metrics["goodput_tok_s"] = float(outputs[is_good].sum() / duration_s)
    return with_interactivity(metrics)
