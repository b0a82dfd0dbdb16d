"""Finds the capture of a replayed graph, whose launches give the replayed kernels their ops."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.profiles import costs
from rocmtune.core.profiles.kineto_events import CAPTURE_LABEL, NONE, KinetoEvents
from rocmtune.core.profiles.streams import opened
from rocmtune.core.profiles.trace import TracedOp

FOLDER = "capture_traces"
_INDEX_NAME = "execution_details.json"
_SCAN_BYTES = 1 << 22
_LONGEST_LABEL = 64


@dataclass(frozen=True)
class CapturedLaunch:
    """One kernel launch that was recorded while a graph was captured."""

    kernel: str | None
    """ROCm records the kernel's name, and CUDA does not."""
    op: TracedOp | None
    call: int
    """The launches of one call of an op share this number."""


Graph = list[CapturedLaunch]


@dataclass(frozen=True)
class Capture:
    """A capture holds the graphs of one batch size: one whole graph, or its pieces in order."""

    size: int | None
    mode: str
    graphs: list[Graph]


class Captures:
    """This holds the captures that a trace's steps can have replayed, and matches them."""

    def __init__(self, path: Path, events: KinetoEvents, places: Sequence[Path]) -> None:
        """`places` are files or folders of captures. Without any, those beside the trace count."""
        self.all = list(_captures_in(events, None))
        beside = path.parent / FOLDER
        sizes = {batch.graph_size for _, _, batch in events.marks if batch.graph_size}
        self._are_any = bool(self.all)
        for place in places or ([beside] if beside.is_dir() else []):
            self._are_any = True
            for file, size in _files_for(place, sizes):
                self.all += _captures_in(KinetoEvents(file), size)
        self._matches: dict[object, Graph | None] = {}

    @property
    def why_unmatched(self) -> str:
        return (
            "no single capture fits them" if self._are_any else "no trace of the capture was found"
        )

    def ops(self) -> set[TracedOp]:
        graphs = (graph for capture in self.all for graph in capture.graphs)
        return {launch.op for graph in graphs for launch in graph if launch.op}

    def match(
        self, kernels: tuple[str, ...], is_one_stream: bool, size: int | None, position: int
    ) -> Graph | None:
        """Returns a launch for each kernel of a step's replay, if its shapes are beyond doubt.

        `position` counts the step's earlier replays, which tells pieces apart that look alike.
        """
        key = kernels, is_one_stream, size, position
        if key not in self._matches:
            captures = self._padded_to(size)
            in_place = [g for capture in captures for g in capture.graphs[position : position + 1]]
            anywhere = [graph for capture in captures for graph in capture.graphs]
            for graphs in (in_place if size else [], anywhere):
                if fits := [fit for g in graphs if (fit := _fit(kernels, is_one_stream, g))]:
                    break
            is_clear = len({tuple(launch.op for launch in fit) for fit in fits}) == 1
            self._matches[key] = fits[0] if is_clear else None
        return self._matches[key]

    def _padded_to(self, size: int | None) -> list[Capture]:
        if size is None:
            return self.all
        wanted = _padded({(c.size, c.mode) for c in self.all if c.size}, [size])
        return [each for each in self.all if not each.size or (each.size, each.mode) in wanted]


def _padded(captured: set[tuple[int, str]], sizes: Collection[int]) -> set[tuple[int, str]]:
    """Returns the sizes and modes of the captures that batches of these sizes are padded to."""
    return {
        min(large_enough)
        for size, mode in itertools.product(sizes, {mode for _, mode in captured})
        if (large_enough := [each for each in captured if each[0] >= size and each[1] == mode])
    }


def _files_for(place: Path, sizes: set[int]) -> list[tuple[Path, int | None]]:
    """Returns the capture traces that steps of these sizes need, each with its listed size.

    A server captures a hundred graphs, and parsing all of their traces would take minutes.
    """
    if not place.is_dir():
        return [(place, None)]
    try:
        index = parse_json(read_text(place / _INDEX_NAME), _INDEX_NAME)
        listed = {Path(e["file"]).name: (int(e["batch_size"]), str(e.get("mode"))) for e in index}
    except (InputError, LookupError, TypeError, ValueError):
        listed = {}
    files = sorted(path for path in place.glob("*.json*") if path.name != _INDEX_NAME)
    if sizes:
        held = {f: {listed[f.name]} if f.name in listed else _labels_in(f) for f in files}
        wanted = _padded(set().union(*held.values()), sizes)
        files = [file for file in files if not held[file] or held[file] & wanted]
    return [(file, listed[file.name][0] if file.name in listed else None) for file in files]


def _labels_in(path: Path) -> set[tuple[int, str]]:
    label, found, text = re.compile(f'"{CAPTURE_LABEL.pattern}"'.encode()), set(), b""
    with opened(path) as file:
        while piece := file.read(_SCAN_BYTES):
            text = text[-_LONGEST_LABEL:] + piece
            found |= {(int(size), mode.decode()) for size, mode in label.findall(text)}
    return found


def _captures_in(events: KinetoEvents, listed_size: int | None) -> Iterator[Capture]:
    names, launches = list(events.names), events.launches
    found: dict[tuple[int | None, str], list[Graph]] = defaultdict(list)
    for (start, begins), (end, _) in itertools.pairwise(sorted(events.capture_edges)):
        rows = np.flatnonzero((launches["start"] >= start) & (launches["start"] <= end))
        if not begins or not len(rows):
            continue
        rows = rows[np.argsort(launches["start"][rows], kind="stable")]
        calls = events.op_calls.find("external_id", launches["external_id"][rows])
        columns = launches["name"][rows], events.op_calls.at("op", calls), calls
        graph = [
            CapturedLaunch(
                None if name == NONE else names[name], None if op == NONE else events.ops[op], call
            )
            for name, op, call in zip(
                *(column.astype(int).tolist() for column in columns), strict=True
            )
        ]
        # A label can begin just inside the capture, or be around all of its pieces.
        labels = [
            label
            for first, last, label in events.capture_labels
            if first <= end <= last or start <= first <= end
        ]
        found[labels[-1] if labels else (listed_size or _tokens_of(graph), "")].append(graph)
    return (Capture(size, mode, graphs) for (size, mode), graphs in found.items())


def _tokens_of(graph: Graph) -> int | None:
    """Returns the number of rows that most of a graph's GEMMs have."""
    gemms = (costs.describe(launch.op).gemm for launch in graph if launch.op)
    counts = Counter(gemm.m for gemm in gemms if gemm)
    return counts.most_common(1)[0][0] if counts else None


def _fit(kernels: Sequence[str], is_one_stream: bool, graph: Graph) -> Graph | None:
    if len(graph) != len(kernels):
        return None
    if all(launch.kernel is None for launch in graph):
        # Inductor's ops have their kernels' names, and CUDA's captures show no other names.
        agree = all(
            launch.op.name == kernel
            for launch, kernel in zip(graph, kernels, strict=True)
            if launch.op and launch.op.name.startswith("triton_")
        )
        return graph if is_one_stream and agree else None
    if Counter(launch.kernel for launch in graph) != Counter(kernels):
        return None
    # By each name's own order, which holds also where streams overtake each other.
    by_name: dict[str | None, list[CapturedLaunch]] = defaultdict(list)
    for launch in reversed(graph):
        by_name[launch.kernel].append(launch)
    return [by_name[kernel].pop() for kernel in kernels]
