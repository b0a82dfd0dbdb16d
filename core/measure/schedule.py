"""A schedule says how many runs go into a sample, and how many samples into a stage.

It follows MIGraphX's adaptive benchmarking (PR 5133): a candidate may run `1 + 20 x bundle` times
over its check, estimate, coarse and precise timings together, which is what a fixed 20-sample
schedule spends.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from rocmtune.core.session.records import Metrics, Stage
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import CandidateError

# A first replay also uploads the graph, which a sample this long does not notice.
_SKIP_WARMUP_ABOVE_US = 5000.0
# One kernel's time can differ by 15% with the place of its tensors, and another's not at all.
_FEWEST_PLACEMENTS, _MOST_PLACEMENTS = 4, 8
_PAIRS_PER_PLACEMENT = 4


@dataclass(frozen=True)
class Schedule:
    """A schedule is a number of warm-ups and of samples, each of `bundle` runs."""

    bundle: int
    warmups: int
    samples: int

    @property
    def executions(self) -> int:
        return self.bundle * (self.warmups + self.samples)


def bundle_for(settings: Settings, time_us: float) -> int:
    return settings.bundle or min(settings.max_bundle, math.ceil(settings.sample_us / time_us))


def warmups_for(sample_us: float) -> int:
    return int(sample_us < _SKIP_WARMUP_ABOVE_US)


def lifetime_budget(settings: Settings, bundle: int) -> int:
    return 1 + settings.lifetime_samples * bundle


def plan(settings: Settings, stage: Stage, bundle: int, time_us: float, spent: int) -> Schedule:
    """Plans a coarse or precise timing, for a candidate that has already run `spent` times."""
    sample_us = bundle * time_us
    warmups = warmups_for(sample_us)
    if stage == "coarse":
        wanted = int(settings.coarse_ms * 1000 / sample_us)
        samples = min(max(wanted, settings.coarse_min_samples), settings.coarse_max_samples)
    elif settings.runs:
        samples = settings.runs
    else:
        wanted = int(settings.precise_ms * 1000 / sample_us)
        affordable = (lifetime_budget(settings, bundle) - spent) // bundle - warmups
        samples = min(wanted, affordable, settings.precise_max_samples)
        # Settings are validated so that the budget always affords this minimum.
        samples = max(samples, settings.precise_min_samples)
    return Schedule(bundle, warmups, samples)


def plan_confirmation(
    settings: Settings, times_us: Sequence[float], fewest_pairs: int, repeat: int
) -> Schedule:
    """Plans one schedule for both sides, so that the timer's overhead is the same for each."""
    bundle = bundle_for(settings, min(times_us))
    pair_us = bundle * sum(times_us)
    pairs = min(int(settings.confirm_ms * 1000 / pair_us), settings.confirm_samples)
    warmups = max(1, int(settings.warmup_ms * 1000 / pair_us))
    return Schedule(bundle, warmups, max(pairs, fewest_pairs) * 3**repeat)


def placements_for(pairs: int) -> int:
    """Returns how many places in a GPU's memory a confirmation uses, each with a steady median."""
    return min(max(pairs // _PAIRS_PER_PLACEMENT, _FEWEST_PLACEMENTS), _MOST_PLACEMENTS)


def checked(time_us: float) -> float:
    """Returns the time, and raises CandidateError if it is not a positive, finite number."""
    if not (math.isfinite(time_us) and time_us > 0):
        raise CandidateError("error", f"the timer gave {time_us} µs, which is no duration")
    return time_us


def summarise(samples_us: Sequence[float]) -> Metrics:
    """Returns the median and the interquartile range relative to it.

    Of two middle samples the lower is taken, as noise only adds time.
    """
    metrics = {"time_us": statistics.median_low(samples_us)}
    if len(samples_us) > 1:
        lower, _, upper = statistics.quantiles(samples_us, n=4, method="inclusive")
        metrics["spread"] = (upper - lower) / metrics["time_us"]
    return metrics
