"""Defines the records of `optimize`, `profile` and `verify`: phases, changes and launches."""

import time
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from rocmtune.core.session.accuracy import AccuracyVerdict, Score
from rocmtune.core.session.records import Answer, LoadResult, Params, Record, Verdict

PhaseName = Literal["baseline", "settings", "profile", "kernels", "verify", "bundle"]
PHASES: tuple[PhaseName, ...] = get_args(PhaseName)
VERIFYING: tuple[PhaseName, ...] = ("verify", "bundle")
PHASES_OF_COMMAND: dict[str, tuple[PhaseName, ...]] = {
    "optimize": PHASES,
    "verify": VERIFYING,
    "profile": ("profile",),
}
KERNELS_FOLDER, BUNDLE_FOLDER = "kernels", "bundle"
FILES = "{files}"
"""In a change's values, this stands for the folder of its files, wherever that is."""


@dataclass(kw_only=True)
class Phase(Record):
    """One phase of `optimize`, `profile` or `verify`, with its state and its share of the time."""

    TABLE = "phase"

    name: PhaseName
    state: Literal["waiting", "running", "done", "skipped", "failed"] = "waiting"
    budget_s: float | None = None
    spent_s: float = 0.0
    note: str | None = None
    """Says what the phase found, or why it did not run."""
    activity: str | None = None
    attempt: int = 0
    is_skipped_by_operator: bool = False
    was_short_of_time: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    """Holds what the phase leaves for later phases, and for itself after a restart."""
    verdict: Verdict | None = None
    """In the verification, this compares the changes that are kept with the baseline."""

    @property
    def is_open(self) -> bool:
        return self.state in ("waiting", "running")

    @property
    def left_s(self) -> float:
        return float("inf") if self.budget_s is None else self.budget_s - self.spent_s


@dataclass(kw_only=True)
class Change(Record):
    """One setting, or one kind of tuned table, that may go into the bundle."""

    TABLE = "change"

    name: str
    source: Literal["settings", "kernels", "operator"]
    params: Params
    files: str | None = None
    """Names the folder of the change's files, within the session's folder."""
    signs: list[list[str]] = field(default_factory=list)
    """Lists, for each thing that it tunes, the fragments of the log line that shows its use."""
    projected: float | None = None
    state: Literal["proposed", "kept", "dropped", "withdrawn"] = "proposed"
    reason: str | None = None
    answers: str | None = None
    accuracy: AccuracyVerdict | None = None
    """For a lossy change, this is the gate's verdict on a server that has it."""
    use: str | None = None
    verdict: Verdict | None = None
    """Compares all changes with all changes but this one."""


@dataclass(kw_only=True)
class CheckLaunch(Record):
    """One launch of the verification, with some of the changes applied.

    An audit asks for answers and reads the log. It is timed only if it needs no added logging.
    It also runs the accuracy gate where that is due, and only otherwise does `score` launch for it.
    """

    TABLE = "checklaunch"

    attempt: int
    stage: Literal["audit", "score", "each", "whole"]
    change_ids: list[int]
    repeat: int
    gpus: int = 1
    version: str | None = None
    results: list[LoadResult] = field(default_factory=list)
    answers: dict[int, list[Answer]] = field(default_factory=dict)
    """The key is the number of streams that asked."""
    score: Score | None = None
    signs_seen: dict[int, int] = field(default_factory=dict)
    """Maps each change's id to the number of its log patterns that were seen."""
    failure: str | None = None
    cause: str | None = None
    """Names the kind of failure, as the diagnosis of the server's log has it."""
    wall_s: float = 0.0
    ended_at: float = field(default_factory=time.time)
