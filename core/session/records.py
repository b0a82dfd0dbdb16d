"""Defines the records that a session stores, and the values that are nested in them."""

import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from rocmtune.core.session.accuracy import AccuracyVerdict, Score
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.settings import BUILT_IN_STACK, Settings, Value

Params = dict[str, Value]
Metrics = dict[str, float]

Stage = Literal["coarse", "precise", "trim", "score", "confirm"]
"""Only a server has `trim`, which finds the settings of a leader that do not matter, and `score`,
which runs the accuracy gate and times nothing."""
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
    """Returns the same text for the same values, whatever their order."""
    return json.dumps(values, sort_keys=True)


def describe(params: Mapping[str, Value]) -> str:
    return " ".join(f"{name}={value}" for name, value in params.items())


@dataclass(frozen=True)
class Device:
    """One GPU, with the identifiers by which other libraries can find it."""

    index: int
    """This is torch's number under this process's *_VISIBLE_DEVICES, or with Ray the session's."""
    uuid: str | None = None
    pci_address: str | None = None
    node: str | None = None
    """Names the Ray node. It is None for the engine's own machine, without Ray."""
    index_on_node: int | None = None

    @property
    def as_its_node_has_it(self) -> "Device":
        index = self.index if self.index_on_node is None else self.index_on_node
        return Device(index, self.uuid, self.pci_address)


UNNAMED_GPUS = ("", "AMD Radeon Graphics")
"""AMD's driver gives these names to a card that its list of names lacks."""


@dataclass(frozen=True, kw_only=True)
class Environment:
    """The hardware and software that a session's timings hold for."""

    kind: Literal["cpu", "cuda", "rocm"]
    name: str
    arch: str
    compute_units: int
    """Counts the CUs, the SMs, or the CPU cores that this process may use."""
    memory_bytes: int
    cache_bytes: int
    lds_bytes: int | None = None
    xcds: int = 1
    features: tuple[str, ...] = ()
    toolchain: dict[str, str] = field(default_factory=dict)
    providers: dict[str, int] = field(default_factory=dict)
    """Maps each provider to the revision of its kernels."""
    devices: tuple[Device, ...] = (Device(0),)
    other_devices: tuple[Device, ...] = ()
    """These devices are visible to torch, but are not tuned on."""
    partition: str | None = None
    """Names AMD's compute and memory modes, such as SPX/NPS1."""
    stack: str = BUILT_IN_STACK
    stack_setup: dict[str, str] = field(default_factory=dict)
    """Holds the versions of the stack's libraries, and the variables that choose its kernels."""

    def version_of(self, tool: str) -> tuple[int, ...]:
        """Returns a tool's major and minor version, or () if it is not in the toolchain."""
        return tuple(map(int, re.findall(r"\d+", self.toolchain.get(tool, ""))[:2]))

    def differences(self, now: "Environment") -> list[str]:
        """Describes each change that can move a timing. Another card of the same model is none."""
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
    link_bytes: float = 0.0
    """A collective sends this many bytes from each GPU to the others."""

    @property
    def is_matrix_work(self) -> bool:
        """Says whether arithmetic can be the limit, as it never is at a few FLOPs per byte."""
        return self.flops > 4 * self.bytes


@dataclass(frozen=True)
class RoofLimit:
    """One side of a roof, as FLOPs or bytes per second, with the source of that figure."""

    value: float
    layer: Literal["probe", "library", "derated table", "table"]

    @property
    def source_text(self) -> str:
        return {"derated table": "estimated", "table": "vendor's peak"}.get(self.layer, "measured")


@dataclass(frozen=True)
class Roof:
    """A device's roofline: the rates that a kernel can reach, beside the vendor's peaks."""

    part: str
    flops: dict[str, RoofLimit] = field(default_factory=dict)
    """The key is the precision, such as `bf16`."""
    bandwidth: RoofLimit | None = None
    vendor_flops: dict[str, float] = field(default_factory=dict)
    vendor_bandwidth: float | None = None
    link: RoofLimit | None = None
    """This is the rate at which the GPU can send to the others of its node."""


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
    """Together with `family`, this identifies the target that tunes the row."""
    reason: str | None = None
    """Says why nothing can tune the row, if that is so."""
    next_step: str | None = None
    """Says what can make such a row faster."""
    layer: str | None = None
    assumption: str | None = None
    """Says what the cost rests on that the trace does not show."""


@dataclass(kw_only=True)
class Record:
    """A row of the store. Each field is a column, so a stored field must keep its name."""

    TABLE: ClassVar[str]
    """The name of the table that holds this kind of record."""

    id: int = 0
    """The id is 0 until the record is stored."""


@dataclass(kw_only=True)
class Run(Record):
    """The settings, environment and state of the session as a whole. A store holds one."""

    TABLE = "run"

    inputs: list[str]
    settings: Settings
    created_by: str
    created_at: float = field(default_factory=time.time)
    environment: Environment | None = None
    roof: Roof | None = None
    paused: bool = False
    ending: Literal["finished", "stopped", "held", "failed"] | None = None
    """Says why the last engine left. It is None while one runs, and after one was killed."""
    failure: str | None = None
    refusal: str | None = None
    """Says what device or toolchain the last engine found, if it would not start for that reason.
    """
    elapsed_s: float = 0.0


