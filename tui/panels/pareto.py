"""This module plots two metrics with their Pareto front, for kernels, servers and plans."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from rocmtune.core.session.scatter import Dot, Scatter
from rocmtune.tui.panels.state import KernelState
from rocmtune.tui.text import Piece
from rocmtune.tui.widgets.panel import State
from rocmtune.tui.widgets.plot_panel import PlotPanel

if TYPE_CHECKING:
    from rocmtune.tui.widgets.canvas import Canvas

_PADDING = 0.08
_LEAST_SPAN = 0.1
_FARTHEST_LIMIT_IN_SPANS = 2
_LEGEND = {"B": "baseline", "*": "pin", "o": "front", "·": "behind", "x": "too slow", "i": "import"}
_LEGEND |= {"~": "modelled", "M": "measured"}
_MARKS = {meaning: mark for mark, meaning in _LEGEND.items()}


def _round_ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 4
    decade = 10 ** math.floor(math.log10(rough))
    step = next(decade * n for n in (1, 2, 5, 10) if decade * n >= rough)
    return [step * n for n in range(math.ceil(max(low, 0) / step), math.floor(high / step) + 1)]


def _short(value: float) -> str:
    for size, prefix in ((1e9, "G"), (1e6, "M"), (1e4, "k")):
        if abs(value) >= size:
            return f"{value / (1e3 if prefix == 'k' else size):.4g}{prefix}"
    return f"{value:.4g}" if abs(value) >= 0.001 or not value else f"{value:.0e}"


class ParetoPanel(PlotPanel[State]):
    """A Pareto panel draws a scatter. A subclass's `show` passes one to `set_scatter`."""

    DEFAULT_CSS = "ParetoPanel > Static { height: 2; }"
    ID = "pareto"
    TITLE = "Pareto"

    def __init__(self) -> None:
        super().__init__(ticks_in=_round_ticks, label_of=_short)
        self.when_picked: Callable[[Dot], None] = lambda _: None
        """This is called with the dot that the operator has stepped to."""
        self._scatter: Scatter | None = None
        self._chosen: Dot | None = None
        self._axes: list[str | None] = [None, None]
        self._theme = ""

    @property
    def wanted_axes(self) -> tuple[str | None, str | None]:
        """Returns the metrics that the operator has switched to. None leaves the default."""
        return self._axes[0], self._axes[1]

    def switch_axis(self, index: int) -> None:
        """Chooses the next metric for the horizontal axis (0) or the vertical one (1)."""
        if scatter := self._scatter:
            names = [name for name in scatter.labels if name != scatter.axes[1 - index]]
            self._axes = list(scatter.axes)
            self._axes[index] = names[(names.index(scatter.axes[index]) + 1) % len(names)]

    def set_scatter(
        self, scatter: Scatter | None, trial_id: int | None, load: float | None = None
    ) -> None:
        """Draws the scatter, and highlights the dot of this trial and load."""
        dots = scatter.dots if scatter else []
        chosen = next((dot for dot in dots if (dot.trial_id, dot.load) == (trial_id, load)), None)
        if scatter and (scatter, chosen, self.app.theme) == (
            self._scatter,
            self._chosen,
            self._theme,
        ):
            return
        self._theme = self.app.theme
        self._scatter, self._chosen = scatter, chosen
        if scatter:
            across, up = (scatter.labels[axis] for axis in scatter.axes)
            self.set_title(f"{self.TITLE}: {up} against {across}")
        self.set_caption(_caption(scatter, chosen))
        self._draw()

    def action_step(self, steps: int, across: bool) -> None:
        dots = self._scatter.dots if self._scatter else []
        order = sorted(dots, key=lambda dot: (dot.x, dot.y) if across else (-dot.y, dot.x))
        if order:
            index = order.index(self._chosen) + steps if self._chosen in order else 0
            self.when_picked(order[max(0, min(index, len(order) - 1))])

    def _paint(self, plot: "Canvas") -> None:
        scatter, chosen = self._scatter, self._chosen
        if scatter is None or not (dots := [*scatter.backdrop, *scatter.dots]):
            # A playback that starts again would otherwise keep the axes of its end.
            plot.set_xlimits(0, 1)
            plot.set_ylimits(0, 1)
            return
        xs = _extent([dot.x for dot in dots], scatter.limits[0])
        ys = _extent([dot.y for dot in dots], scatter.limits[1])
        plot.set_xlimits(*self._window(*xs, chosen.x if chosen else None))
        plot.set_ylimits(*self._window(*ys, chosen.y if chosen else None))

        if (limit := scatter.limits[0]) is not None and xs[0] < limit < xs[1]:
            plot.line([(limit, y) for y in ys], self.colour("error"))
        if (limit := scatter.limits[1]) is not None and ys[0] < limit < ys[1]:
            plot.line([(x, limit) for x in xs], self.colour("error"))
        if chosen:
            plot.line(
                [(dot.x, dot.y) for dot in scatter.dots if dot.trial_id == chosen.trial_id],
                self.colour("grey"),
            )
        front = [dot for dot in scatter.dots if dot.is_on_front]
        is_modelled = any(dot.is_modelled for dot in front)
        plot.line(
            sorted((dot.x, dot.y) for dot in front),
            self.colour("warning") if is_modelled else self.colour("success"),
        )

        colours: Mapping[str, object] = {
            "~": f"bold {self.colour('warning')}",
            "M": f"bold {self.colour('success')}",
            "·": self.colour("foreground"),
            "i": self.colour("grey"),
            "x": self.colour("error"),
            "o": f"bold {self.colour('success')}",
            "B": f"bold {self.colour('primary')}",
            "*": f"bold {self.colour('accent')}",
        }
        for mark, colour in colours.items():
            if alike := [dot for dot in dots if _mark(dot) == mark]:
                plot.scatter([dot.x for dot in alike], [dot.y for dot in alike], mark, str(colour))
        if chosen:
            plot.scatter(
                [chosen.x], [chosen.y], _mark(chosen), f"bold reverse {self.colour('accent')}"
            )


