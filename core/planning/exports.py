"""A forecast as CSV, and as a launch script."""

import textwrap

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.simulator import METRICS
from rocmtune.core.io.csv_table import as_csv
from rocmtune.core.io.display import printable
from rocmtune.core.planning import options, wording
from rocmtune.core.session import points
from rocmtune.core.session.forecast import Forecast, PlanOption

FORMAT_VERSION = 1
_COLUMNS = ("option", "layout", "origin", "state", "gpus", "load", "meets_limits", "is_best_load")
_AXES = ("tok_s_per_user", "tok_s_per_gpu")


def rows_of(forecast: Forecast) -> list[dict[str, object]]:
    """One for each option and load."""
    swept = [options.points_of(forecast, option) for option in forecast.options]
    modelled = (
        each for o, each in zip(forecast.options, swept, strict=True) if o.origin == "modelled"
    )
    within = [point for each in modelled for point in each if point.meets_limits]
    front = set(map(id, points.front(within, _AXES, lambda point: point.metrics)))
    rows: list[dict[str, object]] = []
    for number, (option, found) in enumerate(zip(forecast.options, swept, strict=True), start=1):
        state, best = wording.state_of(forecast, option), options.best_point(forecast, option)
        first: dict[str, object] = dict(
            zip(_COLUMNS, (number, option.name, option.origin, state, option.gpus), strict=False)
        )
        last: dict[str, object] = {
            "unvalidated": ", ".join(option.unvalidated),
            "refusal": option.refusal,
            "command": " ".join(line for line in option.script if line[0] != "#").replace(
                ' "$@"', ""
            ),
        }
        for point in found:
            row = first | {"load": point.load, "meets_limits": point.meets_limits}
            row |= {"is_best_load": point == best, "on_front": id(point) in front, **point.metrics}
            for metric in (wording.SHOWN[0], *METRICS):
                if ends := wording.band_ends(option, point, metric):
                    row[f"{metric}_low"], row[f"{metric}_high"] = ends
            rows.append(row | last)
        rows += [first | last] * (not found)
    return rows


def as_table(forecast: Forecast) -> str:
    return as_csv(_COLUMNS, rows_of(forecast))


def option_numbered(forecast: Forecast, number: int | None) -> PlanOption:
    number = 1 if number is None else number
    if not 1 <= number <= len(forecast.options):
        raise InputError(f"there is no option {number}; there are {len(forecast.options)}")
    option = forecast.options[number - 1]
    if option.refusal or not option.script:
        raise InputError(
            f"option {number} has no command: {option.refusal or 'it was only measured'}"
        )
    return option


def script_of(forecast: Forecast, number: int | None = None) -> str:
    option = option_numbered(forecast, number)
    remarks = [
        f"rocmtune launch script, format {FORMAT_VERSION}: {wording.heading(forecast)}.",
        "MODELLED, NOT MEASURED. Any arguments are passed on to the server.",
        *wording.details(forecast, option, options.best_point(forecast, option)),
        *forecast.notes,
    ]
    comments = [
        f"# {line}"
        for text in remarks
        for line in textwrap.wrap(" ".join(printable(text).split()), 98, subsequent_indent="  ")
    ]
    return "\n".join(["#!/usr/bin/env bash", *comments, "set -euo pipefail", *option.script]) + "\n"
