"""What a session holds."""

import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import BUILT_IN_STACK, Settings, Value

Params = dict[str, Value]
Metrics = dict[str, float]

Stage = Literal["coarse", "precise", "trim", "confirm"]
"""Only a server has `trim`, which finds the settings of a leader that do not matter."""
Origin = Literal["measured", "imported", "replayed", "interpolated", "modelled"]
FailureKind = Literal["compile", "wrong", "crash", "timeout", "memory", "error"]
Outcome = Literal["faster", "tie", "slower", "inconclusive"]
TargetState = Literal[
    "queued", "searching", "finalising", "confirming", "held", "done", "failed", "skipped"
]
TrialState = Literal["queued", "compiling", "running", "complete", "failed", "skipped"]
Level = Literal["info", "warning", "error"]
Verb = Literal["pause", "resume", "prune", "unprune", "pin", "unpin"]
SubjectKind = Literal["session", "target", "trial", "rule"]

_DISTURBED_BY = "disturbed by "


def canonical(values: Mapping[str, Value]) -> str:
    """The same text for the same values, whatever their order."""
    return json.dumps(values, sort_keys=True)


def describe(params: Mapping[str, Value]) -> str:
    return " ".join(f"{name}={value}" for name, value in params.items())


@dataclass(frozen=True)
class Device:
    index: int
    """torch's number for it, under this process's *_VISIBLE_DEVICES; with Ray, the session's."""
    uuid: str | None = None
    pci_address: str | None = None
    node: str | None = None
    """None for the engine's own machine, without Ray."""
    index_on_node: int | None = None

    @property
    def as_its_node_has_it(self) -> "Device":
        index = self.index if self.index_on_node is None else self.index_on_node
        return Device(index, self.uuid, self.pci_address)


UNNAMED_GPUS = ("", "AMD Radeon Graphics")
"""What AMD's driver calls a card that its list of names lacks."""


@dataclass(frozen=True, kw_only=True)
class Environment:
    """The hardware and software that a session's timings hold for."""

    kind: Literal["cpu", "cuda", "rocm"]
    name: str
    arch: str
    compute_units: int
    """CUs, SMs, or the CPU cores that we may use."""
    memory_bytes: int
    cache_bytes: int
    lds_bytes: int | None = None
    xcds: int = 1
    features: tuple[str, ...] = ()
    toolchain: dict[str, str] = field(default_factory=dict)
    providers: dict[str, int] = field(default_factory=dict)
    """The revision of each provider's kernels."""
    devices: tuple[Device, ...] = (Device(0),)
    other_devices: tuple[Device, ...] = ()
    """Visible to torch, but not tuned on."""
    partition: str | None = None
    """AMD's compute and memory modes, such as SPX/NPS1."""
    stack: str = BUILT_IN_STACK
    stack_setup: dict[str, str] = field(default_factory=dict)
    """The versions of its libraries, and the variables that choose its kernels."""

    def version_of(self, tool: str) -> tuple[int, ...]:
        """Its major and minor number; empty if it is not in the toolchain."""
        return tuple(map(int, re.findall(r"\d+", self.toolchain.get(tool, ""))[:2]))

    def differences(self, now: "Environment") -> list[str]:
        """What has changed that can move a timing. Another card of the same model has not."""
        pairs: list[tuple[str, object, object]] = [
            # A session that was recorded without its GPU's name can go on once that is known.
            ("device", now.name if self.name in UNNAMED_GPUS else self.name, now.name),
            ("architecture", self.arch, now.arch),
            ("compute units", self.compute_units, now.compute_units),
            ("partition", self.partition or now.partition, now.partition or self.partition),
            ("stack", self.stack, now.stack),
        ]
        for old, new in ((self.toolchain, now.toolchain), (self.stack_setup, now.stack_setup)):
            pairs += [(name, old.get(name), new.get(name)) for name in sorted(old | new)]
        pairs += [
            (f"{name} kernel revision", revision, now.providers[name])
            for name, revision in self.providers.items()
            if name in now.providers
        ]
        return [f"{what} was {old}, is {new}" for what, old, new in pairs if old != new]


@dataclass(frozen=True)
class Cost:
    """The least that one call must compute, and move through memory."""

    flops: float
    bytes: float
    precision: str

    @property
    def is_matrix_work(self) -> bool:
        """No GPU is short of arithmetic at a few operations per byte."""
        return self.flops > 4 * self.bytes


@dataclass(frozen=True)
class RoofLimit:
    """One side of a roof, per second, and the layer that gave it."""

    value: float
    layer: Literal["probe", "library", "derated table", "table"]


@dataclass(frozen=True)
class Roof:
    part: str
    flops: dict[str, RoofLimit] = field(default_factory=dict)
    """By precision."""
    bandwidth: RoofLimit | None = None
    vendor_flops: dict[str, float] = field(default_factory=dict)
    vendor_bandwidth: float | None = None


