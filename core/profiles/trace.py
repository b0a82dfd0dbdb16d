"""Defines what every trace reader gives: GPU time by kernel and op, and the traced machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rocmtune.core.kernels.gemm.shape import GemmShape
from rocmtune.core.session.records import Cost
from rocmtune.core.session.settings import Value


@dataclass(frozen=True)
class OpDescription:
    """An op's kind and, as far as they are known, its shape, its cost and what could tune it."""

    kind: str
    shape: str | None = None
    cost: Cost | None = None
    gemm: GemmShape | None = None
    family: str | None = None
    spec: tuple[tuple[str, Value], ...] = ()
    """With `family`, this is the target of an op other than a GEMM."""
    layer: str | None = None
    assumption: str | None = None
    """Says what the cost rests on that the trace does not show."""
    least: tuple[Cost, str] | None = None
    """This cost, with its own assumption, stands in if the op's time disproves the first."""
    group: tuple[object, ...] | None = None
    """Ops of one layer whose batches are of about the same size share this, and so a row."""
    reason: str | None = None
    """Says why the op has no cost or no target, where its kind alone does not."""


@dataclass(frozen=True)
class TracedOp:
    """A framework op with its inputs. A reader makes one object for all calls that are alike."""

    name: str
    dims: Sequence[Any] = field(default=(), compare=False)
    types: Sequence[str] = field(default=(), compare=False)
    strides: Sequence[Any] = field(default=(), compare=False)
    values: Sequence[str] = field(default=(), compare=False)
    signature: str = ""
    description: OpDescription | None = field(default=None, hash=False)
    """This is what the model's config says of the op. It takes the place of the op's own inputs."""


class Launch(NamedTuple):
    """One run of a kernel within a step."""

    kernel: str
    op: TracedOp | None
    call: object
    """The launches of one call of an op share this."""
    is_replayed: bool


class CallSite(NamedTuple):
    """A kernel with the op that launched it, and whether it ran inside the profiled step."""

    kernel: str
    op: TracedOp | None = None
    in_step: bool = True


@dataclass
class Total:
    """A count of calls and their total time."""

    count: int = 0
    time_us: float = 0.0

    def add(self, count: int, time_us: float) -> None:
        self.count += count
        self.time_us += time_us


@dataclass(frozen=True)
class Machine:
    """The device on which a trace was recorded, as far as the trace says."""

    name: str
    compute_units: int | None = None
    memory_bytes: int | None = None
    host: str | None = field(default=None, compare=False)


def are_alike(one: Machine | None, other: Machine | None) -> bool:
    """Returns whether two traces are of one kind of device, which either may leave unnamed."""
    if one and other and not (one.name and other.name):
        return replace(one, name="") == replace(other, name="")
    return one == other


@dataclass(frozen=True)
class Timeline:
    """How long a trace lasts, and for how much of that time the GPU is busy."""

    busy_us: float
    span_us: float
    longest_gap_us: float

    @classmethod
    def of(cls, starts_us: ArrayLike, durations_us: ArrayLike) -> "Timeline | None":
        """Returns the intervals' timeline. Streams overlap, so the busy time is their union."""
        order = np.argsort(starts_us)
        if not len(order):
            return None
        starts = np.asarray(starts_us)[order]
        starts = starts - starts[0]
        ends = np.maximum.accumulate(starts + np.asarray(durations_us)[order])
        gaps = np.maximum(starts[1:] - ends[:-1], 0)
        return cls(float(ends[-1] - gaps.sum()), float(ends[-1]), float(gaps.max(initial=0)))


@dataclass
class Trace:
    """The kernels' times in one or more trace files, added up by call site."""

    format: str
    machine: Machine | None = None
    kernels: dict[CallSite, Total] = field(default_factory=dict)
    op_calls: dict[TracedOp, int] = field(default_factory=dict)
    replayed_ops: set[TracedOp] = field(default_factory=set)
    """Holds the ops that ran from a graph."""
    fits_its_model: bool = False
    """A model was given, and nothing in the trace contradicts it."""
    framework: str | None = None
    """This is the server whose labels the steps have."""
    timeline: Timeline | None = None
    steps: int = 1
    """Counts the steps of all ranks together."""
    ranks: int = 1
    notes: list[str] = field(default_factory=list)

    def add(self, call_site: CallSite, count: int, time_us: float) -> None:
        self.kernels.setdefault(call_site, Total()).add(count, time_us)

    @property
    def share_without_ops(self) -> float:
        """Returns the share of the steps' time that no op, capture or model explains."""
        times_us = [
            (site.op, total.time_us) for site, total in self.kernels.items() if site.in_step
        ]
        total_us = sum(us for _, us in times_us)
        return sum(us for op, us in times_us if op is None) / total_us if total_us else 0.0

    def replayed(self) -> "Trace":
        """Returns the part of the trace that ran from graphs."""
        kernels = {
            call_site: each
            for call_site, each in self.kernels.items()
            if call_site.op in self.replayed_ops
        }
        return replace(self, kernels=kernels, timeline=None)

    def totals_by_name(self, in_step: bool | None = None) -> dict[str, Total]:
        """Returns each kernel's total, longest first. `in_step` selects by the profiled step."""
        totals: dict[str, Total] = {}
        for call_site, total in self.kernels.items():
            if in_step in (None, call_site.in_step):
                totals.setdefault(call_site.kernel, Total()).add(total.count, total.time_us)
        return dict(sorted(totals.items(), key=lambda item: -item[1].time_us))

    def absorb_rank(self, other: "Trace") -> None:
        if not (self.machine and self.machine.name):
            self.machine = other.machine or self.machine
        for call_site, total in other.kernels.items():
            self.add(call_site, total.count, total.time_us)
        for op, calls in other.op_calls.items():
            self.op_calls[op] = self.op_calls.get(op, 0) + calls
        self.replayed_ops |= other.replayed_ops
        if self.timeline and (theirs := other.timeline):
            self.timeline = Timeline(
                self.timeline.busy_us + theirs.busy_us,
                self.timeline.span_us + theirs.span_us,
                self.timeline.longest_gap_us + theirs.longest_gap_us,
            )
        self.steps += other.steps
        self.ranks += other.ranks
        self.notes += [note for note in other.notes if note not in self.notes]
