"""These are the results that a timing job sends back to the engine."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rocmtune.core.session.records import Metrics, Params
from rocmtune.core.workers.jobs import Binary, DeviceResult, Failure


@dataclass
class Report:
    """A report holds what a job found out about one candidate: its samples, or its failure."""

    trial_id: int
    failure: Failure | None = None
    error: float | None = None
    bundle: int | None = None
    executions: int = 0
    placements: int = 1
    """The samples take turns among this many places in memory."""
    samples: list[float] = field(default_factory=list)
    waits_us: list[float] = field(default_factory=list)
    """For each sample, this is how much of it may have been spent waiting for a CPU."""
    disturbance: str | None = None
    metrics: Metrics = field(default_factory=dict)
    conditions: Params = field(default_factory=dict)
    uncompiled: list[Binary] = field(default_factory=list)
    """If it launches any of these, it was not timed, and is to run again once they are built."""


@dataclass(frozen=True)
class JobResult(DeviceResult):
    """A job's result holds a report for each of its candidates."""

    reports: list[Report]
    wall_s_per_sample: float | None = None
    phases_s: dict[str, float] = field(default_factory=dict)
    """This is the worker's wall time, by what it was spent on."""


class Stopwatch:
    """A stopwatch adds up wall time, by what it was spent on."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def spent(self, name: str) -> Iterator[None]:
        started_at = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - started_at

    def add(self, seconds: Mapping[str, float]) -> None:
        for name, duration_s in seconds.items():
            self.seconds[name] += duration_s
