"""What the plots share: a canvas with a caption, which takes the focus as one panel."""

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.timer import Timer
from textual.widgets import Static
from textual_plot import AxisFormatter, PlotWidget

from rocmtune.tui.text import Piece, colour_of, styled

_MOST_MAGNIFICATION = 27
_PAUSE_IN_TYPING_S = 0.35


class PlotPanel(Vertical, can_focus=True, can_focus_children=False):
    ALLOW_MAXIMIZE = True
    DEFAULT_CSS = """
    PlotPanel PlotWidget { height: 1fr; }
    PlotPanel > Static {
        height: 3;
        padding-left: 1;
        text-wrap: nowrap;
        text-overflow: ellipsis;
    }
    PlotPanel PlotWidget > .plot--axis, PlotPanel PlotWidget > .plot--tick {
        color: $foreground 60%;
        text-style: none;
    }
    """

    def __init__(self, *, id: str, title: str, ticks: AxisFormatter) -> None:
        super().__init__(id=id, classes="panel")
        self.border_title = title
        self._plot = PlotWidget(allow_pan_and_zoom=False)
        self._caption = Static()
        self._ticks = ticks
        self._magnification = 1.0
        self._drawing: Timer | None = None

    def compose(self) -> ComposeResult:
        yield self._plot
        yield self._caption

    def on_mount(self) -> None:
        self._plot.margin_top, self._plot.margin_bottom, self._plot.margin_left = 0, 1, 7
        self._plot.set_x_formatter(self._ticks)
        self._plot.set_y_formatter(self._ticks)

    def colour(self, name: str) -> str:
        return colour_of(self.app.current_theme, name)

    def set_caption(self, pieces: list[Piece]) -> None:
        self._caption.update(styled(self.app.current_theme, *pieces), layout=False)

    def action_magnify(self, factor: float) -> None:
        self._magnification = min(max(self._magnification * factor, 1), _MOST_MAGNIFICATION)
        self._draw()

    def _window(self, low: float, high: float, centre: float | None) -> tuple[float, float]:
        if centre is None or self._magnification == 1:
            return low, high
        reach = (high - low) / 2 / self._magnification
        return centre - reach, centre + reach

    def _draw_soon(self, *, has_moved: bool) -> None:
        """A plot takes 50 ms or more, so it waits while a table's cursor is on the move."""
        if self._drawing:
            self._drawing.stop()
        if has_moved and not self.has_focus:
            self._drawing = self.set_timer(_PAUSE_IN_TYPING_S, self._draw)
        else:
            self._draw()

    def _draw(self) -> None:
        raise NotImplementedError
