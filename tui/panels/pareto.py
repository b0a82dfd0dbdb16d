"""This module plots two metrics with their Pareto front, for kernels, servers and plans."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from rocmtune.core.session.scatter import Dot, Scatter
from rocmtune.tui.panels.state import KernelState
from rocmtune.tui.text import Piece, Tone, style_of
from rocmtune.tui.widgets.panel import State
from rocmtune.tui.widgets.plot_panel import PlotPanel
from rocmtune.tui.widgets.ticks import round_ticks, short_text

if TYPE_CHECKING:
    from rocmtune.tui.widgets.canvas import Canvas

_PADDING = 0.08
_LEAST_SPAN = 0.1
_FARTHEST_LIMIT_IN_SPANS = 2
_LEGEND: dict[str, tuple[str, str, Tone]] = {
    "baseline": ("B", "baseline", "primary"),
    "pin": ("*", "pinned", "accent"),
    "front": ("o", "best trade-off", "success"),
    "behind": ("·", "beaten", "plain"),
    "too slow": ("x", "past a limit", "error"),
    "import": ("i", "imported", "faint"),
    "modelled": ("~", "modelled", "warning"),
    "measured": ("M", "measured", "success"),
}
"""Each kind of dot has a mark, its meaning and a tone."""
_DRAWING_ORDER = (
    "modelled",
    "measured",
    "behind",
    "import",
    "too slow",
    "front",
    "baseline",
    "pin",
)


class ParetoPanel(PlotPanel[State]):
    """A Pareto panel draws a scatter. A subclass's `show` passes one to `set_scatter`."""

    DEFAULT_CSS = "ParetoPanel > Static { height: 2; }"
    ID = "pareto"
    TITLE = "Pareto"

    def __init__(self) -> None:
        super().__init__(ticks_in=round_ticks, label_of=short_text)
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
        if scatter:
            plot.titles = scatter.labels[scatter.axes[0]], scatter.labels[scatter.axes[1]]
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

        for kind in _DRAWING_ORDER:
            mark, _, tone = _LEGEND[kind]
            style = str(style_of(tone, self.app.current_theme))
            plot.mark([(dot.x, dot.y) for dot in dots if dot.kind == kind], mark, style)
        named = {
            _short_name(dot): dot for dot in scatter.dots if dot.is_baseline or dot.is_on_front
        }
        if chosen:
            accent = self.colour("accent")
            plot.mark([(chosen.x, chosen.y)], _LEGEND[chosen.kind][0], f"bold reverse {accent}")
            plot.names.append((chosen.x, chosen.y, _short_name(chosen), accent))
            named.pop(_short_name(chosen), None)
        plot.names += [(dot.x, dot.y, name, self.colour("grey")) for name, dot in named.items()]


class KernelParetoPanel(ParetoPanel[KernelState]):
    """This panel plots the trials of the selected target."""

    def show(self, state: KernelState) -> None:
        if self.display:
            leaderboard = state.leaderboard
            scatter = state.view.scatter(leaderboard, self.wanted_axes) if leaderboard else None
            self.set_scatter(scatter, state.trial_id)


def _short_name(dot: Dot) -> str:
    return "baseline" if dot.is_baseline else dot.name.partition(",")[0]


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
    kinds = {dot.kind for dot in (*scatter.backdrop, *scatter.dots)}
    legend = [(f"{m} {text}  ", tone) for kind, (m, text, tone) in _LEGEND.items() if kind in kinds]
    pieces: list[Piece] = [("\n", "plain"), *legend, ("a, v: axes", "faint")]
    if chosen is None:
        return pieces
    across, up = (scatter.labels[axis] for axis in scatter.axes)
    tilde = "~" if chosen.is_modelled else ""
    remark = " past a limit" if not chosen.meets_limits else ""
    return [
        (chosen.name, "accent"),
        (
            f": {up} {tilde}{short_text(chosen.y)}, {across} {tilde}{short_text(chosen.x)}",
            "plain",
        ),
        (remark, "error"),
        *pieces,
    ]
