"""Turns trace files into a profile, with their machine's roof, ranked rows and targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.hardware import parts, probe_cache, roofline
from rocmtune.core.hardware.probe_cache import Probe
from rocmtune.core.io.display import counted, time_text
from rocmtune.core.kernels import registry
from rocmtune.core.profiles import headroom, served_model
from rocmtune.core.profiles.headroom import RankedRow
from rocmtune.core.profiles.served_model import ServedModel
from rocmtune.core.session.records import Profile, Roof, Target
from rocmtune.core.session.settings import BUILT_IN_STACK
from rocmtune.core.session.store import storable

if TYPE_CHECKING:
    from rocmtune.core.profiles.trace import Machine, Trace

_MOSTLY = 0.5


@dataclass(frozen=True)
class TraceOptions:
    """The options that say how traces are read and ranked."""

    min_share: float = headroom.DEFAULT_MIN_SHARE
    captures: tuple[Path, ...] = ()
    gpu: str | None = None
    """Names the part that the trace ran on, for a trace that does not say."""
    probe: Path | None = None
    clock_mhz: float | None = None
    model: ServedModel | None = None
    stack: str = BUILT_IN_STACK
    """The winners are for this stack. A serving one loads only its own kernels."""
    listed: tuple[Target, ...] = ()
    """These targets come with the trace, and a row that is one of them gives it its weight."""


@dataclass(frozen=True)
class Category:
    """A category adds up the rows of one kind. Its figures are shares of the whole trace's time."""

    kind: str
    share: float
    with_roofline: float
    tunable: float
    recoverable: float | None
    """Its targets would give this back at their roofs. It is None if none of them has a roof."""


@dataclass(frozen=True)
class Analysis:
    """A trace with its profile, and its ranked rows above and below the least share."""

    trace: Trace
    profile: Profile
    ranked: list[RankedRow]
    below_floor: list[RankedRow]
    is_mostly_idle: bool

    @property
    def tunable_share(self) -> float:
        return sum(entry.share for entry in self.ranked if entry.row.spec)

    @property
    def recoverable_share(self) -> float | None:
        """Returns the most that tuning could give back, or None if no target has a roof."""
        return _share_above_the_roofs([entry for entry in self.ranked if entry.row.spec])

    @property
    def roofline_share(self) -> float:
        return sum(category.with_roofline for category in self.categories())

    def categories(self) -> list[Category]:
        """Returns the time by kind of kernel, longest first, with the rows under the floor."""
        found, rows = [], [*self.ranked, *self.below_floor]
        for kind in dict.fromkeys(entry.row.kind for entry in rows):
            own = [entry for entry in rows if entry.row.kind == kind]
            targets = [entry for entry in self.ranked if entry.row.kind == kind and entry.row.spec]
            found.append(
                Category(
                    kind,
                    sum(entry.share for entry in own),
                    sum(entry.share for entry in own if entry.attainment is not None),
                    sum(entry.share for entry in targets),
                    _share_above_the_roofs(targets),
                )
            )
        return sorted(found, key=lambda category: -category.share)

    def targets(self) -> list[Target]:
        """Returns the targets that can tune the ranked rows, in the order of their rank."""
        targets: dict[object, Target] = {}
        for entry in self.ranked:
            if entry.row.family and entry.row.spec:
                source = f"{self.profile.source} {entry.row.layer or entry.row.op}"
                target = registry.family(entry.row.family).target(entry.row.spec, source)
                target = targets.setdefault(target.key, target)
                target.profiled_us = (target.profiled_us or 0) + entry.row.time_us
                gain_us = headroom.recoverable(entry.row.time_us, entry.found)
                target.recoverable_us = (target.recoverable_us or 0) + gain_us
        return list(targets.values())


