"""The reader and the writer of one tuned table, with any of the headers that AITER has used."""

import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.backends.aiter.tables import cells, kinds
from rocmtune.core.backends.aiter.tables.kinds import (
    DEVICE_COLUMNS,
    GFX_BY_CU_COUNT,
    TAG,
    TableKind,
)
from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import COMMENT, DELIMITERS, lines_in, split_line
from rocmtune.core.io.files import read_text

_FIRST_LINES = 20
_ERROR_COLUMNS = ("errRatio", "err_ratio", "err", "err1", "err2")
_NO_GFX = ("", "0", "nan", "none")
# What a row meant before its kind of table had the column.
_IMPLIED = {"bpreshuffle": "False", "scaleAB": "False", "bias": "False"}


@dataclass(frozen=True)
class Row:
    """A row holds its cells as AITER must find them, and the file and line that it came from."""

    cells: dict[str, str]
    place: str
    cells_missing: int = 0

    @property
    def time_us(self) -> float | None:
        """This is None for 0, -1, inf and an empty cell, which all mean "not measured" here."""
        value = cells.number(self.cells.get("us", ""))
        return value if value is not None and 0 < value < math.inf else None

    @property
    def has_failed(self) -> bool:
        value = cells.number(self.cells.get("us", ""))
        return value is not None and (value < 0 or value == math.inf)

    @property
    def error_ratio(self) -> float:
        """This is the share of outputs that were out of tolerance, in the worse stage."""
        ratios = [cells.number(self.cells.get(name, "")) or 0 for name in _ERROR_COLUMNS]
        # A negative ratio marks a check that could not be made because the kernel failed.
        return 1.0 if min(ratios) < 0 else min(1.0, max(ratios))

    def key_of_any_activation(self, kind: TableKind) -> tuple[str, ...]:
        """Returns what AITER's MoE lookup really compares. It takes the first row that matches."""
        names = (*DEVICE_COLUMNS, *kind.shape)
        return tuple(self.cells.get(name, "") for name in names if name != "act_type")

    def key(self, kind: TableKind) -> tuple[str, ...]:
        return tuple(self.cells.get(name, "") for name in (*DEVICE_COLUMNS, *kind.shape, TAG))

    def describe(self, kind: TableKind) -> str:
        named = (*DEVICE_COLUMNS, *kind.shape, TAG)
        return " ".join(f"{name}={self.cells[name]}" for name in named if self.cells.get(name))


@dataclass
class TunedTable:
    """A tuned table holds the rows of one file."""

    path: Path
    columns: list[str] = field(default_factory=list)
    """These include the columns that an older header implies."""
    rows: list[Row] = field(default_factory=list)
    kinds: list[TableKind] = field(default_factory=list)
    """There is more than one if nothing in the file tells them apart."""
    misreadings: list[tuple[str, str]] = field(default_factory=list)
    """These are the places that rocmtune reads, but that AITER would refuse or never match."""


def read_table(path: Path, kind: TableKind | None = None) -> TunedTable:
    """Reads a tuned table, and raises InputError if it is damaged or not of the given kind."""
    table = _parsed(path, ("us", "cu_num"))
    kernel_names = [row.cells.get("kernelName", "") for row in table.rows]
    table.kinds = kinds.fitting(table.columns, path.name, kernel_names)
    if kind:
        if kind not in [*table.kinds, *kinds.fitting(table.columns, "", [])]:
            raise InputError(f"{path} is a table of {table.kinds[0].name}, not of {kind.name}")
        table.kinds = [kind]
    _fill_in(table)
    return table


def read_shapes(path: Path, kind: TableKind) -> list[Row]:
    """Returns the rows of a list of shapes, or of a tuned table."""
    return _parsed(path, kind.shape).rows


def has_moe_header(text: str) -> bool:
    headers = (line for line in text.splitlines() if "token" in line.lower())
    return any(
        "model_dim" in map(cells.column_named, re.split('[,;\t"]', line)) for line in headers
    )


def refuse_other_tables(path: Path, text: str) -> None:
    """Raises InputError if the text is one of AITER's tables that rocmtune does not read."""
    # A title or a note may stand above the header, so each of the first lines is tried as one.
    lines = [line for line in text.splitlines() if line.strip() and not COMMENT.match(line)]
    cells_by_line = [re.findall(r"[^,;\t|\"\s]+", line) for line in lines[:_FIRST_LINES]]
    names_kernels = any("kernelName" in map(cells.column_named, each) for each in cells_by_line)
    try:
        for columns in cells_by_line:
            kinds.refuse_other_table(path.name, columns)
        kinds.refuse_other_table(path.name, kernel_names=text if names_kernels else "")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parsed(path: Path, needed: Sequence[str]) -> TunedTable:
    table, header, text = TunedTable(path), None, read_text(path)
    refuse_other_tables(path, text)
    for place, delimiter, values in _records(table, text):
        names = [cells.column_named(value) for value in values]
        try:
            if _is_header(names):
                if header:
                    table.misreadings.append((place, "a second header"))
                header = _take_header(table, place, values, names, needed)
            elif header:
                table.rows.append(_row(table, place, header, values, delimiter))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    if header is None:
        raise InputError(f"{path}: not an AITER table, whose header names M, N and K, or token")
    return table


