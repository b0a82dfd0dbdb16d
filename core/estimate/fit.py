"""This module fits the constants to measured runs, and finds the errors on runs left out.

The fit is by robust least squares on the logarithms of the errors.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.calibration import ANY, COVERAGE, Band, Calibration, features_of, key_of
from rocmtune.core.estimate.kernel_model import CONSTANT_NAMES, Constants, KernelModel
from rocmtune.core.estimate.simulator import METRICS, Observation, Simulator
from rocmtune.core.estimate.system import system_named

Floats = NDArray[np.float64]
KernelsOf = Callable[[Constants], KernelModel]

# How far a row's throughput, TPOT and TTFT scatter around any smooth model.
_SCATTER = np.array([0.12, 0.12, 0.35])
# How far a constant's logarithm may stray: pooled from its default, and then for one GPU, one
# framework, and one pair. These are tight because the rows of a sweep err together, and so say
# less than their number suggests.
_POOLED, _OF_A_GPU, _OF_A_FRAMEWORK, _OF_A_PAIR = 0.4, 0.12, 0.18, 0.09
# NVIDIA's GPUs run other kernels and another runtime.
_OF_ANOTHER_VENDORS_GPU = 0.4
_OF_AN_OPERATOR = 0.4
# Neither a GPU nor a framework has a say in which experts a token takes.
_ONLY_POOLED = ("routing_variance",)
_ROUNDS, _ROUNDS_OF_A_REFINEMENT = 10, 4
_LONGEST_STEP = 0.7
_SETTLED = 0.01
# The slopes take most of a fit's time, and stay good enough over a move of this length.
_SLOPES_LAST = 0.1
_NUDGE = 1e-4
_FOLDS = 6


def fit(observations: Sequence[Observation]) -> Calibration:
    """Returns a calibration that is fitted to the runs, with no error bands yet.

    A pair's constants are the pooled ones, shifted for its GPU, its framework and itself. A run
    with an unknown acceptance rate cannot say how long its steps took, so it is not used.
    """
    observations = [each for each in observations if not each.case.assumes_acceptance]
    by_pair: dict[tuple[str, str], list[Observation]] = defaultdict(list)
    for observation in observations:
        by_pair[observation.case.pair].append(observation)
    spreads = {(ANY, ANY): _POOLED}
    for gpu, framework in sorted(by_pair):
        is_amd = system_named(gpu, with_probe=False).is_amd
        spreads[gpu, ANY] = _OF_A_GPU if is_amd else _OF_ANOTHER_VENDORS_GPU
        spreads[ANY, framework] = _OF_A_FRAMEWORK
        spreads[gpu, framework] = _OF_A_PAIR

    def terms(pair: tuple[str, str]) -> Floats:
        applies = [all(a in (ANY, b) for a, b in zip(k, pair, strict=True)) for k in spreads]
        shifted = np.diag([float(name not in _ONLY_POOLED) for name in CONSTANT_NAMES])
        own = np.kron(np.array(applies[1:], dtype=float), shifted)
        return np.hstack([np.eye(len(CONSTANT_NAMES)), own])

    def kernels_of(gpu: str) -> KernelsOf:
        system = system_named(gpu, with_probe=False)
        return lambda constants: KernelModel(system, constants, "empirical")

    start = np.array(Constants().as_vector())
    groups = [(terms(pair), kernels_of(pair[0]), rows) for pair, rows in by_pair.items()]
    shifts = _solve(start, groups, np.repeat(list(spreads.values()), len(CONSTANT_NAMES)), _ROUNDS)
    return Calibration(
        constants={
            key_of(*pair): _rounded(start + terms(pair) @ shifts) for pair in sorted(spreads)
        },
        features=sorted({name for row in observations for name in features_of(row.case)}),
        models={
            key_of(*pair): sorted({row.case.model.outline for row in rows})
            for pair, rows in sorted(by_pair.items())
        },
    )


def refine(constants: Constants, kernels_of: KernelsOf, own: Sequence[Observation]) -> Constants:
    """Moves one pair's constants as far as the operator's own runs give reason to."""
    start, each = np.array(constants.as_vector()), np.eye(len(CONSTANT_NAMES))
    spreads = np.full(len(CONSTANT_NAMES), _OF_AN_OPERATOR)
    shifts = _solve(start, [(each, kernels_of, own)], spreads, _ROUNDS_OF_A_REFINEMENT)
    return Constants.of_vector((start + shifts).tolist())


def log_errors(kernels: KernelModel, observations: Sequence[Observation]) -> Floats:
    """Returns the logarithms of measurement over estimate, with a row for each observation.

    An entry is NaN where either is missing.
    """
    simulator = Simulator(kernels)
    found = np.full((len(observations), len(_SCATTER)), np.nan)
    for row, observation in zip(found, observations, strict=True):
        try:
            pairs = zip(observation.measured, simulator.figures(observation.case), strict=True)
        except InputError:
            continue
        row[:] = [math.log(real / ours) if real else math.nan for real, ours in pairs]
    return found


def _solve(
    start: Floats,
    groups: Sequence[tuple[Floats, KernelsOf, Sequence[Observation]]],
    spreads: Floats,
    rounds: int,
) -> Floats:
    """Returns the shifts of the constants that fit best, by Gauss-Newton.

    Each group's errors depend on only its own few sums of the shifts.
    """

    def residuals(vector: Floats, kernels_of: KernelsOf, rows: Sequence[Observation]) -> Floats:
        errors = log_errors(kernels_of(Constants.of_vector(vector.tolist())), rows)
        scaled: Floats = np.nan_to_num(errors / _SCATTER).ravel()
        return scaled

    shifts = np.zeros(len(spreads))
    slopes_at: dict[int, tuple[Floats, Floats]] = {}
    for _ in range(rounds):
        curvature, slope = np.diag(spreads**-2.0), shifts / spreads**2
        for group, (terms, kernels_of, rows) in enumerate(groups):
            vector = start + terms @ shifts
            here = residuals(vector, kernels_of, rows)
            if group not in slopes_at or np.abs(vector - slopes_at[group][0]).max() > _SLOPES_LAST:
                nudged = (vector + _NUDGE * axis for axis in np.eye(len(vector)))
                slopes = np.stack([residuals(v, kernels_of, rows) - here for v in nudged], axis=1)
                slopes_at[group] = vector, slopes
            jacobian = slopes_at[group][1] / _NUDGE @ terms
            # A row that is far off, as when a library picks a poor kernel, pulls only linearly.
            weights = 1 / np.sqrt(1 + here**2)
            curvature += jacobian.T @ (jacobian * weights[:, None])
            slope += jacobian.T @ (here * weights)
        step = np.linalg.solve(curvature, -slope)
        longest = np.abs(step).max()
        shifts += step * _LONGEST_STEP / max(longest, _LONGEST_STEP)
        if longest < _SETTLED:
            break
    return shifts


def _rounded(vector: Floats) -> Constants:
    exact = Constants.of_vector(vector.tolist())
    return Constants(*(float(f"{getattr(exact, name):.4g}") for name in CONSTANT_NAMES))


def folds_of_sweeps(observations: Sequence[Observation]) -> list[object]:
    """Returns each observation's fold, such that a sweep is left out whole."""
    sweeps = sorted({observation.sweep for observation in observations})
    return [sweeps.index(observation.sweep) % _FOLDS for observation in observations]


