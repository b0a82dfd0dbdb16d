"""This module wraps the plotting library, which needs numpy and so loads after the first frame."""

from collections.abc import Callable, Sequence

from textual_plot import AxisFormatter, HiResMode, PlotWidget


class _Axis(AxisFormatter):
    def __init__(
        self, ticks_in: Callable[[float, float], list[float]], label_of: Callable[[float], str]
    ) -> None:
        self._ticks_in, self._label_of = ticks_in, label_of

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        return self._ticks_in(min_, max_)

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [self._label_of(tick) for tick in ticks]


class Canvas(PlotWidget):
    """A canvas is the surface that a plot panel draws on."""

    def __init__(self) -> None:
        super().__init__(allow_pan_and_zoom=False)

    @property
    def is_usable(self) -> bool:
        """Returns False on a screen that is closing, where its parts are gone or not yet made."""
        return self.is_mounted and bool(self.query("#plot"))

    def set_axes(
        self, ticks_in: Callable[[float, float], list[float]], label_of: Callable[[float], str]
    ) -> None:
        self.margin_top, self.margin_bottom, self.margin_left = 0, 1, 7
        self.set_x_formatter(_Axis(ticks_in, label_of))
        self.set_y_formatter(_Axis(ticks_in, label_of))

    def line(self, through: Sequence[tuple[float, float]], colour: str) -> None:
        if len(through) > 1:
            self.plot([x for x, _ in through], [y for _, y in through], colour, HiResMode.BRAILLE)
