"""The checks for what would make AITER fail, ignore a row, or run another kernel than it names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rocmtune.core.backends.aiter.tables.kinds import TAG, TableKind
from rocmtune.core.backends.aiter.tables.sources import Tables
from rocmtune.core.backends.aiter.tables.table import Row
from rocmtune.core.io.display import counted

IGNORED_TAG = "flydsl_fallback"
TOLERATED_ERROR_RATIO = 0.05
"""This is the default of AITER's GEMM tuners."""
# Whole GPUs, and their partitions.
_CU_COUNTS = {
    "gfx90a": (104, 110),
    "gfx942": (304, 152, 76, 38, 228, 114, 80, 40, 20, 64),
    "gfx950": (256, 128, 64, 32),
}
_FOREIGN_FP8 = {"gfx942": "torch.float8_e4m3fn", "gfx950": "torch.float8_e4m3fnuz"}
_NAMED_BY_KIND = {
    "bf16": ("asm", "flydsl"),
    "a8w8_bpreshuffle": ("asm", "flydsl"),
    "a8w8_blockscale": ("ck", "cktile"),
    "a8w8_blockscale_bpreshuffle": ("ck", "cktile", "asm", "flydsl"),
}


@dataclass(frozen=True)
class TableFinding:
    """A finding is one fault of a table, with the file or line that has it."""

    level: Literal["error", "warning"]
    place: str
    text: str


def is_wrong(row: Row) -> bool:
    """Returns whether most of a row's outputs were wrong.

    No shipped row has over a quarter wrong.
    """
    return row.error_ratio > 0.5


def why_it_cannot_dispatch(row: Row, kind: TableKind) -> str | None:
    """Returns the reason that AITER could run no kernel for the row, or None."""
    libtype, name = row.cells.get("libtype", ""), row.cells.get("kernelName", "")
    if kind.libtypes and libtype not in kind.libtypes:
        return f"{kind.name} has no libtype {libtype!r}; it has {', '.join(kind.libtypes)}"
    needs_a_name = libtype in _NAMED_BY_KIND.get(kind.name, ()) or (
        not kind.libtypes and kind.name != "fmoe"
    )
    if needs_a_name and name.lower() in ("", "null", "nan", "none", "0"):
        return "it has no kernelName, which is what selects its kernel"
    if kind.name == "a4w4" and row.cells["gfx"] == "gfx942":
        return "gfx942 has no fp4 GEMM"
    solution = row.cells.get("solidx", "")
    if kind.name == "bf16" and not re.fullmatch(r"-?\d+", solution):
        return "its solidx is not a whole number"
    if libtype == "skinny" and (
        solution not in ("0", "1", "2") or row.cells["bpreshuffle"] == "True"
    ):
        return "skinny takes solidx 0, 1 or 2, and no preshuffled weights"
    return None


def check(found: Tables, device: tuple[str, int] | None = None) -> list[TableFinding]:
    """Returns every finding. `device` is the gfx and the CU count that the tables are meant for."""
    findings = [
        TableFinding("error", place, f"{text}; `configs merge` writes it as AITER reads it")
        for table in found.tables
        for place, text in table.misreadings
    ]
    findings += missing_keys(found)
    findings += _duplicates(found)
    for row in found.rows:
        findings += _faults_of(row, found.kind)
    devices = {(row.cells["gfx"], int(row.cells["cu_num"])) for row in found.rows}
    if device and device not in devices:
        listed = ", ".join(f"{gfx} with {count}" for gfx, count in sorted(devices)) or "none"
        text = f"no row is for {device[0]} with {device[1]} CUs; they are for {listed}"
        findings.append(TableFinding("error", ", ".join(str(t.path) for t in found.tables), text))
    return findings


def missing_keys(found: Tables) -> list[TableFinding]:
    """Returns a finding for each column of the key that a table lacks."""
    return [
        TableFinding(
            "error", str(table.path), f"it has no {name}, which today's AITER needs in its key"
        )
        for table in found.tables
        for name in found.kind.shape
        if name not in table.columns
    ]


def _duplicates(found: Tables) -> Iterator[TableFinding]:
    kind = found.kind
    first_of: dict[tuple[str, ...], Row] = {}
    first_of_any_activation: dict[tuple[str, ...], Row] = {}
    for row in found.rows:
        first = first_of.setdefault(row.key(kind), row)
        if first is not row and len(found.tables) > 1:
            outcome = "joining these with `:` makes AITER rewrite them and stop"
            yield TableFinding("error", row.place, f"the same key as {first.place}; {outcome}")
        elif first is not row and first.cells != row.cells and kind.name != "fmoe":
            outcome = "AITER refuses the table"
            yield TableFinding("error", row.place, f"the same key as {first.place}; {outcome}")
        elif first is not row:
            yield TableFinding(
                "warning", row.place, f"the same key as {first.place}, which is used"
            )
        elif kind.name == "fmoe" and row.cells.get(TAG) != IGNORED_TAG:
            loose = row.key_of_any_activation(kind)
            if (first := first_of_any_activation.setdefault(loose, row)) is not row:
                text = f"it differs from {first.place} only in act_type or {TAG}, so that is used"
                yield TableFinding("warning", row.place, text)


def _faults_of(row: Row, kind: TableKind) -> Iterator[TableFinding]:
    gfx, count = row.cells["gfx"], int(row.cells["cu_num"])
    if cause := why_it_cannot_dispatch(row, kind):
        yield TableFinding("error", row.place, f"it cannot dispatch: {cause}")
    if not re.fullmatch(r"gfx[0-9a-f]{3,4}", gfx):
        yield TableFinding("error", row.place, f"{gfx!r} is not an architecture, such as gfx942")
    elif count not in _CU_COUNTS.get(gfx, [count]):
        yield TableFinding("error", row.place, f"no {gfx} has {count} CUs, so it is never matched")
    if (foreign := _FOREIGN_FP8.get(gfx)) in (
        row.cells.get("q_dtype_w", ""),
        row.cells.get("q_dtype_a", ""),
    ):
        yield TableFinding("warning", row.place, f"{foreign} is not the fp8 of {gfx}")
    if row.cells_missing:
        yield TableFinding(
            "warning",
            row.place,
            f"it lacks {counted(row.cells_missing, 'cell')}, and may be cut off",
        )
    if row.has_failed:
        yield TableFinding(
            "warning",
            row.place,
            f"its tuning failed (us is {row.cells['us']}), and it is still used",
        )
    if row.error_ratio > TOLERATED_ERROR_RATIO:
        yield TableFinding(
            "error" if is_wrong(row) else "warning",
            row.place,
            f"{row.error_ratio:.0%} of its outputs were outside the tuner's tolerance",
        )
