"""What the engine asks of a worker, and what comes back. Importing this does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rocmtune.core.hardware import host, telemetry
from rocmtune.core.hardware.probe_cache import Probe
from rocmtune.core.hardware.sensors.sample import SensorSample
from rocmtune.core.measure.contracts import Binary, CompiledArtifact, Failure, Kernel, Workload
from rocmtune.core.session.records import Device, Environment, Metrics, Params, Stage
from rocmtune.core.session.settings import Settings

Heartbeat = Callable[[], None]
"""Tells the engine that the worker is alive. Raises `Cancelled` if the job is no longer wanted."""


class Cancelled(BaseException):
    """Not an Exception, so that it is never taken for a candidate's fault."""


class Job(Protocol):
    def run(self, heartbeat: Heartbeat) -> object: ...


@dataclass(frozen=True)
class InspectJob:
    device_option: str

    def run(self, heartbeat: Heartbeat) -> tuple[Environment, list[str]]:
        from rocmtune.core.hardware import identity

        return identity.inspect(self.device_option)


@dataclass(frozen=True)
class InspectHostJob:
    """For a server on the CPU, where importing torch would only take time."""

    def run(self, heartbeat: Heartbeat) -> tuple[Environment, list[str]]:
        return host.environment(), []


@dataclass(frozen=True)
class ProbeJob:
    environment: Environment

    def run(self, heartbeat: Heartbeat) -> Probe:
        from rocmtune.core.measure import probe

        return probe.measure(self.environment, heartbeat)


@dataclass(frozen=True)
class SensorJob:
    source: str

    def run(self, heartbeat: Heartbeat) -> list[SensorSample]:
        return telemetry.open_source(self.source).read()


@dataclass(frozen=True)
class CompileJob:
    binary: Binary
    is_to_be_shipped: bool = False

    def run(self, heartbeat: Heartbeat) -> CompiledArtifact | None:
        self.binary.build()
        pack = getattr(self.binary, "parcel", None)
        return pack() if pack and self.is_to_be_shipped else None


@dataclass(frozen=True)
class JobWithArtifacts:
    job: Job
    parcels: list[CompiledArtifact]

    def run(self, heartbeat: Heartbeat) -> object:
        for parcel in self.parcels:
            parcel.unpack()
        return self.job.run(heartbeat)


@dataclass(frozen=True)
class Candidate:
    trial_id: int
    bind: Callable[[], Kernel]
    bundle: int | None = None
    time_us: float | None = None
    """None for a candidate that has yet to be checked."""
    spent: int = 0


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
class JobResult:
    reports: list[Report]
    wall_s_per_sample: float | None = None
    device_is_lost: bool = False
    """A GPU fault spoils the process's context for good, so the worker must be replaced."""
    phases_s: dict[str, float] = field(default_factory=dict)
    """Where the worker's time went."""


@dataclass(frozen=True)
class TimingJob:
    """Times the entrants in alternation, on one device."""

    workload: Workload
    stage: Stage
    entrants: tuple[Candidate, ...]
    settings: Settings
    environment: Environment
    devices: tuple[Device, ...]
    fewest_pairs: int = 0
    repeat: int = 0
    warm_up: Callable[[], object] | None = None
    """Imports or compiles what may take a new worker longer than a candidate is allowed."""

    def run(self, heartbeat: Heartbeat) -> JobResult:
        from rocmtune.core.measure import runner

        return runner.run(self, heartbeat)
