"""Works out the results of a list of sessions in a worker, without ever blocking its caller.

A session of 100,000 trials takes seconds to read, and a thread would hold up the console's keys.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rocmtune.core.io.display import duration_text, first_line
from rocmtune.core.session import database, store
from rocmtune.core.session.summary import summarise
from rocmtune.core.tuning.modes import view_of
from rocmtune.core.tuning.view import View
from rocmtune.core.workers.jobs import Heartbeat
from rocmtune.core.workers.process import HERE, Done, JobProcess

_TIMEOUT_S = 300
_NICENESS = 10
_LINES_KEPT = 200
_CHECK_EVERY_S = 2.0

_running_views: dict[Path, View] = {}
"""The worker keeps these, so that it reads only what is new in a session that is running."""


@dataclass(frozen=True)
class Result:
    """A result says what a session has found, in one line and at length."""

    outcome: str
    has_a_gain: bool = False
    subject: str = ""
    status: str = ""
    state: str = "error"


@dataclass(frozen=True)
class ResultJob:
    """This job reads one session, and returns its result."""

    folder: Path

    def run(self, heartbeat: Heartbeat) -> Result:
        view = _running_views.pop(self.folder, None) or view_of(store.load(self.folder))
        session = view.session
        store.refresh(session)
        if session.engine_pid:
            _running_views[self.folder] = view
        # A session of `optimize` is judged by its verification, whatever its search has found.
        has_a_gain = view.headline().verdict == "faster" or (
            not session.phases and "faster" in summarise(session, view.leaderboards).verdicts
        )
        status = "\n".join(view.status_text().splitlines()[:_LINES_KEPT])
        outcome, left_s = view.outcome(), view.left_s()
        problem = session.run.failure or session.run.refusal
        if problem and not session.engine_pid:
            outcome = f"{first_line(problem)}; {outcome}"
        if left_s is not None:
            outcome = f"about {duration_text(left_s)} left; {outcome}"
        return Result(outcome, has_a_gain, view.subject(), status, session.state)


class ResultReader:
    """A reader learns one more result at each poll, and reads a session again if it changes."""

    def __init__(self) -> None:
        self.results: dict[Path, Result] = {}
        self._versions: dict[Path, tuple[int, int]] = {}
        self._waiting: list[Path] = []
        self._checked_at = -_CHECK_EVERY_S
        self._worker: JobProcess | None = None

    def poll(self, folders: Sequence[Path]) -> None:
        if self._worker and (ending := self._worker.poll()):
            if isinstance(ending, Done) and isinstance(ending.value, Result):
                self.results[self._waiting.pop(0)] = ending.value
            elif not isinstance(ending, Done):
                if self._waiting:
                    self.results[self._waiting.pop(0)] = Result(first_line(ending.text))
                self._end_the_worker()
        if not self._waiting and time.monotonic() - self._checked_at >= _CHECK_EVERY_S:
            self._list_what_has_changed(folders)
        if not self._waiting:
            if not any(map(self._is_live, folders)):
                self._end_the_worker()
            return
        self._worker = self._worker or HERE.start([], _TIMEOUT_S, niceness=_NICENESS)
        if not self._worker.is_working:
            self._worker.submit(ResultJob(self._waiting[0]), _TIMEOUT_S)

    def close(self) -> None:
        """Ends the worker. The next poll takes up what was left."""
        self._end_the_worker()
        self._checked_at = -_CHECK_EVERY_S

    def _end_the_worker(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker = None

    def _is_live(self, folder: Path) -> bool:
        return folder in self.results and self.results[folder].state in ("running", "paused")

    def _list_what_has_changed(self, folders: Sequence[Path]) -> None:
        self._checked_at = time.monotonic()
        now = {folder: _version_of(folder) for folder in folders}
        # An engine that is killed changes no file.
        changed = [f for f in now if now[f] != self._versions.get(f) or self._is_live(f)]
        # The smallest come first, so that a large one keeps no other waiting.
        self._versions, self._waiting = now, sorted(changed, key=now.__getitem__)


def _version_of(folder: Path) -> tuple[int, int]:
    """Returns the size of the store and the time of its last change, or zeros if it has gone."""
    try:
        status = (folder / database.FILE_NAME).stat()
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns
