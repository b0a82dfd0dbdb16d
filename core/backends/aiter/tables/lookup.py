"""The lookup by which AITER's Python code takes a row for a shape."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rocmtune.core.backends.aiter.tables.checks import IGNORED_TAG
from rocmtune.core.backends.aiter.tables.kinds import DEVICE_COLUMNS, TAG, TableKind
from rocmtune.core.backends.aiter.tables.table import Row
from rocmtune.core.kernels.gemm.shape import aiter_paddings

_MOE_TIERS = (32768, 131072)


@dataclass(frozen=True)
class Hit:
    """A hit is a row that a shape gets, with how the shape's size was padded to reach it."""

    row: Row
    how: str


def size_column(kind: TableKind) -> str:
    return "token" if kind.padding == "moe" else "M"


def sizes_tried(kind: TableKind, size: int, n: int) -> dict[int, str]:
    """Returns the sizes that AITER looks for, in order, each with how it came about."""
    power = 1 << (size - 1).bit_length()
    tried = [(size, "exact")]
    if kind.padding == "gemm":
        tried += aiter_paddings(size, n)
    elif kind.padding == "moe":
        tiers = [(tier, "rounded down to a tier") for tier in reversed(_MOE_TIERS) if tier <= size]
        tried = tiers or [(power, "the next power of two")]
    found: dict[int, str] = {}
    for padded, how in tried:
        found.setdefault(padded, "exact" if padded == size else how)
    return found


class Index:
    """An index finds the rows that AITER would take from one kind of table."""

    def __init__(self, rows: Iterable[Row], kind: TableKind) -> None:
        self._family, self._size = kind, size_column(kind)
        # AITER compares the activation as an enum with the table's text, and so always falls back
        # on the first row of any activation.
        self._others = [
            n for n in (*DEVICE_COLUMNS, *kind.shape) if n not in (self._size, "act_type")
        ]
        self._rows: dict[tuple[str, ...], dict[int, Row]] = defaultdict(dict)
        for row in rows:
            if row.cells.get(TAG) != IGNORED_TAG:
                others = tuple(row.cells.get(name, "") for name in self._others)
                self._rows[others].setdefault(int(row.cells[self._size]), row)

    def hits(self, shape: Mapping[str, str]) -> list[Hit]:
        """Returns a hit for each value that the rows have in the columns which the shape omits."""
        tried = sizes_tried(self._family, int(shape[self._size]), int(shape.get("N", 0)))
        found = []
        for others, by_size in self._rows.items():
            pairs = zip(self._others, others, strict=True)
            if all(not value or shape.get(name, value) == value for name, value in pairs):
                found += [
                    Hit(by_size[size], how) for size, how in tried.items() if size in by_size
                ][:1]
        return found
