"""This module puts a forecast into words, for both the command line and the console."""

from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.calibration import COVERAGE
from rocmtune.core.estimate.estimator import Estimator, origins_text
from rocmtune.core.estimate.simulator import METRICS, Case
from rocmtune.core.io.display import number_text
from rocmtune.core.planning import options
from rocmtune.core.planning.launching import TRUST_FLAG
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.points import Point
from rocmtune.core.session.server_run import metric_label, text_of_limits
from rocmtune.core.session.traffic import text_of_load

SHOWN = ("tok_s_per_gpu", "tpot_mean_ms", "ttft_mean_ms")
RUNS_THE_MODELS_CODE = (
    f"the commands have {TRUST_FLAG}, which RUNS THE PYTHON FILES that come with this model; "
    "read them before you start it"
)
_LONG_WAIT_MS = 5000
_CONTEXT_FLAGS = {adapter.roles.get("context") for adapter in ADAPTERS.values()}


def subject(name: str, case: Case, gpus: int) -> str:
    model, demand = name.rstrip("/").rpartition("/")[2], case.demand
    reuse = f", {demand.prefix_hit_rate:.0%} prefix hits" if demand.prefix_hit_rate else ""
    return (
        f"{model} ({case.model.dtype}, {case.layout.kv_dtype} KV) on {gpus} x "
        f"{case.system.upper()}, {case.framework.name}, "
        f"{demand.input_tokens:.0f}/{demand.output_tokens:.0f} tokens{reuse}"
    )


def notes(estimator: Estimator, case: Case, deepest_draft: int) -> list[str]:
    found, model = [], case.model
    longest = case.demand.longest_tokens
    if 0 < (limit := model.config.optional("max_position_embeddings")) < longest:
        found.append(
            f"the model's context is {limit} tokens, so a server refuses requests of {longest:.0f} "
            "unless you extend it"
        )
    if estimator.mode == "sol":
        found.append("these are bounds, which no server reaches, and not predictions")
    if deepest_draft:
        found.append(f"with drafts, {estimator.acceptance_text(case, deepest_draft)}")
    if case.demand.prefix_hit_rate:
        found.append("the prefix cache is taken to keep every prefix until it is needed again")
    if count := len(estimator.refined_by):
        found.append(f"recalibrated on {count} of your own results")
    if (bandwidth := estimator.system.roof.bandwidth) and bandwidth.layer == "probe":
        found.append("no rate is above this machine's measured roof")
    if model.weights and model.dtype != (own := Architecture(model.config).dtype):
        found.append(f"the config's weights are {own}, so serve a checkpoint in {model.dtype}")
    return found


def heading(forecast: Forecast) -> str:
    return "; ".join(filter(None, (forecast.subject, text_of_limits(forecast.limits_ms))))


def load_text(forecast: Forecast, load: float) -> str:
    return text_of_load(load, is_rate=forecast.is_open_loop)


def state_of(forecast: Forecast, option: PlanOption) -> str:
    point = options.best_point(forecast, option)
    if option.origin == "measured":
        return "measured"
    if point is None:
        return "no room" if "not fit" in (option.refusal or "") else "refused"
    if not point.meets_limits:
        return "too slow"
    return "launch" if option.is_worth_a_launch else "outranked"


def figure_text(option: PlanOption, point: Point | None, metric: str) -> str:
    """Returns a metric's value as text, with `~` before one that is modelled."""
    if point is None or metric not in point.metrics:
        return ""
    text = number_text(point.metrics[metric])
    return f"~{text}" if option.origin == "modelled" else text


def band_ends(option: PlanOption, point: Point, metric: str) -> tuple[float, float] | None:
    ends = option.band.get("output_tok_s" if metric.endswith("per_gpu") else metric)
    return ends and (point.metrics[metric] * ends[0], point.metrics[metric] * ends[1])


def details(forecast: Forecast, option: PlanOption, point: Point | None) -> list[str]:
    if point is None:
        return [f"{option.name}: {option.refusal}"]
    lines = [f"{option.name}, at {load_text(forecast, point.load)} ({option.origin})"]
    for metric in (SHOWN[0], *METRICS):
        ends = band_ends(option, point, metric)
        band = f" ({' to '.join(map(number_text, ends))})" if ends else ""
        lines.append(f"{metric_label(metric)}: {figure_text(option, point, metric) or 'N/A'}{band}")
    lines += filter(None, [_caution(forecast, point)])
    if option is forecast.options[0] and (other := options.passed_over(forecast)):
        lines.append(_why_recommended(forecast, other))
    if option.band:
        lines.append(f"the bands span {COVERAGE:.0%} of the errors on runs left out of a fit")
    if option.unvalidated:
        lines.append(f"UNVALIDATED: {', '.join(option.unvalidated)}; it may be further off")
    if option.weight_bytes:
        lines.append(
            f"memory: {option.weight_bytes / 1e9:.1f} GB of weights on each GPU; with the "
            f"sequence limit, a replica holds {point.metrics['kv_cache_requests']:.0f} requests"
        )
    if context := next((v for n, v in option.params.items() if n in _CONTEXT_FLAGS), None):
        lines.append(f"its context is limited to {context} tokens")
    if option.origins:
        lines.append(f"kernel times: {origins_text(option.origins)}")
    return lines


def _why_recommended(forecast: Forecast, other: PlanOption) -> str:
    point, metric = options.best_point(forecast, other), forecast.objective
    ends = point and band_ends(other, point, metric)
    low = f", and it could be as low as {number_text(ends[0])}" if ends else ""
    doubts = options.unvalidated_layouts(other)
    doubts = [each for each in doubts if each not in forecast.options[0].unvalidated] or doubts
    return (
        f"it is recommended over {other.name}, which is estimated at "
        f"{figure_text(other, point, metric)} {metric_label(metric)}: no measurement stands behind "
        f"that estimate's {', '.join(doubts)}{low}"
    )


def _caution(forecast: Forecast, point: Point) -> str | None:
    metrics = point.metrics
    if not point.meets_limits:
        return f"it MISSES THE LIMITS ({text_of_limits(forecast.limits_ms)})"
    if forecast.is_open_loop and metrics.get("batch") == metrics.get("kv_cache_requests", 0):
        return "it is OVERLOADED at this rate, so its queue grows for as long as the load lasts"
    if metrics.get("ttft_mean_ms", 0) > _LONG_WAIT_MS and "ttft_mean_ms" not in forecast.limits_ms:
        return "requests wait long for their first token; --ttft sets a limit"
    return None


def outcome_text(forecast: Forecast) -> str:
    best = forecast.options[0]
    point = options.best_point(forecast, best)
    if point is None:
        return f"modelled: nothing can run; {best.refusal}"
    figure = f"{figure_text(best, point, forecast.objective)} {metric_label(forecast.objective)}"
    found = f"{best.name}, {figure} at {load_text(forecast, point.load)}"
    if not point.meets_limits:
        return f"nothing meets the limits; nearest: {found}"
    title = "recommendation" if options.passed_over(forecast) else "best"
    return f"modelled {title}: {found}"
