"""This module wraps the plotting library, which needs numpy and so loads after the first frame."""

from collections.abc import Callable, Collection, Sequence

from rich.cells import cell_len
from textual.events import Mount
from textual_hires_canvas import Canvas as Surface
from textual_plot import AxisFormatter, HiResMode, PlotWidget

from rocmtune.core.io.display import printable
from rocmtune.tui.widgets.ticks import TicksIn

_Cell = tuple[int, int]
_COLUMNS_FOR_A_TICK, _ROWS_FOR_A_TICK, _TICK_LABEL_WIDTH = 9, 2, 7


class _Axis(AxisFormatter):
    def __init__(
        self, ticks_in: TicksIn, label_of: Callable[[float], str], most: Callable[[], int]
    ) -> None:
        self._ticks_in, self._label_of, self._most = ticks_in, label_of, most

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        return self._ticks_in(min_, max_, max(3, self._most()))

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [self._label_of(tick) for tick in ticks]


class Canvas(PlotWidget):
    """A canvas is the surface that a plot panel draws on."""

    def __init__(self) -> None:
        super().__init__(allow_pan_and_zoom=False)
        self.titles = "", ""
        """These are the titles of the horizontal and the vertical axis."""
        self.names: list[tuple[float, float, str, str]] = []
        """Each has a point's place, its name and a style. Earlier ones get the room first."""
        self._marked: list[tuple[float, float]] = []

    @property
    def is_usable(self) -> bool:
        """Returns False on a screen that is closing, where its parts are gone or not yet made."""
        return self.is_mounted and self._has_its_parts

    @property
    def _has_its_parts(self) -> bool:
        return bool(self.query("#plot"))

    def _on_mount(self, event: Mount) -> None:
        # A console that is closing makes no parts, and the library's handler would look for them.
        if not self._has_its_parts:
            event.prevent_default()

    def _update_margin_sizes(self) -> None:
        if self._has_its_parts:
            super()._update_margin_sizes()

    def set_axes(self, ticks_in: TicksIn, label_of: Callable[[float], str]) -> None:
        self.margin_top, self.margin_bottom, self.margin_left = 0, 2, _TICK_LABEL_WIDTH
        across = _Axis(ticks_in, label_of, lambda: self.size.width // _COLUMNS_FOR_A_TICK)
        self.set_x_formatter(across)
        self.set_y_formatter(
            _Axis(ticks_in, label_of, lambda: self.size.height // _ROWS_FOR_A_TICK)
        )

    def clear(self) -> None:
        self.names, self._marked = [], []
        super().clear()

    def mark(self, places: Collection[tuple[float, float]], marker: str, style: str) -> None:
        """Draws a marker at each place, which no name will cover."""
        if places:
            self._marked += places
            self.scatter([x for x, _ in places], [y for _, y in places], marker, style)

    def line(self, through: Sequence[tuple[float, float]], colour: str) -> None:
        if len(through) > 1:
            self.plot([x for x, _ in through], [y for _, y in through], colour, HiResMode.BRAILLE)

    def _render_plot(self) -> None:
        # The library draws no text beside a point, and its axis titles cost three more rows.
        super()._render_plot()
        if not self.is_usable or not self._scale_rectangle:
            return
        plot, margin = (self.query_one(each, Surface) for each in ("#plot", "#margin-bottom"))
        across, up = self.titles
        style, area = str(self.get_component_rich_style("plot--label")), self._scale_rectangle
        _write(plot, (2, 0), f" {up} ", style)
        _write(margin, (self.margin_left + max(0, area.width - len(across)) // 2, 1), across, style)
        taken = {self.get_pixel_from_coordinate(x, y) for x, y in self._marked}
        for x, y, name, style in self.names:
            column, row = self.get_pixel_from_coordinate(x, y)
            text = f" {name} "
            beside = [(column + 1, row), (column - len(text), row)]
            for left, line in [*beside, *((column - len(text) // 2, row + n) for n in (-1, 1))]:
                cells = {(each, line) for each in range(left, left + len(text))}
                is_inside = area.contains(column, row) and all(area.contains(*c) for c in cells)
                if is_inside and taken.isdisjoint(cells):
                    _write(plot, (left, line), text, style)
                    taken |= cells
                    break


def _write(surface: Surface, start: _Cell, text: str, style: str) -> None:
    """Writes cell by cell, since the library's own `write_text` would read markup."""
    for offset, character in enumerate(printable(text)):
        is_one_cell = cell_len(character) == 1
        surface.set_pixel(start[0] + offset, start[1], character if is_one_cell else "?", style)
