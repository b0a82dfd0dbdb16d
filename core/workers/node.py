"""A machine that runs our child processes: this one, unless a subclass reaches another."""

from collections.abc import Sequence

from rocmtune.core.hardware import host
from rocmtune.core.workers.process import JobProcess, WorkerProcess


class Node:
    name: str | None = None
    """What its devices have as their `node`."""

    @property
    def cores(self) -> int:
        return host.usable_cpu_count()

    @property
    def loss(self) -> str | None:
        """Why it can no longer be reached."""
        return None

    def start(self, preload: Sequence[str], timeout_s: float, *, niceness: int = 0) -> JobProcess:
        return WorkerProcess(preload, timeout_s, niceness=niceness)


HERE = Node()
