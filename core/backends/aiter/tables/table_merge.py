"""The merge of several tables into one with a row for each key, and the difference between two."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rocmtune.core.backends.aiter.tables import table
from rocmtune.core.backends.aiter.tables.checks import (
    TOLERATED_ERROR_RATIO,
    is_wrong,
    why_it_cannot_dispatch,
)
from rocmtune.core.backends.aiter.tables.kinds import DEVICE_COLUMNS, TAG, TableKind
from rocmtune.core.backends.aiter.tables.sources import Tables, common_kinds
from rocmtune.core.backends.aiter.tables.table import Row, TunedTable
from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import as_csv

_ERROR_COLUMNS = ("err_ratio", "errRatio")


@dataclass(frozen=True)
class Merged:
    """This is the table that a merge gives, with what the merge left out."""

    text: str
    rows: list[Row]
    dropped: int
    """This many rows lost to another with their key."""
    wrong: list[Row]
    """These rows are left out whatever their rivals, because their results were wrong."""
    modules: list[str]
    """The given rows are compiled into these modules of AITER's."""


def _soundness(row: Row, kind: TableKind) -> tuple[bool, float, bool, bool]:
    """Returns a sort key that puts sound rows first.

    AITER's own merge looks only at the time, and so lets 0 or -1 win.
    """
    excess_error = row.error_ratio if row.error_ratio > TOLERATED_ERROR_RATIO else 0
    cannot_dispatch = why_it_cannot_dispatch(row, kind) is not None
    return cannot_dispatch, excess_error, row.time_us is None, row.has_failed


def winners(rows: Iterable[Row], kind: TableKind) -> dict[tuple[str, ...], Row]:
    """Returns, for each key, the fastest measured row among the most accurate.

    The first wins a tie.
    """
    found: dict[tuple[str, ...], Row] = {}
    for row in rows:
        rivals = found.get(row.key(kind), row), row
        found[row.key(kind)] = min(rivals, key=lambda r: (_soundness(r, kind), r.time_us or 0))
    return found


def merge(given: Tables, shipped: Sequence[TunedTable] = ()) -> Merged:
    """Merges the given tables over the shipped ones.

    A given row replaces a shipped one whatever their times, as those are from different machines.
    """
    kind, tables = given.kind, [*given.tables, *shipped]
    ours = winners((row for row in given.rows if not is_wrong(row)), kind)
    kept = winners((row for each in shipped for row in each.rows), kind)
    for key, row in ours.items():
        kept[key] = min(row, kept.get(key, row), key=lambda each: _soundness(each, kind))
    columns = _columns(tables, kind)
    rows = list(kept.values())
    taken = [row for key, row in ours.items() if kept[key] is row]
    if kind.name == "fmoe":
        rows = _ahead_of_other_activations(rows, taken, kind)
    wrong = [row for row in given.rows if is_wrong(row)]
    return Merged(
        table.as_text(columns, [_filled(row, columns, kind) for row in rows]),
        rows,
        sum(len(each.rows) for each in tables) - len(rows) - len(wrong),
        wrong,
        sorted({module for row in taken if (module := kind.module_of(row.cells))}),
    )


def _ahead_of_other_activations(rows: list[Row], given: list[Row], kind: TableKind) -> list[Row]:
    """Moves given MoE rows before shipped ones, as AITER takes the first row of any activation."""
    given_ids = set(map(id, given))
    first_shipped: dict[tuple[str, ...], int] = {}
    places = []
    for position, row in enumerate(rows):
        key = row.key_of_any_activation(kind)
        if id(row) in given_ids:
            places.append((first_shipped.get(key, position), 0, position))
        else:
            first_shipped.setdefault(key, position)
            places.append((position, 1, position))
    return [rows[position] for *_, position in sorted(places)]


def _columns(tables: Sequence[TunedTable], kind: TableKind) -> list[str]:
    found: list[str] = []
    for each in tables:
        for position, name in enumerate(each.columns):
            if name not in found and not (
                name in _ERROR_COLUMNS and set(found) & {*_ERROR_COLUMNS}
            ):
                later = [found.index(n) for n in each.columns[position:] if n in found]
                found.insert(later[0] if later else len(found), name)
    key = [name for name in (*DEVICE_COLUMNS, *kind.shape) if name in found]
    if "libtype" in found:
        key.append("libtype")
    others = [name for name in found if name not in (*key, TAG)]
    return [*key, *others, TAG] if TAG in found else [*key, *others]


def _filled(row: Row, columns: Sequence[str], kind: TableKind) -> dict[str, str]:
    """Returns a row's cells with 0 in each column that its own table lacked, as AITER does."""
    cells = dict(row.cells)
    if missing := [name for name in kind.shape if name in columns and name not in cells]:
        raise InputError(f"{row.place}: it has no {missing[0]}, which the other tables' key has")
    error = next((cells[name] for name in _ERROR_COLUMNS if name in cells), "0")
    gaps = {name: "" if name == TAG or name.startswith("kernelName") else "0" for name in columns}
    return gaps | dict.fromkeys(_ERROR_COLUMNS, error) | cells


_SELECTORS = (
    *("libtype", "solidx", "kernelId", "splitK", "kernelName"),
    *("block_m", "ksplit", "kernelName1", "kernelName2", "run_1stage", "xbf16", "flat"),
)


def difference_csv(old: Tables, new: Tables) -> tuple[str, list[str]]:
    """Returns the keys whose rows differ, as CSV, and the kind of change of each."""
    kind = common_kinds([*old.tables, *new.tables])[0]
    before, after = (winners(side.rows, kind) for side in (old, new))
    names = (*DEVICE_COLUMNS, *kind.shape, TAG)
    rows, changes = [], []
    for key in before | after:
        was, now = before.get(key), after.get(key)
        if was and now and (_kernel_text(was), was.time_us) == (_kernel_text(now), now.time_us):
            continue
        is_retimed = was and now and _kernel_text(was) == _kernel_text(now)
        changes.append(
            "added" if not was else "removed" if not now else "retimed" if is_retimed else "changed"
        )
        row: dict[str, object] = {"change": changes[-1]}
        row |= {name: value for name, value in zip(names, key, strict=True) if value}
        for side, each in (("old", was), ("new", now)):
            row |= {
                f"{side}_us": each and each.time_us,
                f"{side}_kernel": each and _kernel_text(each),
            }
        rows.append(row)
    columns = ["change", *names[:-1], "old_us", "new_us", "old_kernel", "new_kernel"]
    return as_csv(columns, rows), changes


def _kernel_text(row: Row) -> str:
    """Returns the cells that select a row's kernel. A 0 means the same as a missing column."""
    set_ones = [name for name in _SELECTORS if row.cells.get(name, "") not in ("", "0")]
    return " ".join(f"{name}={row.cells[name]}" for name in set_ones)
