"""This is the program of a worker process. It runs jobs until the engine is gone."""

import contextlib
import gc
import importlib
import os
import resource
import sys
import time
from multiprocessing.connection import Connection

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.session import access
from rocmtune.core.workers.garbage import no_collection
from rocmtune.core.workers.jobs import Cancelled, CandidateError, Job
from rocmtune.core.workers.process import CANCEL, HEARTBEAT, READY, Done, Raised, describe_exception

# Each one wakes the engine, which on a small machine takes a core from the measurement.
_HEARTBEAT_INTERVAL_S = 0.25


def _run(job: Job, channel: Connection) -> Done | Raised:
    last_sent_at = time.monotonic()

    def heartbeat() -> None:
        nonlocal last_sent_at
        if channel.poll():
            raise Cancelled
        if time.monotonic() - last_sent_at > _HEARTBEAT_INTERVAL_S:
            channel.send(HEARTBEAT)
            last_sent_at = time.monotonic()

    try:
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
        while True:
            message = channel.recv()
            if message != CANCEL:
                channel.send(_run(message, channel))


if __name__ == "__main__":
    main(*sys.argv[1:])
