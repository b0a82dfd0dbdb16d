"""Draws the roofline and the Pareto front as SVG."""

import io
import warnings
from collections.abc import Sequence

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rocmtune.core.io.display import printable
from rocmtune.core.profiles.headroom import QueueEntry
from rocmtune.core.session.scatter import Scatter

# Okabe and Ito's, which stay apart under colour blindness.
_BLUE, _GREEN, _ORANGE, _RED, _GREY = "#0072b2", "#009e73", "#e69f00", "#d55e00", "#888888"
_MARKS = {
    "behind": (".", _GREY),
    "too slow": ("x", _RED),
    "import": ("s", _GREY),
    "modelled": ("1", _ORANGE),
    "measured": ("P", _GREEN),
    "front": ("o", _GREEN),
    "baseline": ("D", _BLUE),
    "pin": ("*", _ORANGE),
}
_MOST_DOTS = 3000
_TERA = 1e12


def roofline(entries: Sequence[QueueEntry]) -> str | None:
    """Returns the roofline of the first entry's machine, or None if no kernel has a known cost."""
    known = [e for e in entries if e.cost and e.cost.flops and e.cost.bytes and e.time_us]
    if not known:
        return None
    roof, axes = known[0].roof, _axes("FLOPs per byte", "TFLOP/s")
    axes.set(xscale="log", yscale="log")
    series: dict[tuple[str, str, str], list[tuple[float, float]]] = {}
    for entry in (e for e in known if (e.roof and e.roof.part) == (roof and roof.part)):
        assert entry.cost is not None
        today = ("today", "o", _BLUE) if entry.target else ("not tunable", "x", _GREY)
        for key, time_us in ((today, entry.time_us), (("tuned", "^", _GREEN), entry.tuned_time_us)):
            if time_us:
                point = (
                    entry.cost.flops / entry.cost.bytes,
                    entry.cost.flops / time_us * 1e6 / _TERA,
                )
                series.setdefault(key, []).append(point)
    for (label, marker, colour), points in series.items():
        axes.plot(*zip(*points, strict=True), marker, color=colour, label=label, fillstyle="none")
    precisions = {e.cost.precision for e in known if e.cost and e.cost.is_matrix_work} or {"bf16"}
    left, right = axes.get_xlim()
    for precision in sorted(precisions):
        if roof and roof.bandwidth and (compute := roof.flops.get(precision)):
            ridge = compute.value / roof.bandwidth.value
            xs = [min(left, ridge / 2), ridge, max(right, 2 * ridge)]
            ys = [min(x, ridge) * roof.bandwidth.value / _TERA for x in xs]
            axes.plot(
                xs,
                ys,
                color="black",
                linewidth=1,
                label=f"{precision} roof ({compute.source_text})",
            )
    return _as_svg(axes)


def pareto(scatter: Scatter) -> str | None:
    """Returns the plot of a scatter, or None if it has fewer than two dots."""
    dots = sorted([*scatter.backdrop, *scatter.dots], key=lambda dot: not dot.is_on_front)
    if len(dots) < 2:
        return None
    axes = _axes(*(scatter.labels[axis] for axis in scatter.axes))
    front = sorted((dot.x, dot.y) for dot in scatter.dots if dot.is_on_front)
    axes.plot([x for x, _ in front], [y for _, y in front], color=_GREEN, linewidth=1)
    for kind, (marker, colour) in _MARKS.items():
        if alike := [(dot.x, dot.y) for dot in dots[:_MOST_DOTS] if dot.kind == kind]:
            axes.plot(*zip(*alike, strict=True), marker, color=colour, label=kind)
    for draw, limit in zip((axes.axvline, axes.axhline), scatter.limits, strict=True):
        if limit is not None:
            draw(limit, color=_RED, linewidth=1, linestyle="--", label="limit")
    return _as_svg(axes)


def _axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(8, 4.2), layout="constrained").add_subplot()
    axes.set_xlabel(printable(across), parse_math=False)
    axes.set_ylabel(printable(up), parse_math=False)
    axes.grid(alpha=0.25)
    return axes


def _as_svg(axes: Axes) -> str:
    axes.legend()
    text, figure = io.StringIO(), axes.get_figure()
    assert isinstance(figure, Figure)
    with mpl.rc_context({"svg.hashsalt": "rocmtune"}), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
