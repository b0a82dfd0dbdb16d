"""A forecast, as a table for people."""

from rocmtune.cli import tables
from rocmtune.core.formats.display import shortened
from rocmtune.core.planning import options, wording
from rocmtune.core.session.forecast import Forecast, Option
from rocmtune.core.session.server_run import metric_label


def as_text(forecast: Forecast) -> str:
    def row(number: int, option: Option) -> list[str]:
        point = options.best_point(forecast, option)
        return [
            str(number),
            wording.state_of(forecast, option),
            option.name,
            f"{point.load:g}" if point else "",
            *(wording.figure_text(option, point, metric) for metric in wording.SHOWN),
            shortened(option.refusal or ", ".join(option.unvalidated), 70),
        ]

    header = ["", "state", "layout", "load", *map(metric_label, wording.SHOWN), "unvalidated"]
    rows = [row(number, option) for number, option in enumerate(forecast.options, start=1)]
    best = forecast.options[0]
    lines = [
        wording.heading(forecast),
        "",
        *tables.as_table([header, *rows]),
        "",
        wording.outcome_text(forecast),
        *wording.details(forecast, best, options.best_point(forecast, best))[1:],
        *forecast.notes,
    ]
    return "\n".join(lines)
