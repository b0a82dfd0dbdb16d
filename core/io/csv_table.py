"""Reads CSV as people and spreadsheets save it, and writes CSV that is safe to open.

A file that is read may have any of the usual delimiters, and a title above its header. In a file
that is written, no cell can start a spreadsheet's formula.
"""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io.display import printable

CsvRow = Mapping[str, object]

# A spreadsheet with another list separator starts a new cell at `;` or a tab, even inside quotes.
_FORMULA_START = re.compile(r"(^|[;\t])(?=[\s\"]*[=+\-@])")
_LINE_BREAKS = re.compile(r"\s*[\r\n]\s*")


def as_csv(columns: Sequence[str], rows: Sequence[CsvRow]) -> str:
    """Returns the rows as CSV, with the given columns first and then any others as they appear."""
    names = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return repr(float(f"{value:.7g}"))
    if isinstance(value, int):
        return str(value)
    one_line = printable(_LINE_BREAKS.sub(" | ", str(value).strip()))
    return _FORMULA_START.sub(r"\1'", one_line)


DELIMITERS = ",;\t"
COMMENT = re.compile(r'"?(//|```|#(?!N/A|#+[,;\t]|[A-Z/0]+[!?]))')
"""Matches the start of a comment, but not a spreadsheet's error value, such as #REF!."""

HeaderTest = Callable[[str], str | None]
"""Returns the delimiter of a line that is the table's header, and None for any other line."""


def lines_in(text: str) -> list[str]:
    """Splits text at LF, CRLF and CR, and at nothing else. Each ending is kept, as LF."""
    return io.StringIO(text, newline=None).readlines()


def commonest_delimiter(line: str) -> str:
    """Returns the delimiter that occurs most often in the line, or a comma if there is none."""
    return max(DELIMITERS, key=line.count)


def first_delimiter(line: str) -> str:
    """Returns the delimiter that occurs first in the line, or a comma if there is none."""
    return next((mark for mark in line if mark in DELIMITERS), ",")


def split_line(line: str, delimiter: str, *, skip_spaces: bool = False) -> list[str]:
    """Returns the cells of one line, for a format in which each line stands for itself.

    With `skip_spaces`, a quote may follow spaces. An overlong cell raises `csv.Error`.
    """
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=skip_spaces), [])


class CsvReader:
    """Finds a table's header among some lines, and yields the rows with their line numbers.

    Lines are consumed one at a time, so a file need not fit in memory. What stands above the
    header is passed over. Malformed CSV raises an InputError that names the file and the line.
    """

    def __init__(
        self, path: Path, lines: Iterable[str], header_test: HeaderTest, within: int | None = None
    ) -> None:
        """If `within` is given, the header must be among that many first lines."""
        self._path, self._lines = path, iter(lines)
        self.line_number = 0
        """This is the last line that has been read, counted from 1."""
        self.header_line: str | None = None
        """Holds the header as it was written, or None if no line passed the test."""
        self.delimiter = ","
        for line in itertools.islice(self._lines, within):
            self.line_number += 1
            if delimiter := header_test(line):
                self.header_line, self.delimiter = line, delimiter
                break

    @property
    def place(self) -> str:
        """Returns the file and the current line, with which a message begins."""
        return f"{self._path}, line {max(1, self.line_number)}"

    def rows(
        self, *, with_header: bool = False, strict: bool = True, skip_spaces: bool = True
    ) -> Iterator[tuple[int, list[str]]]:
        """Yields each row below the header, blank ones too, with the line on which it ends.

        With `strict`, a quote that is left open or followed by text is an error. With
        `skip_spaces`, the spaces after a delimiter are dropped. Without a header there are no rows.
        """
        if self.header_line is None:
            return
        first = [self.header_line] if with_header else []
        lines_above = self.line_number - len(first)
        reader = csv.reader(
            itertools.chain(first, self._lines),
            delimiter=self.delimiter,
            skipinitialspace=skip_spaces,
            strict=strict,
        )
        try:
            for cells in reader:
                self.line_number = lines_above + reader.line_num
                yield self.line_number, cells
        except csv.Error as error:
            self.line_number = lines_above + reader.line_num
            raise InputError(f"{self.place}: {error}") from None
