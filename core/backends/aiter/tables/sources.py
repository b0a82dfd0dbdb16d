"""The ways to name tables: files, lists joined with `:`, or those that AITER would load."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.backends.aiter.tables.kinds import TableKind
from rocmtune.core.backends.aiter.tables.table import Row, TunedTable, read_table
from rocmtune.core.errors import InputError
from rocmtune.core.session import places


@dataclass(frozen=True)
class Tables:
    """These are tables that are read together, as AITER would join them."""

    tables: list[TunedTable]
    kinds: list[TableKind]
    """Every table can be of each of these kinds, which share a key."""

    @property
    def kind(self) -> TableKind:
        return self.kinds[0]

    @property
    def rows(self) -> list[Row]:
        return [row for table in self.tables for row in table.rows]


def paths_in(names: Sequence[str]) -> list[Path]:
    """Returns the distinct paths. A name that is no file is split at each `:`."""
    parts = [p for n in names for p in ([n] if os.path.lexists(n) else n.split(os.pathsep)) if p]
    return [Path(part) for part in dict.fromkeys(parts)]


def shipped_paths(kind: TableKind) -> list[Path]:
    """Returns the installed AITER's own tables, without importing it, which would compile it."""
    spec = importlib.util.find_spec("aiter")
    if spec is None or not spec.submodule_search_locations:
        raise InputError("AITER is not installed for this Python, so its own tables cannot be read")
    folder = Path(spec.submodule_search_locations[0]) / "configs"
    models = sorted(folder.glob(f"model_configs/*{kind.stem}*.csv"))
    return [
        p for p in (folder / f"{kind.stem}.csv", *models) if p.is_file() and "untuned" not in p.name
    ]


def read_tables(names: Sequence[str], kind: TableKind | None = None) -> Tables:
    """Reads the named tables or, given no names, those that AITER would load here for the kind."""
    paths = paths_in(names)
    if not paths:
        if kind is None:
            raise InputError("name a table, or give --family to use those that AITER would load")
        paths = paths_in([os.environ.get(kind.variable, "")]) or shipped_paths(kind)
    tables = [read_table(path, kind) for path in paths]
    return Tables(tables, common_kinds(tables) if tables else [kind] if kind else [])


def common_kinds(tables: Sequence[TunedTable]) -> list[TableKind]:
    """Returns the kinds that all of the tables can be of, and raises InputError if none."""
    shared = tables[0].kinds
    for table in tables[1:]:
        fitting = [kind for kind in shared if kind in table.kinds]
        if not fitting:
            raise InputError(
                f"{table.path} is a table of {table.kinds[0].name}, and the others before it "
                f"of {shared[0].name}; AITER keeps each family apart"
            )
        shared = fitting
    return shared


def digest_of(paths: Sequence[Path]) -> str:
    return places.digest(b"".join(path.read_bytes() for path in paths))
