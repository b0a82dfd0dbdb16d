"""Reads and changes the flags of a command, as the server's own parser would read them."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import Value

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")
_MULTIPLES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


def is_flag(word: str) -> bool:
    return _FLAG.fullmatch(word) is not None


def is_variable(name: str) -> bool:
    return _VARIABLE.fullmatch(name) is not None


def typed(text: str) -> Value:
    """Returns the text as a number if it is a plain one, and otherwise unchanged."""
    for kind in (int, float):
        try:
            number = kind(text)
        except ValueError:
            continue
        if math.isfinite(number) and ((kind is float and "." in text) or str(number) == text):
            return number
    return text


def count_in(value: object) -> int | None:
    """Reads a positive count, which vLLM also lets one write as 32k or 32K."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", str(value))
    return (int(float(match[1]) * _MULTIPLES[match[2]]) or None) if match else None


def json_object(value: object) -> dict[str, Any] | None:
    """Returns the object that a value holds as JSON text, or None if it holds none."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value, str) and isinstance(found := json.loads(value), dict):
            return found
    return None


@dataclass(frozen=True)
class Use:
    """A use is one occurrence of a flag in a command: the words that it spans, and its value."""

    flag: str
    start: int
    end: int
    value: Value


@dataclass(frozen=True)
class Dialect:
    """A dialect holds the ways in which one server's flags can be spelt.

    A flag that takes a JSON object can also be given key by key, as `--flag.key value`. Both
    spellings are one setting here.
    """

    aliases: Mapping[str, str]
    switches: frozenset[str] = frozenset()
    """These flags have no value, so a word after one is not taken for it."""
    lists: frozenset[str] = frozenset()
    """These flags take every word up to the next flag."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """This maps each flag that stands for one key of another flag's object to the dotted name."""
    known: frozenset[str] = frozenset()
    """An abbreviation can stand for one of these flags. There are none if the server takes none."""

    def canonical(self, flag: str) -> str:
        """Returns a flag's full name, in place of an alias or an abbreviation."""
        name, dot, rest = flag.partition(".")
        name = name.replace("_", "-")
        if name not in self.aliases and name not in self.known and name.startswith("--"):
            longer = {self.aliases.get(each, each) for each in self.known if each.startswith(name)}
            name = longer.pop() if len(longer) == 1 else name
        return self.aliases.get(name, name) + dot + rest

    def uses(self, words: Sequence[str]) -> Iterator[Use]:
        """Yields each flag among the words, in order."""
        for index, word in enumerate(words):
            if not is_flag(word):
                continue
            name, equals, value = word.partition("=")
            if "-O" in self.aliases and re.fullmatch(r"-O\d", name):
                name, equals, value = "-O", "=", name[2:]
            flag, end = self.canonical(name), index + 1
            if equals:
                yield Use(flag, index, end, typed(value))
            elif flag in self.switches or end == len(words) or is_flag(words[end]):
                yield Use(flag, index, end, True)
            else:
                end += 1
                while end < len(words) and self._continues(flag, words[end]):
                    end += 1
                yield Use(flag, index, end, typed(words[index + 1]))

    def _continues(self, flag: str, word: str) -> bool:
        is_listed = flag in self.lists and not is_flag(word) and not word.startswith("{")
        return is_listed or not isinstance(typed(word), str)

    def value_of(self, words: Sequence[str], flag: str) -> Value | None:
        """Returns what the server would take the flag to be; None if the command leaves it out."""
        root, *path = self._path_of(flag)
        found: Any = None
        keyed: dict[str, Any] = {}
        for use in self.uses(words):
            its_root, *its_path = self._path_of(use.flag)
            if its_root == negation(root):
                found = False
            elif its_root == root and not its_path:
                found = use.value
            elif its_root == root:
                _put(keyed, its_path, _as_json(use))
                # vLLM lets dotted keys replace a whole object, but adds a key's own flag to it.
                found = None if "." in use.flag else found
        if keyed or path:
            found = (json_object(found) or {}) | keyed
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        is_plain = found is None or isinstance(found, Value)
        return found if is_plain else json.dumps(found, separators=(",", ":"))

    def without(self, words: Sequence[str], *flags: str) -> list[str]:
        """Returns the words with these settings left out, however they were spelt."""
        words = list(words)
        for flag in flags:
            path = self._path_of(flag)
            for use in reversed(list(self.uses(words))):
                its_path = self._path_of(use.flag)
                if its_path[: len(path)] == path or its_path == [negation(path[0])]:
                    del words[use.start : use.end]
                    continue
                whole = json_object(use.value) if path[: len(its_path)] == its_path else None
                if whole and _remove(whole, path[len(its_path) :]):
                    words[use.start : use.end] = [use.flag, json.dumps(whole)] if whole else []
        return words

    def with_value(self, words: Sequence[str], flag: str, value: Value) -> list[str]:
        """Returns the words with this flag set, and with the other keys of its object kept."""
        words, (root, *path) = self.without(words, flag), self._path_of(flag)
        if "." not in flag:
            return [*words, flag] if value is True else [*words, flag, str(value)]
        use = Use(flag, 0, 0, value)
        if not any(each.flag == root for each in self.uses(words)):
            return [*words, flag, value if isinstance(value, str) else json.dumps(value)]
        whole = json_object(self.value_of(words, root)) or {}
        _put(whole, path, _as_json(use))
        return [*self.without(words, root), root, json.dumps(whole)]

    def root_of(self, flag: str) -> str:
        """Returns the flag whose object has this one as a key, or else this one's full name."""
        return self._path_of(flag)[0]

    def is_same(self, first: str, second: str) -> bool:
        """Returns whether two flags are spellings of one setting."""
        return self._path_of(first) == self._path_of(second)

    def overlap(self, first: str, second: str) -> bool:
        """Returns whether two names are one setting, or one is a key of the other's object."""
        return all(
            a == b for a, b in zip(self._path_of(first), self._path_of(second), strict=False)
        )

    def _path_of(self, flag: str) -> list[str]:
        flag = self.canonical(flag)
        return self.keys.get(flag, flag).removesuffix("+").split(".")


def _as_json(use: Use) -> object:
    if use.flag.endswith("+"):
        return str(use.value).split(",")
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(use.value) if isinstance(use.value, str) else use.value
    return use.value


def _put(tree: dict[str, Any], path: Sequence[str], value: object) -> None:
    for key in path[:-1]:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    earlier = tree.get(path[-1])
    are_lists = isinstance(earlier, list) and isinstance(value, list)
    tree[path[-1]] = [*earlier, *value] if are_lists else value  # type: ignore[misc]


def _remove(tree: Any, path: Sequence[str]) -> bool:
    for key in path[:-1]:
        tree = tree.get(key) if isinstance(tree, dict) else None
    if is_there := isinstance(tree, dict) and path[-1] in tree:
        del tree[path[-1]]
    return is_there


def negation(flag: str) -> str:
    return f"--no-{flag.removeprefix('--')}"


def setting_value(text: str) -> Value:
    """Reads a value from a command line or a form, where nothing says what type it has."""
    spelt_out: dict[str, Value] = {"true": True, "false": False, "": UNSET}
    return spelt_out.get(text.lower(), typed(text))
