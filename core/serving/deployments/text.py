"""Text that remembers where in the source each of its characters is written.

A server's command can lie several layers deep, as in a `bash -c` string within a YAML list. Each
layer that is peeled off keeps the characters' places, so that a change can be written back.
"""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rocmtune.core.session.origin import Quoting, Slot, Span, WordSite

# No source holds a NUL, so a pair of them can stand around the name of a value that is not known.
UNKNOWN = re.compile("\0\\??([^\0]*)\0")
UNSET = re.compile("\0\\?([^\0]*)\0")
NAMELESS = ("OUTPUT_OF", "ARGUMENT_", "YOUR_")
"""These begin the names that are made up for unknown values which are no variables."""


class Place(NamedTuple):
    start: int
    end: int
    quoting: tuple[Quoting, ...] = ()


@dataclass(frozen=True)
class Text:
    """A text holds a string and each character's place, if it has one in the source."""

    value: str = ""
    places: Sequence[Place | None] = ()

    @classmethod
    def of(cls, value: str, place: Place | None = None) -> "Text":
        """Returns a text that is computed, and so has one place for all of it, or none."""
        return cls(value, [place] * len(value))

    @classmethod
    def of_source(cls, value: str) -> "Text":
        return cls(value, [Place(index, index + 1) for index in range(len(value))])

    @classmethod
    def joined(cls, parts: Iterable["Text"], separator: str = "") -> "Text":
        values: list[str] = []
        places: list[Place | None] = []
        for part in parts:
            places += [None] * len(separator) if values else []
            places += part.places
            values.append(part.value)
        return cls(separator.join(values), places)

    def __getitem__(self, part: slice) -> "Text":
        return Text(self.value[part], self.places[part])

    def within(self, quoting: Quoting) -> "Text":
        """Returns the same text, noting that it lies in one more layer of syntax."""
        places = [p and Place(p.start, p.end, (quoting, *p.quoting)) for p in self.places]
        return Text(self.value, places)

    def sub(self, pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str]) -> "Text":
        """Replaces each match with a string that takes the match's place."""
        parts, done = [], 0
        for match in pattern.finditer(self.value):
            place = self[match.start() : match.end()].place
            parts += [self[done : match.start()], Text.of(replacement(match), place)]
            done = match.end()
        return Text.joined([*parts, self[done:]])

    @property
    def place(self) -> Place | None:
        """Returns the place of the whole text, if it is one stretch in one layer of syntax."""
        first, last = (self.places[0], self.places[-1]) if self.places else (None, None)
        if first is None or last is None or first.quoting != last.quoting:
            return None
        is_one_stretch = all(p and first.start <= p.start <= last.start for p in self.places)
        return Place(first.start, last.end, first.quoting) if is_one_stretch else None


@dataclass(frozen=True)
class Word:
    """A word is one argument of a command, after expansion."""

    text: Text
    site: WordSite | None = None
    tail: WordSite | None = None
    """Further words go after this site. For an array's item, it is where the array is used."""
    splits: bool = False
    """If this is true, a value that is not known yet may turn out to be several words, or none."""

    @classmethod
    def of(cls, value: str) -> "Word":
        return cls(Text.of(value))

    @property
    def value(self) -> str:
        return self.text.value


def slot_at(
    span: Span | None, form: str, removal: tuple[int, int, str] | None = None
) -> Slot | None:
    """Returns the slot of a variable that is written in this span."""
    if span is None:
        return None
    return Slot(start=span.start, end=span.end, quoting=span.quoting, form=form, removal=removal)


def removal_of(site: WordSite | None) -> tuple[int, int, str] | None:
    return (*site.cut, "") if site else None


def slot_before(span: Span | None, form: str) -> Slot | None:
    if span is None:
        return None
    return Slot(start=span.start, end=span.start, quoting=span.quoting, form=form)


def unknown(name: str) -> str:
    """Returns the mark of a value that only running the source could tell."""
    return f"\0{name}\0"


def unset(name: str) -> str:
    """Returns the mark of a variable that is not set. A shell would take it to be empty."""
    return f"\0?{name}\0"


def shown(value: str) -> str:
    return UNKNOWN.sub(lambda mark: f"${{{mark[1].lstrip('*')}}}", value)


def as_shell(value: str) -> str:
    """Returns a word of shell for a value, in which the shell is to fill in what is not known.

    A mark that starts with a star stays outside quotes, where its value is split into words.
    """
    pieces = UNKNOWN.split(value)
    written = [
        (f"${{{piece[1:]}}}" if piece[0] == "*" else f'"${{{piece}}}"')
        if index % 2
        else shlex.quote(piece)
        for index, piece in enumerate(pieces)
        if piece
    ]
    return "".join(written) or "''"


def _yaml_scalar(text: str) -> str:
    return text if re.fullmatch(r"--[a-z][\w.-]*", text) else json.dumps(text, ensure_ascii=False)


_ESCAPES: dict[Quoting, Callable[[str], str]] = {
    "word": shlex.quote,
    "split": lambda text: text,
    "single": lambda text: text.replace("'", "'\\''"),
    "double": lambda text: re.sub(r'([$`"\\])', r"\\\1", text),
    "heredoc": lambda text: re.sub(r"([$`\\])", r"\\\1", text),
    "yaml": _yaml_scalar,
    # A plain scalar has no escapes. These occur only in quoted words, which '' does not change.
    "yaml-plain": lambda text: text.replace(": ", ":'' ").replace(" #", " ''#"),
    "yaml-single": lambda text: text.replace("'", "''"),
    "yaml-double": lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    "compose": lambda text: text.replace("$", "$$"),
    "kubernetes": lambda text: text.replace("$(", "$$("),
}


def escaped(value: str, quoting: Sequence[Quoting]) -> str:
    """Returns what must be written, under these layers of syntax, for a program to get `value`."""
    for layer in quoting:
        value = _ESCAPES[layer](value)
    return value
