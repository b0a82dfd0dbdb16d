"""Gives a phase what it works with: the session's GPUs, a server on them, or a worker process.

Whatever waits here ends, with its processes gone, when the phase must.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points
from rocmtune.core.session.optimization import Phase
from rocmtune.core.session.records import Device, Environment, Params, Target
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.clock import Clock
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.optimize import time_plan
from rocmtune.core.tuning.optimize.time_plan import OutOfTimeError
from rocmtune.core.tuning.server.budget import typical_launch_s
from rocmtune.core.tuning.server.lifecycle import Server, Steps
from rocmtune.core.tuning.server.passes import Passes
from rocmtune.core.tuning.server.scheduler import ServerScheduler
from rocmtune.core.workers.jobs import Cancelled, Job
from rocmtune.core.workers.process import Done, JobProcess, WorkerProcess

T = TypeVar("T")

_NO_DEADLINE_S = 365 * 86400.0
# In launches. A phase that is nearly done is worth more than the time that it takes from the next.
_OVERRUNS = {"baseline": float("inf"), "settings": 1.0, "profile": 3.0}


class SkippedError(Exception):
    """The phase cannot be done here, and the message says why."""


class GpusHeldError(RocmtuneError):
    """A server's GPU memory has not come back, so no later phase could run either."""


class PhaseContext:
    """A phase's context holds the session, the phase under way, and the means to do its work."""

    def __init__(
        self,
        writer: Writer,
        environment: Environment,
        target: Target,
        interference: InterferenceMonitor,
        clock: Clock,
    ) -> None:
        self.writer, self.session, self.target = writer, writer.session, target
        self.environment, self.interference = environment, interference
        self.search = ServerScheduler(writer, environment, target, interference, clock)
        self.is_stopping = False
        self.pool = self.search.pool
        self._worker: WorkerProcess | None = None

    def enter(self, phase: Phase) -> None:
        """Makes this the phase under way."""
        self.phase, self._attempt = phase, phase.attempt

    @property
    def command(self) -> ServerCommand:
        return ServerCommand(points.server_of(self.target))

    @property
    def is_still_wanted(self) -> bool:
        """Returns False once the operator has skipped the phase or gone back."""
        phase = self.session.current_phase
        return phase is self.phase and (phase.state, phase.attempt) == ("running", self._attempt)

    @property
    def children(self) -> list[JobProcess]:
        return [*self.pool.clients, *filter(None, [self._worker])]

    def own_pids(self) -> set[int]:
        return self.pool.pids | {each.pid for each in psutil.Process().children(recursive=True)}

    def passes(self, server: Server) -> Passes:
        """Returns the means to measure a server's loads, which log each retake."""

        def warn(cause: str) -> None:
            self.writer.log(f"{cause}; measuring again", "warning")

        return Passes(self.session, server, warn)

    def say(self, activity: str) -> None:
        """Stores what the phase is doing now, for the status and the console."""
        if activity != self.phase.activity:
            self.phase.activity = activity
            self.writer.save(self.phase)

    def check(self) -> None:
        """Raises Cancelled if the phase must stop, and OutOfTimeError if its time is up."""
        if self.is_stopping or self.session.run.paused or not self.is_still_wanted:
            raise Cancelled
        overrun_s = _OVERRUNS.get(self.phase.name, 0) * typical_launch_s(self.session)
        if time_plan.left_s(self.session) < 0 or self.phase.left_s < -overrun_s:
            raise OutOfTimeError

    def watching(self, steps: Steps[T]) -> Steps[T]:
        """Runs the steps, and calls `check` before each."""
        with contextlib.closing(steps):
            while True:
                self.check()
                try:
                    next(steps)
                except StopIteration as end:
                    value: T = end.value
                    return value
                yield

    def launch(
        self,
        params: Params,
        log: Path,
        work: Callable[[Server], Steps[T]],
        *,
        with_a_channel: bool = False,
    ) -> Steps[T]:
        """Runs `work` on a new server with these settings, and returns its result.

        The server has ended in good order before this returns or raises.
        """

        def say_why(_: Device) -> None:
            self.say("waiting for a GPU that another session is using")

        devices = self.environment.devices[: self.command.gpus_needed(params)]
        while not self.pool.lease(devices, say_why):
            self.check()
            yield
        self.check()
        with self.pool.launch(params, devices, log, with_a_channel=with_a_channel) as server:
            try:
                outcome: T | BaseException = yield from self.watching(work(server))
            except (Exception, Cancelled) as error:
                outcome = error
            held = yield from server.end(lambda: self.is_stopping)
        if held:
            raise GpusHeldError(f"GPU memory has not come back: {held}; free it, and resume")
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def run_in_a_worker(self, job: Job) -> Steps[object]:
        """Returns the result of a job that would keep the engine from its commands."""
        self._worker = worker = WorkerProcess([], self.session.settings.start_timeout_s)
        try:
            worker.submit(job, _NO_DEADLINE_S)
            while (ending := worker.poll()) is None:
                self.check()
                yield
        finally:
            worker.kill()
            self._worker = None
        if not isinstance(ending, Done):
            raise RocmtuneError(ending.text)
        return ending.value
