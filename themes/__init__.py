"""This package holds the console's themes and its stylesheet."""

from dataclasses import replace
from pathlib import Path

from textual.theme import BUILTIN_THEMES, Theme

STYLESHEET = Path(__file__).with_name("console.tcss")
COLOURS = (
    *("primary", "accent", "success", "warning", "error"),
    *("foreground", "background", "surface", "panel"),
)

DARK = Theme(
    name="dark",
    primary="#5fafd7",
    accent="#d7afff",
    success="#87d787",
    warning="#ffd75f",
    error="#ff8787",
    foreground="#dadada",
    background="#121212",
    surface="#1c1c1c",
    panel="#303030",
    dark=True,
)

LIGHT = Theme(
    name="light",
    primary="#005f87",
    accent="#5f00af",
    success="#005f00",
    warning="#875f00",
    error="#af0000",
    foreground="#1c1c1c",
    background="#ffffff",
    surface="#eeeeee",
    panel="#d0d0d0",
    dark=False,
)

HIGH_CONTRAST = Theme(
    name="high-contrast",
    primary="#00ffff",
    accent="#ffafff",
    success="#00ff00",
    warning="#ffff00",
    error="#ff8787",
    foreground="#ffffff",
    background="#000000",
    surface="#000000",
    panel="#00005f",
    dark=True,
)

# From Okabe and Ito's palette: good and bad are blue and orange, not green and red.
COLOUR_BLIND = replace(
    DARK,
    name="colour-blind",
    primary="#ffffff",
    accent="#cc79a7",
    success="#56b4e9",
    warning="#f0e442",
    error="#ff8700",
)

TERMINAL = replace(
    BUILTIN_THEMES["ansi-dark"], name="terminal", primary="ansi_cyan", accent="ansi_magenta"
)

THEMES = {theme.name: theme for theme in (DARK, LIGHT, HIGH_CONTRAST, COLOUR_BLIND, TERMINAL)}
