"""Judges a server trial against the baseline, from pairs of fresh launches.

Requests within a launch share its luck, so the launch is the sample. Launches are too dear for the
sign test, which needs nine pairs; the interval is Student's, on the pairs' log ratios.
`sequential` says what risk each look at them may take.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from rocmtune.core.search.verdict import outcome_of
from rocmtune.core.session import points
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import Launch, Metrics, Verdict
from rocmtune.core.session.server_run import ServerRun, metric_label
from rocmtune.core.tuning.server.sequential import FEWEST_PAIRS, SequentialTest, t_quantile

MISSES_LIMITS = "it misses the limits in confirmation"
DOES_LESS_WORK = "it serves fewer tokens in all than the baseline"
REFUSES_MORE = "it refuses long requests that the baseline serves"
_MAY_DO_LESS_WORK = "it may serve fewer tokens in all than the baseline"
_NEAR_A_LIMIT = "the baseline is within noise of a limit"
_DISTURBED = "a launch was disturbed"
_OBJECTIVES_THAT_IDLING_RAISES = ("tok_s_per_user", "tokens_per_joule")
_FINAL_NOTES = (MISSES_LIMITS, DOES_LESS_WORK, REFUSES_MORE, _DISTURBED)
_SMALLEST = 1e-9


def interval(values: Sequence[float], alpha: float) -> tuple[float, float, float]:
    """Returns the geometric mean of the values, and the bounds of its interval."""
    logs = [math.log(max(value, _SMALLEST)) for value in values]
    mean = statistics.fmean(logs)
    reach = t_quantile(1 - alpha / 2, len(logs)) * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), math.exp(mean - reach), math.exp(min(mean + reach, 700))


def deserves_another_pair(verdict: Verdict, test: SequentialTest) -> bool:
    """Returns whether more pairs have a fair chance to turn the verdict into a proven gain."""
    if verdict.outcome != "inconclusive" or verdict.pairs >= test.most_pairs:
        return False
    if verdict.pairs < FEWEST_PAIRS:
        return True
    if verdict.note in _FINAL_NOTES:
        return False
    # Once the baseline is past that limit beyond doubt, it is compared at a lower load.
    return (verdict.note or "").startswith(_NEAR_A_LIMIT) or test.is_within_reach(verdict)


def judge(
    run: ServerRun, ours: Sequence[Launch], theirs: Sequence[Launch], test: SequentialTest
) -> Verdict:
    """Returns the verdict on pairs of launches, with each side at its best load within the limits.

    The baseline gets the benefit of the doubt there: noise that pushed it just past a limit would
    otherwise look like a large gain.
    """
    alpha, margin = test.alpha_at(len(ours)), test.margin

    def series(launches: Sequence[Launch], load: float, metric: str) -> list[float]:
        results = (result for launch in launches for result in launch.results)
        return [result.metrics.get(metric, 0.0) for result in results if result.load == load]

    def figures(launches: Sequence[Launch], point: Point) -> Metrics:
        """Returns geometric means, so that the ratio of two sides' figures is the speed-up."""
        every = {name: series(launches, point.load, name) for name in point.metrics}
        return {
            name: statistics.geometric_mean(values) if min(values) > 0 else point.metrics[name]
            for name, values in every.items()
        }

    def compared(point: Point, against: Point, metric: str) -> Verdict:
        mine, other = series(ours, point.load, metric), series(theirs, against.load, metric)
        sign = 1 if points.is_maximized(metric) else -1
        ratios = [
            (max(a, _SMALLEST) / max(b, _SMALLEST)) ** sign
            for a, b in zip(mine, other, strict=True)
        ]
        is_capped = point.load <= against.load and points.is_held_by_the_rate(run, against)
        if is_capped := is_capped and metric == run.objective:
            # The rest would only be the last reply ending a little sooner.
            most = theirs[0].gpus / ours[0].gpus if metric.endswith("_per_gpu") else 1.0
            ratios = [min(ratio, most) for ratio in ratios]
        speedup, low, high = interval(ratios, alpha)
        return Verdict(
            trial_id=point.trial_id,
            outcome=outcome_of(low, high, margin),
            speedup=speedup,
            speedup_low=low,
            speedup_high=high,
            value=figures(ours, point)[metric],
            baseline_value=figures(theirs, against)[metric],
            metrics=figures(ours, point),
            baseline_metrics=figures(theirs, against),
            pairs=len(ratios),
            repeat=0,
            alpha=alpha,
            metric=metric,
            load=point.load,
            baseline_load=against.load,
            note="the baseline keeps up with that rate" if is_capped else None,
        )

    def may_meet_limits(point: Point) -> bool:
        return all(
            interval(series(theirs, point.load, metric), alpha)[1] <= limit_ms
            for metric, limit_ms in run.limits_ms.items()
        )

    baseline_points = points.pooled(run, theirs)
    point = points.operating_point(points.pooled(run, ours), run.objective)
    plain = points.operating_point(baseline_points, run.objective)
    assert point is not None and plain is not None
    doubtful = [each for each in baseline_points if each.meets_limits or may_meet_limits(each)]
    if not point.meets_limits:
        verdict = replace(
            compared(point, plain, run.objective), outcome="inconclusive", note=MISSES_LIMITS
        )
    elif not doubtful:
        same_load = next(each for each in baseline_points if each.load == point.load)
        metric = max(run.limits_ms, key=lambda m: same_load.metrics[m] / run.limits_ms[m])
        verdict = compared(point, same_load, metric)
        verdict.note = f"in {metric_label(metric)}, as the baseline meets the limits at no load"
    else:
        generous = max(doubtful, key=lambda each: each.metrics.get(run.objective, 0.0))
        verdict = compared(point, generous, run.objective)
        if not generous.meets_limits and verdict.outcome != "faster":
            verdict.outcome = "inconclusive"
            at = run.traffic.load_text(generous.load)
            verdict.note = f"{_NEAR_A_LIMIT} at {at}"
        if verdict.outcome == "faster" and run.objective in _OBJECTIVES_THAT_IDLING_RAISES:
            # Keeping requests waiting speeds up the others, and serves fewer in all.
            same_load = next(each for each in baseline_points if each.load == point.load)
            work = compared(point, same_load, "output_tok_s")
            if work.speedup < 1 / (1 + margin):
                verdict.outcome = "inconclusive"
                verdict.note = DOES_LESS_WORK if work.speedup_high < 1 else _MAY_DO_LESS_WORK
    refused = [series(side, point.load, "requests_refused") for side in (ours, theirs)]
    if verdict.outcome == "faster" and min(refused[0]) > max(refused[1]):
        verdict.outcome, verdict.note = "inconclusive", REFUSES_MORE
    if any(result.disturbance for launch in (*ours, *theirs) for result in launch.results):
        verdict.outcome, verdict.note = "inconclusive", _DISTURBED
    return verdict
