"""CSV that a spreadsheet opens without running anything in it."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from rocmtune.core.io.display import printable

Row = Mapping[str, object]

# A spreadsheet with another list separator starts a new cell at `;` or a tab, even inside quotes.
_FORMULA_START = re.compile(r"(^|[;\t])(?=[\s\"]*[=+\-@])")
_LINE_BREAKS = re.compile(r"\s*[\r\n]\s*")


def as_csv(columns: Sequence[str], rows: Sequence[Row]) -> str:
    """The given columns come first, then any others in the order in which they appear."""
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
