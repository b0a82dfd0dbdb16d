"""The performance database stores kernel timings and serving results, by hardware and software."""

import contextlib
import dataclasses
import sqlite3
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, TypeVar

from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.session import places

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"RTpd", "big")
_BUSY_TIMEOUT_S = 30
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS kernelrow (
    hardware TEXT NOT NULL, stack TEXT NOT NULL, software TEXT NOT NULL, source TEXT NOT NULL,
    taken_at REAL NOT NULL, family TEXT NOT NULL, dtype TEXT NOT NULL, variant TEXT NOT NULL,
    sizes TEXT NOT NULL, time_us REAL NOT NULL CHECK (time_us > 0),
    PRIMARY KEY (hardware, stack, software, family, dtype, variant, sizes)
);
CREATE TABLE IF NOT EXISTS servingrow (
    hardware TEXT NOT NULL, stack TEXT NOT NULL, software TEXT NOT NULL, source TEXT NOT NULL,
    taken_at REAL NOT NULL, model_config TEXT NOT NULL, weights TEXT NOT NULL,
    layout TEXT NOT NULL, demand TEXT NOT NULL,
    output_tok_s REAL, tpot_mean_ms REAL, ttft_mean_ms REAL,
    PRIMARY KEY (hardware, stack, software, model_config, weights, layout, demand)
);
PRAGMA application_id={_APPLICATION_ID};
PRAGMA user_version={FORMAT_VERSION};
COMMIT;
"""


@dataclass(frozen=True, kw_only=True)
class DatabaseRow:
    """Every row of the database says where, when and with what it was measured."""

    TABLE: ClassVar[str]

    hardware: str
    stack: str
    """This names the stack whose kernels or server ran."""
    software: str
    """This gives the versions of that stack's software."""
    source: str
    taken_at: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class KernelRow(DatabaseRow):
    """A kernel row holds the time of one op."""

    TABLE = "kernelrow"

    family: str
    dtype: str
    variant: str
    sizes: str
    time_us: float


@dataclass(frozen=True, kw_only=True)
class ServingRow(DatabaseRow):
    """A serving row holds the results of one server at one load."""

    TABLE = "servingrow"

    model_config: str
    weights: str
    layout: str
    demand: str
    output_tok_s: float | None
    tpot_mean_ms: float | None
    ttft_mean_ms: float | None


R = TypeVar("R", bound=DatabaseRow)


def usual_path() -> Path:
    return places.data_folder() / "performance.db"


def add(path: Path, rows: Sequence[DatabaseRow]) -> None:
    """Stores all of the rows, or none. A row replaces an earlier one of the same thing."""
    with _opened(path, write=True) as connection, connection:
        for row in rows:
            cells = dataclasses.asdict(row)
            names, slots = ", ".join(cells), ", ".join(f":{name}" for name in cells)
            connection.execute(f"REPLACE INTO {row.TABLE} ({names}) VALUES ({slots})", cells)


def read(path: Path, kind: type[R], hardware: Sequence[str] = ()) -> list[R]:
    """Returns the rows of one kind, newest first. A file that does not exist yet has none."""
    if not path.exists():
        return []
    where = f"WHERE hardware IN ({', '.join('?' * len(hardware))})" if hardware else ""
    with _opened(path, write=False) as connection:
        query = f"SELECT * FROM {kind.TABLE} {where} ORDER BY taken_at DESC"
        is_empty = not connection.execute("PRAGMA user_version").fetchone()[0]
        return [] if is_empty else [kind(**row) for row in connection.execute(query, hardware)]


def forget(path: Path, source: str) -> int:
    """Deletes the rows that came from a source, and returns their number."""
    with _opened(path, write=True) as connection, connection:
        queries = (f"DELETE FROM {kind.TABLE} WHERE source = ?" for kind in (KernelRow, ServingRow))
        return sum(connection.execute(query, [source]).rowcount for query in queries)


@contextlib.contextmanager
def _opened(path: Path, *, write: bool) -> Iterator[sqlite3.Connection]:
    if write:
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path, _BUSY_TIMEOUT_S)) as connection:
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA trusted_schema=OFF")
            tables, application, version = connection.execute(
                "SELECT (SELECT count(*) FROM sqlite_master), * "
                "FROM pragma_application_id, pragma_user_version"
            ).fetchone()
            if tables and application != _APPLICATION_ID:
                raise InputError(f"{path} is not a rocmtune performance database")
            if version > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}; upgrade rocmtune to open it")
            if write and not tables:
                connection.executescript(_SCHEMA)
            yield connection
    except sqlite3.OperationalError as error:
        raise RocmtuneError(f"cannot use {path}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} is damaged: {error}; move it away to start afresh") from error
