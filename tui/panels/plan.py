"""This module holds the panels of a plan's screen, and the state that they share."""

from dataclasses import dataclass

from rocmtune.core.planning import options, wording
from rocmtune.core.planning.scatter import scatter_of
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.points import Point
from rocmtune.tui.panels.pareto import ParetoPanel
from rocmtune.tui.text import Piece, tone_of
from rocmtune.tui.widgets.panel import ScreenState, TextPanel
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import TablePanel

_FIGURES = (Column("tok/s/GPU", 9, True), Column("TPOT ms", 7, True), Column("TTFT ms", 7, True))
_WIDEST_NAME = 60
_ROOM_FOR_REMARKS = 110


@dataclass
class PlanState(ScreenState):
    """The state of a plan's screen holds the forecast and the selected option."""

    forecast: Forecast
    selected: int | None = None
    """Options are numbered from 1. None is selected while a filter hides them all."""
    load: float | None = None
    """The operator has picked this load in the plot. None stands for the option's best load."""

    @property
    def option(self) -> PlanOption:
        """Returns the selected option, or else the first."""
        return self.forecast.options[(self.selected or 1) - 1]

    @property
    def point(self) -> Point | None:
        """Returns the estimate of the selected option at the picked load, or at its best."""
        at_load = (p for p in options.points_of(self.forecast, self.option) if p.load == self.load)
        return next(at_load, options.best_point(self.forecast, self.option))


class OptionsPanel(TablePanel[PlanState]):
    """This panel lists a forecast's options, each at its best load."""

    ID = "trials"
    TITLE = "Options"

    def show(self, state: PlanState) -> None:
        forecast, is_narrow = state.forecast, self.size.width < _ROOM_FOR_REMARKS

        def cells_of(number: int) -> list[Piece]:
            option = forecast.options[number - 1]
            point, status = options.best_point(forecast, option), wording.state_of(forecast, option)
            is_marked = is_narrow and not options.is_validated(option)
            return [
                (str(number), "faint"),
                (status, tone_of(status)),
                (f"{point.load:g}" if point else "", "plain"),
                *(
                    (wording.figure_text(option, point, metric), "plain")
                    for metric in wording.SHOWN
                ),
                (f"* {option.name}" if is_marked else option.name, "plain"),
                (option.refusal or ", ".join(option.unvalidated), "faint"),
            ]

        columns = [Column("", 3, True), Column("state", 9), Column("load", 5, True), *_FIGURES]
        star = "; * is a layout that is not validated" if is_narrow else ""
        self.set_title(f"{self.TITLE} (launch is worth measuring{star})")
        if is_narrow:
            columns.append(Column("layout"))
        else:
            widest = min(max(len(option.name) for option in forecast.options), _WIDEST_NAME)
            columns += [Column("layout", widest), Column("unvalidated")]
        self.set_rows(columns, range(1, len(forecast.options) + 1), cells_of)
        state.selected = self.selected


class PlanParetoPanel(ParetoPanel[PlanState]):
    """This panel plots the modelled front, and the selected option at each of its loads."""

    def show(self, state: PlanState) -> None:
        number, point = state.selected or 1, state.point
        scatter = scatter_of(state.forecast, self.wanted_axes, number)
        self.set_scatter(scatter, number, point.load if point else None)


class EstimatePanel(TextPanel[PlanState]):
    """This panel gives the selected option's estimate, what that rests on, and its script."""

    ID = "details"
    TITLE = "Estimate"

    def show(self, state: PlanState) -> None:
        forecast, option, point = state.forecast, state.option, state.point
        first, *lines = wording.details(forecast, option, point)
        pieces: list[Piece] = [(first, "accent")]
        pieces += [(f"\n{e}", "warning" if e.startswith("UNVAL") else "plain") for e in lines]
        pieces += [(f"\n{note}", "warning") for note in forecast.notes]
        pieces += [(f"\n{line}", "faint") for line in option.script if point]
        self.set_text(pieces)
