"""Plain-text tables for the terminal."""

from collections.abc import Sequence

from rocmtune.core.io.display import printable


def as_table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
