"""This module holds what the console's plots share."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.timer import Timer
from textual.widgets import Static

from rocmtune.tui import keys
from rocmtune.tui.text import Piece, colour_of, styled
from rocmtune.tui.widgets.panel import Panel, State
from rocmtune.tui.widgets.ticks import TicksIn

if TYPE_CHECKING:
    from rocmtune.tui.widgets.canvas import Canvas

_MOST_MAGNIFICATION = 27
_PAUSE_IN_TYPING_S = 0.35


class PlotPanel(Vertical, Panel[State], can_focus=True, can_focus_children=False):
    """A plot panel is a canvas with a caption, which take the focus together."""

    BINDINGS = keys.PLOT
    DEFAULT_CSS = """
    PlotPanel PlotWidget { height: 1fr; }
    PlotPanel > Static {
        dock: bottom;
        height: 3;
        padding-left: 1;
        text-wrap: nowrap;
        text-overflow: ellipsis;
    }
    PlotPanel PlotWidget > .plot--axis, PlotPanel PlotWidget > .plot--tick {
        color: $foreground 60%;
        text-style: none;
    }
    PlotPanel PlotWidget > .plot--label { color: $foreground; text-style: bold; }
    """

    def __init__(
        self,
        *,
        ticks_in: TicksIn,
        label_of: Callable[[float], str],
    ) -> None:
        super().__init__()
        self._canvas: Canvas | None = None
        self._caption = Static()
        self._ticks_in, self._label_of = ticks_in, label_of
        self._magnification = 1.0
        self._drawing: Timer | None = None

    def compose(self) -> ComposeResult:
        yield self._caption

    def colour(self, name: str) -> str:
        return colour_of(self.app.current_theme, name)

    def set_caption(self, pieces: list[Piece]) -> None:
        self._caption.update(styled(self.app.current_theme, *pieces), layout=False)

    def action_magnify(self, factor: float) -> None:
        self._magnification = min(max(self._magnification * factor, 1), _MOST_MAGNIFICATION)
        self._draw()

    def action_step(self, steps: int, across: bool) -> None:
        """Selects a neighbouring point, to the side if `across` and otherwise above or below."""
        raise NotImplementedError

    def _window(self, low: float, high: float, centre: float | None) -> tuple[float, float]:
        if centre is None or self._magnification == 1:
            return low, high
        reach = (high - low) / 2 / self._magnification
        return centre - reach, centre + reach

    def _draw_soon(self, *, has_moved: bool) -> None:
        """Draws the plot once a table's cursor has come to rest, as that takes 50 ms or more."""
        if self._drawing:
            self._drawing.stop()
        if has_moved and not self.has_focus:
            self._drawing = self.set_timer(_PAUSE_IN_TYPING_S, self._draw)
        else:
            self._draw()

    def _draw(self) -> None:
        if self._canvas is None:
            self.call_after_refresh(self._draw_at_first)
        elif self._canvas.is_usable:
            self._canvas.clear()
            self._paint(self._canvas)

    async def _draw_at_first(self) -> None:
        from rocmtune.tui.widgets.canvas import Canvas

        if self._canvas is None and self.is_attached:
            self._canvas = Canvas()
            await self.mount(self._canvas)
            if self._canvas.is_usable:
                self._canvas.set_axes(self._ticks_in, self._label_of)
                self._paint(self._canvas)

    def _paint(self, plot: "Canvas") -> None:
        raise NotImplementedError
