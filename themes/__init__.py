"""Themes and stylesheets of the console."""

from pathlib import Path

from textual.theme import Theme

STYLESHEET = Path(__file__).with_name("console.tcss")

DARK = Theme(
    name="rocmtune-dark",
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
    name="rocmtune-light",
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
THEMES = {"dark": DARK, "light": LIGHT}
