"""This module holds the screen that compares two sessions, and the form that opens it."""

from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import as_csv
from rocmtune.core.reports.comparison import HEADER, Comparison, compare
from rocmtune.core.session import places, store
from rocmtune.core.session.outputs import CSV
from rocmtune.tui import keys
from rocmtune.tui.screens.base import PanelScreen
from rocmtune.tui.text import Piece
from rocmtune.tui.widgets import forms
from rocmtune.tui.widgets.dialogs import Field, FormDialog
from rocmtune.tui.widgets.panel import ScreenState, TextPanel
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import TablePanel

_FIGURES = [(1, 10), (2, 10), (3, 7), (4, 8), (5, 8), (6, 7)]
_WIDEST_NAME, _ROOM_FOR_FIGURES = 40, 58
_NOTABLE = 1.05


@dataclass
class ComparisonState(ScreenState):
    """The state of a comparison's screen holds the comparison and its selected row."""

    comparison: Comparison
    row: int = 0


class PairsPanel(TablePanel[ComparisonState]):
    """This panel has a row for each target, with the figures of both sessions."""

    ID = "comparison"
    TITLE = "Comparison, B's losses first"

    _rows = range(0)

    def show(self, state: ComparisonState) -> None:
        found = state.comparison
        if len(self._rows) != len(found.pairs):
            self._rows = range(len(found.pairs))

        def cells_of(index: int) -> list[Piece]:
            pair = found.pairs[index]
            cells: list[Piece] = [(text, "plain") for text in pair.cells]
            for column, values in ((3, pair.baselines), (6, pair.bests)):
                gain = pair.gain(values) or 1
                if not 1 / _NOTABLE < gain < _NOTABLE:
                    cells[column] = cells[column][0], "success" if gain > 1 else "warning"
            return cells

        longest = max(len(pair.name) for pair in found.pairs)
        name = Column(
            "", min(longest, _WIDEST_NAME, max(12, self.screen.size.width - _ROOM_FOR_FIGURES))
        )
        figures = [Column(HEADER[index], width, True) for index, width in _FIGURES]
        # The panel below has the winners in full.
        winner = [Column(HEADER[-1])] if self.screen.has_class("-wide") else []
        self.set_rows([name, *figures, *winner], self._rows, cells_of)
        state.row = self.selected or 0


class DifferencesPanel(TextPanel[ComparisonState]):
    """This panel gives the selected row's winners, and how the two sessions' setups differ."""

    ID = "details"
    TITLE = "Differences"

    def show(self, state: ComparisonState) -> None:
        cells = state.comparison.pairs[state.row].cells
        differences = state.comparison.differences or ["the setups are the same"]
        pieces: list[Piece] = [(f"{cells[0]}: {cells[-1]}", "accent")]
        pieces += [(f"\n{each}", "plain") for each in differences]
        self.set_text(pieces)


class ComparisonScreen(PanelScreen[ComparisonState]):
    """This screen shows two sessions side by side."""

    PANELS = (PairsPanel, DifferencesPanel)
    KEYS = keys.COMPARISON
    AUTO_FOCUS = "#comparison"
    LEGEND = "The sessions were not timed in alternation, so no ratio is a verdict."

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(ComparisonState(comparison))

    def headline(self) -> list[list[Piece]]:
        lines = self.state.comparison.headline
        return [[(f" {lines[0]}", "strong")], [(f" {lines[1]}", "plain")]]

    def action_export(self) -> None:
        form = forms.text_form("comparison.csv", as_csv([], self.state.comparison.records), CSV)
        self.app.push_screen(form, self._say)


def comparison_form(first: Path | None, second: Path | None) -> FormDialog[ComparisonScreen]:
    """Returns the form that asks for two sessions.

    With no `first`, it offers the most recent other session.
    """
    others = (each for each in places.recent_sessions() if not second or each != second.resolve())

    def submit(values: dict[str, str]) -> ComparisonScreen:
        if not all(values.values()):
            raise InputError("name two sessions' folders")
        before, after = (
            store.load(Path(forms.expanded(values[name]))) for name in ("before", "after")
        )
        return ComparisonScreen(compare(before, after))

    fields = [
        Field("before", str(first or next(others, "")), "a session's folder"),
        Field("after", str(second or ""), "a session's folder"),
    ]
    return FormDialog(
        "Compare two sessions", fields, "enter compares, tab moves, esc cancels", submit
    )
