"""This module is the estimator's entry point, which joins the calibration and the database."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.estimate import calibration, database, database_rows
from rocmtune.core.estimate.calibration import Band, features_of
from rocmtune.core.estimate.database import KernelRow, ServingRow
from rocmtune.core.estimate.deployment import Framework
from rocmtune.core.estimate.kernel_model import Constants, KernelModel, LookupMode
from rocmtune.core.estimate.simulator import METRICS, Case, Observation, Simulator
from rocmtune.core.estimate.system import System
from rocmtune.core.session.records import Metrics

_MOST_OWN_RESULTS = 48
_TIMED_ORIGINS = {"measured", "interpolated", "extrapolated"}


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

        self.refined_by = self.own_results[:_MOST_OWN_RESULTS] if mode != "sol" else []
        if self.refined_by:
            from rocmtune.core.estimate import fit

            constants = fit.refine(constants, kernels_of, self.refined_by)
        self.simulator = Simulator(kernels_of(constants))

    def metrics(self, case: Case) -> Metrics:
        """Returns the estimate, under the names that a measured load's metrics have.

        Raises `InputError` for a layout that cannot run.
        """
        flow = self.simulator.flow(case)
        found = dict(zip(METRICS, (flow.output_tok_s, flow.tpot_ms, flow.ttft_ms), strict=True))
        return derived(case, found) | {"batch": flow.batch, "kv_cache_requests": flow.capacity}

    def trust(self, case: Case) -> Trust:
        """Returns the case's error band, its kernel times' origins, and what is unvalidated."""
        demand, (decoder, _) = case.demand, self.simulator.replicas(case)
        context = demand.input_tokens + demand.output_tokens / 2
        origins = decoder.origins(self.simulator.flow(case).batch, context, demand.input_tokens)
        if self.mode == "sol":
            return Trust({}, origins, [])
        known, own = self._calibration, [each.case for each in self.refined_by]
        seen = {*known.features, *(feature for each in own for feature in features_of(each))}
        unvalidated = [feature for feature in features_of(case) if feature not in seen]
        if _TIMED_ORIGINS & origins.keys() and not own:
            unvalidated.append("kernel timings")
        is_known = known.knows(case) or any(e.model.outline == case.model.outline for e in own)
        is_sure = is_known and not set(unvalidated) - {calibration.REPLICAS}
        band = known.band_of_known_models if is_sure else known.band_of_other_models
        return Trust(band, origins, unvalidated)


def origins_text(origins: dict[str, float]) -> str:
    return ", ".join(f"{share:.0%} {origin}" for origin, share in origins.items() if share > 0.005)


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
