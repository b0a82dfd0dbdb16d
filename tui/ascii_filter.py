"""Draws the whole console in ASCII, for terminals and fonts that have nothing else."""

import functools
import unicodedata

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

_SPARKS, _LEVELS = "▁▂▃▄▅▆▇█", "__.-=+*#"
_KNOWN = dict(zip(_SPARKS, _LEVELS, strict=True)) | dict(
    zip("─━│┃░…·°⏎▼⠀", "-=||.~. <v ", strict=True)
)
_BY_NAME = {"BOX DRAWINGS": "+", "BRAILLE": ".", "BLOCK": "#", "ARROW": ">"}


class AsciiFilter(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            each if each.text.isascii() else each._replace(text="".join(map(_plain, each.text)))
            for each in segments
        ]


@functools.cache
def _plain(character: str) -> str:
    """Of the same width."""
    if character in _KNOWN or character.isascii():
        return _KNOWN.get(character, character)
    name = unicodedata.name(character, "")
    unaccented = unicodedata.normalize("NFKD", character)[0]
    usual = unaccented if unaccented.isascii() else "?"
    return next((mark for word, mark in _BY_NAME.items() if word in name), usual) * cell_len(
        character
    )
