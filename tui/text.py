"""This module styles text, which is never parsed as markup, whatever it holds."""

import math
import textwrap
from collections.abc import Iterable
from typing import Literal, cast

from rich.style import Style
from rich.text import Text
from textual.theme import Theme

from rocmtune.core.io.display import printable
from rocmtune.core.session.records import Trial

Colour = Literal["primary", "accent", "success", "warning", "error"]
Badge = Literal["plain badge", "primary badge", "success badge", "warning badge", "error badge"]
Tone = Literal["plain", "strong", "faint"] | Colour | Badge
Piece = tuple[str, Tone]

_TONES: dict[str, Tone] = {
    **dict.fromkeys(("running", "searching", "finalising", "confirming", "compiling"), "primary"),
    **dict.fromkeys(("faster", "finished", "launch", "measured", "kept"), "success"),
    **dict.fromkeys(("paused", "held", "stopped", "skipped", "inconclusive", "warning"), "warning"),
    **dict.fromkeys(("too slow", "disturbed", "dropped", "unverified"), "warning"),
    **dict.fromkeys(("failed", "error"), "error"),
    **dict.fromkeys(("queued", "pruned", "unconfirmed", "no room", "refused", "waiting"), "faint"),
}
_WEIGHTS: dict[Tone, Style] = {
    "plain": Style(),
    "strong": Style(bold=True),
    "faint": Style(dim=True),
}
SPARKS = "▁▂▃▄▅▆▇█"
INTERVAL_TITLE = "slower │ faster"
"""This heads an `interval_picture`, which is as wide, and has its upright line in this place."""
_BADGE = Style(bold=True, reverse=True)
_LABEL_WIDTH = 11


def tone_of(word: str | None) -> Tone:
    """Returns the tone of a state or a verdict.

    Colour never stands alone: the word is shown too.
    """
    return _TONES.get(word or "", "plain")


def style_of(tone: Tone, theme: Theme) -> Style:
    if tone.endswith(" badge"):
        return style_of(cast(Tone, tone.removesuffix(" badge")), theme) + _BADGE
    if tone in _WEIGHTS:
        return _WEIGHTS["plain" if (tone, theme.name) == ("faint", "high-contrast") else tone]
    return Style.parse(colour_of(theme, tone))


def colour_of(theme: Theme, name: str) -> str:
    """Returns one of the theme's colours, as Rich spells it."""
    if name == "grey":
        return "bright_black" if theme.ansi else "#808080"
    return str(getattr(theme, name)).removeprefix("ansi_")


def styled(theme: Theme, *pieces: Piece) -> Text:
    return Text.assemble(*((printable(text), style_of(tone, theme)) for text, tone in pieces))


def badge(text: str, tone: Tone) -> Piece:
    """Returns a word or two on a coloured ground, for what must be seen first."""
    colour = tone if tone in ("primary", "success", "warning", "error") else "plain"
    return f" {text} ", cast(Badge, f"{colour} badge")


def labelled(label: str, text: str, width: int, tone: Tone = "plain") -> list[Piece]:
    """Returns a line of a label and its text, which wraps beside the label."""
    room = max(10, width - _LABEL_WIDTH)
    lines = [
        part
        for line in text.split("\n")
        for part in textwrap.wrap(line, room, break_on_hyphens=False)
    ]
    body = f"\n{'':<{_LABEL_WIDTH}}".join(lines)
    return [(f"{label:<{_LABEL_WIDTH}}", "faint"), (f"{body}\n", tone)]


def diff_pieces(lines: Iterable[str]) -> list[Piece]:
    """Returns a diff's lines, each coloured by the sign that it starts with."""
    tones: dict[str, Tone] = {"+": "success", "-": "error"}
    return [(f"{line}\n", tones.get(line[:1], "faint")) for line in lines]


def provider_text(trial: Trial) -> str:
    return "as it runs today" if trial.provider == "as_today" else trial.provider


def ending_of(text: str, width: int) -> str:
    """Returns as much of the text's end as fits, since paths and long names differ there."""
    return text if len(text) <= width else f"…{text[len(text) - width + 1 :]}"


def bar(fraction: float, width: int) -> str:
    filled = round(min(max(fraction, 0), 1) * width)
    return "■" * filled + "·" * (width - filled)


def interval_picture(
    low: float, value: float, high: float, reach: float, width: int = len(INTERVAL_TITLE)
) -> str:
    """Draws a ratio and its range on a logarithmic scale, with a line in the middle at 1.

    The scale runs from 1 / `reach` to `reach`, and an arrow marks a ratio beyond it.
    """
    middle = (width - 1) // 2

    def place(ratio: float) -> int:
        return middle + round(middle * math.log(max(ratio, 1e-9)) / math.log(reach))

    cells = ["─" if place(low) <= index <= place(high) else " " for index in range(2 * middle + 1)]
    cells[middle] = "│" if cells[middle] == " " else "┼"
    at = place(value)
    cells[min(max(at, 0), 2 * middle)] = "<" if at < 0 else ">" if at > 2 * middle else "●"
    return "".join(cells)


def sparkline(values: Iterable[float | None], low: float, high: float) -> str:
    """Draws each value as a bar whose height is its place between `low` and `high`."""
    levels = len(SPARKS)
    return "".join(
        " "
        if each is None
        else SPARKS[max(0, min(int((each - low) / (high - low) * levels), levels - 1))]
        for each in values
    )
