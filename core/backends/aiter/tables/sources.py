"""Which tables are meant: files, lists joined with `:`, or those that AITER would load."""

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
    tables: list[TunedTable]
    families: list[TableKind]
    """Those that all of the tables can belong to. They share a key."""

    @property
    def family(self) -> TableKind:
        return self.families[0]

    @property
    def rows(self) -> list[Row]:
        return [row for table in self.tables for row in table.rows]


def paths_in(names: Sequence[str]) -> list[Path]:
    parts = [p for n in names for p in ([n] if os.path.lexists(n) else n.split(os.pathsep)) if p]
    return [Path(part) for part in dict.fromkeys(parts)]


def shipped_paths(family: TableKind) -> list[Path]:
    """Found without importing AITER, which would compile it."""
    spec = importlib.util.find_spec("aiter")
    if spec is None or not spec.submodule_search_locations:
        raise InputError("AITER is not installed for this Python, so its own tables cannot be read")
    folder = Path(spec.submodule_search_locations[0]) / "configs"
    models = sorted(folder.glob(f"model_configs/*{family.stem}*.csv"))
    return [
        p
        for p in (folder / f"{family.stem}.csv", *models)
        if p.is_file() and "untuned" not in p.name
    ]


def read_tables(names: Sequence[str], family: TableKind | None = None) -> Tables:
    """With no names, what AITER would load for the family in this environment."""
    paths = paths_in(names)
    if not paths:
        if family is None:
            raise InputError("name a table, or give --family to use those that AITER would load")
        paths = paths_in([os.environ.get(family.variable, "")]) or shipped_paths(family)
    tables = [read_table(path, family) for path in paths]
    return Tables(tables, common_kinds(tables) if tables else [family] if family else [])


def common_kinds(tables: Sequence[TunedTable]) -> list[TableKind]:
    shared = tables[0].families
    for table in tables[1:]:
        fitting = [family for family in shared if family in table.families]
        if not fitting:
            raise InputError(
                f"{table.path} is a table of {table.families[0].name}, and the others before it "
                f"of {shared[0].name}; AITER keeps each family apart"
            )
        shared = fitting
    return shared


def digest_of(paths: Sequence[Path]) -> str:
    return places.digest(b"".join(path.read_bytes() for path in paths))
