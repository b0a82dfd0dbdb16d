"""Opens a session's SQLite file, checks its format, and stores records as rows."""

import contextlib
import dataclasses
import functools
import json
import os
import sqlite3
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.session import access
from rocmtune.core.session.migrations import FORMAT_VERSION, bring_up_to_date
from rocmtune.core.session.records import Record

FILE_NAME = access.STORE_NAME
_APPLICATION_ID = int.from_bytes(b"RTun", "big")
_BUSY_TIMEOUT_S = 30

R = TypeVar("R", bound=Record)


def is_session(folder: Path) -> bool:
    return os.path.isfile(folder / FILE_NAME)  # noqa: PTH113 - Path.is_file raises on odd names


def require_session(folder: Path) -> None:
    """Raises an InputError unless the folder holds a store that this user may read."""
    store = folder / FILE_NAME
    is_closed = os.path.isdir(folder) and not os.access(folder, os.X_OK)  # noqa: PTH112
    if is_closed or (is_session(folder) and not os.access(store, os.R_OK)):
        raise InputError(
            f"you may not read {folder}; a session is private until its owner runs `rocmtune share`"
        )
    if not is_session(folder):
        cause = f"it holds no {FILE_NAME}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a session: {cause}")


def create(path: Path) -> sqlite3.Connection:
    # SQLite gives its side files the same mode.
    path.touch(mode=access.file_mode_of(path.parent))
    connection = sqlite3.connect(path)
    connection.execute(f"PRAGMA application_id={_APPLICATION_ID}")
    bring_up_to_date(connection)
    return connection


def connect(folder: Path, *, write: bool) -> sqlite3.Connection:
    """Opens a session's store. For a writer, it is first checked for damage and migrated."""
    require_session(folder)
    path = folder.absolute() / FILE_NAME
    # Even a reader asks for write access where it can: only then does SQLite roll back what a
    # killed writer left, and remove its side files afterwards.
    mode = "rw" if write or (os.access(folder, os.W_OK) and os.access(path, os.W_OK)) else "ro"
    if mode == "ro" and not path.with_name(f"{FILE_NAME}-wal").exists():
        mode += "&immutable=1"
    connection = sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True, timeout=_BUSY_TIMEOUT_S)
    try:
        connection.execute("PRAGMA trusted_schema=OFF")
        _check_format(connection, path)
        if write:
            # Before anything is written, so that what can be recovered stays as it is.
            if (finding := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(finding.splitlines()[-1])
            connection.execute("PRAGMA journal_mode=WAL")
            # In WAL mode this survives any process's death without an fsync per trial.
            connection.execute("PRAGMA synchronous=NORMAL")
            bring_up_to_date(connection)
        else:
            connection.execute("PRAGMA query_only=ON")
    except BaseException:
        connection.close()
        raise
    return connection


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise InputError(f"{path} is not a rocmtune session store")
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this rocmtune reads up to {FORMAT_VERSION}; "
            "upgrade rocmtune to open it"
        )


@contextlib.contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Turns SQLite's errors into ones that name the file."""
    try:
        yield
    except sqlite3.OperationalError as error:
        is_full = "disk is full" in str(error) or "disk I/O" in str(error)
        text = f"cannot use {folder / FILE_NAME}: {error}"
        if is_full:
            text += "; if the disk or your quota is full, make room: nothing stored is lost"
        raise RocmtuneError(text) from error
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"{folder / FILE_NAME} is damaged: {error}. It is left as it is; if it is a copy, copy "
            "the whole folder again, or else try sqlite3's .recover on a copy"
        ) from error


def write_row(connection: sqlite3.Connection, record: Record, revision: int) -> None:
    """Inserts or replaces the record, and gives it an id if it has none."""
    kind: type = type(record)
    row = _adapter(kind).dump_python(record, mode="json", warnings=False)
    for name in _json_columns(kind):
        row[name] = json.dumps(row[name], separators=(",", ":"))
    row |= {"id": record.id or None, "revision": revision}
    columns, slots = ", ".join(row), ", ".join(f":{name}" for name in row)
    cursor = connection.execute(f"REPLACE INTO {record.TABLE} ({columns}) VALUES ({slots})", row)
    record.id = record.id or cursor.lastrowid or 0


def read_rows(
    connection: sqlite3.Connection, kind: type[R], condition: str, values: Sequence[object] = ()
) -> Iterator[tuple[int, R]]:
    """Yields the matching records in order of id, each with the revision that last changed it."""
    query = f"SELECT * FROM {kind.TABLE} WHERE {condition} ORDER BY +id"
    cursor = connection.execute(query, values)
    names = [column[0] for column in cursor.description]
    plain_type: type = kind
    json_columns, adapter = _json_columns(plain_type), _adapter(plain_type)
    for cells in cursor:
        row = dict(zip(names, cells, strict=True))
        try:
            for name in json_columns:
                # Missing or NULL in a row of an earlier format.
                if (text := row.pop(name, None)) is not None:
                    row[name] = json.loads(text)
            record = adapter.validate_python(row)
        except (ValueError, TypeError, KeyError) as error:
            raise sqlite3.DatabaseError(f"{kind.TABLE} {row['id']} is unreadable") from error
        yield row["revision"], record


def has_table(connection: sqlite3.Connection, kind: type[Record]) -> bool:
    return bool(connection.execute(f"PRAGMA table_info({kind.TABLE})").fetchall())


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@functools.cache
def _json_columns(kind: type) -> list[str]:
    """Returns the fields that are stored as JSON text, because they have a structure."""

    def is_structured(annotation: Any) -> bool:
        base = typing.get_origin(annotation) or annotation
        if base in (list, dict) or dataclasses.is_dataclass(base) or hasattr(base, "model_fields"):
            return True
        return any(map(is_structured, typing.get_args(annotation)))

    return [name for name, hint in typing.get_type_hints(kind).items() if is_structured(hint)]
