"""Reads PyTorch (Kineto) traces from ROCm or CUDA, and ties each kernel to its op.

A kernel that is replayed from a graph has neither op nor shapes. It gets them from a trace of the
graph's capture, or else from its place in the model.
"""

import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.hardware import host
from rocmtune.core.profiles import costs
from rocmtune.core.profiles.attribution import attribute
from rocmtune.core.profiles.captures import Captures
from rocmtune.core.profiles.kineto_events import NONE, KinetoEvents
from rocmtune.core.profiles.layer_costs import LayerCosts
from rocmtune.core.profiles.served_model import ServedModel
from rocmtune.core.profiles.steps import Batch
from rocmtune.core.profiles.trace import CallSite, Launch, Machine, Timeline, Trace, TracedOp

_SHARE_WORTH_A_NOTE = 0.02

Rows = NDArray[np.intp]


def read_kineto(
    path: Path,
    capture_places: Sequence[Path],
    model: ServedModel | None = None,
    *,
    may_be_a_cpu: bool = False,
) -> Trace:
    events = KinetoEvents(path)
    trace = Trace("kineto", events.machine, steps=events.steps)
    if may_be_a_cpu and events.saw_no_gpu and not events.is_cpu:
        events.is_cpu = True
        name = host.cpu_name() if events.host == socket.gethostname() else "another machine's CPU"
        trace.machine = Machine(name, host=events.host)
    if events.is_cpu and not len(events.kernels):
        _add_cpu_ops(trace, events)
        return trace

    kernels, launches = events.kernels, events.launches
    launch_rows = launches.find("correlation", kernels["correlation"])
    # A kernel with no launch was queued before profiling began, unless no launch was recorded.
    in_step = launch_rows != NONE
    if not in_step.any():
        in_step = ~in_step
    names = list(events.names)
    for row in np.flatnonzero(~in_step):
        name = names[int(kernels["name"][row])]
        trace.add(CallSite(name, None, False), 1, float(kernels["duration"][row]))
    # Patched releases of SGLang have vLLM's labels around their own.
    trace.framework = min((batch.framework for *_, batch in events.marks), default=None)
    has_replays = bool((launches.at("is_graph", launch_rows) == 1).any())
    captures = Captures(path, events, capture_places) if has_replays else None
    ops = {*events.ops, *(captures.ops() if captures else ())}
    layers = LayerCosts.fitted(model, ops, events.world_size, trace.notes) if model else None
    trace.fits_its_model = layers is not None
    shapeless = 0
    for batch, rows in _steps(events, np.flatnonzero(in_step), launch_rows):
        step = _launches(events, rows, launch_rows[rows], captures, batch)
        step = attribute(layers, batch, step) if layers else step
        shapeless += _add_step(trace, step, kernels["duration"][rows].tolist())
    is_joined = any(op.description and op.description.group for op in trace.op_calls)
    if layers and events.marks and not is_joined:
        trace.notes.append(
            f"no step has the {layers.structure.layers} layers of {layers.model.config.label}, "
            "so its attention and experts have no cost"
        )
    if captures and shapeless and trace.share_without_ops > _SHARE_WORTH_A_NOTE:
        other_way = "" if model else ", or the model with --model"
        trace.notes.append(
            f"{shapeless} kernels were replayed from a graph and have no shapes, as "
            f"{captures.why_unmatched}; name the right capture trace with --capture{other_way}"
        )
    trace.timeline = Timeline.of(
        np.concatenate([kernels["start"][in_step], events.copies["start"]]),
        np.concatenate([kernels["duration"][in_step], events.copies["duration"]]),
    )
    return trace


