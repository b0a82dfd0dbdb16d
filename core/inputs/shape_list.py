"""This module reads AITER's untuned and tuned GEMM tables, and plain lists of M, N and K."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import COMMENT, DELIMITERS, split_line
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import (
    BLOCK_SCALES,
    LARGEST_DIMENSION,
    PRESHUFFLED,
    TENSOR_SCALES,
    GemmShape,
    dtype_named,
)
from rocmtune.core.session.records import Params, Target

_DELIMITERS = (*DELIMITERS, "|", " ")
BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "none", "", "falsch", "faux"), False),
}
_COLUMNS = {
    **{name: name for name in ("m", "n", "k", "b", "bias", "dtype", "outdtype", "variant")},
    **{name: name for name in ("scaleab", "bpreshuffle", "kernelname")},
    "qdtypew": "q_dtype_w",
    "datatype": "dtype",
    "hasbias": "bias",
    "batchcount": "b",
}
# A trace, a model or a log can give a target these, besides its sizes.
_TRACED_COUNTS = ("active", "busiest_pct", "decodes")
_TRACED_TEXTS = ("variant", "backend", "aiter_key")
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,30})(?:[.,]0{1,2}|[.,]0{4,})?")
_GROUPED_NUMBER = re.compile(
    r"[1-9][0-9]{0,2}([,_' \u00a0\u202f\u2019])[0-9]{3}(?:\1[0-9]{3}){0,5}"
)
_EXPONENT = re.compile(r"([1-9])(?:[.,]([0-9]{1,20}))?[eE]\+?([0-9]{1,2})")
_NAME_WITH_A_HASH = re.compile(r'"#|#\d+\b(?![,;\t|])')
# These AITER tables name their operands' type only in the file's name and in the kernels' names.
_DTYPES_BY_NAME = (("a4w4", "fp4"), ("fp4", "fp4"), ("blockscale", "fp8"), ("a8w8", "int8"))


@dataclass(frozen=True)
class _Header:
    delimiter: str
    positions: dict[str, int]
    width: int
    every_position: dict[str, int]
    """This has every column by its name in lower case, for rows of other families than GEMM."""


@dataclass(frozen=True)
class OtherShape:
    """This is a row whose column `family` names another kernel, as `rocmtune shapes` writes it."""

    family: str
    spec: Params

    def target(self, source: str) -> Target:
        return registry.family(self.family).target(self.spec, source)


class BadRowError(Exception):
    """This error says what is wrong with a row. Whoever catches it adds the file and the line."""


def read_shape_list(
    path: Path, text: str, notes: list[str]
) -> Iterator[tuple[int, GemmShape | OtherShape]]:
    """Yields each shape with its line's number. Rows without a header are M, N, K."""
    lines = io.StringIO(text, newline=None).read().split("\n")
    header_line = next((i for i, line in enumerate(lines) if _is_header(line)), len(lines))
    header, index, found = None, 0, 0
    while index < len(lines):
        line, number = lines[index].strip(), index + 1
        try:
            shape: GemmShape | OtherShape | None = None
            if _is_header(line):
                header = _parse_header(lines[index])
            elif header and (kind := _kind_of_named_row(lines[index], header)):
                notes.append(f"{path}, line {number}: skipped as {kind}: {line[:60]!r}")
            elif not line.strip(",;|\t\"' -:") or _is_comment(line, header):
                pass
            elif header:
                cells, extra_lines = _split_row(lines, index, header.delimiter)
                index += extra_lines
                shape = _parse_row(cells, header, path.name)
                if shape is None:
                    notes.append(f"{path}, line {number}: skipped as a title: {line[:60]!r}")
            else:
                shape = _parse_bare_row(line, may_be_title=header_line < len(lines) or not found)
        except (BadRowError, csv.Error) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        if shape:
            found += 1
            yield number, shape
        index += 1
    if not found:
        cause = "has a header but no shapes" if header else "holds no M, N, K shapes"
        raise InputError(f"{path} {cause}")


def _is_comment(line: str, header: _Header | None) -> bool:
    """Returns whether the line is a comment. A row whose name begins with a hash, as `#1 qkv`, is
    not.
    """
    if not COMMENT.match(line):
        return False
    return not (header and _NAME_WITH_A_HASH.match(line) and _has_a_name_and_sizes(line, header))


