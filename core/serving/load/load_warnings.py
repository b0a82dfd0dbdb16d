"""Says where a measured load was not the one that was meant, and what its cache and drafts gave."""

from rocmtune.core.io.display import percent_text
from rocmtune.core.serving.load.jobs import LoadReport
from rocmtune.core.session.records import Metrics
from rocmtune.core.session.traffic import Traffic

_LENGTH_TOLERANCE = 0.1
_HIT_RATE_WORTH_SHOWING = 0.05
_LEAST_SHORTFALL = 0.1


def rates_text(metrics: Metrics) -> list[str]:
    """Returns a phrase for the prefix cache and one for drafts, where the load had any."""
    seen, intended = metrics.get("prefix_hit_rate"), metrics.get("prefix_hit_rate_intended", 0.0)
    phrases = []
    if max(seen or 0.0, intended) >= _HIT_RATE_WORTH_SHOWING:
        hits = "not reported" if seen is None else percent_text(seen)
        phrases.append(f"cache hits {hits} ({percent_text(intended)} intended)")
    if (accepted := metrics.get("draft_acceptance_rate")) is not None:
        phrases.append(f"{percent_text(accepted)} of drafts accepted")
    return phrases


def warnings_of(traffic: Traffic, report: LoadReport) -> dict[str, str]:
    """Returns the warnings on a report that has figures, each under its topic."""
    found = report.metrics
    warnings = {
        "bottleneck": report.warning,
        "lengths": _of_lengths(traffic, found["input_tokens_mean"]),
        "context": _of_the_context(traffic, found),
        "cache": _of_the_cache(traffic, found),
        "drafts": _of_drafts(traffic, found),
    }
    return {topic: text for topic, text in warnings.items() if text}


def _of_lengths(traffic: Traffic, counted: float) -> str | None:
    if not traffic.input_tokens or traffic.turns > 1:
        return None
    most = traffic.prefix_tokens + traffic.input_tokens
    least = most - traffic.input_tokens * traffic.length_spread
    if least * (1 - _LENGTH_TOLERANCE) <= counted <= most * (1 + _LENGTH_TOLERANCE):
        return None
    return f"the server counts {counted:.0f} tokens in prompts that should have {most}"


def _of_the_context(traffic: Traffic, found: Metrics) -> str | None:
    parts = []
    if traffic.file and (left_out := found.get("requests_left_out")):
        parts.append(f"{left_out:,.0f} of the file's {traffic.file.requests:,} are left out")
    if refused := found.get("requests_refused"):
        parts.append(
            f"the server refused {refused:,.0f} of {refused + found['requests']:,.0f} sent"
        )
    if not parts:
        return None
    return f"some requests are longer than the server's context: {', and '.join(parts)}"


def cache_falls_short(traffic: Traffic, found: Metrics) -> bool:
    """Returns whether the prefix cache has served far less than it could have."""
    seen, intended = found.get("prefix_hit_rate"), found.get("prefix_hit_rate_intended", 0.0)
    # Requests that start together share less, and the intended rate of real text is an estimate.
    shortfall = max(_LEAST_SHORTFALL, intended / (2 if traffic.is_real_text else 3))
    return seen is not None and intended - seen >= shortfall


def _of_the_cache(traffic: Traffic, found: Metrics) -> str | None:
    if not cache_falls_short(traffic, found):
        return None
    seen, intended = found["prefix_hit_rate"], found["prefix_hit_rate_intended"]
    return (
        f"{percent_text(intended)} of the prompts could come from the prefix cache, and the server "
        f"found {percent_text(seen)} there; its cache may be off, or too small for this load"
    )


def _of_drafts(traffic: Traffic, found: Metrics) -> str | None:
    if traffic.is_real_text or "draft_acceptance_rate" not in found:
        return None
    return (
        "the server drafts tokens, and how many it accepts of made-up words says nothing of real "
        "text; give your own chats as --traffic"
    )
