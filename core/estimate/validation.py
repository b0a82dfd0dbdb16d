"""Errors on runs that a fit has not seen, and the error bands that follow from them."""

from collections.abc import Callable, Sequence

import numpy as np

from rocmtune.core.estimate.calibration import COVERAGE, Band, Calibration
from rocmtune.core.estimate.fit import Floats, fit, log_errors
from rocmtune.core.estimate.kernel_model import KernelModel
from rocmtune.core.estimate.simulator import METRICS, Observation
from rocmtune.core.estimate.system import system_named

_FOLDS = 6


def folds_of_sweeps(observations: Sequence[Observation]) -> list[object]:
    sweeps = sorted({observation.sweep for observation in observations})
    return [sweeps.index(observation.sweep) % _FOLDS for observation in observations]


def folds_of_models(observations: Sequence[Observation]) -> list[object]:
    """A model is left out in all of its precisions at once."""
    return [observation.case.model.outline.rpartition(" ")[0] for observation in observations]


def errors_of(calibration: Calibration, observations: Sequence[Observation]) -> Floats:
    def kernels(gpu: str, framework: str) -> KernelModel:
        constants = calibration.constants_for(gpu, framework)
        return KernelModel(system_named(gpu, with_probe=False), constants, "empirical")

    return np.concatenate([log_errors(kernels(*each.case.pair), [each]) for each in observations])


def left_out_errors(observations: Sequence[Observation], folds: Sequence[object]) -> Floats:
    """Each row's, under a fit to the other folds. NaN if there are none."""
    found = np.full((len(observations), len(METRICS)), np.nan)
    for fold in dict.fromkeys(folds):
        left_out = [index for index, each in enumerate(folds) if each == fold]
        if kept := [row for row, each in zip(observations, folds, strict=True) if each != fold]:
            found[left_out] = errors_of(fit(kept), [observations[index] for index in left_out])
    return found


def band_of(errors: Floats) -> Band:
    ends = (1 - COVERAGE) / 2, (1 + COVERAGE) / 2
    band = {}
    for metric, column in zip(METRICS, errors.T, strict=True):
        if np.isfinite(column).any():
            low, high = np.exp(np.nanquantile(column, ends)).round(3).tolist()
            band[metric] = min(low, 1.0), max(high, 1.0)
    return band


def mean_absolute_errors(errors: Floats) -> list[float]:
    """As shares of the measured values."""
    return list(np.nanmean(np.abs(np.exp(-errors) - 1), axis=0))


def calibrate(
    observations: Sequence[Observation], credit: str, report: Callable[[str, Floats], None]
) -> Calibration:
    """Where there are runs on AMD GPUs, the bands are theirs."""
    bands = {}
    is_amd = np.array([system_named(e.case.system, with_probe=False).is_amd for e in observations])
    for field, what, folds in (
        ("band_of_known_models", "sweeps", folds_of_sweeps(observations)),
        ("band_of_other_models", "models", folds_of_models(observations)),
    ):
        errors = left_out_errors(observations, folds)[is_amd | (not is_amd.any())]
        report(what, errors)
        bands[field] = band_of(errors)
    return fit(observations).model_copy(update={"credit": credit, **bands})
