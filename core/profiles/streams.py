"""Reads a trace file piece by piece, gzipped or not, so that its size does not matter."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ijson

from rocmtune.core.errors import InputError
from rocmtune.core.io import progress
from rocmtune.core.io.files import decoded, unpacked
from rocmtune.core.io.json_limits import LONGEST_VALUE_BYTES, VALUE_TOO_LONG, LimitError
from rocmtune.core.io.json_outline import Outline

_EDGE_BYTES = 1 << 18
_LONGEST_LINE = 1 << 20


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Opens a trace, and reports whatever goes wrong while it is read as a fault of this file."""
    try:
        with progress.counted_file(path) as file:
            yield unpacked(file)
    except (EOFError, ijson.JSONError) as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, EOFError) or "EOF" in cause or "Incomplete JSON" in cause:
            raise InputError(
                f"{path} is truncated; was the profiler still writing it, or the copy cut short?"
            ) from None
        raise InputError(f"{path} is not valid JSON: {cause}") from None
    except LimitError as error:
        raise InputError(f"{path}: {error}; no profiler writes that") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{path} holds a record that no profiler writes ({cause})") from error


def head_of(path: Path) -> bytes:
    """Returns the first bytes of a file, decompressed if it is gzipped."""
    with opened(path) as file:
        return file.read(_EDGE_BYTES)


def lines_of(file: IO[bytes] | gzip.GzipFile, path: Path) -> Iterator[str]:
    """Yields a text file's lines with their endings, and refuses a line of more than 1 MiB."""
    rest = ""
    for text in decoded(iter(lambda: file.read(_EDGE_BYTES), b""), path):
        *lines, rest = io.StringIO(rest + text, newline="").readlines()
        yield from lines
        if len(rest) > _LONGEST_LINE:
            raise InputError(f"{path}: a line is longer than the limit of 1 MiB")
    yield rest


class JsonStream:
    """Reads one array in a single pass, and finds the small keys around it at the file's two ends.

    The parser is given whole records only, once they are known to be within the limits on JSON. It
    would otherwise scan a long value again for every piece of it.
    """

    def __init__(
        self,
        file: IO[bytes] | gzip.GzipFile,
        record_depth: int,
        skip: re.Pattern[bytes] | None = None,
    ) -> None:
        """Whatever is nested `record_depth` deep counts as one value.

        `skip` matches items, with their commas, that need not be parsed at all.
        """
        self._file = file
        self._record_depth = record_depth
        self._skip = skip
        # Kineto writes names as it gets them, which is not always UTF-8.
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
        self._head = self._tail = self._unfinished = b""
        self._depth = 0

    def read(self, size: int) -> bytes:
        """Returns the next piece for ijson, which takes an empty one for the file's end."""
        while size and (data := self._read_more(size)):
            outline = Outline(data, self._depth)
            end, self._depth = outline.last_break(self._record_depth)
            self._unfinished = data[end:].lstrip()
            if len(self._unfinished) > LONGEST_VALUE_BYTES:
                raise LimitError(VALUE_TOO_LONG, end)
            if piece := self._decoder.decode(data[:end]).encode():
                return piece
        rest, self._unfinished = self._unfinished, b""
        return self._decoder.decode(rest).encode()

    def _read_more(self, size: int) -> bytes:
        """Returns the unfinished bytes and more. The size doubles, which keeps the cost linear."""
        held = len(self._unfinished)
        if not (data := self._file.read(max(size, min(held, LONGEST_VALUE_BYTES - held)))):
            return b""
        if len(self._head) < _EDGE_BYTES:
            self._head += data
        self._tail = self._tail[-_EDGE_BYTES:] + data[-_EDGE_BYTES:]
        kept = self._skip.sub(b"", data) if self._skip else data
        return self._unfinished + kept or b" "

    def items(self, prefix: str) -> Iterator[Any]:
        """Yields the items under `prefix`, with fractions as Decimal.

        With ijson's floats, any unsigned 64-bit id would be an error.
        """
        items: Iterator[Any] = ijson.items(self, prefix, buf_size=_EDGE_BYTES)
        return items

    def value_at_an_end(self, key: str) -> Any:
        for edge in (self._head, self._tail):
            text = edge.decode(errors="replace")
            if match := re.search(rf'"{key}"\s*:\s*', text):
                with contextlib.suppress(ValueError, RecursionError):
                    return json.JSONDecoder().raw_decode(text, match.end())[0]
        return None
