"""This module starts and watches worker processes, which run jobs and can be replaced."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing import Pipe
from typing import Protocol

from rocmtune.core.hardware import host
from rocmtune.core.io.display import without_escapes
from rocmtune.core.session.records import FailureKind
from rocmtune.core.workers import build_locks
from rocmtune.core.workers.jobs import Failure, Job
from rocmtune.core.workers.lifeline import kill_group_at_end_of_file

READY, HEARTBEAT, CANCEL = "ready", "heartbeat", b"cancel"
_OUTPUT_KEPT_BYTES = 3000
_EXIT_WAIT_S = 30
_WAIT_S = 0.1


@dataclass(frozen=True)
class Done:
    """The job returned, or was cancelled."""

    value: object
    """This is the job's result, or None if it was cancelled."""


@dataclass(frozen=True)
class Raised:
    """The job raised an exception, and its process lives on."""

    text: str
    was_foreseen: bool = False
    """The exception was one of ours, so the text has no traceback and the worker can be reused."""
    exit_code: int = 1
    kind: FailureKind = "error"


@dataclass(frozen=True)
class Died:
    """The process crashed, was killed, or was silent for too long."""

    failure: Failure
    before_the_job: bool = False
    from_outside: bool = False
    """The signal was not one that a fault causes, so the job may well be innocent."""
    with_its_node: bool = False

    @property
    def text(self) -> str:
        return self.failure.text


Ending = Done | Raised | Died


def describe_exception(error: BaseException) -> str:
    """Returns the cause on the first line, for tables, with the traceback below it."""
    headline = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    return f"{headline}\n\n{''.join(traceback.format_exception(error))[-_OUTPUT_KEPT_BYTES:]}"


def python_command(module: str) -> list[str]:
    return [sys.executable, "-X", "faulthandler", "-m", module]


def python_environment() -> dict[str, str]:
    """Returns the variables for a Python child, with every entry of PYTHONPATH made absolute.

    A child starts in `/`, where `-m` cannot import a file of the user's by accident.
    """
    environment = dict(os.environ)
    if environment.get("PYTHONPATH"):
        entries = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))
    return environment


class JobProcess(Protocol):
    """This is the interface of a `WorkerProcess`, whether it runs here or on another node."""

    jobs_run: int

    @property
    def pid(self) -> int: ...
    @property
    def is_dead(self) -> bool: ...
    @property
    def is_working(self) -> bool: ...
    def fileno(self) -> int: ...
    def submit(self, job: Job, timeout_s: float) -> None: ...
    def cancel(self) -> bool: ...
    def poll(self) -> Ending | None: ...
    def kill(self) -> None: ...


@dataclass(frozen=True)
class _Submission:
    job: Job
    timeout_s: float
    submitted_at: float = field(default_factory=time.time)


