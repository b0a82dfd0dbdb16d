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
from rocmtune.core.planning import launching, layouts, options, wording
from rocmtune.core.serving import layout_flags
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.points import slo_ratio_of
from rocmtune.core.session.records import LoadResult

_MOST_STREAMS = 1 << 16
# A sweep ends where doubling the load gains less than this.
_SATURATED = 1.03
_TOKEN_BUDGETS = (None, 4096, 65536)
_SAME_LENGTH_WITHIN = 0.12
_USUAL_DEPTHS = (0, 1, 2, 3)
# This replaces the low limit that a framework may set by itself when it drafts.
_SEQUENCES_WHEN_DRAFTING = 256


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
    kv_dtype: str | None = None
    """None is bf16, or fp8 for a model that is only served with that."""
    mode: LookupMode = "hybrid"
    database: Path | None = None
    draft_tokens: Sequence[int] | None = None
    """These depths of speculation are tried. None is a few, if there is anything that drafts."""
    draft_model: str | None = None
    """This EAGLE-3 head drafts in place of the model's own layers."""
    traffic: Path | None = None
    """The demand sums up the requests of this file."""

    @property
    def served_name(self) -> str:
        """Returns the model's name for a server, which takes a folder and not its config."""
        return _served_name(self.model)


def _served_name(model: str) -> str:
    path = Path(model)
    return str((path.parent if path.is_file() else path).absolute()) if path.exists() else model


def plan(request: PlanRequest) -> Forecast:
    """Returns the forecast of every layout, best first, and then the operator's own results."""
    return _Planner(request).forecast()


def usual_case(request: PlanRequest) -> Case:
    """Returns the case that every option of a plan is a variation of."""
    model = Architecture(read_model(request.model), request.weights)
    is_compressed = "compressed attention" in model.kinds_of_attention
    layout = Layout(kv_dtype=request.kv_dtype or ("fp8" if is_compressed else "bf16"))
    system, framework = system_named(request.system), framework_named(request.framework)
    return Case(model, system.name, framework, layout, request.demand)


def usual_command(request: PlanRequest, usual: Case) -> ServerCommand:
    is_amd = system_named(request.system, with_probe=False).is_amd
    return launching.usual_command(usual, request.served_name, is_amd=is_amd)


class _Planner:
    """A planner estimates the options of one request."""

    def __init__(self, request: PlanRequest) -> None:
        self._request = request
        self._usual = usual = usual_case(request)
        _check_the_context(usual)
        self._depths = _depths_of(request, usual.model)
        self._command = usual_command(request, usual)
        self._estimator = Estimator(
            system_named(request.system), usual.framework, request.mode, request.database
        )
        notes = wording.notes(self._estimator, usual, max(self._depths))
        if request.draft_model:
            notes += _check_the_head(request.draft_model)
        if usual.model.config.has_own_code:
            notes.append(wording.RUNS_THE_MODELS_CODE)
        self._forecast = Forecast(
            subject=wording.subject(request.served_name, usual, request.gpus),
            limits_ms=request.limits_ms,
            notes=notes,
        )

    def forecast(self) -> Forecast:
        usual, gpus, forecast = self._usual, self._request.gpus, self._forecast
        estimates = [
            estimate
            for layout in layouts.aggregated(usual, gpus)
            if layout_flags.can_express(self._command, layout)
            for estimate in self._with_and_without_drafts(layout)
        ]
        if 0 in self._depths:
            estimates += map(self._best_of, layouts.disaggregated(usual.layout, gpus))
        if not any(option.results for _, option in estimates):
            _, option = max(estimates, key=lambda e: e[0].layout.tp * e[0].layout.pp)
            raise InputError(f"no layout can be estimated; at {option.name}, {option.refusal}")
        found = [self._completed(*estimate) for estimate in estimates]
        forecast.options = [*options.ranked(forecast, found), *_measured(self._estimator, usual)]
        return forecast

    def _with_and_without_drafts(self, layout: Layout) -> Iterator[tuple[Case, PlanOption]]:
        """Yields the layout at its best token budget, and then also at its best depth."""
        case, plain = self._best_of([replace(layout, max_batched_tokens=b) for b in _TOKEN_BUDGETS])
        if 0 in self._depths:
            yield case, plain
        # The frameworks do not speculate across the stages of a pipeline.
        if any(self._depths) and layout.pp == 1 and (plain.results or 0 not in self._depths):
            most = case.framework.max_seqs_when_drafting and _SEQUENCES_WHEN_DRAFTING * layout.dp
            deep = replace(case.layout, max_seqs=most)
            yield self._best_of([replace(deep, draft_tokens=d) for d in self._depths if d])

    def _best_of(self, variants: Sequence[Layout]) -> tuple[Case, PlanOption]:
        """Returns the first of the variants, unless a later one is clearly better."""

        def results_of(case: Case) -> list[LoadResult]:
            return _sweep(self._estimator, case, self._request.limits_ms)

        cases = [replace(self._usual, layout=layout) for layout in variants]
        case, best = cases[0], options.estimated(cases[0], cases[0].layout.name, results_of)
        for other in cases[1:]:
            option = options.estimated(other, other.layout.name, results_of)
            if option.results and options.is_clearly_better(self._forecast, option, best):
                case, best = other, option
        return case, best

    def _completed(self, case: Case, option: PlanOption) -> PlanOption:
        """Returns the option, with what it rests on and how to start it."""
        if not option.results:
            return option
        estimator, command, layout = self._estimator, self._command, case.layout
        options.add_trust(self._forecast, option, estimator, case)
        head = self._request.draft_model and _served_name(self._request.draft_model)
        params, prefill = (
            launching.params_of(command, replica, case.demand, head) if replica else {}
            for replica in estimator.simulator.replicas(case)
        )
        is_amd = estimator.system.is_amd
        option.script = launching.script_of(command, layout, params, prefill, is_amd=is_amd)
        # A disaggregated layout has two kinds of server, so no one set of flags describes it.
        option.params, option.servers = {} if layout.prefill else params, layout.servers
        return option