def _kind_of_named_row(line: str, header: _Header) -> str | None:
    """Returns what a row with sizes is, if its name shows that it is a total or a comment."""
    name = line.strip()
    is_total = re.match(r'"?(total|sum)"?\s*[,;\t]', name, re.IGNORECASE)
    if (is_total or _is_comment(name, header)) and _has_a_name_and_sizes(line, header):
        return "a total" if is_total else "a comment"
    return None


def _has_a_name_and_sizes(line: str, header: _Header) -> bool:
    if 0 in header.positions.values():
        return False
    cells = dict(enumerate(_cells(line, header.delimiter)))
    return sum(cells.get(header.positions[axis], "")[:1].isdigit() for axis in "mnk") >= 2


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    return [cell.strip() for cell in split_line(line, delimiter, skip_spaces=True)]


def _column(cell: str) -> str | None:
    without_note = re.sub(r"\(.*\)", "", cell.lower())
    return _COLUMNS.get(re.sub(r"[\s_#\"'\ufeff-]", "", without_note))


def _header_delimiter(line: str) -> str | None:
    if not all(letter in line.lower() for letter in "mnk") or len(line) > csv.field_size_limit():
        return None
    for delimiter in _DELIMITERS:
        if {"m", "n", "k"} <= set(map(_column, _cells(line, delimiter))):
            # A title can mention M, N and K too.
            is_prose = delimiter == " " and not all(map(_column, line.lstrip("# ").split()))
            return None if is_prose else delimiter
    return None


def _is_header(line: str) -> bool:
    return _header_delimiter(line) is not None


def _parse_header(line: str) -> _Header:
    delimiter = _header_delimiter(line) or ","
    cells = _cells(line.removeprefix("#"), delimiter)
    positions: dict[str, int] = {}
    for position, cell in enumerate(cells):
        if column := _column(cell):
            if column in positions:
                raise BadRowError(f"the column {cell} appears twice")
            positions[column] = position
    return _Header(delimiter, positions, len(cells), {e.lower(): i for i, e in enumerate(cells)})


def _split_row(lines: list[str], index: int, delimiter: str) -> tuple[list[str], int]:
    """Returns the cells, and how many more lines a quoted note ran on for."""
    if delimiter == " " or '"' not in lines[index]:
        return _cells(lines[index], delimiter), 0
    rest = (f"{lines[i]}\n" for i in range(index, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader)]
    # A stray quote would swallow the rows after it without a word.
    swallowed = lines[index + 1 : index + reader.line_num]
    if any(re.match(rf"\s*\d+\s*{re.escape(delimiter)}\s*\d", line) for line in swallowed):
        raise BadRowError("a quote opens here and is not closed")
    return cells, reader.line_num - 1


def _parse_bare_row(line: str, *, may_be_title: bool) -> GemmShape | None:
    line = re.sub(r"\s#.*", "", line).strip()
    unwrapped = line.rstrip(",").strip("()[]")
    if delimiter := next((d for d in ";\t|," if d in unwrapped), None):
        cells = [cell for cell in _cells(unwrapped, delimiter) if cell]
    else:
        cells = re.split(r"\s*(?<=\d|\s)[x×]\s*|\s+", unwrapped)
    named = {_column(cell) for cell in cells} & {"m", "n", "k"}
    if len(named) == 2:
        raise BadRowError(f"the header has no {({'m', 'n', 'k'} - named).pop().upper()} column")
    if "model_dim" in cells:
        raise BadRowError("this is a fused-MoE table's header, which also needs a token column")
    numbers = sum(bool(re.fullmatch(r"[-+]?\d[\d\W_Ee]*", cell)) for cell in cells)
    if may_be_title and (numbers < 2 or 2 * numbers <= len(cells)):
        return None
    if len(cells) != 3:
        raise BadRowError(
            f"expected three whole numbers (M, N, K), or a header naming them; found {line[:60]!r}"
        )
    m, n, k = (dimension(name, cell) for name, cell in zip("MNK", cells, strict=True))
    return GemmShape(m, n, k)