@dataclass(kw_only=True)
class ProfileRow:
    """The kernels of one op at one shape, or one kernel whose op is not understood."""

    name: str
    op: str | None = None
    kind: str = "other"
    shape: str | None = None
    calls: int
    time_us: float
    kernels: list[str] = field(default_factory=list)
    cost: Cost | None = None
    family: str | None = None
    spec: Params | None = None
    """With `family`, the target that tunes it."""
    reason: str | None = None
    """Why nothing can."""


@dataclass(kw_only=True)
class Record:
    """A row of the store. Each field is a column, so a stored field must keep its name."""

    TABLE: ClassVar[str]
    """The name of the table that holds this kind of record."""

    id: int = 0
    """0 until it is stored."""


@dataclass(kw_only=True)
class Run(Record):
    """The session as a whole."""

    TABLE = "run"

    inputs: list[str]
    settings: Settings
    created_by: str
    created_at: float = field(default_factory=time.time)
    environment: Environment | None = None
    roof: Roof | None = None
    paused: bool = False
    ending: Literal["finished", "stopped", "held", "failed"] | None = None
    """Why the last engine left. None while it runs, and after it was killed."""
    failure: str | None = None
    refusal: str | None = None
    """Why the last engine would not start: the device or toolchain that it found."""
    elapsed_s: float = 0.0


@dataclass(kw_only=True)
class Controlled(Record):
    """A record that the operator can pause, prune and pin."""

    paused: bool = False
    pruned: bool = False
    pinned: bool = False


@dataclass(kw_only=True)
class Target(Controlled):
    TABLE = "target"

    family: str
    spec: Params
    name: str
    source: str = ""
    objective: str = "time_us"
    maximize: bool = False
    device_count: int = 1
    state: TargetState = "queued"
    failure: str | None = None
    spent_s: float = 0.0
    search_ended_by: Literal["time", "roof", "front", "stack"] | None = None
    cost: Cost | None = None
    profiled_us: float | None = None
    """Its time in the profile that it came from, over all calls."""
    recoverable_us: float | None = None
    """What the queue is ordered by; None until something is known of it."""
    server: ServerRun | None = None
    importance: Metrics = field(default_factory=dict)
    """Each parameter's share of the variation in time, as the search's model has it."""

    @property
    def key(self) -> tuple[str, str]:
        return self.family, canonical(self.spec)


@dataclass(kw_only=True)
class Discovery(Record):
    """How the stack runs a target today, and what it could load instead."""

    TABLE = "discovery"

    target_id: int = 0
    consumer: str | None = None
    """What would load a winner, and so which providers apply. None if nothing can."""
    spec: Params = field(default_factory=dict)
    """What its workload needs beyond the target's own spec."""
    listed: dict[str, list[Params]] = field(default_factory=dict)
    """By provider, the candidates that only the library could name, likeliest first."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What an export needs, so that it can be written without a GPU."""
    is_tuned: bool = False
    """The stack's table has this very shape, so nothing was listed."""
    note: str | None = None


@dataclass(kw_only=True)
class Trial(Controlled):
    TABLE = "trial"

    target_id: int
    provider: str
    params: Params
    is_baseline: bool = False
    state: TrialState = "queued"
    failure_kind: FailureKind | None = None
    failure: str | None = None
    error: float | None = None
    """The largest error against the reference; see measure/accuracy.py."""
    results: dict[Stage, Metrics] = field(default_factory=dict)
    """The latest metrics of each stage, so that ranking need not read the samples."""
    origin: Origin = "measured"
    bundle: int | None = None
    executions: int = 0
    """Runs charged to the lifetime budget."""
    disturbed: list[Stage] = field(default_factory=list)
    """Stages whose latest measurement met foreign load or throttling."""
    times_disturbed: dict[Stage, int] = field(default_factory=dict)
    reason: str | None = None
    """Why it was proposed."""
    by_operator: bool = False
    retries: int = 0
    """How often it was queued again after a failure, by the operator or after a breakdown."""
    answers: str | None = None
    """For a server, how its answers compare with the baseline's; None until they are compared."""
    trimmed_from: int | None = None
    """The leader that this trial repeats with some settings left out."""
    trimmed_to: int | None = None
    """For a leader, the trial that has only those of its settings that matter. It may be itself."""

    @property
    def stage(self) -> Stage | None:
        """The stage that it is ranked by. Confirmation only judges; it does not rank."""
        if "precise" in self.results:
            return "precise"
        return "coarse" if "coarse" in self.results else None

    @property
    def metrics(self) -> Metrics:
        return self.results[self.stage] if self.stage else {}

    @property
    def is_disturbed(self) -> bool:
        """Whether the timing that it is ranked by is flagged."""
        return self.stage in self.disturbed

    @property
    def is_pending(self) -> bool:
        return self.state in ("queued", "compiling", "running")

    def mark_disturbed(self, stage: Stage) -> None:
        """Flags the latest measurement of the stage, so that it is taken again."""
        self.disturbed = sorted({*self.disturbed, stage})
        self.times_disturbed[stage] = self.times_disturbed.get(stage, 0) + 1


