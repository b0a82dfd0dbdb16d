"""Records where a server's command is written in the script or manifest that it came from.

An origin holds only the lines that a change of the command could touch, without their secrets. That
is enough to give a result back as a patch, on a machine that does not have the source.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Quoting = Literal[
    "word", "split", "single", "double", "heredoc", "yaml", "yaml-plain", "yaml-single",
    "yaml-double", "compose", "kubernetes",
]  # fmt: skip
"""Names one layer of syntax that text must be escaped for.

`word` is a whole word of shell, and `split` is one of several words in a variable's value.
"""

WITHHELD = "<secret>"


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Span(_Frozen):
    """A span is a range of characters in the source."""

    start: int
    end: int
    quoting: tuple[Quoting, ...] = ()
    """Lists the layers of syntax at this place, with the innermost first."""


class WordSite(Span):
    """A word's site is the text that yields it. One site, such as `$FLAGS`, can yield several."""

    cut: tuple[int, int]
    """Deleting this range removes the word together with its separator."""
    gap: str = " "
    """This separates two words at this place."""


class Slot(Span):
    """A slot is a place where a variable is written, or where a new one can be."""

    form: str
    """This spells a variable, with {name} and {value}, or with {pair} for NAME=value as a word."""
    opening: str = ""
    closing: str = ""
    """The opening and the closing surround new variables where the source has no list of them."""
    removal: tuple[int, int, str] | None = None
    """Putting this text in place of this range takes the variable away."""


class Origin(_Frozen):
    """An origin holds a server's words and variables as they were imported, with their places."""

    format_version: Literal[1] = 1
    name: str
    """This is the source's file name, which is empty for a text that was pasted."""
    text: str
    """This is the source with every other line emptied, so that lines keep their numbers."""
    newline: Literal["\n", "\r\n"] = "\n"
    is_in_a_container: bool = False
    words: tuple[str, ...]
    sites: tuple[WordSite | None, ...]
    """Holds each word's site. A word that an image or another file supplies has none."""
    tail: WordSite | None
    """New flags go after this site."""
    flag_gap: str = " "
    variables: dict[str, Slot | None]
    """Holds each variable that the source sets, with its slot if it can be changed there."""
    new_variables: Slot | None
