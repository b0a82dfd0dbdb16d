"""This module defines what a job is, how it shows that it is alive, and how it fails."""

import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from rocmtune.core.session.records import FailureKind

_KEEP_ALIVE_INTERVAL_S = 0.3

Heartbeat = Callable[[], None]
"""A job calls this to tell the engine that it is alive. It raises `Cancelled` if the job is no
longer wanted.
"""


class Cancelled(BaseException):
    """The heartbeat raises this to end a job that the engine no longer wants.

    It is not an Exception, so that it is never taken for a candidate's fault.
    """


class Job(Protocol):
    """A job is a piece of work that is pickled, sent to a worker process and run there.

    The engine imports a job's module too, so a job imports torch only when it runs.
    """

    def run(self, heartbeat: Heartbeat) -> object:
        """Does the work and returns its result, calling `heartbeat` often meanwhile."""


@dataclass(frozen=True, kw_only=True)
class DeviceResult:
    """This is the base of the result of a job that can leave its worker unable to use its GPU."""

    device_is_lost: bool = False
    """A GPU fault spoils the process's context for good, so the worker must be replaced."""


@dataclass(frozen=True)
class Failure:
    """A failure says why a candidate or a job gave no result. The cause is on the first line."""

    kind: FailureKind
    text: str


class CandidateError(Exception):
    """This error carries a failure whose kind is known and whose message needs no traceback."""

    def __init__(self, kind: FailureKind, text: str) -> None:
        super().__init__(text)
        self.failure = Failure(kind, text)


class CompiledArtifact(ABC):
    """An artifact holds what one node compiled, so that another need not compile it again."""

    @abstractmethod
    def unpack(self) -> None:
        """Puts the compiled code into this node's cache."""


class Binary(Protocol):
    """A binary is something to compile ahead, without a GPU. Equal binaries are compiled once.

    One that can be taken to another node also has a method `artifact`, which returns a
    `CompiledArtifact`.
    """

    def build(self) -> None:
        """Compiles the binary into a cache that the timing worker reads."""


@contextlib.contextmanager
def keep_alive(heartbeat: Heartbeat, limit_s: float) -> Iterator[None]:
    """Sends heartbeats from a thread while a library builds or tunes, which can take an hour.

    Past the limit, or once the job is cancelled, the heartbeats stop and the engine kills the
    worker.
    """
    is_over, deadline = threading.Event(), time.monotonic() + limit_s

    def beat() -> None:
        with contextlib.suppress(Cancelled):
            while not is_over.wait(_KEEP_ALIVE_INTERVAL_S) and time.monotonic() < deadline:
                heartbeat()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