@dataclass(kw_only=True)
class Controlled(Record):
    """A record that the operator can pause, prune and pin."""

    paused: bool = False
    pruned: bool = False
    pinned: bool = False


@dataclass(kw_only=True)
class Target(Controlled):
    """One thing to tune: a kernel at one shape, or a server under one load."""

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
    """This is the time of all its calls in the profile that it came from."""
    recoverable_us: float | None = None
    """The queue is ordered by this time that tuning might save. It is None while that is unknown.
    """
    server: ServerRun | None = None
    importance: Metrics = field(default_factory=dict)
    """Maps each parameter to its share of the variation in time, as the search's model has it."""

    @property
    def key(self) -> tuple[str, str]:
        return self.family, canonical(self.spec)


@dataclass(kw_only=True)
class Discovery(Record):
    """A record of how the stack runs a target today, and of what it could load instead."""

    TABLE = "discovery"

    target_id: int = 0
    consumer: str | None = None
    """Names the backend that would load a winner, which decides the providers, or is None."""
    spec: Params = field(default_factory=dict)
    """Holds what the workload needs beyond the target's own spec."""
    listed: dict[str, list[Params]] = field(default_factory=dict)
    """Maps each provider to the candidates that only its library could name, likeliest first."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Holds what an export needs, so that it can be written without a GPU."""
    is_tuned: bool = False
    """If True, the stack's table already has this very shape, so nothing was listed."""
    note: str | None = None


@dataclass(kw_only=True)
class Trial(Controlled):
    """One candidate of a target: a provider with its parameters, and what became of it."""

    TABLE = "trial"

    target_id: int
    provider: str
    params: Params
    is_baseline: bool = False
    state: TrialState = "queued"
    failure_kind: FailureKind | None = None
    failure: str | None = None
    error: float | None = None
    """This is the largest error against the reference; see measure/accuracy.py."""
    results: dict[Stage, Metrics] = field(default_factory=dict)
    """Holds the latest metrics of each stage, so that ranking need not read the samples."""
    origin: Origin = "measured"
    bundle: int | None = None
    executions: int = 0
    """Counts the runs that are charged to the trial's lifetime budget."""
    disturbed: list[Stage] = field(default_factory=list)
    """Lists the stages whose latest measurement met foreign load or throttling."""
    times_disturbed: dict[Stage, int] = field(default_factory=dict)
    reason: str | None = None
    """Says why the trial was proposed."""
    by_operator: bool = False
    retries: int = 0
    """Counts the times that it was queued again after a failure, by the operator or the engine."""
    answers: str | None = None
    """Says how a server's answers compare with the baseline's, once they have been compared."""
    is_gated: bool = False
    """The accuracy gate judges this server's answers, as it has a lossy setting."""
    accuracy: AccuracyVerdict | None = None
    trimmed_from: int | None = None
    """Identifies the leader that this trial repeats with some settings left out."""
    trimmed_to: int | None = None
    """Identifies the trial with only those of this leader's settings that matter, perhaps itself.
    """

    @property
    def stage(self) -> Stage | None:
        """Returns the stage by which the trial is ranked. A confirmation only judges."""
        if "precise" in self.results:
            return "precise"
        return "coarse" if "coarse" in self.results else None

    @property
    def metrics(self) -> Metrics:
        return self.results[self.stage] if self.stage else {}

    @property
    def is_disturbed(self) -> bool:
        """Says whether the timing by which the trial is ranked was disturbed."""
        return self.stage in self.disturbed

    @property
    def awaits_the_gate(self) -> bool:
        """Says whether the server has yet to pass the accuracy gate, and so cannot win."""
        return self.is_gated and not (self.accuracy and self.accuracy.has_passed)

    @property
    def is_pending(self) -> bool:
        return self.state in ("queued", "compiling", "running")

    def mark_disturbed(self, stage: Stage) -> None:
        """Flags the latest measurement of the stage, so that it is taken again."""
        self.disturbed = sorted({*self.disturbed, stage})
        self.times_disturbed[stage] = self.times_disturbed.get(stage, 0) + 1


@dataclass(kw_only=True)
class Measurement(Record):
    """The samples of one timing of a trial, and the conditions under which they were taken."""

    TABLE = "measurement"

    trial_id: int
    stage: Stage
    load: float | None = None
    """This is a server's concurrency or request rate. A kernel has none."""
    repeat: int = 0
    metrics: Metrics
    samples: list[float]
    """Holds the raw values of the target's objective, in the order in which they were taken."""
    conditions: Params
    devices: list[str]
    disturbance: str | None = None
    origin: Origin = "measured"
    taken_at: float = field(default_factory=time.time)
    requests: dict[str, list[float]] = field(default_factory=dict)
    """Maps each quantity of a server's requests to its values, with one for each request."""


