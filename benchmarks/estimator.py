"""How well does the estimator predict runs and kernels that it has not seen?

python -m benchmarks.estimator ../shared/data

That folder has models/, aiter/ and serving/, with measured.csv, newer_models.csv and
h100_reference.csv.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rocmtune.core.estimate import calibration, database_rows, fit, results_table
from rocmtune.core.estimate.calibration import Band, Calibration
from rocmtune.core.estimate.database import KernelRow
from rocmtune.core.estimate.estimator import implied_chance, widened_for_acceptance
from rocmtune.core.estimate.fit import Floats
from rocmtune.core.estimate.kernel_model import IDEAL, KernelModel, LookupMode, Surfaces
from rocmtune.core.estimate.simulator import METRICS, Observation, Simulator
from rocmtune.core.estimate.system import system_named

SYSTEM_OF_HARDWARE = {"gfx950/256": "mi355x", "gfx942/304": "mi300x"}
KERNEL_FOLDS = 10
# These runs are of 24 May 2026. ATOM did not load this model's drafter until 28 May (its PR 966).
DRAFTER_WAS_NOT_LOADED = "qwen3_5"


def shares(values: Sequence[float]) -> str:
    return " / ".join(f"{value:.1%}" for value in values)


def show(label: str, errors: Floats) -> None:
    missing = np.isnan(errors[:, 0]).sum()
    found = shares(fit.mean_absolute_errors(errors))
    print(f"{label}: {found} over {len(errors)} rows, {missing} of them without an estimate")


def coverage(errors: Floats, folds: Sequence[object]) -> list[float]:
    """Returns the share of rows inside a band that is made from the other folds' errors alone."""
    inside = np.full(errors.shape, np.nan)
    for fold in set(folds):
        own = np.array([each == fold for each in folds])
        band = np.log([fit.band_of(errors[~own])[metric] for metric in METRICS])
        inside[own] = (band[:, 0] <= errors[own]) & (errors[own] <= band[:, 1])
    inside[np.isnan(errors)] = np.nan
    return list(np.nanmean(inside, axis=0))


def share_within(errors: Floats, bands: Sequence[Band]) -> str:
    ends = np.log([[band[metric] for metric in METRICS] for band in bands])
    return shares(((ends[:, :, 0] <= errors) & (errors <= ends[:, :, 1])).mean(axis=0))


def serving(
    earlier: list[Observation], newer: list[Observation], nvidia: list[Observation]
) -> Band:
    """Prints the errors of each way of leaving runs out, and returns the earlier models' band."""
    everything = earlier + newer + nvidia
    source = np.repeat(["earlier", "newer", "nvidia"], [len(earlier), len(newer), len(nvidia)])
    is_amd, amd_rows = source != "nvidia", len(earlier) + len(newer)
    pairs: list[object] = [each.case.pair for each in everything]
    for what, folds in (
        ("sweeps", fit.folds_of_sweeps(everything)),
        ("a GPU and framework", pairs),
        ("a model", fit.folds_of_models(everything)),
    ):
        errors = fit.left_out_errors(everything, folds)
        show(f"{what} left out, the earlier models on AMD", errors[source == "earlier"])
        show("  the newer models", errors[source == "newer"])
        for fold in dict.fromkeys(folds[:amd_rows]) if what != "sweeps" else ():
            show(f"  {fold}", errors[is_amd & np.array([each == fold for each in folds])])
        show("  H100", errors[~is_amd])
        held = shares(coverage(errors[is_amd], folds[:amd_rows]))
        print(f"  the {calibration.COVERAGE:.0%} band holds {held} of the AMD rows", flush=True)
    return fit.band_of(errors[source == "earlier"])


def at_chance(rows: list[Observation], chance: float | None) -> list[Observation]:
    demands = (replace(row.case.demand, draft_chance=chance) for row in rows)
    return [
        replace(row, case=replace(row.case, demand=demand))
        for row, demand in zip(rows, demands, strict=True)
    ]


def newer_models(fitted: Calibration, band: Band, newer: list[Observation]) -> None:
    """Prints the errors on the newer runs, of a fit and a band that have seen none of them."""
    print("the newer runs, all left out together")
    groups = defaultdict(list)
    for row in newer:
        groups[row.case.model.config.model_type, row.case.layout.draft_tokens].append(row)
    system, framework = newer[0].case.pair
    constants = fitted.constants_for(system, framework)
    simulator = Simulator(
        KernelModel(system_named(system, with_probe=False), constants, "empirical")
    )
    drafting = [row for row in newer if row.case.layout.draft_tokens]
    show("  speculation, at the assumed acceptance", fit.errors_of(fitted, drafting))
    for (model, depth), rows in groups.items():
        errors = fit.errors_of(fitted, rows)
        show(f"  {model}, {depth} drafted", errors)
        bands = [widened_for_acceptance(band, simulator, row.case) for row in rows]
        print(f"    its band holds {share_within(errors, bands)}")
        if not depth:
            continue
        if model.startswith(DRAFTER_WAS_NOT_LOADED):
            show("    given that none was accepted", fit.errors_of(fitted, at_chance(rows, 0)))
        # As an operator would, who has measured one load at other lengths. Each load is tried.
        learnt = [
            fit.errors_of(fitted, at_chance(others, implied_chance(simulator, [row])))
            for row in rows
            if (others := [each for each in rows if each.sweep != row.sweep])
        ]
        show("    given one run of its other sweep", np.concatenate(learnt))
        print(f"    its band then holds {share_within(np.concatenate(learnt), [band])}")


