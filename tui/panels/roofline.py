"""This module holds the roofline plot."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.hardware.roofline import roof_text
from rocmtune.core.io.display import rate_text, shortened, time_text
from rocmtune.core.profiles.headroom import QueueEntry, attainment_text
from rocmtune.core.session.records import Roof
from rocmtune.tui.panels.state import KernelState
from rocmtune.tui.text import Piece
from rocmtune.tui.widgets import ticks
from rocmtune.tui.widgets.plot_panel import PlotPanel

if TYPE_CHECKING:
    from rocmtune.tui.widgets.canvas import Canvas

_TERA = 1e12
_MOST_NAMES = 12


@dataclass(frozen=True)
class _Point:
    """A point holds the logarithms of a kernel's FLOPs per byte and of its TFLOP/s."""

    key: int
    name: str
    x: float
    y: float
    tuned_y: float | None

    @classmethod
    def of(cls, entry: QueueEntry) -> "_Point | None":
        cost = entry.cost
        if cost is None or not (cost.flops and cost.bytes and entry.time_us):
            return None

        def height(time_us: float) -> float:
            return math.log10(cost.flops / time_us * 1e6 / _TERA)

        tuned_y = height(entry.tuned_time_us) if entry.tuned_time_us else None
        name = entry.layer or entry.name.partition(" ")[0]
        return cls(
            entry.key, name, math.log10(cost.flops / cost.bytes), height(entry.time_us), tuned_y
        )


class RooflinePanel(PlotPanel[KernelState]):
    """This panel plots each row of the queue whose cost is known, on log-log axes."""

    ID = "roofline"
    TITLE = "Roofline"

    def __init__(self) -> None:
        super().__init__(ticks_in=ticks.log_ticks, label_of=ticks.power_text)
        self.when_picked: Callable[[int], None] = lambda _: None
        """This is called with the key of the entry that the operator has stepped to."""
        self._points: list[_Point] = []
        self._selected: int | None = None
        self._shown: object = None
        self._roof: Roof | None = None
        self._precision = "bf16"
        self._entries: Sequence[QueueEntry] = ()
        self._part: str | None = None

    def show(self, state: KernelState) -> None:
        entries, selected = state.view.overview.entries, state.entry
        roof = selected.roof if selected else None
        if not self.display:
            self._shown = None
            return
        part = roof.part if roof else None
        if entries is not self._entries or part != self._part:
            # Only one machine's points belong under its roof.
            alike = [entry for entry in entries if (entry.roof and entry.roof.part) == part]
            self._entries, self._part = entries, part
            self._points = [point for entry in alike if (point := _Point.of(entry))]
        before, self._selected = self._selected, selected.key if selected else None
        showing = self._points, roof, self._selected, self.app.theme
        if showing == self._shown:
            return
        self._shown = showing
        precision = _precision_to_draw(roof, selected)
        self._roof, self._precision = roof, precision
        self.set_caption(_caption(selected, precision))
        self._draw_soon(has_moved=before not in (None, self._selected))

    def action_step(self, steps: int, across: bool) -> None:
        points = sorted(self._points, key=lambda p: (p.x, p.y)) if across else self._points
        order = [point.key for point in points]
        if order:
            index = order.index(self._selected) + steps if self._selected in order else 0
            self.when_picked(order[max(0, min(index, len(order) - 1))])

    def _paint(self, plot: "Canvas") -> None:
        roof, precision = self._roof, self._precision
        chosen = next((point for point in self._points if point.key == self._selected), None)
        lines = []
        if roof and roof.vendor_bandwidth:
            lines.append(
                (roof.vendor_bandwidth, roof.vendor_flops.get(precision), self.colour("grey"))
            )
        if roof and roof.bandwidth:
            compute = roof.flops.get(precision)
            lines.append(
                (roof.bandwidth.value, compute.value if compute else None, self.colour("primary"))
            )
        xs = [point.x for point in self._points] + [math.log10(f / b) for b, f, _ in lines if f]
        left, right = min(xs, default=0) - 0.5, max(xs, default=2) + 0.5
        ys = [y for point in self._points for y in (point.y, point.tuned_y or point.y)]
        for bandwidth, flops, colour in lines:
            ridge = math.log10(flops / bandwidth) if flops else right
            heights = [min(x, ridge) + math.log10(bandwidth / _TERA) for x in (left, ridge, right)]
            plot.line(list(zip((left, ridge, right), heights, strict=True)), colour)
            ys += heights
        plot.set_xlimits(*self._window(left, right, chosen.x if chosen else None))
        bottom, top = min(ys, default=0) - 0.2, max(ys, default=2) + 0.2
        plot.set_ylimits(*self._window(bottom, top, chosen.y if chosen else None))

        tuned = [point for point in self._points if point.tuned_y is not None]
        for marker, colour, dots in (
            ("x", "grey", [(p.x, p.y) for p in self._points if p.key < 0]),
            ("o", "foreground", [(p.x, p.y) for p in self._points if p.key > 0]),
            ("^", "success", [(p.x, p.tuned_y or 0) for p in tuned]),
        ):
            # Shapes that are alike fall on one cell.
            plot.mark({(round(x, 2), round(y, 2)) for x, y in dots}, marker, self.colour(colour))
        plot.titles = "FLOPs per byte", "TFLOP/s"
        if chosen:
            lit = f"bold reverse {self.colour('accent')}"
            plot.mark([(chosen.x, chosen.y)], "o" if chosen.key > 0 else "x", lit)
            if chosen.tuned_y is not None:
                plot.mark([(chosen.x, chosen.tuned_y)], "^", lit)
            plot.names.append((chosen.x, chosen.y, chosen.name, self.colour("accent")))
        others = [point for point in self._points[:_MOST_NAMES] if point is not chosen]
        plot.names += [(p.x, p.y, p.name, self.colour("grey")) for p in others]


def _precision_to_draw(roof: Roof | None, selected: QueueEntry | None) -> str:
    cost = selected.cost if selected else None
    if roof and cost and cost.is_matrix_work and cost.precision in roof.flops:
        return cost.precision
    return "bf16"


def _caption(entry: QueueEntry | None, precision: str) -> list[Piece]:
    if entry is None:
        return [("nothing to plot", "faint")]
    roof = entry.roof
    move = time_text(entry.time_us)
    if entry.tuned_time_us:
        move += f" -> {time_text(entry.tuned_time_us)}"
    pieces: list[Piece] = [
        (shortened(entry.name, 28), "accent"),
        (f" {move}, {attainment_text(entry)}\n", "plain"),
    ]
    if roof is None or roof.bandwidth is None:
        return [
            *pieces,
            ("no roof is known for this device; `rocmtune probe` measures one", "warning"),
        ]
    peaks = (
        rate_text(roof.vendor_flops.get(precision), "FLOP/s"),
        rate_text(roof.vendor_bandwidth, "B/s"),
    )
    return [
        *pieces,
        (roof_text(roof, precision), "primary"),
        (f"; the peaks are {' and '.join(peaks)}\n", "faint"),
        ("o today  ", "plain"),
        ("^ tuned  ", "success"),
        ("x not tunable  +/- zoom", "faint"),
    ]