@dataclass(frozen=True)
class LoadResult:
    """The metrics of one launch of a server at one load."""

    load: float
    metrics: Metrics
    disturbance: str | None = None


@dataclass(frozen=True)
class Answer:
    """A greedy reply to one of the fixed prompts."""

    prompt: int
    tokens: list[str]
    """A server that gives no log-probabilities has pieces of text here instead."""
    likeliest: list[dict[str, float]] = field(default_factory=list)
    """Holds the log-probabilities of the leading tokens at each position."""


@dataclass(kw_only=True)
class Launch(Record):
    """One run of a server, from start to end. A server's noise is counted in launches."""

    TABLE = "launch"

    trial_id: int
    stage: Stage
    repeat: int = 0
    rival_id: int | None = None
    """Identifies the trial whose confirmation the launch is part of, on either side."""
    state: Literal["running", "complete", "failed", "cancelled"] = "running"
    host_id: int | None = None
    """Identifies the launch whose running server was changed to measure this trial, if one was.
    Such a record has no start of its own, and its command and log are the host's."""
    has_plug_in: bool = False
    """The server was given the plug-in that changes it as it runs, so it can prove nothing."""
    live_settings: list[str] = field(default_factory=list)
    """The server was found able to change these as it ran."""
    activity: str = "starting"
    command: list[str] = field(default_factory=list)
    gpus: int = 1
    version: str | None = None
    start_s: float | None = None
    """This is the time from the launch to its first token."""
    wall_s: float = 0.0
    results: list[LoadResult] = field(default_factory=list)
    answers: dict[int, list[Answer]] = field(default_factory=dict)
    """The key is the number of streams that asked."""
    score: Score | None = None
    cut: str | None = None
    """Says why the sweep ended before the highest load, if it did."""
    cause: str | None = None
    """Names the kind of failure, as the diagnosis of the server's log has it."""
    failure: str | None = None
    memory_returned: bool | None = None
    log_tail: str = ""
    started_at: float = field(default_factory=time.time)


@dataclass(kw_only=True)
class Verdict(Record):
    """A comparison of one trial with its baseline, on samples taken for this purpose alone."""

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
    """For a server, this names the metric of the two values, which were taken at the loads below.
    """
    load: float | None = None
    baseline_load: float | None = None
    note: str | None = None
    metrics: Metrics = field(default_factory=dict)
    """For a server, this holds all figures at that load, from the launches that were compared."""
    baseline_metrics: Metrics = field(default_factory=dict)
    accuracy: AccuracyVerdict | None = None
    """For a lossy server, this compares its score on the accuracy gate with the baseline's."""

    @property
    def disturbance(self) -> str | None:
        """Returns what spoilt the samples, if anything did. The figures then mean nothing."""
        note = self.note or ""
        return note.removeprefix(_DISTURBED_BY) if note.startswith(_DISTURBED_BY) else None

    def mark_disturbed(self, cause: str) -> None:
        self.outcome, self.note = "inconclusive", _DISTURBED_BY + cause


@dataclass(frozen=True)
class Condition:
    """One comparison in a prune rule, such as `block_m>=128`."""

    name: str
    operator: Literal["=", "!=", "<", "<=", ">", ">="]
    value: str


@dataclass(kw_only=True)
class Rule(Record):
    """A prune rule. While it is `pruned`, no candidate that meets all its conditions is tried."""

    TABLE = "rule"

    conditions: list[Condition]
    target_id: int | None = None
    pruned: bool = False


@dataclass(kw_only=True)
class Action(Record):
    """One pause, prune or pin by the operator, or its reversal, with the state to undo it to."""

    TABLE = "action"

    verb: Verb
    subject_kind: SubjectKind
    subject_id: int
    before: dict[Literal["paused", "pruned", "pinned"], bool]
    undone: bool = False
    taken_at: float = field(default_factory=time.time)


@dataclass(kw_only=True)
class Event(Record):
    """One line of the session's log."""

    TABLE = "event"

    text: str
    level: Level = "info"
    taken_at: float = field(default_factory=time.time)


@dataclass(kw_only=True)
class Profile(Record):
    """A record of where a traced run spent its GPU time, added up over its steps and ranks."""

    TABLE = "profile"

    source: str
    roof: Roof
    """This is the roof of the machine on which the trace was recorded."""
    total_us: float
    steps: int
    min_share: float
    rows: list[ProfileRow]
    """Holds only the rows whose share reaches `min_share`."""
    notes: list[str]


@dataclass(kw_only=True)
class Reading(Record):
    """One reading of a device's sensors. A sensor that is missing has no key in `metrics`."""

    TABLE = "reading"

    device: int
    """This is torch's number for the device. From 100 up, it is a GPU that torch does not see."""
    name: str
    source: str
    metrics: Metrics
    other_processes: list[str] = field(default_factory=list)
    disturbance: str | None = None
    taken_at: float = field(default_factory=time.time)