def _check_the_context(case: Case) -> None:
    """Raises `InputError` if a server would refuse the usual request. Rarer ones get a note."""
    tokens = case.demand.input_tokens + case.demand.output_tokens
    if (context := case.model.config.context_tokens) and tokens > context:
        raise InputError(
            f"a request has {tokens:.0f} tokens with its reply, and the model's context holds "
            f"{context}; plan for shorter requests, or with a config whose context is extended"
        )


def _check_the_head(name: str) -> list[str]:
    """Raises `InputError` for a whole model, and returns a note on a head that cannot be read."""
    try:
        config = read_model(name)
    except InputError:
        return [f"the config of {name} could not be read, so it is taken to be an EAGLE-3 head"]
    layers = config.optional("num_hidden_layers")
    if layers > 1 and "eagle" not in str(config.get("architectures")).lower():
        raise InputError(
            f"{name} is a whole model of {layers} layers, and --draft-model takes an EAGLE-3 "
            "head; drafting with a second model is not modelled"
        )
    return []


def _depths_of(request: PlanRequest, model: Architecture) -> Sequence[int]:
    can_draft = model.config.has_draft_layers or request.draft_model is not None
    if request.draft_tokens is None:
        return _USUAL_DEPTHS if can_draft else (0,)
    if any(request.draft_tokens) and not can_draft:
        raise InputError(
            f"{request.model} has no layers that draft tokens; name an EAGLE-3 head for it with "
            "--draft-model"
        )
    return sorted(set(request.draft_tokens))


def _measured(estimator: Estimator, usual: Case) -> Iterator[PlanOption]:
    """Yields the operator's own results for this model, at much the same lengths."""

    def is_alike(demand: Demand) -> bool:
        hits_apart = abs(demand.prefix_hit_rate - usual.demand.prefix_hit_rate)
        return (
            not demand.is_rate
            and hits_apart <= _SAME_LENGTH_WITHIN
            and all(
                math.isclose(
                    getattr(demand, name), getattr(usual.demand, name), rel_tol=_SAME_LENGTH_WITHIN
                )
                for name in ("input_tokens", "output_tokens")
            )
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


def _sweep(estimator: Estimator, case: Case, limits_ms: Mapping[str, float]) -> list[LoadResult]:
    """Returns results at doubling loads up to saturation, and at the highest load within limits."""

    def at(load: int) -> LoadResult:
        return LoadResult(
            load, estimator.metrics(replace(case, demand=replace(case.demand, load=load)))
        )

    def is_within(result: LoadResult) -> bool:
        return slo_ratio_of(result.metrics, limits_ms) <= 1

    results = [at(case.layout.replicas)]
    while results[-1].load < _MOST_STREAMS:
        result = at(2 * int(results[-1].load))
        if result.metrics["output_tok_s"] < _SATURATED * results[-1].metrics["output_tok_s"]:
            break
        results.append(result)
        if (held := int(result.metrics["kv_cache_requests"]) * case.layout.replicas) < result.load:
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
