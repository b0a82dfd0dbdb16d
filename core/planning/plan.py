"""This module searches a model's layouts for the most throughput within the limits."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.deployment import Demand, Layout, framework_named
from rocmtune.core.estimate.estimator import Estimator, derived
from rocmtune.core.estimate.kernel_model import LookupMode
from rocmtune.core.estimate.simulator import METRICS, Case
from rocmtune.core.estimate.system import system_named
from rocmtune.core.inputs.detection import read_model
from rocmtune.core.planning import layout_flags, options, wording
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.points import slo_ratio_of
from rocmtune.core.session.records import LoadResult

_SIZES = (1, 2, 4, 8)
_MOST_STREAMS = 1 << 16
_MOST_SPLITS = 7
# A sweep ends where doubling the load gains less than this.
_SATURATED = 1.03
_TOKEN_BUDGETS = (None, 4096, 65536)
_SAME_LENGTH_WITHIN = 0.12


@dataclass(frozen=True)
class PlanRequest:
    """A request names the model, GPUs, load and limits that a plan is made for."""

    model: str
    system: str
    gpus: int
    demand: Demand
    framework: str = "vllm"
    limits_ms: dict[str, float] = field(default_factory=dict)
    weights: str | None = None
    kv_dtype: str = "bf16"
    mode: LookupMode = "hybrid"
    database: Path | None = None

    @property
    def served_name(self) -> str:
        """Returns the model's name for a server, which takes a folder and not its config."""
        path = Path(self.model)
        return (
            str((path.parent if path.is_file() else path).absolute())
            if path.exists()
            else self.model
        )


def plan(request: PlanRequest) -> Forecast:
    """Returns the forecast of every layout, best first, and then the operator's own results."""
    model = Architecture(read_model(request.model), request.weights)
    system, framework = system_named(request.system), framework_named(request.framework)
    estimator = Estimator(system, framework, request.mode, request.database)
    usual = Case(model, system.name, framework, Layout(), request.demand)
    command = layout_flags.usual_command(framework.name, request.served_name, is_amd=system.is_amd)
    forecast = Forecast(
        subject=wording.subject(request.served_name, usual, request.gpus, request.kv_dtype),
        limits_ms=request.limits_ms,
        notes=wording.notes(estimator, usual),
    )

    def results_of(case: Case) -> list[LoadResult]:
        return _sweep(estimator, case, request.limits_ms)

    def best_of(variants: Sequence[Layout]) -> PlanOption:
        cases = [replace(usual, layout=layout) for layout in variants]
        case, best = cases[0], options.estimated(cases[0], cases[0].layout.name, results_of)
        for other in cases[1:]:
            option = options.estimated(other, other.layout.name, results_of)
            if option.results and options.is_clearly_better(forecast, option, best):
                case, best = other, option
        options.add_trust(forecast, best, estimator, case)
        best.params, best.script = layout_flags.launch_of(
            command, case.layout, is_amd=system.is_amd
        )
        return best

    groups = [
        [replace(layout, max_batched_tokens=budget) for budget in _TOKEN_BUDGETS]
        for layout in _aggregated_layouts(model, request.gpus, request.kv_dtype)
        if not layout.ep or layout.tp > 1 or framework.shards_experts_over_replicas
    ]
    found = [
        best_of(each) for each in (*groups, *_disaggregated_layouts(request.gpus, request.kv_dtype))
    ]
    if not any(option.results for option in found):
        most_split = max(found[: len(groups)], key=lambda option: "dp=" not in option.name)
        raise InputError(f"no layout can be estimated; at {most_split.name}, {most_split.refusal}")
    forecast.options = [*options.ranked(forecast, found), *_measured(estimator, usual)]
    return forecast


def _measured(estimator: Estimator, usual: Case) -> Iterator[PlanOption]:
    """Yields the operator's own results for this model, at much the same lengths."""

    def is_alike(demand: Demand) -> bool:
        return not demand.is_rate and all(
            math.isclose(
                getattr(demand, name), getattr(usual.demand, name), rel_tol=_SAME_LENGTH_WITHIN
            )
            for name in ("input_tokens", "output_tokens")
        )

    by_layout: dict[Layout, dict[float, LoadResult]] = defaultdict(dict)
    for observation in estimator.own_results:
        case, pairs = observation.case, zip(METRICS, observation.measured, strict=True)
        if case.model.outline == usual.model.outline and is_alike(case.demand):
            metrics = derived(case, {name: value for name, value in pairs if value})
            by_layout[case.layout].setdefault(
                case.demand.load, LoadResult(case.demand.load, metrics)
            )
    for layout, by_load in by_layout.items():
        yield PlanOption(
            name=f"{layout.name} kv=fp8" if layout.kv_dtype == "fp8" else layout.name,
            gpus=layout.gpus,
            origin="measured",
            results=[by_load[load] for load in sorted(by_load)],
        )


def _aggregated_layouts(model: Architecture, gpus: int, kv_dtype: str) -> Iterator[Layout]:
    """Yields the layouts of a single server. Each has as many replicas as the GPUs hold."""
    for tp, pp in itertools.product(_SIZES, _SIZES):
        if dp := gpus // (tp * pp):
            layout = Layout(tp, pp, dp, kv_dtype=kv_dtype)
            yield layout
            if model.experts and tp * dp > 1:
                yield replace(layout, ep=True)


def _disaggregated_layouts(gpus: int, kv_dtype: str) -> Iterator[list[Layout]]:
    """Yields, for each pair of TP sizes, the ways to divide the GPUs into prefill and decode."""
    for prefill_tp, decode_tp in itertools.product(_SIZES, _SIZES):
        most = (gpus - decode_tp) // prefill_tp
        splits = [
            Layout(
                decode_tp,
                dp=(gpus - count * prefill_tp) // decode_tp,
                kv_dtype=kv_dtype,
                prefill=Layout(prefill_tp, dp=count, kv_dtype=kv_dtype),
            )
            for count in range(most, 0, -max(1, most // _MOST_SPLITS))
        ]
        if whole := [layout for layout in splits if gpus - layout.gpus < prefill_tp]:
            yield whole


def _sweep(estimator: Estimator, case: Case, limits_ms: Mapping[str, float]) -> list[LoadResult]:
    """Returns results at doubling loads up to saturation, and at the highest load within limits."""

    def at(load: int) -> LoadResult:
        return LoadResult(
            load, estimator.metrics(replace(case, demand=replace(case.demand, load=load)))
        )

    def is_within(result: LoadResult) -> bool:
        return slo_ratio_of(result.metrics, limits_ms) <= 1

    results = [at(case.layout.dp)]
    while results[-1].load < _MOST_STREAMS:
        result = at(2 * int(results[-1].load))
        if result.metrics["output_tok_s"] < _SATURATED * results[-1].metrics["output_tok_s"]:
            break
        results.append(result)
        if (held := int(result.metrics["kv_cache_requests"]) * case.layout.dp) < result.load:
            # Further streams would only queue.
            results[-1:] = [at(held)] if held > results[-2].load else []
            break
    for index, (low, high) in enumerate(itertools.pairwise(results)):
        if is_within(low) and not is_within(high):
            edge = _highest_load(lambda load: is_within(at(load)), int(low.load), int(high.load))
            if edge > low.load:
                results.insert(index + 1, at(edge))
            break
    return results


def _highest_load(holds: Callable[[int], bool], low: int, high: int) -> int:
    """Returns the highest load between the two that holds, to within 2%."""
    while high - low > max(1, low // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
