"""This module holds the screen of `plan`."""

from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.planning import exports, wording
from rocmtune.core.planning.plan import PlanRequest
from rocmtune.core.reports import export_formats
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.scatter import Dot
from rocmtune.core.tuning.output_format import PLAN, PLAN_SCRIPT, Written
from rocmtune.tui import keys
from rocmtune.tui.panels.plan import EstimatePanel, OptionsPanel, PlanParetoPanel, PlanState
from rocmtune.tui.screens.base import Group, PanelScreen
from rocmtune.tui.text import Piece
from rocmtune.tui.widgets.dialogs import Field, FormDialog

_RUN_FILE = "run file"
_FILE_NAMES = {
    PLAN: "plan.csv",
    PLAN_SCRIPT: "serve.sh",
    _RUN_FILE: "run.toml",
}


class PlanScreen(PanelScreen[PlanState]):
    """This screen shows a forecast's options, their front, and what each estimate rests on."""

    PANELS = (Group("server-panels", [OptionsPanel, PlanParetoPanel, EstimatePanel]),)
    KEYS = keys.PLAN
    AUTO_FOCUS = "#trials"
    LEGEND = (
        "~ marks what is modelled, and M what you have measured. The plot has\n"
        "the modelled front within the limits, and all of the selected option."
    )

    def __init__(self, forecast: Forecast, request: PlanRequest | None = None) -> None:
        """Takes no request for a session's forecast, since that has its run file already."""
        super().__init__(PlanState(forecast))
        self._request = request
        self.panel(PlanParetoPanel).when_picked = self._pick_dot

    def headline(self) -> list[list[Piece]]:
        forecast = self.state.forecast
        return [
            [(f" {wording.heading(forecast)}", "strong")],
            [(f" {wording.outcome_text(forecast)}", "plain")],
        ]

    def _table_moved(self) -> None:
        self.state.load = None
        super()._table_moved()

    def _pick_dot(self, dot: Dot) -> None:
        self.state.load = dot.load
        self.panel(OptionsPanel).select(dot.trial_id)
        self.redraw()

    def action_open(self) -> None:
        self.zoom_to(self.panel(EstimatePanel))

    def action_export(self) -> None:
        forecast, request, number = self.state.forecast, self._request, self.state.selected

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
                return Written([path], exports.write_run_file(request, forecast, path, number))
            return export_formats.write_forecast(forecast, name, path, number)

        names = [name for name in _FILE_NAMES if request or name != _RUN_FILE]
        fields = [
            Field("format", choices=names),
            Field("file", "", "plan.csv, serve.sh or run.toml"),
        ]
        hint = f"plan: all points as CSV. plan-script: starts option {number}."
        if request:
            hint += " run file: has `rocmtune-tui run.toml` measure it and its rivals."
        self.app.push_screen(FormDialog("Export", fields, hint, submit), self._exported)