def folds_of_models(observations: Sequence[Observation]) -> list[object]:
    """Returns each observation's fold, such that a model is left out in all its precisions."""
    return [observation.case.model.outline.rpartition(" ")[0] for observation in observations]


def errors_of(calibration: Calibration, observations: Sequence[Observation]) -> Floats:
    def kernels(gpu: str, framework: str) -> KernelModel:
        constants = calibration.constants_for(gpu, framework)
        return KernelModel(system_named(gpu, with_probe=False), constants, "empirical")

    return np.concatenate([log_errors(kernels(*each.case.pair), [each]) for each in observations])


def left_out_errors(observations: Sequence[Observation], folds: Sequence[object]) -> Floats:
    """Returns each row's errors under a fit to the other folds, or NaN if there are none."""
    found = np.full((len(observations), len(METRICS)), np.nan)
    for fold in dict.fromkeys(folds):
        left_out = [index for index, each in enumerate(folds) if each == fold]
        if kept := [row for row, each in zip(observations, folds, strict=True) if each != fold]:
            found[left_out] = errors_of(fit(kept), [observations[index] for index in left_out])
    return found


def band_of(errors: Floats) -> Band:
    """Returns the band that spans `COVERAGE` of the errors, and always holds the estimate."""
    ends = (1 - COVERAGE) / 2, (1 + COVERAGE) / 2
    band = {}
    for metric, column in zip(METRICS, errors.T, strict=True):
        if np.isfinite(column).any():
            low, high = np.exp(np.nanquantile(column, ends)).round(3).tolist()
            band[metric] = min(low, 1.0), max(high, 1.0)
    return band


def mean_absolute_errors(errors: Floats) -> list[float]:
    """Returns each metric's mean error, as a share of the measured values."""
    return list(np.nanmean(np.abs(np.exp(-errors) - 1), axis=0))


def calibrate(
    observations: Sequence[Observation], credit: str, report: Callable[[str, Floats], None]
) -> Calibration:
    """Returns a fit to all the runs, with the bands of the errors on runs left out.

    If there are runs on AMD GPUs, the bands come from those alone.
    """
    bands = {}
    observations = [each for each in observations if not each.case.assumes_acceptance]
    if not observations:
        raise InputError("every row drafts tokens, so a fit needs their acceptance column")
    is_amd = np.array([system_named(e.case.system, with_probe=False).is_amd for e in observations])
    for field, what, folds in (
        ("band_of_known_models", "sweeps", folds_of_sweeps(observations)),
        ("band_of_other_models", "models", folds_of_models(observations)),
    ):
        errors = left_out_errors(observations, folds)[is_amd | (not is_amd.any())]
        report(what, errors)
        bands[field] = band_of(errors)
    return fit(observations).model_copy(update={"credit": credit, **bands})