def analyse(paths: Sequence[Path], options: TraceOptions) -> Analysis:
    # Imported here so that commands which read no trace start without numpy.
    from rocmtune.core.profiles.next_steps import Tuners
    from rocmtune.core.profiles.readers import read_traces
    from rocmtune.core.profiles.rows import rows_of

    model = served_model.beside(paths[0], options.model)
    trace = read_traces(paths, options.captures, model)
    roof = _roof_for(trace.machine, options)
    has_model = model is not None
    tuners = Tuners(options.stack, trace.framework, trace.fits_its_model, options.listed)
    rows = rows_of(trace, roof, tuners)
    total_us = sum(row.time_us for row in rows)
    ranked, below_floor = headroom.rank(rows, total_us, roof, options.min_share)
    idle_notes, is_mostly_idle = _idleness(trace)
    profile = Profile(
        source=storable(", ".join(path.resolve().name for path in paths)),
        roof=roof,
        total_us=total_us,
        steps=trace.steps,
        min_share=options.min_share,
        rows=[entry.row for entry in ranked],
        notes=[*idle_notes, *_outside_step(trace), *map(storable, trace.notes)],
    )
    if trace.framework not in (None, options.stack):
        profile.notes.append(
            f"the trace is from {trace.framework}; to get winners that it can load, tune where it "
            f"is installed, with --stack {trace.framework}"
        )
    if roof.bandwidth is None:
        profile.notes.append(f"no roof is known for {roof.part}, so rows rank by their share alone")
    if has_model and trace.format != "kineto":
        profile.notes.append(
            "the model is not used, as only PyTorch's traces have a server's steps"
        )
    if not any(row.cost for row in rows):
        profile.notes.append(
            "the trace gives no shapes, so nothing in it has a roof or can be tuned; "
            "record with `rocmtune profile`, or PyTorch's profiler with record_shapes=True"
        )
    if options.clock_mhz and all(limit.layer != "derated table" for limit in roof.flops.values()):
        profile.notes.append(
            f"--clock {options.clock_mhz:g} is not used: it must be in MHz and under the boost "
            "clock, and a probe comes first"
        )
    analysis = Analysis(trace, profile, ranked, below_floor, is_mostly_idle)
    share, targets = analysis.tunable_share, counted(len(analysis.targets()), "target")
    profile.notes.insert(0, f"{share:.1%} of the profiled time can be tuned, in {targets}")
    return analysis


def _share_above_the_roofs(targets: Sequence[RankedRow]) -> float | None:
    """Adds up what targets could give back. One without a roof counts in full, beside others."""
    if targets and all(entry.attainment is None for entry in targets):
        return None
    return sum(entry.priority for entry in targets)


def _roof_for(machine: Machine | None, options: TraceOptions) -> Roof:
    """Returns the trace's roof. A probe counts only if it is known to be of the same machine."""
    part = parts.PARTS[options.gpu] if options.gpu else None
    units = machine.compute_units if machine else None
    label = part.name if part else "an unnamed device"
    named = parts.identify(machine.name, units, machine.memory_bytes) if machine else None
    if part and named and part != named:
        raise InputError(f"--gpu {options.gpu}: the trace says that it is from {named.name}")
    if machine and not part:
        part = named
        label = probe_cache.part_name(machine.name, units, machine.memory_bytes)

    def fits(probe: Probe) -> bool:
        return probe.key.part == label and units in (None, probe.key.compute_units)

    if options.probe:
        probe: Probe | None = probe_cache.read(options.probe)
        if probe and not fits(probe):
            raise InputError(
                f"{options.probe} is a probe of {probe.key.part} with {probe.key.compute_units} "
                f"CUs, and the trace is from {label}{f' with {units} CUs' if units else ''}"
            )
    else:
        host = machine.host if machine else None
        probe = next((p for p in probe_cache.cached() if p.host == host and fits(p)), None)
    return roofline.build_roof(label, part, units, probe, options.clock_mhz)


def _idleness(trace: Trace) -> tuple[list[str], bool]:
    timeline = trace.timeline
    if timeline is None or not timeline.span_us:
        return [], False
    notes, span_us = [], timeline.span_us
    # Starting the profiler can stall a server once, which says nothing about its steps.
    if timeline.longest_gap_us > _MOSTLY * span_us:
        span_us -= timeline.longest_gap_us
        gap = time_text(timeline.longest_gap_us / trace.ranks)
        notes.append(f"one gap of {gap} is left out in judging how busy the GPU is")
    idle = 1 - timeline.busy_us / span_us if span_us else 0
    if idle > _MOSTLY:
        notes.append(
            f"the GPU is idle {idle:.0%} of the time, so kernel tuning cannot help much; "
            "look at the host side, graph capture or larger batches first"
        )
    return notes, idle > _MOSTLY


def _outside_step(trace: Trace) -> list[str]:
    outside = [total for call_site, total in trace.kernels.items() if not call_site.in_step]
    if not outside:
        return []
    count, time_us = sum(t.count for t in outside), sum(t.time_us for t in outside)
    return [
        f"{count} kernels ({time_text(time_us)}) ran outside the profiled step, and are not ranked"
    ]
