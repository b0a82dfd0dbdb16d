"""What changes between two sets of tables."""

from rocmtune.core.backends.aiter.tables import table_merge
from rocmtune.core.backends.aiter.tables.kinds import DEVICE_COLUMNS, TAG
from rocmtune.core.backends.aiter.tables.sources import Tables, common_families
from rocmtune.core.backends.aiter.tables.table import Row
from rocmtune.core.io.csv_table import as_csv

_SELECTORS = (
    *("libtype", "solidx", "kernelId", "splitK", "kernelName"),
    *("block_m", "ksplit", "kernelName1", "kernelName2", "run_1stage", "xbf16", "flat"),
)


def as_table(old: Tables, new: Tables) -> tuple[str, list[str]]:
    """As CSV, and each row's kind of change."""
    family = common_families([*old.tables, *new.tables])[0]
    before, after = (table_merge.winners(side.rows, family) for side in (old, new))
    names = (*DEVICE_COLUMNS, *family.shape, TAG)
    rows, changes = [], []
    for key in before | after:
        was, now = before.get(key), after.get(key)
        if was and now and (_kernel(was), was.time_us) == (_kernel(now), now.time_us):
            continue
        is_retimed = was and now and _kernel(was) == _kernel(now)
        changes.append(
            "added" if not was else "removed" if not now else "retimed" if is_retimed else "changed"
        )
        row: dict[str, object] = {"change": changes[-1]}
        row |= {name: value for name, value in zip(names, key, strict=True) if value}
        for side, each in (("old", was), ("new", now)):
            row |= {f"{side}_us": each and each.time_us, f"{side}_kernel": each and _kernel(each)}
        rows.append(row)
    columns = ["change", *names[:-1], "old_us", "new_us", "old_kernel", "new_kernel"]
    return as_csv(columns, rows), changes


def _kernel(row: Row) -> str:
    """A selector that is 0 means the same as one that an older header lacks."""
    set_ones = [name for name in _SELECTORS if row.cells.get(name, "") not in ("", "0")]
    return " ".join(f"{name}={row.cells[name]}" for name in set_ones)
