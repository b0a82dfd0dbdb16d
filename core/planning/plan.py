"""Searches every layout of a model on some GPUs, for the most throughput within the limits."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import layouts
from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.deployment import Demand, Layout, framework_named
from rocmtune.core.estimate.estimator import Estimator, derived
from rocmtune.core.estimate.kernel_model import LookupMode
from rocmtune.core.estimate.simulator import METRICS, Case
from rocmtune.core.estimate.system import system_named
from rocmtune.core.inputs.detection import read_model
from rocmtune.core.planning import commands, options, wording
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.records import LoadResult

_TOKEN_BUDGETS = (None, 4096, 65536)
_SAME_LENGTH_WITHIN = 0.12


@dataclass(frozen=True)
class PlanRequest:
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
        """A server takes the model's folder, not its config."""
        path = Path(self.model)
        return (
            str((path.parent if path.is_file() else path).absolute())
            if path.exists()
            else self.model
        )


def plan(request: PlanRequest) -> Forecast:
    model = Architecture(read_model(request.model), request.weights)
    system, framework = system_named(request.system), framework_named(request.framework)
    estimator = Estimator(system, framework, request.mode, request.database)
    usual = Case(model, system.name, framework, Layout(), request.demand)
    command = commands.usual_command(framework.name, request.served_name, is_amd=system.is_amd)
    forecast = Forecast(
        subject=wording.subject(request.served_name, usual, request.gpus, request.kv_dtype),
        limits_ms=request.limits_ms,
        notes=wording.notes(estimator, usual),
    )

    def results_of(case: Case) -> list[LoadResult]:
        return layouts.sweep(estimator, case, request.limits_ms)

    def best_of(variants: Sequence[Layout]) -> PlanOption:
        cases = [replace(usual, layout=layout) for layout in variants]
        case, best = cases[0], options.estimated(cases[0], cases[0].layout.name, results_of)
        for other in cases[1:]:
            option = options.estimated(other, other.layout.name, results_of)
            if option.results and options.is_clearly_better(forecast, option, best):
                case, best = other, option
        options.add_trust(forecast, best, estimator, case)
        best.params, best.script = commands.launch_of(command, case.layout, is_amd=system.is_amd)
        return best

    groups = [
        [replace(layout, max_batched_tokens=budget) for budget in _TOKEN_BUDGETS]
        for layout in layouts.aggregated(model, request.gpus, request.kv_dtype)
        if not layout.ep or layout.tp > 1 or framework.shards_experts_over_replicas
    ]
    found = [
        best_of(each) for each in (*groups, *layouts.disaggregated(request.gpus, request.kv_dtype))
    ]
    if not any(option.results for option in found):
        most_split = max(found[: len(groups)], key=lambda option: "dp=" not in option.name)
        raise InputError(f"no layout can be estimated; at {most_split.name}, {most_split.refusal}")
    forecast.options = [*options.ranked(forecast, found), *_measured(estimator, usual)]
    return forecast


def _measured(estimator: Estimator, usual: Case) -> Iterator[PlanOption]:
    """The operator's own results for this model, at much the same lengths."""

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
            name=f"{layout.name}{' kv=fp8' * (layout.kv_dtype == 'fp8')}",
            gpus=layout.gpus,
            origin="measured",
            results=[by_load[load] for load in sorted(by_load)],
        )
