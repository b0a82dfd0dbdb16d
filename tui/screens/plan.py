"""A forecast: its options, their Pareto front, and what each estimate rests on."""

from pathlib import Path

from textual.app import ComposeResult
from textual.containers import Container
from textual.widgets import Footer, Static

from rocmtune.core.errors import InputError
from rocmtune.core.planning import options, run_files, wording
from rocmtune.core.planning.plan import PlanRequest
from rocmtune.core.planning.scatter import scatter_of
from rocmtune.core.reports import export_formats
from rocmtune.core.reports.export_formats import Written
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.scatter import Dot
from rocmtune.tui import keys
from rocmtune.tui.panels.pareto import ParetoPanel
from rocmtune.tui.panels.plan import OptionsPanel
from rocmtune.tui.screens.base import PanelScreen
from rocmtune.tui.text import Piece, styled
from rocmtune.tui.widgets.dialogs import Field, FormDialog
from rocmtune.tui.widgets.panel import TextPanel

_RUN_FILE = "run file"
_FILE_NAMES = {
    export_formats.PLAN: "plan.csv",
    export_formats.PLAN_SCRIPT: "serve.sh",
    _RUN_FILE: "run.toml",
}


class PlanScreen(PanelScreen):
    BINDINGS = KEYS = keys.PLAN
    AUTO_FOCUS = "#trials"
    PANELS = ("trials", "pareto", "details")
    ZOOMED_WHEN_NARROW = ()
    LEGEND = (
        "~ marks what is modelled, and M what you have measured. The plot has\n"
        "the modelled front within the limits, and all of the selected option."
    )

    def __init__(self, forecast: Forecast, request: PlanRequest | None = None) -> None:
        """Without the request, it is a session's, which has its run file already."""
        super().__init__()
        self._forecast, self._request = forecast, request
        self._options, self._pareto = OptionsPanel(), ParetoPanel(2, self._pick_dot)
        self._load: float | None = None

    def compose(self) -> ComposeResult:
        yield Static(id="headline")
        with Container(id="server-panels"):
            yield self._options
            yield self._pareto
            yield TextPanel(id="details", title="3 Estimate")
        yield Footer(show_command_palette=False)

    def _table_moved(self) -> None:
        self._load = None
        super()._table_moved()

    def _pick_dot(self, dot: Dot) -> None:
        self._load = dot.load
        self._options.select(dot.trial_id)
        self._draw()

    def _draw(self) -> None:
        forecast = self._forecast
        heading: list[Piece] = [(f" {wording.heading(forecast)}\n", "strong")]
        heading.append((f" {wording.outcome_text(forecast)}", "plain"))
        self.query_one("#headline", Static).update(styled(self.app.current_theme, *heading))
        self._options.show(forecast)
        number = self._options.selected or 1
        option = forecast.options[number - 1]
        at_load = (p for p in options.points_of(forecast, option) if p.load == self._load)
        point = next(at_load, options.best_point(forecast, option))
        scatter = scatter_of(forecast, self._pareto.wanted_axes, number)
        self._pareto.show(scatter, number, point.load if point else None)
        first, *lines = wording.details(forecast, option, point)
        pieces: list[Piece] = [(first, "accent")]
        pieces += [(f"\n{e}", "warning" if e.startswith("UNVAL") else "plain") for e in lines]
        pieces += [(f"\n{note}", "warning") for note in forecast.notes]
        pieces += [(f"\n{line}", "faint") for line in option.script if point]
        self.query_one(TextPanel).set_text(pieces, lambda: pieces)

    def action_open(self) -> None:
        self.zoom_to(self.query_one(TextPanel))

    def action_export(self) -> None:
        forecast, request, number = self._forecast, self._request, self._options.selected

        def submit(values: dict[str, str]) -> Written:
            by_suffix = {Path(file).suffix: name for name, file in _FILE_NAMES.items()}
            name = by_suffix.get(Path(values["file"]).suffix.lower(), values["format"])
            if name == _RUN_FILE and not request:
                raise InputError("this session has its run file already")
            try:
                path = Path(values["file"] or _FILE_NAMES[name]).expanduser()
            except RuntimeError:
                raise InputError(f"{values['file']}: there is no such home folder") from None
            if request and name == _RUN_FILE:
                return Written([path], run_files.write(request, forecast, path))
            return export_formats.write_forecast(forecast, name, path, number)

        names = [name for name in _FILE_NAMES if request or name != _RUN_FILE]
        fields = [
            Field("format", choices=names),
            Field("file", "", "plan.csv, serve.sh or run.toml"),
        ]
        hint = f"plan: all points as CSV. plan-script: starts option {number}."
        hint += " run file: has `rocmtune-tui run.toml` measure the leaders." * bool(request)
        self.app.push_screen(FormDialog("Export", fields, hint, submit), self._exported)
