"""Reads PyTorch (Kineto) traces from ROCm or CUDA, and ties each kernel to its op.

A kernel that is replayed from a graph has neither op nor shapes. It gets them from a trace of the
graph's capture, whose launches have both.
"""

import itertools
import socket
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.errors import InputError
from rocmtune.core.hardware import host
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.profiles import costs
from rocmtune.core.profiles.kineto_events import NONE, KinetoEvents
from rocmtune.core.profiles.trace import CallSite, Machine, Timeline, Trace, TracedOp

_CAPTURES_FOLDER = "capture_traces"
_INDEX_NAME = "execution_details.json"


@dataclass(frozen=True)
class CapturedLaunch:
    """One kernel launch that was recorded while a graph was captured."""

    kernel: str | None
    """ROCm records the kernel's name, and CUDA does not."""
    op: TracedOp | None
    call: int
    """The launches of one call of an op share this number."""


Graph = list[CapturedLaunch]


def graphs_in(events: KinetoEvents) -> Iterator[Graph]:
    names, launches = list(events.names), events.launches
    for (start, begins), (end, _) in itertools.pairwise(sorted(events.capture_edges)):
        rows = np.flatnonzero((launches["start"] >= start) & (launches["start"] <= end))
        if not begins or not len(rows):
            continue
        rows = rows[np.argsort(launches["start"][rows], kind="stable")]
        calls = events.op_calls.find("external_id", launches["external_id"][rows])
        columns = launches["name"][rows], events.op_calls.at("op", calls), calls
        yield [
            CapturedLaunch(
                None if name == NONE else names[name], None if op == NONE else events.ops[op], call
            )
            for name, op, call in zip(
                *(column.astype(int).tolist() for column in columns), strict=True
            )
        ]


def capture_files(place: Path, batch_sizes: set[int]) -> list[Path]:
    """Returns the capture traces at a path.

    Where a folder has an index, only the captures that these batches are padded to are returned.
    """
    if not place.is_dir():
        return [place]
    try:
        index = parse_json(read_text(place / _INDEX_NAME), _INDEX_NAME)
        sizes = {Path(entry["file"]).name: int(entry["batch_size"]) for entry in index}
    except (InputError, LookupError, TypeError, ValueError):
        sizes = {}
    padded = {min((s for s in sizes.values() if s >= batch), default=None) for batch in batch_sizes}
    files = sorted(path for path in place.glob("*.json*") if path.name != _INDEX_NAME)
    return [path for path in files if sizes.get(path.name, 0) in padded] or files


def _matching_graph(
    kernels: Sequence[str], is_one_stream: bool, graphs: Sequence[Graph]
) -> Graph | None:
    """Returns a launch for each replayed kernel, if all captures that fit agree on the shapes."""
    fits = [fit for graph in graphs if (fit := _fit(kernels, is_one_stream, graph))]
    is_clear = len({tuple(launch.op for launch in fit) for fit in fits}) == 1
    return fits[0] if is_clear else None


def _fit(kernels: Sequence[str], is_one_stream: bool, graph: Graph) -> Graph | None:
    if len(graph) != len(kernels):
        return None
    if all(launch.kernel is None for launch in graph):
        return graph if is_one_stream else None
    if Counter(launch.kernel for launch in graph) != Counter(kernels):
        return None
    # By each name's own order, which holds also where streams overtake each other.
    by_name: dict[str | None, list[CapturedLaunch]] = defaultdict(list)
    for launch in reversed(graph):
        by_name[launch.kernel].append(launch)
    return [by_name[kernel].pop() for kernel in kernels]


def read_kineto(path: Path, captures: Sequence[Path], *, may_be_a_cpu: bool = False) -> Trace:
    events = KinetoEvents(path)
    trace = Trace("kineto", events.machine, steps=max(events.steps, 1))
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
    is_replayed = launches.at("is_graph", launch_rows) == 1
    _add_launched(trace, events, np.flatnonzero(~is_replayed), launch_rows, in_step)
    if is_replayed.any():
        _add_replayed(trace, events, np.flatnonzero(is_replayed), _graphs(path, events, captures))
    trace.timeline = Timeline.of(
        np.concatenate([kernels["start"][in_step], events.copies["start"]]),
        np.concatenate([kernels["duration"][in_step], events.copies["duration"]]),
    )
    return trace


def _add_launched(
    trace: Trace,
    events: KinetoEvents,
    rows: NDArray[np.intp],
    launch_rows: NDArray[np.intp],
    in_step: NDArray[np.bool_],
) -> None:
    kernels, names = events.kernels, list(events.names)
    own_ids = kernels["external_id"][rows]
    ids = np.where(own_ids == NONE, events.launches.at("external_id", launch_rows[rows]), own_ids)
    calls = np.where(in_step[rows], events.op_calls.find("external_id", ids), NONE)
    ops = events.op_calls.at("op", calls).astype(np.int64)

    keys = ((ops + 1) * len(names) + kernels["name"][rows].astype(np.int64)) * 2 + in_step[rows]
    _, firsts, groups, counts = np.unique(keys, True, True, True)
    times_us = np.bincount(groups, kernels["duration"][rows], len(firsts))
    for first, count, time_us in zip(firsts, counts.tolist(), times_us.tolist(), strict=True):
        op = None if ops[first] == NONE else events.ops[ops[first]]
        name = names[int(kernels["name"][rows[first]])]
        trace.add(CallSite(name, op, bool(in_step[rows[first]])), count, time_us)
    called = events.op_calls.at("op", np.unique(calls[calls != NONE])).astype(np.int64)
    for number, count in zip(*np.unique(called, return_counts=True), strict=True):
        trace.op_calls[events.ops[number]] = int(count)


def _graphs(path: Path, events: KinetoEvents, captures: Sequence[Path]) -> list[Graph]:
    graphs = list(graphs_in(events))
    beside = path.parent / _CAPTURES_FOLDER
    for place in captures or ([beside] if beside.is_dir() else []):
        for file in capture_files(place, events.batch_sizes):
            graphs += graphs_in(KinetoEvents(file))
    return graphs


def _add_replayed(
    trace: Trace, events: KinetoEvents, rows: NDArray[np.intp], graphs: list[Graph]
) -> None:
    kernels, names = events.kernels, list(events.names)
    rows = rows[np.lexsort((kernels["start"][rows], kernels["correlation"][rows]))]
    matches: dict[tuple[str, ...], Graph | None] = {}
    unmatched = 0
    for replay in np.split(rows, np.flatnonzero(np.diff(kernels["correlation"][rows])) + 1):
        sequence = tuple(names[int(number)] for number in kernels["name"][replay])
        if sequence not in matches:
            is_one_stream = len(set(kernels["stream"][replay])) == 1
            matches[sequence] = _matching_graph(sequence, is_one_stream, graphs)
        graph = matches[sequence]
        ops = [launch.op for launch in graph] if graph else [None] * len(sequence)
        for name, op, time_us in zip(
            sequence, ops, kernels["duration"][replay].tolist(), strict=True
        ):
            trace.add(CallSite(name, op), 1, time_us)
        calls = {(launch.op, launch.call) for launch in graph or ()}
        for op, count in Counter(op for op, _ in calls if op).items():
            trace.op_calls[op] = trace.op_calls.get(op, 0) + count
            trace.replayed_ops.add(op)
        unmatched += 0 if graph else len(sequence)
    if unmatched:
        cause = "no single capture fits them" if graphs else "no trace of the capture was found"
        trace.notes.append(
            f"{unmatched} kernels were replayed from a graph and have no shapes, as {cause}; "
            "name the right capture trace with --capture"
        )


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
