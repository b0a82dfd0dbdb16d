"""What the engine asks of a worker, and what comes back. Importing this does not import torch."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rocmtune.core.session.records import Metrics, Params
from rocmtune.core.workers.jobs import DeviceResult, Failure


@dataclass
class Report:
    """What became of one entrant."""

    trial_id: int
    failure: Failure | None = None
    error: float | None = None
    bundle: int | None = None
    executions: int = 0
    placements: int = 1
    """The samples take these in turn."""
    samples: list[float] = field(default_factory=list)
    waits_us: list[float] = field(default_factory=list)
    """For each sample, how much of it may have been spent waiting for a CPU."""
    disturbance: str | None = None
    metrics: Metrics = field(default_factory=dict)
    conditions: Params = field(default_factory=dict)


@dataclass(frozen=True)
class JobResult(DeviceResult):
    reports: list[Report]
    wall_s_per_sample: float | None = None
    phases_s: dict[str, float] = field(default_factory=dict)
    """Where the worker's time went."""


class Stopwatch:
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
