"""This module makes a forecast's options, and ranks them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.calibration import ADVANCED_LAYOUTS
from rocmtune.core.estimate.estimator import Estimator
from rocmtune.core.estimate.kernel_model import NoDataError
from rocmtune.core.estimate.simulator import Case
from rocmtune.core.session import points
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import LoadResult

MOST_WORTH_A_LAUNCH = 4
# Nearer than this, the estimator cannot tell two configurations apart.
_SMALLEST_GAIN = 1.02
_WITHIN_REACH = 0.85


def points_of(forecast: Forecast, option: PlanOption) -> list[Point]:
    limits_ms = forecast.limits_ms
    return [
        Point(0, result.load, result.metrics, 0, points.slo_ratio_of(result.metrics, limits_ms))
        for result in option.results
    ]


def best_point(forecast: Forecast, option: PlanOption) -> Point | None:
    return points.operating_point(points_of(forecast, option), forecast.objective)


def merit(forecast: Forecast, option: PlanOption) -> tuple[bool, float]:
    return points.merit(best_point(forecast, option), forecast.objective)


def is_clearly_better(forecast: Forecast, option: PlanOption, other: PlanOption) -> bool:
    """Returns whether the option leads by enough for the estimator to tell the two apart."""
    return _scaled(merit(forecast, option), 1 / _SMALLEST_GAIN) > merit(forecast, other)


def is_within_reach(forecast: Forecast, option: PlanOption, leader: PlanOption) -> bool:
    """Returns whether the estimator's usual error could put the option ahead of the leader."""
    return _scaled(merit(forecast, option), 1 / _WITHIN_REACH) >= merit(forecast, leader)


def _scaled(found: tuple[bool, float], factor: float) -> tuple[bool, float]:
    meets_limits, value = found
    return meets_limits, value * factor if meets_limits else value / factor


def estimated(case: Case, name: str, results_of: Callable[[Case], list[LoadResult]]) -> PlanOption:
    """Returns the option of a case, with its results or with the reason that it cannot run."""
    try:
        return PlanOption(name=name, gpus=case.layout.gpus, results=results_of(case))
    except InputError as error:
        return PlanOption(name=name, gpus=case.layout.gpus, refusal=_cause(error, case))


def _cause(error: InputError, case: Case) -> str:
    text = str(error)
    is_about_the_config = not isinstance(error, NoDataError) and case.model.config.label in text
    return text.rpartition(": ")[2] if is_about_the_config else text


def add_trust(forecast: Forecast, option: PlanOption, estimator: Estimator, case: Case) -> None:
    """Notes in the option what the estimate at its best load rests on."""
    if point := best_point(forecast, option):
        trust = estimator.trust(replace(case, demand=replace(case.demand, load=point.load)))
        option.band, option.origins, option.unvalidated = (
            trust.band,
            trust.origins,
            trust.unvalidated,
        )
        option.weight_bytes = estimator.simulator.replicas(case)[0].weight_bytes


def ranked(forecast: Forecast, options: Sequence[PlanOption]) -> list[PlanOption]:
    """Returns the recommended option and then the others, best first.

    The few that are worth a launch are marked.
    """
    found = sorted(options, key=lambda option: merit(forecast, option), reverse=True)
    for option in found[:MOST_WORTH_A_LAUNCH]:
        option.is_worth_a_launch = bool(option.results) and is_within_reach(
            forecast, option, found[0]
        )
    if safest := safest_of(found):
        is_feasible = merit(forecast, safest)[0] or not merit(forecast, found[0])[0]
        safest.is_worth_a_launch |= is_feasible
    first = max(found, key=lambda option: _assured_merit(forecast, option))
    first.is_worth_a_launch = bool(first.results)
    return [first, *(option for option in found if option is not first)]


def _assured_merit(forecast: Forecast, option: PlanOption) -> tuple[bool, float]:
    """Returns an option's merit, at the low end of its band if its layout is unvalidated."""
    low, _ = option.band.get("output_tok_s", (1, 1))
    return _scaled(merit(forecast, option), 1 if is_validated(option) else low)


def is_validated(option: PlanOption) -> bool:
    """Returns whether the option's kind of layout has measurements behind it."""
    return not unvalidated_layouts(option)


def unvalidated_layouts(option: PlanOption) -> list[str]:
    return [each for each in option.unvalidated if each in ADVANCED_LAYOUTS]


def passed_over(forecast: Forecast) -> PlanOption | None:
    """Returns the option whose estimate is better than the recommended one's, if there is one."""
    modelled = (option for option in forecast.options if option.origin == "modelled")
    best = max(modelled, key=lambda option: merit(forecast, option))
    return None if best is forecast.options[0] else best


def safest_of(ranked_options: Sequence[PlanOption]) -> PlanOption | None:
    """Returns the best option whose kind of layout has measurements behind it."""
    plain = filter(is_validated, ranked_options)
    return next((each for each in plain if each.results and each.origin == "modelled"), None)
