"""Two sessions side by side."""

from pathlib import Path

from textual.app import ComposeResult
from textual.widgets import Footer, Static

from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import as_csv
from rocmtune.core.reports.comparison import HEADER, Comparison, compare
from rocmtune.core.session import places, store
from rocmtune.core.session.outputs import CSV
from rocmtune.tui import keys
from rocmtune.tui.screens.base import PanelScreen
from rocmtune.tui.text import Piece, styled
from rocmtune.tui.widgets import forms
from rocmtune.tui.widgets.dialogs import Field, FormDialog
from rocmtune.tui.widgets.panel import TextPanel
from rocmtune.tui.widgets.table import Column
from rocmtune.tui.widgets.table_panel import BrowsableTable

_FIGURES = [(1, 10), (2, 10), (3, 7), (4, 8), (5, 8), (6, 7)]
_WIDEST_NAME, _ROOM_FOR_FIGURES = 40, 58
_NOTABLE = 1.05


class ComparisonScreen(PanelScreen):
    BINDINGS = KEYS = keys.COMPARISON
    AUTO_FOCUS = "#comparison"
    PANELS = ("comparison", "details")
    ZOOMED_WHEN_NARROW = ()
    LEGEND = "The sessions were not timed in alternation, so no ratio is a verdict."

    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        self._comparison, self._rows = comparison, range(len(comparison.pairs))
        self._table = BrowsableTable(id="comparison", title="1 Comparison, B's losses first")

    def compose(self) -> ComposeResult:
        yield Static(id="headline")
        yield self._table
        yield TextPanel(id="details", title="2 Differences")
        yield Footer(show_command_palette=False)

    def _draw(self) -> None:
        found = self._comparison
        heading: list[Piece] = [
            (f" {found.headline[0]}\n", "strong"),
            (f" {found.headline[1]}", "plain"),
        ]
        self.query_one("#headline", Static).update(styled(self.app.current_theme, *heading))

        def cells_of(index: int) -> list[Piece]:
            pair = found.pairs[index]
            cells: list[Piece] = [(text, "plain") for text in pair.cells]
            for column, values in ((3, pair.baselines), (6, pair.bests)):
                gain = pair.gain(values) or 1
                if not 1 / _NOTABLE < gain < _NOTABLE:
                    cells[column] = cells[column][0], "success" if gain > 1 else "warning"
            return cells

        longest = max(len(pair.name) for pair in found.pairs)
        name = Column("", min(longest, _WIDEST_NAME, max(12, self.size.width - _ROOM_FOR_FIGURES)))
        figures = [Column(HEADER[index], width, True) for index, width in _FIGURES]
        # The panel below has the winners in full.
        winner = [Column(HEADER[-1])] * self.has_class("-wide")
        self._table.set_rows([name, *figures, *winner], self._rows, cells_of)
        cells = found.pairs[self._table.selected or 0].cells
        pieces: list[Piece] = [(f"{cells[0]}: {cells[-1]}", "accent")]
        pieces += [(f"\n{e}", "plain") for e in found.differences or ["the setups are the same"]]
        self.query_one(TextPanel).set_text(pieces, lambda: pieces)

    def action_export(self) -> None:
        form = forms.text_form("comparison.csv", as_csv([], self._comparison.records), CSV)
        self.app.push_screen(form, self._say)


def comparison_form(first: Path | None, second: Path | None) -> FormDialog[ComparisonScreen]:
    """With no `first`, the most recent other session is offered."""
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
