"""Runs the hardware probe in a worker, outside any session, and keeps its result."""

import contextlib
from typing import Any

from rocmtune.core.errors import RocmtuneError, error_for
from rocmtune.core.hardware import probe_cache
from rocmtune.core.hardware.probe_cache import Probe
from rocmtune.core.io import progress
from rocmtune.core.io.files import write_atomically
from rocmtune.core.measure.probe import ProbeJob
from rocmtune.core.session.records import Environment
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.executor import WORKER_MODULES, GpuLocks
from rocmtune.core.workers.hardware_jobs import InspectJob
from rocmtune.core.workers.jobs import Job
from rocmtune.core.workers.process import Died, Raised, WorkerProcess


def probe_device(device: str, *, refresh: bool) -> tuple[Environment, Probe, bool]:
    """Returns the device, its probe, and whether that was measured now and not cached."""
    settings = Settings().overridden({"device": device})
    worker = WorkerProcess(WORKER_MODULES, settings.start_timeout_s)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(worker.kill)
        with progress.task("Looking at the device"):
            environment, _ = _run(worker, InspectJob(device), settings)
        if not refresh and (known := probe_cache.find(environment)):
            return environment, known, False
        locks = cleanup.enter_context(contextlib.closing(GpuLocks()))
        if not locks.take(environment.devices[0]):
            raise RocmtuneError("a session is tuning on that GPU; pause or stop it first")
        with progress.task(f"Measuring the throughput and bandwidth of {environment.name}"):
            probe: Probe = _run(worker, ProbeJob(environment), settings)
    if not probe.flops and not probe.streams:
        raise RocmtuneError(f"nothing could be measured: {probe.notes[0]}")
    path = probe_cache.path_for(probe.key)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, probe_cache.as_json(probe))
    return environment, probe, True


def detect(device: str) -> Environment:
    """Returns the hardware and software that a new worker finds for `--device`."""
    settings = Settings().overridden({"device": device})
    worker = WorkerProcess(WORKER_MODULES, settings.start_timeout_s)
    try:
        environment: Environment = _run(worker, InspectJob(device), settings)[0]
    finally:
        worker.kill()
    return environment


def _run(worker: WorkerProcess, job: Job, settings: Settings) -> Any:
    ending = worker.run_to_the_end(job, settings.compile_timeout_s)
    if isinstance(ending, Died):
        raise RocmtuneError(f"the worker failed: {ending.failure.text}")
    if isinstance(ending, Raised):
        raise error_for(ending.text, ending.exit_code)
    return ending.value
