"""Gives a session as it stood at any time of its run."""

import bisect
import itertools
import json
import math
import os
import sqlite3
from dataclasses import replace
from pathlib import Path

from rocmtune.core.errors import InputError
from rocmtune.core.playback import history
from rocmtune.core.playback.timeline import Timeline
from rocmtune.core.session import database, store
from rocmtune.core.session.optimization import CheckLaunch, Phase
from rocmtune.core.session.records import Action, Event, Launch, Reading, Record, Run
from rocmtune.core.session.state import Session


class Recording:
    """A recording holds one `session`, which `go_to` moves to any time. Views follow it as usual.

    A session that is still running is recorded as far as it had come when it was read.
    """

    def __init__(self, folder: Path) -> None:
        self.session = Session(folder)
        self._engine_pid = store.peek(folder).engine_pid
        with store.reading(folder) as connection:
            stored = [
                row
                for kind in store.KINDS_IN_MEMORY
                if kind is not Reading and database.has_table(connection, kind)
                for row in database.read_rows(connection, kind, "1")
            ]
            # A night has hundreds of thousands of readings, so they are read when they are due.
            readings = connection.execute(
                "SELECT revision, taken_at, id FROM reading ORDER BY id"
            ).fetchall()
            stamps = connection.execute("SELECT revision, taken_at FROM measurement").fetchall()
            has_launches = any(isinstance(record, Launch) for _, record in stored)
            timings = [] if has_launches else _timings_in(connection)
        self._run = next(record for _, record in stored if isinstance(record, Run))
        if not (stamps or readings or has_launches):
            raise InputError(f"{folder} has measured nothing, so there is nothing to play")
        stamps += [row[:2] for row in readings]
        stamps += [(revision, at) for revision, record in stored if (at := _time_of(record))]
        self.timeline = Timeline(stamps, self._run.elapsed_s)
        self._last_revision = max(revision for revision, _ in [*stored, *stamps])
        self._reading_revisions = [row[0] for row in readings]
        self._reading_ids = [row[2] for row in readings]
        self._versions = history.versions_of(stored, timings, self.timeline)
        self._times = [version.moment[0] for version in self._versions]
        self._pauses = self._find_the_pauses()
        self._phases = {record.name: record for _, record in stored if isinstance(record, Phase)}
        self._phases_began: dict[str, float] = {}
        self._versions_shown = self._readings_shown = 0
        self.go_to(self.timeline.start)

    def go_to(self, time_of_day: float) -> None:
        """Makes the session what it was at that time. From the end on, it is the stored one."""
        session, is_over = self.session, time_of_day >= self.timeline.end
        if time_of_day == session.played_at:
            return
        if time_of_day < (session.played_at or 0):
            session.forget()
            self._versions_shown = self._readings_shown = 0
        due = len(self._times) if is_over else bisect.bisect_right(self._times, time_of_day)
        for (began, _), record in self._versions[self._versions_shown : due]:
            session.absorb(record)
            if isinstance(record, Phase):
                self._phases_began[record.name] = began
        self._versions_shown, session.played_at = due, time_of_day
        session.revision = (
            self._last_revision if is_over else self.timeline.revision_at(time_of_day)
        )
        # Views take a session with no engine for a stopped one, so this process stands in for it.
        session.engine_pid = self._engine_pid if is_over else os.getpid()
        if not is_over:
            self._set_the_clocks(time_of_day)
        self._absorb_readings()

    def step_from(self, time_of_day: float, direction: int) -> float:
        """Returns the next or the previous time at which more than a sensor's reading changes."""
        if direction > 0:
            index = bisect.bisect_right(self._times, time_of_day)
            found = self._times[index] if index < len(self._times) else math.inf
        else:
            index = bisect.bisect_left(self._times, time_of_day)
            found = self._times[index - 1] if index else -math.inf
        return min(max(found, self.timeline.start), self.timeline.end)

    def _find_the_pauses(self) -> list[tuple[float, float]]:
        runs = [(at, each) for (at, _), each in self._versions if isinstance(each, Run)]
        pairs = itertools.pairwise([*runs, (self.timeline.end, self._run)])
        return [(began, ended) for (began, run), (ended, _) in pairs if run.paused]

    def _worked_s(self, time_of_day: float) -> float:
        position_s = self.timeline.position_s
        return position_s(time_of_day) - sum(
            position_s(min(ended, time_of_day)) - position_s(began)
            for began, ended in self._pauses
            if began < time_of_day
        )

    def _set_the_clocks(self, time_of_day: float) -> None:
        """Spreads the stored elapsed time over the time that the session was at work."""
        session, worked_s = self.session, self._worked_s(time_of_day)
        share = worked_s / (self._worked_s(self.timeline.end) or math.inf)
        session.run = replace(session.run, elapsed_s=share * self._run.elapsed_s)
        if (phase := session.current_phase) and phase is not self._phases[phase.name]:
            since_s = worked_s - self._worked_s(self._phases_began[phase.name])
            spent_s = min(since_s, self._phases[phase.name].spent_s)
            session.absorb(replace(phase, spent_s=spent_s))

    def _absorb_readings(self) -> None:
        due = bisect.bisect_right(self._reading_revisions, self.session.revision)
        first = max(self._readings_shown, due - store.READINGS_IN_MEMORY)
        if first < due:
            ids = self._reading_ids[first], self._reading_ids[due - 1]
            with store.reading(self.session.folder) as connection:
                for _, reading in database.read_rows(
                    connection, Reading, "id BETWEEN ? AND ?", ids
                ):
                    self.session.absorb(reading)
        self._readings_shown = due


def _time_of(record: Record) -> float | None:
    """Returns the time at which a record was first complete, if it tells that."""
    match record:
        case Event() | Action():
            return record.taken_at
        case Launch():
            return record.started_at + record.wall_s
        case CheckLaunch():
            return record.ended_at
    return None


def _timings_in(connection: sqlite3.Connection) -> list[history.Timing]:
    rows = connection.execute(
        "SELECT revision, trial_id, stage, metrics, disturbance, origin FROM measurement"
    )
    try:
        return [
            history.Timing(revision, trial_id, stage, json.loads(metrics), disturbance, origin)
            for revision, trial_id, stage, metrics, disturbance, origin in rows
        ]
    except (ValueError, TypeError) as error:
        raise sqlite3.DatabaseError("a measurement is unreadable") from error
