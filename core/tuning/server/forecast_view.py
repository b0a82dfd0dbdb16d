"""The view of a server's session that only the estimator has evaluated, and a forecast's text."""

from rocmtune.core.errors import InputError
from rocmtune.core.io import markdown
from rocmtune.core.io.display import as_table, shortened
from rocmtune.core.planning import exports, options, wording
from rocmtune.core.planning.scatter import scatter_of
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.server_run import metric_label
from rocmtune.core.tuning.server.view import ServerView
from rocmtune.core.tuning.view import Rows, Section


class ForecastView(ServerView):
    """This view shows the modelled options of `--evaluation model` in place of measured trials."""

    @property
    def forecast(self) -> Forecast:
        assert self.session.forecast is not None
        return self.session.forecast

    def status_text(self) -> str:
        return forecast_text(self.forecast)

    def findings(self) -> list[Section]:
        forecast = self.forecast
        lines = [wording.heading(forecast), wording.outcome_text(forecast), *forecast.notes]
        found = [
            Section("", f"**Modelled, not measured.**\n\n{markdown.bullets(lines)}"),
            Section("Options", _option_table(forecast)),
            Section("Pareto front", scatter_of(forecast, (None, None), 1), False),
        ]
        try:
            return [*found, Section("How to launch", markdown.code(exports.script_of(forecast)))]
        except InputError:
            return found

    def sections(self) -> list[Section]:
        """Returns the findings alone, since nothing was measured on this machine."""
        return self.findings()


def forecast_text(forecast: Forecast) -> str:
    """Returns a table of the options, followed by the details of the best."""
    best = forecast.options[0]
    lines = [
        wording.heading(forecast),
        "",
        *as_table(_option_table(forecast)),
        "",
        wording.outcome_text(forecast),
        *wording.details(forecast, best, options.best_point(forecast, best))[1:],
        *forecast.notes,
    ]
    return "\n".join(lines)


def _option_table(forecast: Forecast) -> Rows:
    def row(number: int, option: PlanOption) -> list[str]:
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
    return [header, *(row(*pair) for pair in enumerate(forecast.options, start=1))]