@dataclass(kw_only=True)
class Measurement(Record):
    TABLE = "measurement"

    trial_id: int
    stage: Stage
    load: float | None = None
    """A server's concurrency or request rate; kernels have none."""
    repeat: int = 0
    metrics: Metrics
    samples: list[float]
    """Raw values of the target's objective, in the order taken."""
    conditions: Params
    devices: list[str]
    disturbance: str | None = None
    origin: Origin = "measured"
    taken_at: float = field(default_factory=time.time)
    requests: dict[str, list[float]] = field(default_factory=dict)
    """For a server, a column of values for each quantity, with a row for each request."""


@dataclass(frozen=True)
class LoadResult:
    load: float
    metrics: Metrics
    disturbance: str | None = None


@dataclass(frozen=True)
class Answer:
    """A greedy reply to one of the fixed prompts."""

    prompt: int
    tokens: list[str]
    """Or pieces of text, from a server that gives no log-probabilities."""
    likeliest: list[dict[str, float]] = field(default_factory=list)
    """At each position, the log-probabilities of the leading tokens."""


@dataclass(kw_only=True)
class Launch(Record):
    """One life of a server. Launches, not requests, are the unit of its noise."""

    TABLE = "launch"

    trial_id: int
    stage: Stage
    repeat: int = 0
    rival_id: int | None = None
    """The trial whose confirmation it belongs to, on either side."""
    state: Literal["running", "complete", "failed", "cancelled"] = "running"
    activity: str = "starting"
    command: list[str] = field(default_factory=list)
    gpus: int = 1
    version: str | None = None
    start_s: float | None = None
    """Until its first token."""
    wall_s: float = 0.0
    results: list[LoadResult] = field(default_factory=list)
    answers: dict[int, list[Answer]] = field(default_factory=dict)
    """By the number of streams that asked."""
    cut: str | None = None
    """Why its sweep ended before the highest load."""
    cause: str | None = None
    """The kind of its failure; see serving/diagnosis.py."""
    failure: str | None = None
    memory_returned: bool | None = None
    log_tail: str = ""
    started_at: float = field(default_factory=time.time)


@dataclass(kw_only=True)
class Verdict(Record):
    """One trial against its target's baseline, on samples taken for this purpose alone."""

    TABLE = "verdict"

    trial_id: int
    outcome: Outcome
    speedup: float
    speedup_low: float
    speedup_high: float
    value: float
    baseline_value: float
    pairs: int
    repeat: int
    alpha: float
    metric: str | None = None
    """For a server, what the two values are, and the loads that they were taken at."""
    load: float | None = None
    baseline_load: float | None = None
    note: str | None = None
    metrics: Metrics = field(default_factory=dict)
    """For a server, all figures of each side at its load, from the launches that were compared."""
    baseline_metrics: Metrics = field(default_factory=dict)

    @property
    def disturbance(self) -> str | None:
        """What spoilt its samples, if anything did. Its figures then mean nothing."""
        note = self.note or ""
        return note.removeprefix(_DISTURBED_BY) if note.startswith(_DISTURBED_BY) else None

    def mark_disturbed(self, cause: str) -> None:
        self.outcome, self.note = "inconclusive", _DISTURBED_BY + cause


@dataclass(frozen=True)
class Condition:
    name: str
    operator: Literal["=", "!=", "<", "<=", ">", ">="]
    value: str


@dataclass(kw_only=True)
class Rule(Record):
    """Closes the region where all of its conditions hold, for as long as it is `pruned`."""

    TABLE = "rule"

    conditions: list[Condition]
    target_id: int | None = None
    pruned: bool = False


@dataclass(kw_only=True)
class Action(Record):
    TABLE = "action"

    verb: Verb
    subject_kind: SubjectKind
    subject_id: int
    before: dict[Literal["paused", "pruned", "pinned"], bool]
    undone: bool = False
    taken_at: float = field(default_factory=time.time)


@dataclass(kw_only=True)
class Event(Record):
    TABLE = "event"

    text: str
    level: Level = "info"
    taken_at: float = field(default_factory=time.time)


@dataclass(kw_only=True)
class Profile(Record):
    """Where a recorded run spent its GPU time. Times add up over its steps and ranks."""

    TABLE = "profile"

    source: str
    roof: Roof
    """Of the machine that it was recorded on."""
    total_us: float
    steps: int
    min_share: float
    rows: list[ProfileRow]
    """Those whose share reaches `min_share`."""
    notes: list[str]


@dataclass(kw_only=True)
class Reading(Record):
    """One device's sensors. A sensor that is missing has no key."""

    TABLE = "reading"

    device: int
    """torch's number for it; from 100 up, a GPU of the node that torch does not see."""
    name: str
    source: str
    metrics: Metrics
    other_processes: list[str] = field(default_factory=list)
    disturbance: str | None = None
    taken_at: float = field(default_factory=time.time)
