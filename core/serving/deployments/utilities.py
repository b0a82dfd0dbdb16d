"""Works out what a few utilities would print, such as the `$(seq 1 256)` of a list of sizes."""

import os
import re
from collections.abc import Sequence

from rocmtune.core.serving.deployments.state import Scope
from rocmtune.core.serving.deployments.text import Text, Word

_LONGEST_SEQUENCE = 1 << 14


def output_of(words: Sequence[Word], stdin: Text | None, scope: Scope) -> str | None:
    """Returns a command's output, or None unless its own words are enough to tell."""
    values = [word.value for word in words if word.value != "--"]
    if "\0" in "".join(values):
        return None
    match values:
        case ["cat"] if stdin:
            return stdin.value
        case ["echo", *said] if not any(re.fullmatch("-[neE]+", each) for each in said[:1]):
            return " ".join(said) + "\n"
        case ["echo", "-n", said] | ["printf", "%s", said]:
            return said
        case ["seq", *arguments]:
            return _sequence(arguments)
        case ["dirname", path]:
            return (os.path.dirname(path.rstrip("/")) or ".") + "\n"  # noqa: PTH120
        case ["basename", path]:
            return path.rstrip("/").rpartition("/")[2] + "\n"
        case ["pwd"] | ["pwd", "-P"]:
            return os.path.abspath(scope.folder) + "\n"  # noqa: PTH100
        case ["realpath", path] | ["readlink", "-f", path]:
            return os.path.realpath(os.path.join(scope.folder, path)) + "\n"  # noqa: PTH118
    return None


def _sequence(arguments: list[str]) -> str | None:
    separator = "\n"
    match arguments:
        case ["-s", separator, *arguments]:
            pass
        case [option, *rest] if option.startswith("-s"):
            separator, arguments = option[2:], rest
    if not 0 < len(arguments) < 4 or not all(re.fullmatch(r"\d{1,9}", a) for a in arguments):
        return None
    *others, last = map(int, arguments)
    first, step = (*others, 1, 1)[:2]
    numbers = range(first, last + 1, step or 1)
    return separator.join(map(str, numbers)) + "\n" if len(numbers) <= _LONGEST_SEQUENCE else None
