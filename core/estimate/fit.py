"""Fits the constants to measured runs, by robust least squares on the logarithms of the errors."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.calibration import ANY, Calibration, features_of, key_of
from rocmtune.core.estimate.constants import NAMES, Constants
from rocmtune.core.estimate.kernel_model import KernelModel
from rocmtune.core.estimate.simulator import Observation, Simulator
from rocmtune.core.estimate.system import system_named

Floats = NDArray[np.float64]
KernelsOf = Callable[[Constants], KernelModel]

# How far a row's throughput, TPOT and TTFT scatter around any smooth model.
_SCATTER = np.array([0.12, 0.12, 0.35])
# How far a constant's logarithm may stray: pooled from its default, and then for one GPU, one
# framework, and one pair.
_POOLED, _OF_A_GPU, _OF_A_FRAMEWORK, _OF_A_PAIR = 0.7, 0.2, 0.3, 0.15
_OF_AN_OPERATOR = 0.4
_ROUNDS, _ROUNDS_OF_A_REFINEMENT = 10, 4
_LONGEST_STEP = 0.7
_SETTLED = 0.01
_NUDGE = 1e-4


def fit(observations: Sequence[Observation]) -> Calibration:
    """A pair's constants are the pooled ones, moved for its GPU, its framework and itself."""
    by_pair: dict[tuple[str, str], list[Observation]] = defaultdict(list)
    for observation in observations:
        by_pair[observation.case.pair].append(observation)
    spreads = {(ANY, ANY): _POOLED}
    for gpu, framework in sorted(by_pair):
        spreads |= {(gpu, ANY): _OF_A_GPU, (ANY, framework): _OF_A_FRAMEWORK}
        spreads[gpu, framework] = _OF_A_PAIR

    def terms(pair: tuple[str, str]) -> Floats:
        applies = [all(a in (ANY, b) for a, b in zip(k, pair, strict=True)) for k in spreads]
        return np.kron(np.array(applies, dtype=float), np.eye(len(NAMES)))

    def kernels_of(gpu: str) -> KernelsOf:
        system = system_named(gpu, with_probe=False)
        return lambda constants: KernelModel(system, constants, "empirical")

    start = np.array(Constants().as_vector())
    groups = [(terms(pair), kernels_of(pair[0]), rows) for pair, rows in by_pair.items()]
    shifts = _solve(start, groups, np.repeat(list(spreads.values()), len(NAMES)), _ROUNDS)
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
    start, each = np.array(constants.as_vector()), np.eye(len(NAMES))
    spreads = np.full(len(NAMES), _OF_AN_OPERATOR)
    shifts = _solve(start, [(each, kernels_of, own)], spreads, _ROUNDS_OF_A_REFINEMENT)
    return Constants.of_vector((start + shifts).tolist())


def log_errors(kernels: KernelModel, observations: Sequence[Observation]) -> Floats:
    """Measured over estimated, a row for each. NaN where either is missing."""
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
    """Gauss-Newton, in which each group's errors depend on only its own few sums of the shifts."""

    def residuals(vector: Floats, kernels_of: KernelsOf, rows: Sequence[Observation]) -> Floats:
        errors = log_errors(kernels_of(Constants.of_vector(vector.tolist())), rows)
        scaled: Floats = np.nan_to_num(errors / _SCATTER).ravel()
        return scaled

    shifts = np.zeros(len(spreads))
    for _ in range(rounds):
        curvature, slope = np.diag(spreads**-2.0), shifts / spreads**2
        for terms, kernels_of, rows in groups:
            vector = start + terms @ shifts
            here = residuals(vector, kernels_of, rows)
            nudged = (vector + _NUDGE * axis for axis in np.eye(len(vector)))
            slopes = np.stack([residuals(v, kernels_of, rows) - here for v in nudged], axis=1)
            jacobian = slopes / _NUDGE @ terms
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
    return Constants(*(float(f"{getattr(exact, name):.4g}") for name in NAMES))
