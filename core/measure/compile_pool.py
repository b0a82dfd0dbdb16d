"""Compiles binaries on the CPU while the GPU times others."""

from collections import deque
from collections.abc import Iterable

from rocmtune.core.hardware import host
from rocmtune.core.measure.child import Child, Died, Done, Ending
from rocmtune.core.measure.contracts import Binary, Failure
from rocmtune.core.measure.jobs import CompileJob
from rocmtune.core.session.settings import Settings

_MOST_PROCESSES = 32
_NICENESS = 10
# A compiler's memory grows with every kernel.
_RECYCLE_AFTER = 100


class CompilePool:
    def __init__(self, settings: Settings, device_count: int) -> None:
        self._settings = settings
        free_cores = host.usable_cpu_count() - device_count - 1
        self.size = settings.compile_workers or max(1, min(free_cores, _MOST_PROCESSES))
        self._waiting: deque[Binary] = deque()
        self._children: dict[Child, Binary | None] = {}
        self._asked: set[Binary] = set()
        self._retried: set[Binary] = set()
        self._ended: dict[Binary, Failure | None] = {}

    @property
    def children(self) -> list[Child]:
        return list(self._children)

    def request(self, binaries: Iterable[Binary]) -> None:
        for binary in binaries:
            if binary not in self._asked:
                self._asked.add(binary)
                self._waiting.append(binary)

    def has_ended(self, binary: Binary) -> bool:
        return binary in self._ended

    def failure_of(self, binary: Binary) -> Failure | None:
        return self._ended.get(binary)

    def collect(self) -> None:
        for child, binary in list(self._children.items()):
            ending = child.poll()
            if ending is None:
                continue
            self._children[child] = None
            if binary is not None:
                self._record(binary, ending)
            if child.is_dead or child.jobs_run >= _RECYCLE_AFTER:
                child.kill()
                del self._children[child]

    def start_waiting(self) -> None:
        idle = [child for child, binary in self._children.items() if binary is None]
        while self._waiting and (idle or len(self._children) < self.size):
            child = idle.pop() if idle else self._new_child()
            binary = self._children[child] = self._waiting.popleft()
            child.submit(CompileJob(binary), self._settings.compile_timeout_s)

    def close(self) -> None:
        for child in self._children:
            child.kill()
        self._children.clear()

    def _new_child(self) -> Child:
        return Child([], self._settings.start_timeout_s, niceness=_NICENESS)

    def _record(self, binary: Binary, ending: Ending) -> None:
        if isinstance(ending, Done):
            self._ended[binary] = None
        elif not isinstance(ending, Died):
            self._ended[binary] = Failure("compile", ending.text)
        elif ending.from_outside and binary not in self._retried:
            self._retried.add(binary)
            self._waiting.appendleft(binary)
        else:
            self._ended[binary] = Failure("compile", f"the compiler: {ending.failure.text}")
