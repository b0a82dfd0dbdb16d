"""Keeps the events of a PyTorch trace that matter as columns of numbers, in tens of bytes each."""

import re
from array import array
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rocmtune.core.profiles.steps import Batch, batch_of
from rocmtune.core.profiles.streams import JsonStream, opened
from rocmtune.core.profiles.trace import Machine, TracedOp

NONE = -1
_EVENT_DEPTH = 3
CPU_DEVICE_KEY = "rocmtune_cpu"
CAPTURE_LABEL = re.compile(r"capture_(?:graph_bs_)?(\d+)(\w*)")
"""Servers label a graph's capture with its batch size, and some with its mode."""
# Nine tenths of a trace with stacks. One that this misses is parsed, and then ignored.
_PYTHON_FRAME = re.compile(
    rb'\{\s*"ph": "X", "cat": "python_function", "name": "[^"]*", "pid"[^{]*\{[^{}]*\}\s*\},'
)
_OPS_WITH_SETTINGS = re.compile("attention|convolution")

Floats = NDArray[np.float64]


class Columns:
    """A growing table of doubles with named columns. A trace's ids fit a double exactly."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self._values = array("d")
        self._sorted: dict[str, tuple[NDArray[np.intp], Floats]] = {}
        self.add = self._values.extend

    def __len__(self) -> int:
        return len(self._values) // len(self._names)

    def __getitem__(self, name: str) -> Floats:
        return np.frombuffer(self._values)[self._names.index(name) :: len(self._names)]

    def find(self, key: str, wanted: Floats) -> NDArray[np.intp]:
        """Returns the row of each wanted key, or NONE. The table must be complete by now."""
        if not len(self):
            return np.full(len(wanted), NONE)
        keys = self[key]
        if key not in self._sorted:
            order = np.argsort(keys, kind="stable")
            self._sorted[key] = order, keys[order]
        order, in_order = self._sorted[key]
        rows = order[np.minimum(np.searchsorted(in_order, wanted), len(keys) - 1)]
        return np.where((keys[rows] == wanted) & (wanted != NONE), rows, NONE)

    def at(self, name: str, rows: NDArray[np.intp]) -> Floats:
        if not len(self):
            return np.full(len(rows), float(NONE))
        return np.where(rows == NONE, float(NONE), self[name][rows])


class KinetoEvents:
    """The kernels, launches, ops and copies of one trace file, which is read in a single pass."""

    def __init__(self, path: Path) -> None:
        self.names: dict[str, int] = {}
        self.ops: list[TracedOp] = []
        self.kernels = Columns("name", "start", "duration", "correlation", "external_id", "stream")
        self.copies = Columns("start", "duration")
        self.op_calls = Columns("external_id", "op", "start", "duration", "thread")
        self.launches = Columns("correlation", "external_id", "start", "name", "is_graph")
        self.capture_edges: list[tuple[float, bool]] = []
        """Holds the times at which a graph's capture began (True) or ended (False)."""
        self.capture_labels: list[tuple[float, float, tuple[int, str]]] = []
        """Holds when each capture's label began and ended, with its size and its mode."""
        self.marks: list[tuple[float, float, Batch]] = []
        """Holds when each of a server's steps began and ended on the host, with its batch."""
        self._op_numbers: dict[tuple[str, str], int] = {}
        self._step_counts: Counter[str] = Counter()
        self._origin_us: Any = None
        readers = {
            "kernel": self._add_kernel,
            "Kernel": self._add_kernel,
            "gpu_memcpy": self._add_copy,
            "gpu_memset": self._add_copy,
            "cpu_op": self._add_op,
            "cuda_runtime": self._add_runtime_call,
            "cuda_driver": self._add_runtime_call,
            "user_annotation": self._add_annotation,
        }
        with opened(path) as file:
            stream = JsonStream(file, _EVENT_DEPTH, skip=_PYTHON_FRAME)
            for event in stream.items("traceEvents.item"):
                if read := readers.get(event.get("cat")):
                    read(event, event.get("args") or {})
            self.is_cpu = stream.value_at_an_end(CPU_DEVICE_KEY) is not None
            self.machine = _machine(stream)
            self.saw_no_gpu = stream.value_at_an_end("deviceProperties") == []
            ranks = stream.value_at_an_end("world_size")
            self.world_size = ranks if isinstance(ranks, int) and ranks > 0 else None
            self.host = stream.value_at_an_end("host_name")

    def _times(self, event: dict[str, Any]) -> tuple[float, float]:
        # Since the epoch, a double is too coarse for a kernel's duration.
        if self._origin_us is None:
            self._origin_us = event["ts"]
        duration_us = float(event.get("dur", 0))
        if not 0 <= duration_us < float("inf"):
            raise ValueError(f"a duration of {duration_us}")
        return float(event["ts"] - self._origin_us), duration_us

    def _name_number(self, name: object) -> int:
        return self.names.setdefault(str(name), len(self.names))

    def _add_kernel(self, event: dict[str, Any], args: dict[str, Any]) -> None:
        ids = args.get("correlation", NONE), args.get("External id") or NONE, args.get("stream", 0)
        self.kernels.add((self._name_number(event["name"]), *self._times(event), *ids))

    def _add_copy(self, event: dict[str, Any], args: dict[str, Any]) -> None:
        self.copies.add(self._times(event))

    def _add_op(self, event: dict[str, Any], args: dict[str, Any]) -> None:
        name = str(event["name"])
        inputs = [args.get(key) or () for key in ("Input Dims", "Input type", "Input Strides")]
        # Elsewhere the values are seeds and offsets, which would make every call an op of its own.
        inputs.append(args.get("Concrete Inputs") or () if _OPS_WITH_SETTINGS.search(name) else ())
        signature = str(inputs)
        number = self._op_numbers.setdefault((name, signature), len(self.ops))
        if number == len(self.ops):
            self.ops.append(TracedOp(name, inputs[0], inputs[1], inputs[2], inputs[3], signature))
        thread = hash(event.get("tid")) % 2**52
        self.op_calls.add((args.get("External id", NONE), number, *self._times(event), thread))

    def _add_runtime_call(self, event: dict[str, Any], args: dict[str, Any]) -> None:
        name = event["name"]
        if "Launch" in name and "HostFunc" not in name:
            kernel = self._name_number(args["kernel"]) if "kernel" in args else NONE
            ids = args.get("correlation", NONE), args.get("External id") or NONE
            self.launches.add((*ids, self._times(event)[0], kernel, "Graph" in name))
        elif "StreamBeginCapture" in name or "StreamEndCapture" in name:
            self.capture_edges.append((self._times(event)[0], "Begin" in name))

    def _add_annotation(self, event: dict[str, Any], args: dict[str, Any]) -> None:
        name = event["name"]
        start, duration = self._times(event)
        if name.startswith("ProfilerStep#"):
            self._step_counts["profiler"] += 1
        elif label := CAPTURE_LABEL.fullmatch(name):
            self.capture_labels.append((start, start + duration, (int(label[1]), label[2])))
        # vLLM also labels the passes of its loop that have nothing to run.
        elif (batch := batch_of(name)) and batch.graph_size != 0:
            self.marks.append((start, start + duration, batch))
            self._step_counts[batch.framework] += 1

    @property
    def steps(self) -> int:
        """Returns the number of steps. One kind of label can lie inside another."""
        return max(self._step_counts.values(), default=1)


def _machine(stream: JsonStream) -> Machine | None:
    host = stream.value_at_an_end("rocmtune_host") or stream.value_at_an_end("host_name")
    if cpu := stream.value_at_an_end(CPU_DEVICE_KEY):
        return Machine(str(cpu["name"]), host=host)
    # A kernel's `device` is no index into this list, and a node's GPUs are alike.
    for device in stream.value_at_an_end("deviceProperties") or ():
        return Machine(
            str(device["name"] or ""), int(device["numSms"]), int(device["totalGlobalMem"]), host
        )
    return None
