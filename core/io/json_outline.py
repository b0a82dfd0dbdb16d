"""Finds the structure of some JSON without parsing it, to check its limits and to cut it up."""

import re

import numpy as np

from rocmtune.core.io.json_limits import (
    DEEPEST_NESTING,
    LONGEST_KEY_BYTES,
    LONGEST_NUMBER_DIGITS,
    LONGEST_VALUE_BYTES,
    VALUE_TOO_LONG,
    LimitError,
)

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_COLON = re.compile(rb"\s*:")


class Outline:
    """The positions of the strings and brackets in some JSON, which are found without parsing it.

    The bytes must begin outside any string, at the nesting `depth`. Making an outline raises
    LimitError if they are past a limit.
    """

    def __init__(self, data: bytes, depth: int = 0) -> None:
        if b"\\" in data:
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._data, self._first_depth = data, depth
        codes = np.frombuffer(data, np.uint8)
        self._quotes = np.flatnonzero(codes == ord('"'))
        folded = codes | 0x20  # This makes curly brackets of square ones.
        brackets = np.flatnonzero((folded == ord("{")) | (folded == ord("}")))
        self._brackets = brackets[np.searchsorted(self._quotes, brackets) % 2 == 0]
        self._depths = depth + np.cumsum(np.where(folded[self._brackets] == ord("{"), 1, -1))
        self._check_nesting()
        self._check_strings()
        self._check_numbers()

    def last_break(self, record_depth: int) -> tuple[int, int]:
        """Returns the last offset at which the bytes can be cut, and the nesting depth there.

        A cut splits no value, and nothing that is nested `record_depth` deep. The offset is 0 if
        there is no such place.
        """
        shallow = np.flatnonzero(self._depths < record_depth)
        index = int(shallow[-1]) if len(shallow) else -1
        start = int(self._brackets[index]) + 1 if index >= 0 else 0
        depth = int(self._depths[index]) if index >= 0 else self._first_depth
        end = int(self._brackets[index + 1]) if index + 1 < len(self._brackets) else len(self._data)
        while (comma := self._data.rfind(b",", start, end)) >= 0:
            if (string := self._string_around(comma)) is None:
                return comma + 1, depth
            end = string[0]
        return start, depth

    def _string_around(self, offset: int) -> tuple[int, int] | None:
        index = int(np.searchsorted(self._quotes, offset))
        if index % 2 == 0:
            return None
        end = int(self._quotes[index]) if index < len(self._quotes) else len(self._data)
        return int(self._quotes[index - 1]), end

    def _check_nesting(self) -> None:
        if (too_deep := self._depths > DEEPEST_NESTING).any():
            offset = int(self._brackets[too_deep.argmax()])
            raise LimitError(f"it is nested deeper than the limit of {DEEPEST_NESTING}", offset)

    def _check_strings(self) -> None:
        starts = self._quotes[::2]
        ends = np.append(self._quotes[1::2], len(self._data))[: len(starts)]
        is_long = ends - starts - 1 > LONGEST_KEY_BYTES
        for start, end in zip(starts[is_long].tolist(), ends[is_long].tolist(), strict=True):
            if end - start - 1 > LONGEST_VALUE_BYTES:
                raise LimitError(VALUE_TOO_LONG, start)
            # A streaming parser copies a key once for everything that is nested under it.
            if _COLON.match(self._data, end + 1):
                cause = f"a key is longer than the limit of {LONGEST_KEY_BYTES} bytes"
                raise LimitError(cause, start)

    def _check_numbers(self) -> None:
        # So long a run of digits also shows in every 16th byte, which is far quicker to look at.
        if b"0" * (LONGEST_NUMBER_DIGITS // 16) not in self._data[::16].translate(_DIGITS_TO_ZERO):
            return
        zeros, offset = self._data.translate(_DIGITS_TO_ZERO), 0
        while (offset := zeros.find(b"0" * (LONGEST_NUMBER_DIGITS + 1), offset)) >= 0:
            if (string := self._string_around(offset)) is None:
                cause = f"a number is longer than the limit of {LONGEST_NUMBER_DIGITS} digits"
                raise LimitError(cause, offset)
            offset = string[1]
