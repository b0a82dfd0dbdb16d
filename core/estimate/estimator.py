"""This module is the estimator's entry point, which joins the calibration and the database."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import calibration, database, database_rows, speculation
from rocmtune.core.estimate.calibration import Band, features_of
from rocmtune.core.estimate.database import KernelRow, ServingRow
from rocmtune.core.estimate.deployment import Framework
from rocmtune.core.estimate.kernel_model import Constants, KernelModel, LookupMode
from rocmtune.core.estimate.simulator import METRICS, Case, Observation, Simulator, prompt_at
from rocmtune.core.estimate.system import System
from rocmtune.core.session.records import Metrics

_MOST_OWN_RESULTS = 48
_TIMED_ORIGINS = {"measured", "interpolated", "extrapolated"}
_ORIGIN_WORDS = {
    "measured": "timed on this kind of GPU",
    "interpolated": "interpolated between timed kernels",
    "extrapolated": "extrapolated from timed kernels",
    "empirical": "from a formula that is fitted to whole servers' results",
    "sol": "from the GPU's peak rates",
}


@dataclass(frozen=True)
class Trust:
    """This says what an estimate rests on, and how far off it may be."""

    band: Band
    origins: dict[str, float]
    unvalidated: list[str]


class Estimator:
    """An estimator predicts servers on one kind of GPU under one framework.

    It starts from the shipped calibration, and refines that on the operator's own results.
    """

    def __init__(
        self,
        system: System,
        framework: Framework,
        mode: LookupMode = "hybrid",
        path: Path | None = None,
        fresh: Sequence[Observation] = (),
    ) -> None:
        """Reads the database at `path`. `fresh` results take the place of their stored copies."""
        self.system, self.framework, self.mode = system, framework, mode
        path, keys = path or database.usual_path(), system.hardware_keys
        timings = database.read(path, KernelRow, keys) if mode in ("hybrid", "silicon") else []
        surfaces = database_rows.surfaces_of(timings, framework.name)
        stored = database_rows.observations_in(
            database.read(path, ServingRow, keys), framework.name
        )
        again = {observation.sweep for observation in fresh}
        self.own_results = [*fresh, *(each for each in stored if each.sweep not in again)]
        self._calibration = calibration.shipped()
        constants = self._calibration.constants_for(system.name, framework.name)

        def kernels_of(constants: Constants) -> KernelModel:
            return KernelModel(system, constants, mode, surfaces)

        usable = [each for each in self.own_results if not each.case.assumes_acceptance]
        self.refined_by = usable[:_MOST_OWN_RESULTS] if mode != "sol" else []
        if self.refined_by:
            from rocmtune.core.estimate import fit

            constants = fit.refine(constants, kernels_of, self.refined_by)
        self.simulator = Simulator(kernels_of(constants))
        self._chances: dict[str, float | None] = {}

    def metrics(self, case: Case) -> Metrics:
        """Returns the estimate, under the names that a measured load's metrics have.

        Raises `InputError` for a layout that cannot run.
        """
        flow = self.simulator.flow(self._with_own_acceptance(case))
        found = dict(zip(METRICS, (flow.output_tok_s, flow.tpot_ms, flow.ttft_ms), strict=True))
        return derived(case, found) | {"batch": flow.batch, "kv_cache_requests": flow.capacity}

    def trust(self, case: Case) -> Trust:
        """Returns the case's error band, its kernel times' origins, and what is unvalidated."""
        case = self._with_own_acceptance(case)
        demand, (decoder, prefiller) = case.demand, self.simulator.replicas(case)
        gained = speculation.tokens_per_step(case.layout.draft_tokens, demand.draft_chance)
        prompt, batch = prompt_at(prefiller or decoder, demand), self.simulator.flow(case).batch
        origins = decoder.origins(batch, prompt, demand.output_tokens / gained)
        if self.mode == "sol":
            return Trust({}, origins, [])
        known, own = self._calibration, [each.case for each in self.refined_by]
        seen = {*known.features, *(feature for each in own for feature in features_of(each))}
        unvalidated = [feature for feature in features_of(case) if feature not in seen]
        if _TIMED_ORIGINS & origins.keys() and not own:
            unvalidated.append("kernel timings")
        is_known = known.knows(case) or any(e.model.outline == case.model.outline for e in own)
        is_sure = is_known and not unvalidated
        band = known.band_of_known_models if is_sure else known.band_of_other_models
        if case.assumes_acceptance:
            band = widened_for_acceptance(band, self.simulator, case)
        return Trust(band, origins, unvalidated)

    def acceptance_text(self, case: Case, depth: int) -> str:
        """Returns the acceptance rate that an estimate at this depth uses, and where it is from."""
        chance = self._with_own_acceptance(_at_depth(case, depth)).demand.draft_chance
        rate = f"{speculation.acceptance_at(depth, chance):.0%} of drafted tokens are accepted"
        if chance is None:
            return f"it is assumed that {rate} at depth {depth}; your own results replace that"
        source = "your own results imply" if case.demand.draft_chance is None else "you gave"
        return f"{rate} at depth {depth}, as {source}"

    def _with_own_acceptance(self, case: Case) -> Case:
        """Returns the case, with the acceptance of the operator's results if it states none."""
        if not case.assumes_acceptance or self.mode == "sol":
            return case
        if (outline := case.model.outline) not in self._chances:
            own = [each for each in self.own_results if each.case.model.outline == outline]
            self._chances[outline] = implied_chance(self.simulator, own[:_MOST_OWN_RESULTS])
        return _at_chance(case, self._chances[outline])


