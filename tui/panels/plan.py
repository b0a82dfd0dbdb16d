"""A forecast's options, each at its best load."""

from rocmtune.core.planning import options, wording
from rocmtune.core.session.forecast import Forecast
from rocmtune.tui.text import Piece, tone_of
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import BrowsableTable

_FIGURES = (Column("tok/s/GPU", 9, True), Column("TPOT ms", 7, True), Column("TTFT ms", 7, True))
_WIDEST_NAME = 60
_ROOM_FOR_REMARKS = 110


class OptionsPanel(BrowsableTable):
    def __init__(self) -> None:
        super().__init__(id="trials", title="1 Options")

    def show(self, forecast: Forecast) -> None:
        def cells_of(number: int) -> list[Piece]:
            option = forecast.options[number - 1]
            point, state = options.best_point(forecast, option), wording.state_of(forecast, option)
            return [
                (str(number), "faint"),
                (state, tone_of(state)),
                (f"{point.load:g}" if point else "", "plain"),
                *(
                    (wording.figure_text(option, point, metric), "plain")
                    for metric in wording.SHOWN
                ),
                (option.name, "plain"),
                (option.refusal or ", ".join(option.unvalidated), "faint"),
            ]

        columns = [Column("", 3, True), Column("state", 8), Column("load", 5, True), *_FIGURES]
        if self.size.width < _ROOM_FOR_REMARKS:
            columns.append(Column("layout"))
        else:
            widest = min(max(len(option.name) for option in forecast.options), _WIDEST_NAME)
            columns += [Column("layout", widest), Column("unvalidated")]
        self.set_rows(columns, range(1, len(forecast.options) + 1), cells_of)
