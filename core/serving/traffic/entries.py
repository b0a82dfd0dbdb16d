"""Streams the entries of a traffic file, whatever holds them: JSON, a table or lines of text."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.io import files
from rocmtune.core.io.csv_table import COMMENT, DELIMITERS, CsvReader
from rocmtune.core.io.json_limits import LONGEST_RECORD_BYTES, LONGEST_VALUE_BYTES
from rocmtune.core.io.json_text import streamed_entries
from rocmtune.core.serving.traffic import prompt_files, records
from rocmtune.core.serving.traffic.prompt_files import JSON_SUFFIXES, TABLE_SUFFIXES, role_of

Entry = tuple[str, Any]
"""An entry is a record with its place, such as `chats.jsonl, line 7`."""

_PIECE_BYTES = 1 << 18
_HEADER_WITHIN_LINES = 10
_START_OF_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"])')
_LIST_KEYS = (*prompt_files.LIST_KEYS, "requests")


class EntryReader:
    """An entry reader goes through a file, which may be gzipped, or a folder of JSON files."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.characters = 0
        """This much text has been read so far."""

    def __iter__(self) -> Iterator[Entry]:
        if not self._path.is_dir():
            yield from self._of_file(self._path)
            return
        found = sorted(each for each in self._path.iterdir() if _suffix_of(each) in JSON_SUFFIXES)
        for path in found:
            yield from self._of_file(path)

    def _of_file(self, path: Path) -> Iterator[Entry]:
        with files.reading(path) as packed:
            file = files.unpacked(packed)
            pieces = self._counted(files.decoded(iter(lambda: file.read(_PIECE_BYTES), b""), path))
            first = next(pieces, "")
            pieces = itertools.chain([first], pieces)
            suffix = _suffix_of(path)
            if suffix in JSON_SUFFIXES or _START_OF_JSON.match(first):
                yield from _of_json(pieces, path)
            elif suffix in TABLE_SUFFIXES or _is_the_header_of_a_trace(first.partition("\n")[0]):
                yield from _of_table(_lines_of(pieces, path), path)
            else:
                numbered = enumerate(_lines_of(pieces, path), start=1)
                yield from ((f"{path}, line {n}", line.strip()) for n, line in numbered)

    def _counted(self, pieces: Iterable[str]) -> Iterator[str]:
        for piece in pieces:
            self.characters += len(piece)
            yield piece


def _suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines_of(pieces: Iterable[str], path: Path) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *lines, rest = io.StringIO(rest + piece, newline="").readlines() or [""]
        yield from lines
        if len(rest) > LONGEST_RECORD_BYTES:
            limit = LONGEST_RECORD_BYTES >> 20
            raise InputError(f"{path}: a line is longer than the limit of {limit} MiB")
    yield rest


def _of_json(pieces: Iterable[str], path: Path) -> Iterator[Entry]:
    """Yields the records. A run of messages that stand by themselves is one chat."""
    entries = streamed_entries(pieces, path)
    for (is_a_message, _), group in itertools.groupby(
        entries, lambda entry: (bool(role_of(entry[2])), entry[1])
    ):
        if not is_a_message:
            for line, _, value in group:
                yield from _unwrapped(f"{path}, line {line}", value)
            continue
        messages = [(f"{path}, line {line}", value) for line, _, value in group]
        if len({role_of(value) for _, value in messages}) > 1:
            yield messages[0][0], [value for _, value in messages]
        else:
            yield from messages


def _unwrapped(place: str, value: Any) -> Iterator[Entry]:
    """Yields the records of an object such as `{"data": [...]}`, or else the value itself."""
    keys = _LIST_KEYS if isinstance(value, dict) and not records.is_an_agent_session(value) else ()
    if key := next((key for key in keys if isinstance(value.get(key), list)), None):
        for number, each in enumerate(value[key], start=1):
            yield f"{place}, entry {number} of {key}", each
    else:
        yield place, value


def _columns_in(header: str, delimiter: str) -> list[str]:
    return [cell.strip(' "\t\r\n').lower().replace(" ", "_") for cell in header.split(delimiter)]


def _delimiter_of(line: str, columns: Iterable[str]) -> str | None:
    return next((d for d in DELIMITERS if not set(columns).isdisjoint(_columns_in(line, d))), None)


def _is_the_header_of_a_trace(line: str) -> bool:
    return bool(
        _delimiter_of(line, records.INPUT_KEYS) and _delimiter_of(line, records.OUTPUT_KEYS)
    )


def _of_table(lines: Iterable[str], path: Path) -> Iterator[Entry]:
    known = [*records.INPUT_KEYS, *prompt_files.ASKING_KEYS]
    reader = CsvReader(path, lines, lambda line: _delimiter_of(line, known), _HEADER_WITHIN_LINES)
    if reader.header_line is None:
        raise InputError(
            f"{path}, line 1: a table needs a header with a `prompt` column, or with "
            "`input_tokens` and `output_tokens`; for a prompt on each line, name the file .txt"
        )
    columns = _columns_in(reader.header_line, reader.delimiter)
    has_text = not prompt_files.ASKING_KEYS.keys().isdisjoint(columns)
    limit = csv.field_size_limit(LONGEST_VALUE_BYTES)
    try:
        for _, cells in reader.rows():
            cells = [cell.strip() for cell in cells]
            is_a_header = [cell.lower().replace(" ", "_") for cell in cells] == columns
            if not any(cells) or is_a_header or cells == ["```"]:
                continue
            if not has_text and COMMENT.match(cells[0]):
                continue
            if any(cells[len(columns) :]):
                raise InputError(
                    f"{reader.place}: {len(cells)} values under a header of {len(columns)} "
                    f"columns; put a value that holds {reader.delimiter!r} in double quotes"
                )
            row = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
            yield reader.place, records.Row(row)
    finally:
        csv.field_size_limit(limit)
