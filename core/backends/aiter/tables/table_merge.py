"""Several tables as one, with one row for each key."""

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
    text: str
    rows: list[Row]
    dropped: int
    """How many rows lost to another with their key."""
    wrong: list[Row]
    """The rows that are left out whatever their rivals, because their results were wrong."""
    modules: list[str]
    """Those of AITER's that the given rows are compiled into."""


def _soundness(row: Row, family: TableKind) -> tuple[bool, float, bool, bool]:
    """Lower is better. AITER's own merge looks only at the time, and lets 0 or -1 win."""
    excess_error = row.error_ratio if row.error_ratio > TOLERATED_ERROR_RATIO else 0
    cannot_dispatch = why_it_cannot_dispatch(row, family) is not None
    return cannot_dispatch, excess_error, row.time_us is None, row.has_failed


def winners(rows: Iterable[Row], family: TableKind) -> dict[tuple[str, ...], Row]:
    """The fastest measured row of each key, among the most accurate; of equals, the first."""
    found: dict[tuple[str, ...], Row] = {}
    for row in rows:
        rivals = found.get(row.key(family), row), row
        found[row.key(family)] = min(rivals, key=lambda r: (_soundness(r, family), r.time_us or 0))
    return found


def merge(given: Tables, shipped: Sequence[TunedTable] = ()) -> Merged:
    """A given row replaces a shipped one whatever their times, which are from other machines."""
    family, tables = given.family, [*given.tables, *shipped]
    ours = winners((row for row in given.rows if not is_wrong(row)), family)
    kept = winners((row for each in shipped for row in each.rows), family)
    for key, row in ours.items():
        kept[key] = min(row, kept.get(key, row), key=lambda each: _soundness(each, family))
    columns = _columns(tables, family)
    rows = list(kept.values())
    taken = [row for key, row in ours.items() if kept[key] is row]
    if family.name == "fmoe":
        rows = _ahead_of_other_activations(rows, taken, family)
    wrong = [row for row in given.rows if is_wrong(row)]
    return Merged(
        table.as_text(columns, [_filled(row, columns, family) for row in rows]),
        rows,
        sum(len(each.rows) for each in tables) - len(rows) - len(wrong),
        wrong,
        sorted({module for row in taken if (module := family.module_of(row.cells))}),
    )


def _ahead_of_other_activations(rows: list[Row], given: list[Row], family: TableKind) -> list[Row]:
    """AITER takes the first MoE row of any activation, so a given row goes before shipped ones."""
    given_ids = set(map(id, given))
    first_shipped: dict[tuple[str, ...], int] = {}
    places = []
    for position, row in enumerate(rows):
        key = row.key_of_any_activation(family)
        if id(row) in given_ids:
            places.append((first_shipped.get(key, position), 0, position))
        else:
            first_shipped.setdefault(key, position)
            places.append((position, 1, position))
    return [rows[position] for *_, position in sorted(places)]


def _columns(tables: Sequence[TunedTable], family: TableKind) -> list[str]:
    found: list[str] = []
    for each in tables:
        for position, name in enumerate(each.columns):
            if name not in found and not (
                name in _ERROR_COLUMNS and set(found) & {*_ERROR_COLUMNS}
            ):
                later = [found.index(n) for n in each.columns[position:] if n in found]
                found.insert(later[0] if later else len(found), name)
    key = [name for name in (*DEVICE_COLUMNS, *family.shape) if name in found]
    if "libtype" in found:
        key.append("libtype")
    return [*key, *(name for name in found if name not in (*key, TAG)), *[TAG] * (TAG in found)]


def _filled(row: Row, columns: Sequence[str], family: TableKind) -> dict[str, str]:
    """With 0 in a column that its own table lacked, as in AITER's merge."""
    cells = dict(row.cells)
    if missing := [name for name in family.shape if name in columns and name not in cells]:
        raise InputError(f"{row.place}: it has no {missing[0]}, which the other tables' key has")
    error = next((cells[name] for name in _ERROR_COLUMNS if name in cells), "0")
    gaps = {name: "" if name == TAG or name.startswith("kernelName") else "0" for name in columns}
    return gaps | dict.fromkeys(_ERROR_COLUMNS, error) | cells


_SELECTORS = (
    *("libtype", "solidx", "kernelId", "splitK", "kernelName"),
    *("block_m", "ksplit", "kernelName1", "kernelName2", "run_1stage", "xbf16", "flat"),
)


def difference_csv(old: Tables, new: Tables) -> tuple[str, list[str]]:
    """As CSV, and each row's kind of change."""
    family = common_kinds([*old.tables, *new.tables])[0]
    before, after = (winners(side.rows, family) for side in (old, new))
    names = (*DEVICE_COLUMNS, *family.shape, TAG)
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
    """A selector that is 0 means the same as one that an older header lacks."""
    set_ones = [name for name in _SELECTORS if row.cells.get(name, "") not in ("", "0")]
    return " ".join(f"{name}={row.cells[name]}" for name in set_ones)
