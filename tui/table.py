"""A table that draws only its visible rows, and whose cursor stays on a row when rows move.

Textual's DataTable takes over 100 ms to update one cell of 500 rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from rocmtune.core.formats.display import printable
from rocmtune.tui import keys
from rocmtune.tui.text import Piece, style_of


@dataclass(frozen=True)
class Column:
    title: str
    width: int | None = None
    """None takes what is left of the line."""
    is_number: bool = False


class Table(ScrollView, can_focus=True, inherit_bindings=False):
    ALLOW_MAXIMIZE = True
    BINDINGS = keys.TABLE
    DEFAULT_CSS = "Table { overflow-x: hidden; }"

    class Moved(Message):
        """The operator has moved the cursor."""

        def __init__(self, table: "Table") -> None:
            super().__init__()
            self.table = table

    def __init__(self, *, id: str, title: str, has_header: bool = True) -> None:
        super().__init__(id=id, classes="panel")
        self.border_title = title
        self.selected: int | None = None
        self._header_rows = int(has_header)
        self._columns: Sequence[Column] = ()
        self._ids: Sequence[int] = ()
        self._cells_of: Callable[[int], Sequence[Piece]] = lambda _: ()

    def set_rows(
        self,
        columns: Sequence[Column],
        ids: Sequence[int],
        cells_of: Callable[[int], Sequence[Piece]],
    ) -> None:
        """`cells_of` is asked only for the rows on the screen."""
        was_visible = self.selected not in self._ids or self._is_visible(self._cursor)
        self._columns, self._ids, self._cells_of = columns, ids, cells_of
        self.virtual_size = Size(0, len(ids) + self._header_rows)
        if self.selected not in ids:
            self.selected, was_visible = (ids[0] if ids else None), True
        if was_visible:
            self._reveal()
        self.refresh()

    def select(self, row_id: int) -> None:
        if row_id in self._ids:
            self.selected = row_id
            self._reveal()
            self.refresh()

    def action_move(self, rows: int) -> None:
        self.action_jump(max(0, min(self._cursor + rows, len(self._ids) - 1)))

    def action_page(self, direction: int) -> None:
        self.action_move(direction * self._page_rows)

    def action_jump(self, index: int) -> None:
        if self._ids:
            self.select(self._ids[index])
            self.post_message(self.Moved(self))

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset and offset.y >= self._header_rows:
            self.action_move(offset.y - self._header_rows + self.scroll_offset.y - self._cursor)

    def on_resize(self) -> None:
        self._reveal()

    def watch_has_focus(self, _has_focus: bool) -> None:
        super().watch_has_focus(_has_focus)
        self.refresh()

    def render_line(self, y: int) -> Strip:
        if y < self._header_rows:
            return self._line(" ", [(column.title, "faint") for column in self._columns], Style())
        index = y - self._header_rows + self.scroll_offset.y
        if index >= len(self._ids):
            return Strip.blank(self.size.width, self.rich_style)
        cells = self._cells_of(self._ids[index])
        if self._ids[index] != self.selected:
            return self._line(" ", cells, Style())
        highlight = Style(bgcolor=self.app.current_theme.panel, bold=True)
        return self._line(">", cells, highlight if self.has_focus else Style())

    def _line(self, marker: str, cells: Sequence[Piece], row_style: Style) -> Strip:
        base, theme = self.rich_style + row_style, self.app.current_theme
        width = self.scrollable_content_region.width
        segments, left = [Segment(marker, base)], width - 1
        for column, (text, tone) in zip(self._columns, cells, strict=False):
            text = printable(text).replace("\n", " ").replace("\t", " ")
            room = max(1, left if column.width is None else column.width)
            if cell_len(text) > room:
                text = set_cell_size(text, room - 1) + "…"
            text = text.rjust(room) if column.is_number else set_cell_size(text, room)
            segments.append(Segment(f"{text} ", base + style_of(tone, theme)))
            left -= room + 1
        return Strip(segments).adjust_cell_length(width, base)

    @property
    def _cursor(self) -> int:
        return self._ids.index(self.selected) if self.selected in self._ids else 0

    @property
    def _page_rows(self) -> int:
        return max(1, self.scrollable_content_region.height - self._header_rows)

    def _is_visible(self, index: int) -> bool:
        return 0 <= index - self.scroll_offset.y < self._page_rows

    def _reveal(self) -> None:
        top = max(min(self.scroll_offset.y, self._cursor), self._cursor - self._page_rows + 1)
        top = max(0, min(top, len(self._ids) - self._page_rows))
        self.scroll_to(y=top, animate=False, force=True, immediate=True)
