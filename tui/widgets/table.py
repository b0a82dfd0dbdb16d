"""This module holds a table that draws only its visible rows.

It replaces Textual's DataTable, which takes over 100 ms to update one cell of 500 rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from rocmtune.core.io.display import printable
from rocmtune.tui import keys
from rocmtune.tui.text import INTERVAL_TITLE, Piece, style_of


@dataclass(frozen=True)
class Column:
    """A column has a title and a width in cells. Numbers are aligned to the right."""

    title: str
    width: int | None = None
    """None takes what is left of the line. A table has one such column at most."""
    is_number: bool = False
    _: KW_ONLY
    spare: int = 0
    """A narrow table hides its columns in falling order of this, and keeps those with 0."""
    least_width: int = 12
    """The column that takes what is left wants at least this many cells."""
    is_picture: bool = False
    """A bar only repeats a figure, so it is not sorted by, saved or copied."""


def interval_column(spare: int = 0) -> Column:
    """Returns the column in which a gain is drawn against the baseline."""
    return Column(INTERVAL_TITLE, len(INTERVAL_TITLE), spare=spare, is_picture=True)


def widths_of(columns: Sequence[Column], room: int, gap: int) -> dict[int, int]:
    """Returns the width of each column that is shown, by its index."""
    wanted = {index: each.width or each.least_width for index, each in enumerate(columns)}

    def left() -> int:
        return room - sum(wanted.values()) - gap * (len(wanted) - 1)

    for index in sorted(wanted, key=lambda index: (-columns[index].spare, -index)):
        if columns[index].spare and left() < 0:
            del wanted[index]
    unused = left()
    return {
        index: width if columns[index].width else max(1, width + unused)
        for index, width in wanted.items()
    }


class Table(ScrollView, can_focus=True, inherit_bindings=False):
    """A table knows each row by an id, so that its cursor stays on a row when rows move."""

    ALLOW_MAXIMIZE = True
    BINDINGS = keys.MOVES
    DEFAULT_CSS = "Table { overflow-x: hidden; }"
    GAP: ClassVar[int] = 2

    def __init__(self, *, has_header: bool = True) -> None:
        super().__init__()
        self.selected: int | None = None
        self.marks: set[int] = set()
        self.columns: Sequence[Column] = ()
        self.ids: Sequence[int] = ()
        self.cells_of: Callable[[int], Sequence[Piece]] = lambda _: ()
        self.when_moved: Callable[[], None] = lambda: None
        """This is called when the operator moves the cursor.

        A message could arrive after the next key, or after a draw that undoes the move.
        """
        self._header_rows = int(has_header)
        self._positions: dict[int, int] = {}
        self._drawn: dict[int, object] = {}
        self._base_style, self._line_width = Style(), 0
        self._column_widths: dict[int, int] = {}

    def set_rows(
        self,
        columns: Sequence[Column],
        ids: Sequence[int],
        cells_of: Callable[[int], Sequence[Piece]],
    ) -> None:
        """Shows the rows with these ids. `cells_of` is asked only for those on the screen.

        If a row has fewer cells than there are columns, its last cell runs to the end of the line.
        """
        was_visible = self._is_visible(self._cursor)
        if ids is not self.ids:
            self._positions = {row_id: position for position, row_id in enumerate(ids)}
        self.columns, self.ids, self.cells_of = columns, ids, cells_of
        self.virtual_size = Size(0, len(ids) + self._header_rows)
        if self.selected not in self._positions:
            self.selected, was_visible = (ids[0] if ids else None), True
        if was_visible:
            self._reveal()
        self._refresh_what_has_changed()

    def shown_widths(self, columns: Sequence[Column]) -> dict[int, int]:
        """Returns the widths that these columns would get, without those that would be hidden."""
        # One cell is the cursor's, and one is the scroll bar's or else a margin.
        return widths_of(columns, self.size.width - 2, self.GAP)

    def select(self, row_id: int) -> None:
        if row_id in self._positions and row_id != self.selected:
            self.selected = row_id
            self._reveal()
            self._refresh_what_has_changed()

    def action_move(self, rows: int) -> None:
        self.action_jump(max(0, min(self._cursor + rows, len(self.ids) - 1)))

    def action_page(self, direction: int) -> None:
        self.action_move(direction * self._page_rows)

    def action_jump(self, index: int) -> None:
        if self.ids:
            self.select(self.ids[index])
            self.when_moved()

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset and offset.y >= self._header_rows:
            self.action_move(offset.y - self._header_rows + self.scroll_offset.y - self._cursor)

    def on_resize(self) -> None:
        self._reveal()

    def watch_has_focus(self, _has_focus: bool) -> None:
        super().watch_has_focus(_has_focus)
        self.refresh()

    def render_lines(self, crop: Region) -> list[Strip]:
        # Textual works these out from all the widget's ancestors, which is too slow for each line.
        self._base_style, self._line_width = self.rich_style, self.scrollable_content_region.width
        self._column_widths = self.shown_widths(self.columns)
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        content = self._drawn[y] = self._content_at(y)
        if content is None:
            return Strip.blank(self._line_width, self._base_style)
        marker, cells, is_highlighted, _ = content
        if not is_highlighted:
            return self._line(marker, cells, self._base_style)
        theme = self.app.current_theme
        is_plain = theme.ansi or self.app.no_color
        highlight = Style(reverse=True) if is_plain else Style(bgcolor=theme.panel, bold=True)
        return self._line(marker, cells, self._base_style + highlight)

    def _content_at(self, y: int) -> tuple[str, Sequence[Piece], bool, object] | None:
        if y < self._header_rows:
            return " ", [(column.title, "faint") for column in self.columns], False, self.columns
        index = y - self._header_rows + self.scroll_offset.y
        if index >= len(self.ids):
            return None
        row_id = self.ids[index]
        is_selected = row_id == self.selected
        marker = "+" if row_id in self.marks else ">" if is_selected else " "
        return marker, self.cells_of(row_id), is_selected and self.has_focus, self.columns

    def _refresh_what_has_changed(self) -> None:
        """Refreshes only changed lines, since Textual sends even one that is the same."""
        width, height = self.size
        changed = [y for y in range(height) if self._content_at(y) != self._drawn.get(y)]
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def _line(self, marker: str, cells: Sequence[Piece], base: Style) -> Strip:
        width, theme = self._line_width, self.app.current_theme
        segments, left = [Segment(marker, base)], width - 1
        for index, (column, (text, tone)) in enumerate(zip(self.columns, cells, strict=False)):
            runs_on = index == len(cells) - 1 and len(cells) < len(self.columns)
            if not (room := max(1, left) if runs_on else self._column_widths.get(index)):
                continue
            text = printable(text).replace("\n", " ").replace("\t", " ")
            if cell_len(text) > room:
                text = set_cell_size(text, room - 1) + "…"
            text = (
                text.rjust(room) if column.is_number and not runs_on else set_cell_size(text, room)
            )
            segments.append(Segment(text + " " * self.GAP, base + style_of(tone, theme)))
            left -= room + self.GAP
        # Fewer changes of style are fewer bytes over the link.
        return Strip(segments).adjust_cell_length(width, base).simplify()

    @property
    def _cursor(self) -> int:
        return 0 if self.selected is None else self._positions.get(self.selected, 0)

    @property
    def _page_rows(self) -> int:
        return max(1, self.scrollable_content_region.height - self._header_rows)

    def _is_visible(self, index: int) -> bool:
        return 0 <= index - self.scroll_offset.y < self._page_rows

    def _reveal(self) -> None:
        top = max(min(self.scroll_offset.y, self._cursor), self._cursor - self._page_rows + 1)
        top = max(0, min(top, len(self.ids) - self._page_rows))
        # Before the first layout no row would fit, so those above the cursor would scroll away.
        if self.size.height:
            self.scroll_to(y=top, animate=False, force=True, immediate=True)
