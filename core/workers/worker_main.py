"""This is the program of a worker process. It runs jobs until the engine is gone."""

import contextlib
import gc
import importlib
import os
import pickle
import resource
import sys
import time
from collections import deque
from multiprocessing.connection import Connection

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.session import access
from rocmtune.core.workers.garbage import no_collection
from rocmtune.core.workers.jobs import Cancelled, CandidateError, Job
from rocmtune.core.workers.process import CANCEL, HEARTBEAT, READY, Done, Raised, describe_exception

# Each one wakes the engine, which on a small machine takes a core from the measurement.
_HEARTBEAT_INTERVAL_S = 0.25


class _Inbox:
    """The inbox holds the jobs that await their turn. A cancellation covers all that came before.

    A job stays pickled until its turn, as loading it may import code that fails or takes long.
    """

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._jobs: deque[bytes] = deque()
        self._cancelled_count = 0

    def next_job(self) -> bytes:
        """Waits for a job, which counts as unfinished until `finish_job`."""
        while not self._jobs:
            self._receive()
        return self._jobs[0]

    def finish_job(self) -> None:
        self._jobs.popleft()
        self._cancelled_count = max(0, self._cancelled_count - 1)

    def is_job_cancelled(self) -> bool:
        while self._channel.poll():
            self._receive()
        return self._cancelled_count > 0

    def _receive(self) -> None:
        if (message := self._channel.recv_bytes()) == CANCEL:
            self._cancelled_count = len(self._jobs)
        else:
            self._jobs.append(message)


def _run(job: Job, channel: Connection, inbox: _Inbox) -> Done | Raised:
    last_sent_at = time.monotonic()

    def heartbeat() -> None:
        nonlocal last_sent_at
        if inbox.is_job_cancelled():
            raise Cancelled
        if time.monotonic() - last_sent_at > _HEARTBEAT_INTERVAL_S:
            channel.send(HEARTBEAT)
            last_sent_at = time.monotonic()

    try:
        heartbeat()
        return Done(job.run(heartbeat))
    except Cancelled:
        return Done(None)
    except RocmtuneError as error:
        return Raised(str(error), was_foreseen=True, exit_code=error.exit_code)
    except CandidateError as error:
        return Raised(str(error), was_foreseen=True, kind=error.failure.kind)
    except Exception as error:
        return Raised(describe_exception(error))


def main(descriptor: str, niceness: str, *preload: str) -> None:
    os.nice(int(niceness))
    # A library may put another file in the place of standard output.
    output = os.dup(sys.stdout.fileno())
    access.restore_usual_umask()
    # Crashes are routine here, and the core dump of a GPU process takes minutes to write.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # What imports make stays, and searching it for garbage is a fifth of the start.
    with no_collection():
        for module in preload:
            importlib.import_module(module)
        gc.freeze()
    channel = Connection(int(descriptor))
    with contextlib.suppress(EOFError, ConnectionError):
        channel.send(READY)
        inbox = _Inbox(channel)
        while True:
            pickled = inbox.next_job()
            # The engine quotes this file if the job crashes, so it must hold no earlier output.
            os.ftruncate(output, 0)
            os.lseek(output, 0, os.SEEK_SET)
            channel.send(_run(pickle.loads(pickled), channel, inbox))
            inbox.finish_job()


if __name__ == "__main__":
    main(*sys.argv[1:])
