"""A forecast, as a table for people."""

from rocmtune.cli import tables
from rocmtune.core.planning import options, wording
from rocmtune.core.reports.tables import of_options
from rocmtune.core.session.forecast import Forecast


def as_text(forecast: Forecast) -> str:
    best = forecast.options[0]
    lines = [
        wording.heading(forecast),
        "",
        *tables.as_table(of_options(forecast)),
        "",
        wording.outcome_text(forecast),
        *wording.details(forecast, best, options.best_point(forecast, best))[1:],
        *forecast.notes,
    ]
    return "\n".join(lines)