def as_text(columns: Sequence[str], rows: Sequence[Mapping[str, str]]) -> str:
    """Returns the rows as CSV for AITER, with no cell escaped. The reader refuses formulas."""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n", extrasaction="ignore")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _records(table: TunedTable, text: str) -> Iterator[tuple[str, str, list[str]]]:
    delimiter = None
    for number, whole_line in enumerate(lines_in(text), start=1):
        line = whole_line.removesuffix("\n")
        place = f"{table.path}, line {number}"
        if not line.strip():
            continue
        try:
            delimiter = delimiter or _delimiter_of(line)
            if delimiter and line.strip(f'{delimiter}" ') and not COMMENT.match(line):
                yield place, delimiter, split_line(line, delimiter)
            else:
                table.misreadings.append((place, "a line that is no row"))
        except csv.Error as error:
            raise InputError(f"{place}: {error}") from None
    if delimiter not in (",", None):
        table.misreadings.append((str(table.path), "its cells are not separated by commas"))


def _delimiter_of(line: str) -> str | None:
    for delimiter in DELIMITERS:
        if _is_header([cells.column_named(value) for value in split_line(line, delimiter)]):
            return delimiter
    return None


def _is_header(names: Sequence[str]) -> bool:
    return {"N", "K"} <= set(names) or {"token", "model_dim"} <= set(names)


def _take_header(
    table: TunedTable, place: str, values: list[str], names: list[str], needed: Sequence[str]
) -> list[str]:
    if "us" in needed and {"outdtype", "splitK"} <= set(names) and "dtype" not in names:
        raise InputError(
            "this is the former table of asm int8 GEMMs, which AITER no longer loads; "
            "`rocmtune tune` takes its shapes"
        )
    named = [name for name in names if name]
    if twice := next((name for name in named if named.count(name) > 1), None):
        raise InputError(f"the column {twice} appears twice")
    if "us" in needed and "us" not in names:
        raise InputError("there is no us column, so this is a list of shapes and not a tuned table")
    for name in (*needed, *(() if "token" in names else ["M"])):
        if name not in names:
            raise InputError(f"there is no {name} column, which is part of AITER's key")
    if respelt := [value for value, name in zip(values, names, strict=True) if value != name]:
        table.misreadings.append((place, f"AITER does not know the column {respelt[0]!r}"))
    for name in named:
        cells.canonical("a column", name)
    table.columns += [name for name in named if name not in table.columns]
    return names


def _row(
    table: TunedTable, place: str, header: list[str], values: list[str], delimiter: str
) -> Row:
    if any(value.strip() for value in values[len(header) :]):
        raise InputError(f"{len(values)} values under a header of {len(header)} columns")
    found, respelt = {}, None
    # Shipped rows leave out an empty last cell.
    for name, text in zip(header, [*values, *[""] * len(header)], strict=False):
        if name:
            found[name] = cells.canonical(name, text, has_decimal_commas=delimiter != ",")
            if found[name] != text and _is_matched_as_text(name, text):
                respelt = f"AITER would not take {text!r} for {found[name]} in {name}"
    if respelt:
        table.misreadings.append((place, respelt))
    return Row(found, place, len([name for name in header[len(values) :] if name not in (TAG, "")]))


def _is_matched_as_text(name: str, text: str) -> bool:
    """Returns whether AITER compares a cell letter for letter.

    pandas reads numbers whatever their spaces, and booleans whatever their case.
    """
    return cells.number(text) is None and text.lower() not in ("true", "false") and name != TAG


def _fill_in(table: TunedTable) -> None:
    kind = table.kinds[0]
    if "gfx" not in table.columns and kind.name == "bf16":
        table.misreadings.append((str(table.path), "AITER has needed a gfx column since June 2026"))
    implied = {name: value for name, value in _IMPLIED.items() if name in kind.shape}
    if kind.libtypes and kind.name != "bf16":
        implied["libtype"] = "ck"
    for name in [name for name in implied if name not in table.columns]:
        table.misreadings.append((str(table.path), f"AITER needs a {name} column"))
    for row in table.rows:
        if row.cells.get("gfx", "") in _NO_GFX:
            if (gfx := GFX_BY_CU_COUNT.get(int(row.cells["cu_num"]))) is None:
                raise InputError(f"{row.place}: cu_num does not tell which gfx this is; add a gfx")
            row.cells["gfx"] = gfx
        for name, value in implied.items():
            row.cells.setdefault(name, value)
    table.columns += [name for name in ("gfx", *implied) if name not in table.columns]
    # Old tables of a8w8 are keyed without q_dtype_w.
    if missing := [n for n in kind.shape if n not in table.columns and n != "q_dtype_w"]:
        raise InputError(f"{table.path}: a table of {kind.name} needs a {missing[0]} column")