def _steps(
    events: KinetoEvents, rows: Rows, launch_rows: Rows
) -> Iterator[tuple[Batch | None, Rows]]:
    """Yields each step's batch and its kernels, in the order of their launch.

    A step lasts until the next one begins, since servers sample after its label has ended.
    """
    marks: list[tuple[float, float, Batch]] = []
    for mark in sorted(events.marks, key=lambda mark: (mark[0], -mark[1])):
        if not (marks and mark[0] < marks[-1][1] and marks[-1][2].has_lengths):
            marks.append(mark)
    starts = events.kernels["start"][rows]
    has_launch = launch_rows[rows] != NONE
    launched = np.where(has_launch, events.launches.at("start", launch_rows[rows]), starts)
    order = np.lexsort((starts, launch_rows[rows], launched))
    edges = np.searchsorted(launched[order], [start for start, *_ in marks])
    batches = [None, *(batch for *_, batch in marks)]
    for batch, its_rows in zip(batches, np.split(rows[order], edges), strict=True):
        if len(its_rows):
            yield batch, its_rows


def _launches(
    events: KinetoEvents,
    rows: Rows,
    launch_rows: Rows,
    captures: Captures | None,
    batch: Batch | None,
) -> list[Launch]:
    kernels, names = events.kernels, list(events.names)
    own_ids = kernels["external_id"][rows]
    ids = np.where(own_ids == NONE, events.launches.at("external_id", launch_rows), own_ids)
    calls = events.op_calls.find("external_id", ids)
    columns = kernels["name"][rows], events.op_calls.at("op", calls), calls
    found = [
        Launch(names[name], None if op == NONE else events.ops[op], call, False)
        for name, op, call in zip(*(column.astype(int).tolist() for column in columns), strict=True)
    ]
    replayed = np.flatnonzero(events.launches.at("is_graph", launch_rows) == 1)
    if not (captures and len(replayed)):
        return found
    replays = np.split(replayed, np.flatnonzero(np.diff(launch_rows[replayed])) + 1)
    for position, replay in enumerate(replays):
        span = slice(replay[0], replay[-1] + 1)
        sequence = tuple(launch.kernel for launch in found[span])
        is_one_stream = len(set(kernels["stream"][rows[span]])) == 1
        size = batch.graph_size if batch else None
        graph = captures.match(sequence, is_one_stream, size, position if size else 0)
        ops = [(each.op, each.call) for each in graph] if graph else [(None, 0)] * len(sequence)
        found[span] = [
            Launch(kernel, op, (position, call), True)
            for kernel, (op, call) in zip(sequence, ops, strict=True)
        ]
    return found


def _add_step(trace: Trace, step: list[Launch], times_us: list[float]) -> int:
    """Adds a step's kernels, and returns how many of them were replayed and have no op."""
    shapeless = 0
    for launch, time_us in zip(step, times_us, strict=True):
        trace.add(CallSite(launch.kernel, launch.op), 1, time_us)
        if launch.is_replayed and launch.op:
            trace.replayed_ops.add(launch.op)
        elif launch.is_replayed:
            shapeless += 1
    calls = {(launch.op, launch.call) for launch in step}
    for op, count in Counter(op for op, _ in calls if op).items():
        trace.op_calls[op] = trace.op_calls.get(op, 0) + count
    return shapeless


def _add_cpu_ops(trace: Trace, events: KinetoEvents) -> None:
    """Adds a CPU's ops as kernels: one of known cost whole, and any other by its own time."""
    calls = events.op_calls
    is_known = [costs.describe(op).cost is not None for op in events.ops]
    open_calls: list[tuple[float, float, TracedOp, bool]] = []
    for row in np.lexsort((-calls["duration"], calls["start"], calls["thread"])):
        thread, start, duration = (float(calls[c][row]) for c in ("thread", "start", "duration"))
        while open_calls and (open_calls[-1][0] != thread or open_calls[-1][1] <= start):
            open_calls.pop()
        if open_calls:
            *_, parent, is_whole = open_calls[-1]
            if is_whole:
                continue
            trace.add(CallSite(parent.name, parent), 0, -duration)
        number = int(calls["op"][row])
        op = events.ops[number]
        open_calls.append((thread, start + duration, op, is_known[number]))
        trace.add(CallSite(op.name, op), 1, duration)
        trace.op_calls[op] = trace.op_calls.get(op, 0) + 1
    trace.notes.append("this trace is of a CPU, so its rows are ops and its times are CPU times")
