"""This module styles text, which is never parsed as markup, whatever it holds."""

from typing import Literal

from rich.style import Style
from rich.text import Text
from textual.theme import Theme

from rocmtune.core.io.display import printable

Tone = Literal["plain", "strong", "faint", "primary", "accent", "success", "warning", "error"]
Piece = tuple[str, Tone]

_TONES: dict[str, Tone] = {
    **dict.fromkeys(("running", "searching", "finalising", "confirming", "compiling"), "primary"),
    **dict.fromkeys(("faster", "finished", "launch", "measured", "kept"), "success"),
    **dict.fromkeys(("paused", "held", "stopped", "skipped", "inconclusive", "warning"), "warning"),
    **dict.fromkeys(("too slow", "disturbed", "dropped"), "warning"),
    **dict.fromkeys(("failed", "error"), "error"),
    **dict.fromkeys(("queued", "pruned", "unconfirmed", "no room", "refused", "waiting"), "faint"),
}
_WEIGHTS: dict[Tone, Style] = {
    "plain": Style(),
    "strong": Style(bold=True),
    "faint": Style(dim=True),
}


def tone_of(word: str | None) -> Tone:
    """Returns the tone of a state or a verdict.

    Colour never stands alone: the word is shown too.
    """
    return _TONES.get(word or "", "plain")


def style_of(tone: Tone, theme: Theme) -> Style:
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


def bar(fraction: float, width: int) -> str:
    filled = round(min(max(fraction, 0), 1) * width)
    return "█" * filled + "░" * (width - filled)
