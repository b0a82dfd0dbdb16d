"""This module places a forecast's points on two axes, alone or behind a session's measured ones."""

from dataclasses import replace

from rocmtune.core.planning import options, wording
from rocmtune.core.session import points
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.scatter import Dot, Scatter, Wanted, limit_on
from rocmtune.core.session.server_run import metric_label

_AXES = (
    "tok_s_per_user",
    "tok_s_per_gpu",
    "ttft_mean_ms",
    "tpot_mean_ms",
    "e2e_mean_ms",
    "output_tok_s",
)


def scatter_of(forecast: Forecast, wanted: Wanted, chosen: int | None) -> Scatter:
    """Returns the plot of the front, the measured points and the chosen option.

    The other options are left out, since they would bury those.
    """
    axes = wanted[0] or _AXES[0], wanted[1] or _AXES[1]
    dots = [
        dot
        for dot in _dots(forecast, axes)
        if dot.is_on_front or not dot.is_modelled or dot.trial_id == chosen
    ]
    limits = limit_on(forecast.limits_ms, axes[0]), limit_on(forecast.limits_ms, axes[1])
    return Scatter(axes, {name: metric_label(name) for name in _AXES}, dots, limits)


def with_forecast(measured: Scatter, forecast: Forecast | None) -> Scatter:
    """Returns the measured plot, with the forecast's front as its backdrop."""
    front = [dot for dot in _dots(forecast, measured.axes) if dot.is_on_front] if forecast else []
    return replace(measured, backdrop=front)


def _dots(forecast: Forecast, axes: tuple[str, str]) -> list[Dot]:
    """Returns a dot for each option and load. A dot's `trial_id` is its option's number."""
    found = [
        (number, option, point)
        for number, option in enumerate(forecast.options, start=1)
        for point in options.points_of(forecast, option)
        if all(axis in point.metrics for axis in axes)
    ]
    eligible = [p for _, option, p in found if option.origin == "modelled" and p.meets_limits]
    front = set(map(id, points.front(eligible, axes, lambda point: point.metrics)))
    return [
        Dot(
            number,
            point.load,
            f"{number}, {wording.load_text(forecast, point.load)}",
            point.metrics[axes[0]],
            point.metrics[axes[1]],
            is_on_front=id(point) in front,
            meets_limits=point.meets_limits,
            is_modelled=option.origin == "modelled",
            is_landmark=option.origin == "measured",
        )
        for number, option, point in found
    ]
