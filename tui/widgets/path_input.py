"""This module holds the input that takes a paste of several lines, and that completes paths."""

import os
import re
import shlex
from dataclasses import dataclass

from textual import events
from textual.widgets import Input

from rocmtune.tui.widgets.forms import expanded

_LINE_END, _TAB = "↵", "⇥"
_MOST_ENTRIES_READ = 20_000


@dataclass(frozen=True)
class Completions:
    """These names in one folder could finish the path at the end of a text."""

    earlier_words: str
    folder: str
    names: list[str]
    """A folder's name ends in a slash."""

    def text_with(self, name: str) -> str:
        """Returns the whole text, with this name or beginning of a name at its end."""
        path = self.folder + name
        needs_quotes = self.earlier_words and re.search(r"""[\s'"\\]""", path)
        return self.earlier_words + (shlex.quote(expanded(path)) if needs_quotes else path)


def completions_of(text: str) -> Completions:
    """Completes the whole text as a path, which may have spaces, or else its last word."""
    earlier, space, last = text.rpartition(" ")
    whole = _completions("", text)
    return whole if whole.names or not (space and last) else _completions(earlier + space, last)


def _completions(earlier_words: str, path: str) -> Completions:
    folder, slash, beginning = path.rpartition("/")
    names = []
    try:
        with os.scandir(expanded(folder + slash) or ".") as entries:
            for _, entry in zip(range(_MOST_ENTRIES_READ), entries, strict=False):
                if entry.name.startswith(beginning) and (beginning or entry.name[0] != "."):
                    names.append(entry.name + "/" * os.path.isdir(entry))  # noqa: PTH112
    except (OSError, ValueError):
        # What is being typed need not be a path at all.
        names = []
    return Completions(earlier_words, folder + slash, sorted(names, key=str.lower))


class PasteInput(Input):
    """This input shows a paste of several lines on one. A plain one keeps only the first."""

    def on_paste(self, event: events.Paste) -> None:
        event.prevent_default()
        event.stop()
        self.replace(
            re.sub(r"\r\n?|\n", _LINE_END, event.text).replace("\t", _TAB), *self.selection
        )

    @property
    def typed(self) -> str:
        # The first line's indent matters in YAML, so only the end is stripped.
        return self.value.replace(_LINE_END, "\n").replace(_TAB, "\t").rstrip()
