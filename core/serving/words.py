"""Reading and changing the flags of a command that is a list of words."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rocmtune.core.session.server_run import UNSET, Setting

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")


def is_flag(word: str) -> bool:
    return _FLAG.fullmatch(word) is not None


def is_variable(name: str) -> bool:
    return _VARIABLE.fullmatch(name) is not None


def typed(text: str) -> Setting:
    """A number only where it would be written back as it came."""
    for kind in (int, float):
        try:
            number = kind(text)
        except ValueError:
            continue
        if math.isfinite(number) and ((kind is float and "." in text) or str(number) == text):
            return number
    return text


@dataclass(frozen=True)
class Use:
    """Where a flag stands in a command, and its value."""

    flag: str
    start: int
    end: int
    value: Setting


@dataclass(frozen=True)
class Dialect:
    aliases: Mapping[str, str]
    switches: frozenset[str] = frozenset()
    """Flags with no value, so that a word after one is not taken for it."""

    def canonical(self, flag: str) -> str:
        name, dot, rest = flag.partition(".")
        dashed = name.replace("_", "-")
        return self.aliases.get(dashed, dashed) + dot + rest

    def uses(self, words: Sequence[str]) -> Iterator[Use]:
        for index, word in enumerate(words):
            if not is_flag(word):
                continue
            name, equals, value = word.partition("=")
            flag, end = self.canonical(name), index + 1
            if equals:
                yield Use(flag, index, end, typed(value))
            elif flag in self.switches or end == len(words) or is_flag(words[end]):
                yield Use(flag, index, end, True)
            else:
                yield Use(flag, index, end + 1, typed(words[end]))

    def value_of(self, words: Sequence[str], flag: str) -> Setting | None:
        flag, found = self.canonical(flag), None
        for use in self.uses(words):
            if use.flag == flag:
                found = use.value
            elif use.flag == negation(flag):
                found = False
        return found

    def without(self, words: Sequence[str], *flags: str) -> list[str]:
        names = {self.canonical(flag) for flag in flags}
        names |= set(map(negation, names))
        dropped: set[int] = set()
        for use in self.uses(words):
            if use.flag in names:
                end = use.end
                # A flag can take several values, and the rest would be left as positionals.
                while use.end - use.start > 1 and end < len(words) and _is_number(words[end]):
                    end += 1
                dropped.update(range(use.start, end))
        return [word for index, word in enumerate(words) if index not in dropped]


def negation(flag: str) -> str:
    return f"--no-{flag.removeprefix('--')}"


def _is_number(word: str) -> bool:
    return not isinstance(typed(word), str)


def setting_value(text: str) -> Setting:
    """As typed on a command line or in a form, where nothing says what type it has."""
    spelt_out: dict[str, Setting] = {"true": True, "false": False, "": UNSET}
    return spelt_out.get(text.lower(), typed(text))