class KernelParetoPanel(ParetoPanel[KernelState]):
    """This panel plots the trials of the selected target."""

    def show(self, state: KernelState) -> None:
        if self.display:
            leaderboard = state.leaderboard
            scatter = state.view.scatter(leaderboard, self.wanted_axes) if leaderboard else None
            self.set_scatter(scatter, state.trial_id)


def _mark(dot: Dot) -> str:
    return _MARKS[dot.kind]


def _extent(values: Sequence[float], limit: float | None) -> tuple[float, float]:
    """Returns an axis's range, with the limit unless that would squeeze the points together."""
    low, high = min(values), max(values)
    # Or a difference that is only noise would fill the plot.
    span = max(high - low, _LEAST_SPAN * abs(high)) or 1.0
    if limit is not None and max(low - limit, limit - high) < _FARTHEST_LIMIT_IN_SPANS * span:
        low, high = min(low, limit), max(high, limit)
    padding = _PADDING * span + max(0, span - (high - low)) / 2
    return low - padding, high + padding


def _caption(scatter: Scatter | None, chosen: Dot | None) -> list[Piece]:
    if scatter is None or not (scatter.dots or scatter.backdrop):
        return [("no results on these axes yet", "faint")]
    marks = {_mark(dot) for dot in (*scatter.backdrop, *scatter.dots)}
    legend = " ".join(f"{mark} {meaning}" for mark, meaning in _LEGEND.items() if mark in marks)
    pieces: list[Piece] = [("\n", "plain"), (f"{legend}; a, v: axes", "faint")]
    if chosen is None:
        return pieces
    across, up = (scatter.labels[axis] for axis in scatter.axes)
    tilde = "~" if chosen.is_modelled else ""
    remark = " past a limit" if not chosen.meets_limits else ""
    return [
        (chosen.name, "accent"),
        (
            f" {tilde}{_short(chosen.y)} {up}, {_short(chosen.x)} {across}",
            "plain",
        ),
        (remark, "error"),
        *pieces,
    ]
