"""What is known while a source is read: its variables, its commands, and what was left out."""

import bisect
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmtune.core import secrets
from rocmtune.core.errors import InputError
from rocmtune.core.serving.deployments.text import Text, Word, unknown
from rocmtune.core.session.origin import Slot

MOST_STEPS = 20_000
MOST_CHARACTERS = 4 << 20


@dataclass(frozen=True)
class Variable:
    """A variable holds a value, or else the items of an array."""

    text: Text = field(default_factory=Text)
    is_exported: bool = True
    slot: Slot | None = None
    items: Mapping[str, Word] | None = None


@dataclass
class Scope:
    """A scope is the state of one shell, or what a program is started with."""

    variables: dict[str, Variable] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    arguments: tuple[Word, ...] = ()
    folder: str = "."
    wrappers: tuple[Word, ...] = ()
    """These words, such as a `numactl` call, stay in front of whatever is started."""
    new_variables: Slot | None = None
    is_in_a_container: bool = False
    label: str = ""
    """This is the name of the service or container, if there is one."""
    notes: tuple[str, ...] = ()
    """These say what was left out on the way to this scope."""

    def copy(self) -> "Scope":
        return replace(self, variables=dict(self.variables))

    def of_a_child(self) -> "Scope":
        exported = {n: v for n, v in self.variables.items() if v.is_exported and v.items is None}
        return replace(self, variables=exported, arguments=())

    def inherited(self, name: str) -> str | None:
        """Returns a value from rocmtune's own environment. A container shares only its paths."""
        is_hidden = self.is_in_a_container and not name.endswith(("PATH", "HOME"))
        return None if is_hidden or name in self.unset else os.environ.get(name)

    def remove(self, name: str) -> None:
        self.variables.pop(name, None)
        self.unset = tuple(dict.fromkeys([*self.unset, name]))


@dataclass(frozen=True)
class Command:
    """A command is a program that the source would start."""

    words: list[Word]
    scope: Scope
    line: int

    @property
    def values(self) -> list[str]:
        return [word.value for word in self.words]

    @property
    def env(self) -> dict[str, str]:
        return {name: variable.text.value for name, variable in self.scope.variables.items()}


@dataclass
class Reading:
    """A reading collects what is found in one source, however deeply it is nested there."""

    source: str
    read_document: Callable[["Reading", Text, Scope], None]
    """This reads a text of any kind that the source holds, such as a here-document."""
    path: Path | None = None
    framework: str | None = None
    is_literal: bool = False
    """A run file's command is started as it is written, so nothing is unwrapped."""
    is_exploring: bool = False
    """While exploring, a condition on a variable that is not set can go either way."""

    line: int = 1
    commands: list[Command] = field(default_factory=list)
    left_out: list[tuple[int, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    why_unknown: dict[str, str] = field(default_factory=dict)
    assigned: dict[str, None] = field(default_factory=dict)
    """Holds the name of every variable that a shell has set, in order."""
    used: set[str] = field(default_factory=set)
    """Holds the name of every variable that was looked up."""
    used_slots: set[Slot] = field(default_factory=set)
    """A value that was expanded is written at each of these, so a change there would spread."""
    secret_values: dict[str, str] = field(default_factory=dict)
    """This maps each secret that the source spells out to the name that it has there."""
    _steps: int = 0
    _characters: int = 0

    def __post_init__(self) -> None:
        self._line_ends = [match.start() for match in re.finditer("\n", self.source)]

    @property
    def home(self) -> Path:
        """Returns the folder in which the files that the source names are looked for."""
        return self.path.parent if self.path else Path()

    def move_to(self, text: Text) -> None:
        """Makes the text's line the one that messages name."""
        if place := next(filter(None, text.places), None):
            self.line = bisect.bisect_left(self._line_ends, place.start) + 1

    def error(self, cause: str) -> InputError:
        if self.path:
            return InputError(f"{self.path}, line {self.line}: {cause}")
        is_long = "\n" in self.source.strip()
        return InputError(f"line {self.line} of the command: {cause}" if is_long else cause)

    def spend(self, characters: int = 0, steps: int = 0) -> None:
        """Refuses a source whose loops or values grow past the limits."""
        self._steps += steps
        self._characters += characters
        if self._steps > MOST_STEPS or self._characters > MOST_CHARACTERS:
            raise self.error(
                f"it takes more than the limit of {MOST_STEPS:,} steps or "
                f"{MOST_CHARACTERS >> 20} MiB of values to read; give the server's lines alone"
            )

    def leave_out(self, what: str) -> None:
        self.left_out.append((self.line, what))

    def note(self, text: str) -> None:
        self.notes.append(f"line {self.line}: {text}")

    def open_value(self, name: str, why: str) -> str:
        """Returns the mark of a value that the source leaves open, and remembers the reason."""
        name = re.sub(r"\W+", "_", name, flags=re.ASCII).rstrip("_")
        self.why_unknown.setdefault(name, f"{why} on line {self.line}")
        return unknown(name)

    def mind(self, name: str, value: str) -> None:
        """Remembers a value if it is a secret, so that it is withheld wherever it turns up."""
        is_spelt_out = value and "\0" not in value and not secrets.references_in(value)
        if is_spelt_out and secrets.is_secret(name) and secrets.holds_a_secret(name, value):
            self.secret_values.setdefault(value, name)
