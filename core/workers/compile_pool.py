"""The compile pool builds binaries on the CPU while the GPU times others."""

import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import Binary, CompiledArtifact, Failure, Heartbeat, Job
from rocmtune.core.workers.process import Died, Done, Ending, JobProcess, Node

MOST_PROCESSES_ON_A_NODE = 32
_NICENESS = 10
# A compiler's memory grows with every kernel.
_RECYCLE_AFTER = 100


@dataclass(frozen=True)
class CompileJob:
    """This job builds one binary, and returns its artifact if another node may need it."""

    binary: Binary
    is_to_be_shipped: bool = False

    def run(self, heartbeat: Heartbeat) -> CompiledArtifact | None:
        self.binary.build()
        pack = getattr(self.binary, "artifact", None)
        return pack() if pack and self.is_to_be_shipped else None


@dataclass(frozen=True)
class JobWithArtifacts:
    """This job unpacks what other nodes have compiled, and then runs another job."""

    job: Job
    artifacts: list[CompiledArtifact]

    def run(self, heartbeat: Heartbeat) -> object:
        for artifact in self.artifacts:
            artifact.unpack()
        return self.job.run(heartbeat)


@dataclass
class _Slot:
    node: Node
    worker: JobProcess | None = None
    binary: Binary | None = None
    started_at: float = 0.0


class CompilePool:
    """The pool compiles each requested binary once, in processes of low priority on every node.

    A binary is tried again if its node is lost, and once more if its compiler is killed from
    outside or fails to start.
    """

    def __init__(self, settings: Settings, device_counts: Mapping[Node, int]) -> None:
        self._settings = settings
        self._slots = [
            _Slot(node)
            for node, devices in device_counts.items()
            for _ in range(
                settings.compile_workers
                or max(1, min(node.cores - devices - 1, MOST_PROCESSES_ON_A_NODE))
            )
        ]
        self.busy_s = 0.0
        self._waiting: deque[Binary] = deque()
        self._asked: set[Binary] = set()
        self._retried: set[Binary] = set()
        self._ended: dict[Binary, Failure | None] = {}
        self._artifacts: dict[Binary, CompiledArtifact] = {}

    @property
    def size(self) -> int:
        return len(self._slots)

    @property
    def children(self) -> list[JobProcess]:
        return [slot.worker for slot in self._slots if slot.worker]

    @property
    def ended_count(self) -> int:
        return len(self._ended)

    def start_ahead(self, modules: Sequence[str]) -> None:
        """Starts every process now with the modules imported, so that no binary waits for that."""
        for slot in self._slots:
            slot.worker = slot.worker or self._start(slot.node, list(modules))

    def request(self, binaries: Iterable[Binary]) -> None:
        for binary in binaries:
            if binary not in self._asked:
                self._asked.add(binary)
                self._waiting.append(binary)

    def has_ended(self, binary: Binary) -> bool:
        return binary in self._ended

    def failure_of(self, binary: Binary) -> Failure | None:
        return self._ended.get(binary)

    def artifacts_of(self, binaries: Iterable[Binary]) -> list[CompiledArtifact]:
        """Returns the artifacts of the binaries that were built in a cluster, which shares no
        cache.
        """
        return [self._artifacts[binary] for binary in set(binaries) if binary in self._artifacts]

    def collect(self) -> None:
        for slot in self._slots:
            if slot.worker and (ending := slot.worker.poll()):
                if slot.binary is not None:
                    self.busy_s += time.monotonic() - slot.started_at
                    self._record(slot.binary, ending)
                slot.binary = None
                if slot.worker.is_dead or slot.worker.jobs_run >= _RECYCLE_AFTER:
                    slot.worker.kill()
                    slot.worker = None
        self._slots = [slot for slot in self._slots if slot.worker or not slot.node.loss]

    def start_waiting(self) -> None:
        idle = [slot for slot in self._slots if slot.binary is None] if self._waiting else []
        for slot in sorted(idle, key=lambda slot: slot.worker is None)[: len(self._waiting)]:
            slot.worker = slot.worker or self._start(slot.node, [])
            slot.binary, slot.started_at = self._waiting.popleft(), time.monotonic()
            job = CompileJob(slot.binary, is_to_be_shipped=slot.node.name is not None)
            slot.worker.submit(job, self._settings.compile_timeout_s)

    def close(self) -> None:
        for worker in self.children:
            worker.kill()
        self._slots.clear()

    def _start(self, node: Node, preload: list[str]) -> JobProcess:
        return node.start(preload, self._settings.start_timeout_s, niceness=_NICENESS)

    def _record(self, binary: Binary, ending: Ending) -> None:
        if isinstance(ending, Done):
            self._ended[binary] = None
            if isinstance(ending.value, CompiledArtifact):
                self._artifacts[binary] = ending.value
        elif not isinstance(ending, Died):
            self._ended[binary] = Failure("compile", ending.text)
        elif ending.with_its_node:
            self._waiting.appendleft(binary)
        elif (ending.from_outside or ending.before_the_job) and binary not in self._retried:
            self._retried.add(binary)
            self._waiting.appendleft(binary)
        else:
            self._ended[binary] = Failure("compile", f"the compiler: {ending.failure.text}")