def errors_in(mode: LookupMode, row: Observation, surfaces: Surfaces | None = None) -> Floats:
    constants = calibration.shipped().constants_for(*row.case.pair)
    system = system_named(row.case.system, with_probe=False)
    return fit.log_errors(KernelModel(system, constants, mode, surfaces), [row])


def bounds(rows: list[Observation]) -> None:
    nearness = np.exp(np.concatenate([errors_in("sol", row) for row in rows]) * [1, -1, -1])
    beaten = (nearness > 1).any(axis=1).sum()
    print(f"{beaten} rows beat their bound; the nearest reach {shares(np.nanmax(nearness, 0))}")


def kernels(rows: list[KernelRow]) -> None:
    by_hardware = defaultdict(list)
    for row in rows:
        by_hardware[row.hardware].append(row)
    errors: dict[str, list[float]] = defaultdict(list)
    for hardware, own in by_hardware.items():
        own = list({database_rows.op_in(row): row for row in own}.values())
        folds = np.random.default_rng(0).permutation(len(own)) % KERNEL_FOLDS
        # Only extrapolation needs a roofline, and the other parts have none.
        name = SYSTEM_OF_HARDWARE.get(hardware)
        constants = calibration.shipped().constants_for(name, "atom") if name else IDEAL
        for fold in range(KERNEL_FOLDS):
            kept = [row for row, each in zip(own, folds, strict=True) if each != fold]
            system = system_named(name or "mi300x", with_probe=False)
            model = KernelModel(
                system, constants, "hybrid", database_rows.surfaces_of(kept, "atom")
            )
            for row in (row for row, each in zip(own, folds, strict=True) if each == fold):
                op = database_rows.op_in(row)
                answer = model.time_of(op)
                if name or answer.origin == "interpolated":
                    errors[answer.origin].append(abs(answer.time_us / row.time_us - 1))
                if name:
                    errors["no timings"].append(abs(model.empirical_us(op) / row.time_us - 1))
    print(f"AITER's rows, a tenth left out at a time: {dict(Counter(r.hardware for r in rows))}")
    for origin, found in errors.items():
        middle, high = statistics.median(found), np.quantile(found, 0.9)
        print(f"  {origin}: {len(found)} rows, median {middle:.1%}, 90th percentile {high:.1%}")


def with_the_tables(rows: list[Observation], timings: list[KernelRow]) -> None:
    rows = [row for row in rows if row.case.system == "mi355x"]
    own = [row for row in timings if SYSTEM_OF_HARDWARE.get(row.hardware) == "mi355x"]
    surfaces = database_rows.surfaces_of(own, "atom")
    modes: tuple[LookupMode, ...] = ("empirical", "hybrid")
    for mode in modes:
        errors = np.concatenate([errors_in(mode, row, surfaces) for row in rows])
        show(f"MI355X as fitted, {mode} with those tables imported", errors)


def time_a_plan(models: Path) -> None:
    command = [sys.executable, "-c", "from rocmtune.cli.main import main; main()", "plan"]
    command += ["--model", str(models / "meta-llama--Meta-Llama-3.1-70B"), "--system", "mi355x"]
    command += "--gpus 8 --isl 8192 --osl 1024 --ttft 500 --tpot 30".split()  # noqa: SIM905
    times_s = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(3):
            started_at = time.monotonic()
            env = os.environ | {"ROCMTUNE_HOME": folder}
            subprocess.run(command, env=env, check=True, capture_output=True)
            times_s.append(time.monotonic() - started_at)
    print(f"plan for Llama-3.1-70B on 8 GPUs: {statistics.median(times_s):.1f} s, whole command")


def main(data: Path) -> None:
    amd, newer, nvidia = (
        results_table.read_observations(data / "serving" / name, data / "models")
        for name in ("measured.csv", "newer_models.csv", "h100_reference.csv")
    )
    tables = [path for path in sorted(data.glob("aiter/*.csv")) if "untuned" not in path.name]
    timings = [row for path in tables for row in database_rows.kernel_rows_of_aiter_table(path)]
    time_a_plan(data / "models")
    plain = [row for row in newer if not row.case.layout.draft_tokens]
    bounds(amd + newer + nvidia)
    kernels(timings)
    print("mean absolute errors in throughput / TPOT / TTFT")
    with_the_tables(amd, timings)
    band = serving(amd, plain, nvidia)
    newer_models(fit.fit(amd + nvidia), band, newer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
