"""Computes the figures that follow from totals, for our own results and for imported ones."""

from rocmtune.core.session.records import Metrics


def totals(
    requests: int, input_tokens: float, output_tokens: float, duration_s: float, gpus: int
) -> Metrics:
    return {
        "tok_s_per_gpu": float(output_tokens / duration_s / gpus),
        "output_tok_s": float(output_tokens / duration_s),
        "total_tok_s": float((input_tokens + output_tokens) / duration_s),
        "total_tok_s_per_gpu": float((input_tokens + output_tokens) / duration_s / gpus),
        "completed_req_s": requests / duration_s,
        "requests": requests,
        "duration_s": duration_s,
        "input_tokens_mean": float(input_tokens / requests),
        "output_tokens_mean": float(output_tokens / requests),
    }


def with_interactivity(metrics: Metrics) -> Metrics:
    """Returns the metrics with the tokens a second that one user gets, if TPOT is known."""
    tpot_ms = metrics.get("tpot_mean_ms")
    return metrics | ({"tok_s_per_user": 1000 / tpot_ms} if tpot_ms else {})
