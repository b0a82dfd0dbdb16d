"""Finds the parameters that seem to have no effect, as when a variable's name is misspelt.

Only trials that differ in nothing but the parameter are compared. It is called inert if their times
differ by no more than their own samples do, on every shape, and if those samples are steady enough
that an effect of a few percent would have shown.
"""

import itertools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rocmtune.core.session import store
from rocmtune.core.session.records import Measurement, Params, Target, Trial, canonical
from rocmtune.core.session.settings import Value
from rocmtune.core.session.state import Session

_SIGNIFICANCE = 0.01
_LARGEST_STANDARD_SCORE = 3.5
_EFFECT_THAT_MUST_SHOW = 0.04
# Times that repeat exactly are still told apart only to this relative precision.
_LEAST_STANDARD_ERROR = 0.002
_FEWEST_COMPARISONS = 3
# For normal noise: the deviation, from the median gap between two samples; and the standard error
# of a median, from that of a mean.
_DEVIATION_PER_GAP = 1.048
_MEDIAN_PER_MEAN = 1.253


@dataclass(frozen=True)
class _Result:
    trial: Trial
    params: Params
    """This is the configuration that ran, also for a baseline, whose trial has none."""
    measurements: list[Measurement]


def warnings_about(session: Session) -> list[str]:
    """Returns a warning for each inert parameter of a user's definition or a library's list.

    The built-in kernels are left out, since their parameters are known to reach them.
    """
    subjects: dict[str, list[tuple[Trial, Params]]] = defaultdict(list)
    for target in (each for each in session.targets.values() if not each.pruned):
        for subject, trial, params in _configurations(session, target):
            subjects[subject].append((trial, params))
    taken: dict[int, list[Measurement]] = defaultdict(list)
    for measurement in store.measurements_of(session.folder) if subjects else ():
        if not measurement.disturbance:
            taken[measurement.trial_id].append(measurement)

    warnings = []
    for subject, configurations in subjects.items():
        results = [_Result(trial, params, taken[trial.id]) for trial, params in configurations]
        for name in dict.fromkeys(name for result in results for name in result.params):
            if values := _inert_values(name, [each for each in results if name in each.params]):
                warnings.append(
                    f"`{name}` seems to have no effect on {subject}: the times of its "
                    f"{len(values)} values differ by no more than noise. Check that it reaches "
                    "the kernel."
                )
    return warnings


def _configurations(session: Session, target: Target) -> Iterator[tuple[str, Trial, Params]]:
    """Yields the finished trials that are worth examining, each with what it is a trial of."""
    discovery = session.discoveries.get(target.id)
    for trial in session.trials_of(target):
        if trial.state not in ("complete", "failed"):
            continue
        if "definition" in target.spec and "baseline" in target.spec:
            params = trial.params or json.loads(str(target.spec["baseline"]))
            yield str(target.spec["definition"]), trial, params
        elif discovery and trial.provider in discovery.listed:
            yield trial.provider, trial, trial.params


def _inert_values(name: str, results: Sequence[_Result]) -> set[Value]:
    """Returns the values that were compared if the parameter is inert, and otherwise none."""
    by_the_rest: dict[tuple[int, str], list[_Result]] = defaultdict(list)
    for result in results:
        rest = {key: value for key, value in result.params.items() if key != name}
        by_the_rest[result.trial.target_id, canonical(rest)].append(result)
    groups = [group for group in by_the_rest.values() if len(group) > 1]
    if any(len({each.trial.state for each in group}) > 1 for group in groups):
        return set()  # It decides whether a trial fails.
    groups = [group for group in groups if group[0].trial.state == "complete"]

    compared = {each.params[name] for group in groups for each in group}
    is_covered = 2 * len(compared) >= len({each.params[name] for each in results})
    is_alone = all(len(each.params) == 1 for each in results)
    comparisons = sum(len(group) - 1 for group in groups)
    if not is_covered or comparisons < (1 if is_alone else _FEWEST_COMPARISONS):
        return set()
    return compared if _differ_only_by_noise(name, groups) else set()


def _differ_only_by_noise(name: str, groups: Sequence[Sequence[_Result]]) -> bool:
    """Compares the logarithms of the times within each group, stage and round.

    It looks for one time that stands out, for more scatter than the noise explains, and for a small
    effect that a value has throughout.
    """
    from scipy.special import chdtrc, chdtri

    by_value: dict[Value, list[float]] = defaultdict(list)
    degrees, precision = 0, 0.0
    for group in groups:
        if (noise := _noise_of(group)) is None:
            continue
        values = {result.trial.id: result.params[name] for result in group}
        alongside: dict[tuple[str, int], dict[int, Measurement]] = defaultdict(dict)
        for measurement in (each for result in group for each in result.measurements):
            alongside[measurement.stage, measurement.repeat][measurement.trial_id] = measurement
        for block in (list(each.values()) for each in alongside.values() if len(each) > 1):
            times = [math.log(statistics.median(each.samples)) for each in block]
            weights = [_standard_error(each, noise) ** -2 for each in block]
            mean = sum(map(math.prod, zip(times, weights, strict=True))) / sum(weights)
            for each, time, weight in zip(block, times, weights, strict=True):
                by_value[values[each.trial_id]].append((time - mean) * math.sqrt(weight))
            degrees += len(block) - 1
            precision += sum(weights) - max(weights)
    scores = list(itertools.chain(*by_value.values()))
    if not degrees or max(map(abs, scores)) > _LARGEST_STANDARD_SCORE:
        return False
    allowed_excess = chdtri(degrees, _SIGNIFICANCE) - degrees
    would_show = precision * _EFFECT_THAT_MUST_SHOW**2 > 2 * allowed_excess
    scatter = sum(score**2 for score in scores)
    throughout = sum(sum(each) ** 2 / len(each) for each in by_value.values())
    p_value = min(chdtrc(degrees, scatter), chdtrc(max(1, len(by_value) - 1), throughout))
    return bool(would_show and p_value > _SIGNIFICANCE)


def _noise_of(group: Sequence[_Result]) -> float | None:
    """Returns one sample's relative deviation, from the gaps between a trial's own samples."""
    gaps = [
        abs(math.log(first / second))
        for result in group
        for measurement in result.measurements
        for first, second in itertools.combinations(measurement.samples[:20], 2)
    ]
    return _DEVIATION_PER_GAP * statistics.median(gaps) if gaps else None


def _standard_error(measurement: Measurement, noise: float) -> float:
    sampling = _MEDIAN_PER_MEAN * noise / math.sqrt(len(measurement.samples))
    # Coarse timings are not taken in alternation, so the machine drifts between them.
    drift = noise if measurement.stage == "coarse" else 0.0
    return math.hypot(sampling, drift, _LEAST_STANDARD_ERROR)