def _at_depth(case: Case, depth: int) -> Case:
    return replace(case, layout=replace(case.layout, draft_tokens=depth))


def _at_chance(case: Case, chance: float | None) -> Case:
    return replace(case, demand=replace(case.demand, draft_chance=chance))


def implied_chance(simulator: Simulator, results: Sequence[Observation]) -> float | None:
    """Returns the median chance of acceptance in those of the results that drafted tokens.

    A result that does not state its own has the one that explains its TPOT, or its throughput.
    """

    def chance_in(result: Observation) -> float | None:
        case, (output_tok_s, tpot_ms, _) = result.case, result.measured
        if not case.assumes_acceptance or not (tpot_ms or output_tok_s):
            return case.demand.draft_chance

        def is_enough(chance: float) -> bool:
            flow = simulator.flow(_at_chance(case, chance))
            return flow.tpot_ms <= tpot_ms if tpot_ms else flow.output_tok_s >= (output_tok_s or 0)

        try:
            return speculation.lowest_chance(is_enough)
        except InputError:
            return None

    chances = [chance_in(each) for each in results if each.case.layout.draft_tokens]
    known = [chance for chance in chances if chance is not None]
    return statistics.median(known) if known else None


def widened_for_acceptance(band: Band, simulator: Simulator, case: Case) -> Band:
    """Returns a band that also spans the acceptance rates which servers are seen to have."""
    usual, found = simulator.figures(case), {}
    ends = [simulator.figures(_at_chance(case, chance)) for chance in speculation.CHANCES]
    for index, metric in enumerate(METRICS):
        if metric in band:
            ratios = [1, *(figures[index] / usual[index] for figures in ends)]
            found[metric] = band[metric][0] * min(ratios), band[metric][1] * max(ratios)
    return found


def origins_text(origins: dict[str, float]) -> str:
    """Returns where the kernels' times come from, in words that need no glossary."""
    shown = {origin: share for origin, share in origins.items() if share > 0.005}
    text = ", ".join(
        f"{'all' if len(shown) == 1 else format(share, '.0%')} {_ORIGIN_WORDS[origin]}"
        for origin, share in shown.items()
    )
    return text if _TIMED_ORIGINS & origins.keys() else f"none was measured; {text}"


def derived(case: Case, figures: Metrics) -> Metrics:
    """Returns the figures, with the other metrics that follow from them."""
    found, demand = dict(figures), case.demand
    if rate := figures.get("output_tok_s"):
        found["tok_s_per_gpu"] = rate / case.layout.gpus
        found["total_tok_s_per_gpu"] = found["tok_s_per_gpu"] * (
            1 + demand.input_tokens / demand.output_tokens
        )
    if tpot_ms := figures.get("tpot_mean_ms"):
        found["tok_s_per_user"] = 1000 / tpot_ms
        if ttft_ms := figures.get("ttft_mean_ms"):
            found["e2e_mean_ms"] = ttft_ms + tpot_ms * (demand.output_tokens - 1)
    return found
