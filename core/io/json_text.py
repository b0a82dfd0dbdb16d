"""Parses JSON from users' files within stated limits, so that its cost is linear in its length."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.io.json_limits import (
    DEEPEST_NESTING,
    LONGEST_NUMBER_DIGITS,
    LONGEST_RECORD_BYTES,
    LimitError,
)

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_SAMPLE_BYTES = 1 << 18


def parse_json(text: str, label: object, first_line: int = 1) -> Any:
    """Returns the value in `text`. An error names the line and `label`, which is usually a file."""
    data = text.encode(errors="replace")
    try:
        _check_limits(data)
        return json.loads(text)
    except LimitError as error:
        line = first_line + data.count(b"\n", 0, error.offset)
        raise InputError(f"{label}, line {line}: {error}") from None
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{label}, line {line}: {_cause_of(error)}") from None


def _cause_of(error: json.JSONDecodeError) -> str:
    # Some of Python's messages end in the words that would lead to the position.
    return f"not valid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}"


def json_entries(text: str, label: object) -> Iterator[tuple[str, Any]]:
    """Yields the place and value of each JSON line, or each entry of a list, or the one value."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    filled = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    if len(filled) > 1 and is_json(filled[0][1]):
        yield from ((f"{label}, line {n}", parse_json(line, label, n)) for n, line in filled)
    elif filled:
        value = parse_json(text, label)
        if isinstance(value, list):
            yield from ((f"{label}, entry {n}", each) for n, each in enumerate(value, start=1))
        else:
            yield str(label) if len(filled) > 1 else f"{label}, line {filled[0][0]}", value


def streamed_entries(pieces: Iterable[str], label: object) -> Iterator[tuple[int, int, Any]]:
    """Yields the values of JSON Lines, or the entries of a list, without holding the whole text.

    Each comes after its line, and after the number of outermost lists that have begun.
    """
    text, decoder = _TextWindow(pieces), json.JSONDecoder()
    lists, is_in_a_list = 0, False
    while mark := text.skip_to_a_value():
        if mark == ("]" if is_in_a_list else "["):
            lists, is_in_a_list = lists + (not is_in_a_list), not is_in_a_list
            text.move_to(text.start + 1)
            continue
        line = text.line
        while True:
            try:
                value, end = decoder.raw_decode(text.held, text.start)
                break
            except (ValueError, RecursionError) as error:
                is_cut = isinstance(error, json.JSONDecodeError)
                if not (is_cut and text.length <= LONGEST_RECORD_BYTES and text.read_more()):
                    raise _error_in(text.held[text.start :], error, label, line) from None
        record = text.held[text.start : end]
        if record.count("[") + record.count("{") > DEEPEST_NESTING:
            parse_json(record, label, line)  # This refuses a record that is past a limit.
        text.move_to(end)
        yield line, lists, value
    if is_in_a_list:
        raise InputError(f"{label}, line {text.line}: not valid JSON: it ends inside a list")


def _error_in(rest: str, error: Exception, label: object, line: int) -> InputError:
    """Returns the error for a record that cannot be parsed, at the start of `rest`."""
    if isinstance(error, json.JSONDecodeError):
        at = error.pos - (len(error.doc) - len(rest))
        is_at_the_end = error.msg.startswith("Unterminated") or "\n" not in rest[at:]
        if len(rest) > LONGEST_RECORD_BYTES and is_at_the_end:
            cause = f"a record is longer than the limit of {LONGEST_RECORD_BYTES >> 20} MiB"
        else:
            line, cause = line + rest.count("\n", 0, at), _cause_of(error)
    elif isinstance(error, RecursionError):
        cause = f"it is nested deeper than the limit of {DEEPEST_NESTING}"
    else:
        cause = f"a number is longer than the limit of {LONGEST_NUMBER_DIGITS} digits"
    return InputError(f"{label}, line {line}: {cause}")


class _TextWindow:
    """A text window holds the part of a long text from `start` on that has been read so far."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces = iter(pieces)
        self.held, self.start, self.line = "", 0, 1

    @property
    def length(self) -> int:
        return len(self.held) - self.start

    def move_to(self, offset: int) -> None:
        passed = self.held[self.start : offset]
        self.line += passed.count("\n")
        self.start = offset

    def read_more(self) -> bool:
        """Doubles what is held, which keeps the cost linear. Returns False at the text's end."""
        more: list[str] = []
        while (
            sum(map(len, more)) <= self.length and (piece := next(self._pieces, None)) is not None
        ):
            more.append(piece)
        if any(more):
            self.held, self.start = "".join([self.held[self.start :], *more]), 0
        return any(more)

    def skip_to_a_value(self) -> str:
        """Returns the next character past spaces and commas, which is empty at the text's end."""
        while True:
            between = _BETWEEN_VALUES.match(self.held, self.start)
            self.move_to(between.end() if between else self.start)
            if self.length or not self.read_more():
                return self.held[self.start : self.start + 1]


def is_json(text: str) -> bool:
    with contextlib.suppress(InputError):
        parse_json(text, "")
        return True
    return False


def _check_limits(data: bytes) -> None:
    # Most lines of JSON Lines are too short to be past any limit, and an outline costs 50 us.
    if len(data) > LONGEST_NUMBER_DIGITS or data.count(b"[") + data.count(b"{") > DEEPEST_NESTING:
        # The console starts sooner without numpy.
        from rocmtune.core.io.json_outline import Outline

        # A sample first: the outline of a file of nothing but brackets takes 30 times its size.
        if len(data) > _SAMPLE_BYTES:
            Outline(data[:_SAMPLE_BYTES])
        Outline(data)
