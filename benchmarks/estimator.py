"""How well does the estimator predict runs and kernels that it has not seen?

python -m benchmarks.estimator ../shared/data

That folder has serving/measured.csv, serving/h100_reference.csv, models/ and aiter/.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rocmtune.core.estimate import calibration, database_rows, fit, results_table
from rocmtune.core.estimate.database import KernelRow
from rocmtune.core.estimate.fit import Floats
from rocmtune.core.estimate.kernel_model import IDEAL, KernelModel, LookupMode, Surfaces
from rocmtune.core.estimate.simulator import METRICS, Observation
from rocmtune.core.estimate.system import system_named

SYSTEM_OF_HARDWARE = {"gfx950/256": "mi355x", "gfx942/304": "mi300x"}
KERNEL_FOLDS = 10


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


def serving(amd: list[Observation], nvidia: list[Observation]) -> None:
    everything = amd + nvidia
    is_amd = np.arange(len(everything)) < len(amd)
    pairs: list[object] = [each.case.pair for each in everything]
    for what, folds in (
        ("sweeps", fit.folds_of_sweeps(everything)),
        ("a model", fit.folds_of_models(everything)),
        ("a GPU and framework", pairs),
    ):
        errors = fit.left_out_errors(everything, folds)
        show(f"{what} left out, AMD", errors[is_amd])
        for fold in dict.fromkeys(folds[: len(amd)]) if what != "sweeps" else ():
            show(f"  {fold}", errors[is_amd & np.array([each == fold for each in folds])])
        show("  H100", errors[~is_amd])
        held = shares(coverage(errors[is_amd], folds[: len(amd)]))
        print(f"  the {calibration.COVERAGE:.0%} band holds {held} of the AMD rows")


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
    amd, nvidia = (
        results_table.read_observations(data / "serving" / name, data / "models")
        for name in ("measured.csv", "h100_reference.csv")
    )
    tables = [path for path in sorted(data.glob("aiter/*.csv")) if "untuned" not in path.name]
    timings = [row for path in tables for row in database_rows.kernel_rows_of_aiter_table(path)]
    time_a_plan(data / "models")
    bounds(amd + nvidia)
    kernels(timings)
    print("mean absolute errors in throughput / TPOT / TTFT")
    with_the_tables(amd, timings)
    serving(amd, nvidia)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