class WorkerProcess:
    """A worker process runs its jobs in turn, and is killed if one stays silent for too long.

    It leads a process group of its own, which ends when the engine does, however the engine ends.
    """

    def __init__(
        self,
        preload: Sequence[str],
        start_timeout_s: float,
        *,
        niceness: int = 0,
    ) -> None:
        self.jobs_run = 0
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed by kill()
        self._channel, far_end = Pipe()
        lifeline, self._lifeline = os.pipe()
        command = python_command("rocmtune.core.workers.worker_main")
        environment = python_environment()
        # With it, each new process would delete and rebuild every module of AITER's that it calls.
        environment.pop("AITER_REBUILD", None)
        self._process = subprocess.Popen(
            [*command, str(far_end.fileno()), str(niceness), *preload],
            cwd="/",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=(far_end.fileno(), lifeline),
            start_new_session=True,
        )
        far_end.close()
        kill_group_at_end_of_file(lifeline, self._process.pid)
        os.close(lifeline)
        self._is_ready = False
        self._unfinished: deque[_Submission] = deque()
        self._start_timeout_s = start_timeout_s
        self._deadline = time.monotonic() + start_timeout_s

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_dead(self) -> bool:
        return self._channel.closed

    @property
    def is_working(self) -> bool:
        return bool(self._unfinished)

    def fileno(self) -> int:
        return self._channel.fileno()

    def submit(self, job: Job, timeout_s: float) -> None:
        """Has a job run after any earlier ones. `timeout_s` is its longest silence in its turn."""
        self.jobs_run += 1
        self._unfinished.append(_Submission(job, timeout_s))
        if self._is_ready:
            self._send(pickle.dumps(job))
            if len(self._unfinished) == 1:
                self._renew_the_deadline()

    def run_to_the_end(self, job: Job, timeout_s: float) -> Ending:
        """Submits a job, and blocks until it has ended."""
        self.submit(job, timeout_s)
        while (ending := self.poll()) is None:
            self._channel.poll(_WAIT_S)
        return ending

    def cancel(self) -> bool:
        """Asks every unfinished job to end, which the running one does at its next heartbeat.

        It returns True if the process was not ready for them, and so they are over.
        """
        if not self._is_ready:
            self._unfinished.clear()
            return True
        self._send(CANCEL)
        return False

    def poll(self) -> Ending | None:
        """Returns how the earliest unfinished job ended, or None while it runs.

        It also reports an idle process's death.
        """
        try:
            while self._channel.poll():
                message = self._channel.recv()
                if isinstance(message, Done | Raised):
                    self._unfinished.popleft()
                    self._renew_the_deadline()
                    return message
                if message == READY:
                    self._is_ready = True
                    for each in self._unfinished:
                        self._send(pickle.dumps(each.job))
                self._renew_the_deadline()
        except (EOFError, OSError):
            return self._post_mortem()
        # A grandchild can keep the channel open after the child has died.
        if self._process.poll() is not None and not self._channel.poll():
            return self._post_mortem()
        if (self._unfinished or not self._is_ready) and time.monotonic() > self._deadline:
            waited_s = self._unfinished[0].timeout_s if self._is_ready else self._start_timeout_s
            text = (
                f"no progress for {waited_s:g} s, so its process was killed\n{self._last_output()}"
            )
            self.kill()
            return Died(Failure("timeout", text.strip()), before_the_job=not self._is_ready)
        return None

    def kill(self) -> None:
        """Ends the process and whatever it started, and releases any build lock that they held."""
        if self.is_dead:
            return
        if self.is_working:
            build_locks.kill_builder(self._process.pid, self._unfinished[0].submitted_at)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process that is stuck in a GPU driver cannot be waited for.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)
        os.close(self._lifeline)
        self._channel.close()
        self._output.close()

    def _renew_the_deadline(self) -> None:
        if self._unfinished:
            self._deadline = time.monotonic() + self._unfinished[0].timeout_s

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # poll() reports a dead child.
            self._channel.send_bytes(message)

    def _post_mortem(self) -> Died:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code, output = self._process.returncode, self._last_output()
        self.kill()
        cause = f"exited with status {code}"
        if code is not None and code < 0:
            cause = f"died of signal {-code} ({signal.strsignal(-code)})"
        return Died(
            Failure("crash", f"its process {cause}\n{output}".strip()),
            before_the_job=not self._is_ready,
            from_outside=code in (-signal.SIGKILL, -signal.SIGTERM),
        )

    def _last_output(self) -> str:
        size = self._output.seek(0, os.SEEK_END)
        self._output.seek(0)
        kept = self._output.read(2 * _OUTPUT_KEPT_BYTES)
        if size > len(kept):
            # The cause of a fault is usually printed first, and where it happened last.
            self._output.seek(size - _OUTPUT_KEPT_BYTES)
            start, end = kept[:_OUTPUT_KEPT_BYTES], self._output.read()
            whole_lines = start.rpartition(b"\n")[0] or start, end.partition(b"\n")[2] or end
            kept = b"\n...\n".join(whole_lines)
        return without_escapes(kept.decode(errors="replace"))


class Node:
    """A node is a machine that runs worker processes: this one, or in a subclass another."""

    name: str | None = None
    """The node's devices have this name as their `node`. It is None for this machine."""

    @property
    def cores(self) -> int:
        return host.usable_cpu_count()

    @property
    def loss(self) -> str | None:
        """Returns why the node can no longer be reached, or None while it can."""
        return None

    def start(self, preload: Sequence[str], timeout_s: float, *, niceness: int = 0) -> JobProcess:
        return WorkerProcess(preload, timeout_s, niceness=niceness)


HERE = Node()
