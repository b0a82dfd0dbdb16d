"""What a job is, how it shows that it is alive, and how it fails."""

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
"""Tells the engine that the worker is alive. Raises `Cancelled` if the job is no longer wanted."""


class Cancelled(BaseException):
    """Not an Exception, so that it is never taken for a candidate's fault."""


class Job(Protocol):
    def run(self, heartbeat: Heartbeat) -> object: ...


@dataclass(frozen=True, kw_only=True)
class DeviceResult:
    """This is the base of the result of a job that can leave its worker unable to use its GPU."""

    device_is_lost: bool = False
    """A GPU fault spoils the process's context for good, so the worker must be replaced."""


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    text: str


class CandidateError(Exception):
    """A failure whose kind is known, and whose message needs no traceback."""

    def __init__(self, kind: FailureKind, text: str) -> None:
        super().__init__(text)
        self.failure = Failure(kind, text)


class CompiledArtifact(ABC):
    """What was compiled on one node, on its way to another."""

    @abstractmethod
    def unpack(self) -> None: ...


class Binary(Protocol):
    """Something to compile ahead, without a GPU. Equal binaries are compiled once.

    One that can be taken to another node also has `artifact`, which returns a `CompiledArtifact`.
    """

    def build(self) -> None: ...


@contextlib.contextmanager
def keep_alive(heartbeat: Heartbeat, limit_s: float) -> Iterator[None]:
    """Past the limit, or once cancelled, the beats stop and the engine kills the worker."""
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
