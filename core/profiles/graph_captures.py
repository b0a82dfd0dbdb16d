"""Gives replayed kernels their ops, from a trace of the graph's capture.

A replayed kernel has neither op nor shapes. The launches that were captured have both.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_text
from rocmtune.core.io.json_text import parse_json
from rocmtune.core.profiles.kineto_events import NONE, KinetoEvents
from rocmtune.core.profiles.trace import TracedOp

FOLDER_NAME = "capture_traces"
_INDEX_NAME = "execution_details.json"


@dataclass(frozen=True)
class CapturedLaunch:
    kernel: str | None
    """ROCm records it; CUDA does not."""
    op: TracedOp | None
    call: int
    """Launches of one call of an op share this."""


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
    """Where a folder has an index, only the captures that these batches are padded to."""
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


def match(kernels: Sequence[str], is_one_stream: bool, graphs: Sequence[Graph]) -> Graph | None:
    """A launch for each replayed kernel. None unless all captures that fit agree on the shapes."""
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
