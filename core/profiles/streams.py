"""Reads a trace file piece by piece, gzipped or not, so that its size does not matter."""

import codecs
import contextlib
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ijson

from rocmtune.core.errors import InputError
from rocmtune.core.formats.files import unpacked

_EDGE_BYTES = 1 << 18


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Whatever goes wrong while it is read is reported as a fault of this file."""
    try:
        with path.open("rb") as file:
            yield unpacked(file)
    except (EOFError, ijson.JSONError) as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, EOFError) or "EOF" in cause or "Incomplete JSON" in cause:
            raise InputError(
                f"{path} is truncated; was the profiler still writing it, or the copy cut short?"
            ) from None
        raise InputError(f"{path} is not valid JSON: {cause}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from None
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{path} holds a record that no profiler writes ({cause})") from error


def head_of(path: Path) -> bytes:
    with opened(path) as file:
        return file.read(_EDGE_BYTES)


class JsonStream:
    """One pass over one array. The small keys around it are then found at the file's two ends."""

    def __init__(
        self, file: IO[bytes] | gzip.GzipFile, skip: re.Pattern[bytes] | None = None
    ) -> None:
        """`skip` matches items, with their commas, that need not be parsed at all."""
        self._file = file
        self._skip = skip
        # Kineto writes names as it gets them, which is not always UTF-8.
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
        self._head = self._tail = b""

    def read(self, size: int) -> bytes:
        while data := self._file.read(size):
            if len(self._head) < _EDGE_BYTES:
                self._head += data
            self._tail = self._tail[-_EDGE_BYTES:] + data
            kept = self._skip.sub(b"", data) if self._skip else data
            # ijson would take an empty piece for the end of the file.
            if piece := self._decoder.decode(kept).encode():
                return piece
        return b""

    def items(self, prefix: str) -> Iterator[Any]:
        """Fractions come as Decimal: ijson's floats would make any unsigned 64-bit id an error."""
        items: Iterator[Any] = ijson.items(self, prefix, buf_size=_EDGE_BYTES)
        return items

    def value_at_an_end(self, key: str) -> Any:
        for edge in (self._head, self._tail):
            text = edge.decode(errors="replace")
            if match := re.search(rf'"{key}"\s*:\s*', text):
                with contextlib.suppress(ValueError):
                    return json.JSONDecoder().raw_decode(text, match.end())[0]
        return None
