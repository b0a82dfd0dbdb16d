"""Reads and writes the records in a session's folder."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rocmtune.core import secrets
from rocmtune.core.session import database, lock
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.optimization import Change, CheckLaunch, Phase
from rocmtune.core.session.records import (
    Action,
    Discovery,
    Event,
    Launch,
    Level,
    Measurement,
    Profile,
    Reading,
    Record,
    Rule,
    Run,
    Target,
    Trial,
    Verdict,
)
from rocmtune.core.session.state import EVENTS_KEPT, READINGS_KEPT, Session

_MOST_DEVICES = 16
READINGS_IN_MEMORY = READINGS_KEPT * _MOST_DEVICES
_QUOTING_FIELDS = ("text", "failure", "refusal", "log_tail", "note", "reason")
_CHANGED = "revision > ?"
_ADDED_IN_LATER_FORMATS = (Launch, Discovery, Forecast, Phase, Change, CheckLaunch)
_IN_MEMORY: dict[type[Record], str] = {
    **dict.fromkeys((Run, Profile, Target, Trial, Verdict, Rule, Action), _CHANGED),
    **dict.fromkeys(_ADDED_IN_LATER_FORMATS, _CHANGED),
    Event: f"{_CHANGED} AND id > (SELECT max(id) FROM event) - {EVENTS_KEPT}",
    Reading: f"{_CHANGED} AND id > (SELECT max(id) FROM reading) - {READINGS_IN_MEMORY}",
}
KINDS_IN_MEMORY = tuple(_IN_MEMORY)


def create(folder: Path, records: Sequence[Record]) -> None:
    """Writes a new store, whole or not at all. The caller holds the session's lock."""
    draft = folder / f".{database.FILE_NAME}.new"
    # SQLite would replay the side files of a deleted store into the new one.
    for leftover in (*folder.glob(f"{draft.name}*"), *folder.glob(f"{database.FILE_NAME}-*")):
        leftover.unlink()
    with (
        database.explained(folder),
        contextlib.closing(database.create(draft)) as connection,
        connection,
    ):
        for record in records:
            database.write_row(connection, record, revision=1)
    draft.replace(folder / database.FILE_NAME)


def load(folder: Path) -> Session:
    session = Session(folder)
    refresh(session)
    return session


def peek(folder: Path) -> Session:
    """Loads only the `Run` record, which is quick however large the session is."""
    session = Session(folder)
    session.engine_pid = lock.engine_pid(folder)
    with reading(folder) as connection:
        _read_changes(connection, session, {Run: _CHANGED})
    return session


def count_trials(folder: Path) -> int:
    """Counts a session's trials without loading them."""
    with reading(folder) as connection:
        return int(connection.execute(f"SELECT count(*) FROM {Trial.TABLE}").fetchone()[0])


def launches_of(folder: Path) -> tuple[Target, list[Launch]] | None:
    """Returns a server's target and its launches without loading the rest, or None for kernels."""
    with reading(folder) as connection:
        if not database.has_table(connection, Launch):
            return None
        if not (launches := [each for _, each in database.read_rows(connection, Launch, "1", [])]):
            return None
        targets = (each for _, each in database.read_rows(connection, Target, "1", []))
        return next(((target, launches) for target in targets if target.server), None)


def refresh(session: Session) -> bool:
    """Brings the session up to date with its store, and says whether anything has changed."""
    before = session.revision, session.engine_pid
    # Asked first: if the engine is gone by now, its last words are in what is read next.
    session.engine_pid = lock.engine_pid(session.folder)
    with reading(session.folder) as connection:
        _read_changes(connection, session)
    run = session.run
    if (
        session.engine_pid is None
        and run.ending is None
        and (word := lock.last_word(session.folder))
    ):
        run.ending, run.failure = "failed", word
    return (session.revision, session.engine_pid) != before


def measurements_of(folder: Path) -> list[Measurement]:
    """Returns the measurements of all trials."""
    with reading(folder) as connection:
        rows = database.read_rows(connection, Measurement, "1")
        return [measurement for _, measurement in rows]


def measurements_in(session: Session, trial_id: int) -> list[Measurement]:
    """Returns a trial's measurements, without any that are newer than the session in memory."""
    with reading(session.folder) as connection:
        values = [trial_id, session.revision]
        rows = database.read_rows(connection, Measurement, "trial_id = ? AND revision <= ?", values)
        return [measurement for _, measurement in rows]


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[sqlite3.Connection]:
    """Gives a connection that cannot write, and that sees the store as it is at one moment."""
    with database.explained(folder), contextlib.closing(database.connect(folder, write=False)) as c:
        c.execute("BEGIN")
        yield c


def _read_changes(
    connection: sqlite3.Connection,
    session: Session,
    conditions: Mapping[type[Record], str] = _IN_MEMORY,
) -> None:
    # Nothing is absorbed until all is read, so that a failed read can simply be tried again.
    changes = [
        change
        for kind, condition in conditions.items()
        if kind not in _ADDED_IN_LATER_FORMATS or database.has_table(connection, kind)
        for change in database.read_rows(connection, kind, condition, [session.revision])
    ]
    for revision, record in changes:
        session.absorb(record)
        session.revision = max(session.revision, revision)
    if not hasattr(session, "run"):
        raise sqlite3.DatabaseError("it holds no run")


class Writer:
    """The one writer of a store, for as long as its process holds the session's lock."""

    def __init__(self, folder: Path) -> None:
        self.session = Session(folder)
        self._depth = 0
        with database.explained(folder):
            self._connection = database.connect(folder, write=True)
            _read_changes(self._connection, self.session)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Commits all that is saved inside it together, or none of it."""
        self._depth += 1
        try:
            if self._depth > 1:
                yield
                return
            self.session.revision += 1
            with database.explained(self.session.folder), self._connection:
                yield
        finally:
            self._depth -= 1

    def save(self, *records: Record) -> None:
        with self.transaction():
            for record in records:
                _scrub(record)
                database.write_row(self._connection, record, self.session.revision)
                self.session.absorb(record)

    def log(self, text: str, level: Level = "info") -> None:
        self.save(Event(text=storable(text), level=level))

    def close(self) -> None:
        # Out of WAL mode the store is one file, which can be copied or opened read-only. A reader
        # may be in the way; the store is as sound in either mode.
        with contextlib.suppress(sqlite3.Error):
            self._connection.execute("PRAGMA busy_timeout=200")
            self._connection.execute("PRAGMA journal_mode=DELETE")
        self._connection.close()


def _scrub(record: Record) -> None:
    """Removes secrets from the fields that may quote another program's output."""
    for name in _QUOTING_FIELDS:
        if text := getattr(record, name, None):
            setattr(record, name, secrets.scrubbed(text))


def storable(text: str) -> str:
    """Replaces the bytes of a file name that are not UTF-8, which SQLite and JSON refuse."""
    return os.fsencode(text).decode(errors="replace")