def _parse_row(cells: list[str], header: _Header, file_name: str) -> GemmShape | OtherShape | None:
    filled = [cell for cell in cells if cell]
    is_lone_number = len(filled) == 1 and not re.search(r"[^\W\d_x]{2}", filled[0])
    if header.delimiter == " ":
        is_title = not any(cell.isdigit() for cell in cells[:3])
    else:
        is_title = len(filled) <= 1 and not is_lone_number
    if is_title:
        return None
    if any(cells[header.width :]):
        raise BadRowError(f"{len(cells)} values under a header of {header.width} columns")
    if "family" in header.every_position and (other := _parse_other_row(cells, header)):
        return other
    row = {name: cells[i] if i < len(cells) else "" for name, i in header.positions.items()}
    m, n, k = (dimension(name, row[name.lower()]) for name in "MNK")

    dtype = _dtype(row, "q_dtype_w") or _dtype(row, "dtype") or _implied_dtype(row, file_name)
    variants = [name for name in (TENSOR_SCALES, PRESHUFFLED) if _boolean(row, name)]
    if dtype == "fp8" and "blockscale" in f"{row.get('kernelname')} {file_name}".lower():
        variants.append(BLOCK_SCALES)
    out_dtype = _dtype(row, "outdtype")
    if out_dtype not in (None, dtype):
        variants.append(f"{out_dtype} output")
    batch = dimension("B", row["b"]) if row.get("b") else 1
    variant = row.get("variant") or " and ".join(variants)
    return GemmShape(m, n, k, dtype, _boolean(row, "bias"), batch, variant)


def _parse_other_row(cells: list[str], header: _Header) -> OtherShape | None:
    """Returns the row as the kernel that its column `family` names, or None if it is a GEMM."""
    row = {name: cells[i] for name, i in header.every_position.items() if i < len(cells)}
    family = row.get("family", "").lower()
    if family in ("", "gemm", "batched_gemm"):
        return None
    if not registry.sizes(family):
        if row.get("hkv") or row.get("topk"):
            raise BadRowError(f"family is {family[:40]!r}; write attention or moe for such a row")
        return None
    spec: Params = {n: dimension(n, row.get(n.lower(), "")) for n in registry.sizes(family)}
    spec["dtype"] = _dtype(row, "dtype") or "bf16"
    switches = [n for n, usual in registry.family(family).options.items() if usual is False]
    spec |= {name: _boolean(row, name) for name in switches}
    spec |= {name: whole_number(name, row[name]) for name in _TRACED_COUNTS if row.get(name)}
    return OtherShape(family, spec | {name: row[name] for name in _TRACED_TEXTS if row.get(name)})


def dimension(name: str, text: str) -> int:
    value = whole_number(name, text)
    if not 1 <= value <= LARGEST_DIMENSION:
        raise BadRowError(f"{name} is {value}, and must be from 1 to {LARGEST_DIMENSION}")
    return value


def whole_number(name: str, text: str) -> int:
    """Reads a number as people and spreadsheets write it. One that could mean two things is
    refused.
    """
    if not text:
        raise BadRowError(f"{name} is missing")
    if match := _WHOLE_NUMBER.fullmatch(text):
        value = int(match[1])
    elif re.fullmatch(r"\d{1,3}(\.\d{3}|,000)", text):
        raise BadRowError(f"{name} is {text!r}, which could be a fraction; write plain digits")
    elif match := _EXPONENT.fullmatch(text):
        digits, length = match[1] + (match[2] or ""), int(match[3]) + 1
        if len(digits) < length or digits[length:].strip("0"):
            raise BadRowError(f"{name} is {text!r}, which may be rounded; write plain digits")
        value = int(digits[:length])
    elif _GROUPED_NUMBER.fullmatch(text):
        value = int(re.sub(r"\D", "", text))
    elif re.fullmatch(r"\d{4,30}[.,]000", text):
        value = int(text[:-4])
    else:
        raise BadRowError(f"{name} is {text[:40]!r}, which is not a positive whole number")
    return value


def _boolean(row: dict[str, str], name: str) -> bool:
    text = row.get(name.lower(), "")
    if text.lower() not in BOOLEANS:
        raise BadRowError(f"{name} is {text[:40]!r}, which is neither True nor False")
    return BOOLEANS[text.lower()]


def _dtype(row: dict[str, str], name: str) -> str | None:
    if not row.get(name):
        return None
    if dtype := dtype_named(row[name]):
        return dtype
    raise BadRowError(f"{name} is {row[name][:40]!r}, which is no known type, such as bf16 or fp16")


def _implied_dtype(row: dict[str, str], file_name: str) -> str:
    kernel_name = row.get("kernelname", "")
    is_aiter_name = re.search(r"a[48]w[48]\w*gemm", file_name.lower())
    clues = f"{kernel_name} {file_name if is_aiter_name else ''}".lower()
    return next((dtype for clue, dtype in _DTYPES_BY_NAME if clue in clues), "bf16")
