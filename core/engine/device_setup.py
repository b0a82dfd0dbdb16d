"""Finds an engine's devices, on this machine or in a cluster, and starts their first workers."""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from rocmtune.core.backends.registry import triton_modules
from rocmtune.core.engine import device_choice, resume
from rocmtune.core.errors import InputError, RocmtuneError, error_for
from rocmtune.core.hardware import host, stacks
from rocmtune.core.hardware.host import VISIBILITY_VARIABLES
from rocmtune.core.kernels import registry
from rocmtune.core.session.records import Device, Environment
from rocmtune.core.session.settings import BUILT_IN_STACK, Settings
from rocmtune.core.session.state import Session
from rocmtune.core.workers.compile_pool import CompilePool
from rocmtune.core.workers.executor import start_worker
from rocmtune.core.workers.hardware_jobs import InspectHostJob, InspectJob
from rocmtune.core.workers.jobs import Job
from rocmtune.core.workers.process import (
    HERE,
    Died,
    Ending,
    JobProcess,
    Node,
    Raised,
    WorkerProcess,
)

T = TypeVar("T")
_TICK_S = 0.1


class StoppedError(Exception):
    """The session was stopped before it had its devices."""


@dataclass(frozen=True)
class ReadyDevices:
    """These are the devices of a session, with the processes that are running for them."""

    environment: Environment
    warnings: list[str]
    first_workers: dict[Node, JobProcess]
    pool: CompilePool | None = None


class DeviceSetup:
    """A set-up chooses and inspects the devices. `wait` takes commands in the meantime."""

    def __init__(
        self,
        session: Session,
        settings: Settings,
        cleanup: contextlib.ExitStack,
        wait: Callable[[Sequence[JobProcess], float], None],
        is_stopping: Callable[[], bool],
    ) -> None:
        self._session, self._settings, self._cleanup = session, settings, cleanup
        self._wait, self._is_stopping = wait, is_stopping
        self._stack = resume.stack_for(session, settings)

    def for_a_server(self) -> ReadyDevices:
        job = (
            InspectHostJob()
            if self._settings.device == "cpu"
            else InspectJob(self._settings.device)
        )
        worker, found, _ = self._inspect_here(
            job, lambda: WorkerProcess([], self._settings.start_timeout_s), for_kernels=False
        )
        worker.kill()  # Its context holds memory that the server will want.
        # What kernels are compiled and timed with says nothing of a server's own stack.
        found = host.environment() if found.kind == "cpu" else found
        return ReadyDevices(replace(found, toolchain={}), [], {})

    def for_kernels(self) -> ReadyDevices:
        if self._settings.ray:
            return self._in_the_cluster(self._settings.ray)
        pool = self._pool_started_ahead()
        worker, found, warnings = self._inspect_here(
            InspectJob(self._settings.device),
            lambda: start_worker(self._settings),
            for_kernels=True,
        )
        if self._settings.device == "auto" and found.other_devices:
            found, warnings = self._on_idle_gpus(worker, found)
        found, more = stacks.with_stack(replace(found, providers=registry.revisions()), self._stack)
        return ReadyDevices(found, warnings + more, {HERE: worker}, pool)

    def _pool_started_ahead(self) -> CompilePool | None:
        """Starts the compile pool early, if Triton kernels are likely to be needed."""
        stack = stacks.detect() if self._stack == "auto" else self._stack
        gpus = host.gpu_count() if self._settings.device != "cpu" else 0
        families = {t.family for t in self._session.targets.values() if t.state != "done"}
        is_searching = bool(gpus and families) and not self._settings.collect
        if not (is_searching and stack != "torch" and stacks.is_installed("triton")):
            return None
        modules = ["rocmtune.core.measure.triton_ready"]
        if stack != BUILT_IN_STACK:
            # Importing a stack takes as long as compiling dozens of its kernels.
            modules += triton_modules(families, stack)
        pool = CompilePool(self._settings, {HERE: gpus})
        self._cleanup.callback(pool.close)
        pool.start_ahead(modules)
        return pool

    def _inspect_here(
        self, job: Job, start: Callable[[], JobProcess], *, for_kernels: bool
    ) -> tuple[JobProcess, Environment, list[str]]:
        for _ in range(2):
            worker = start()
            self._cleanup.callback(worker.kill)
            worker.submit(job, self._settings.start_timeout_s)
            self._import_the_search(for_kernels=for_kernels)
            ending = self._await(worker)
            if not (isinstance(ending, Died) and ending.from_outside):
                break
        return worker, *_inspected(ending)

    def _import_the_search(self, *, for_kernels: bool) -> None:
        """Imports the search's libraries, which takes seconds, while the workers import torch."""
        importlib.import_module("optuna")
        settings = self._settings
        is_modelled = for_kernels and settings.sampler == "model" and not settings.collect
        # A CPU's trials are slow enough to hide it, and its cores are better left to the worker.
        if is_modelled and settings.device != "cpu":
            from rocmtune.core.search import surrogate

            surrogate.preload_libraries()

    def _on_idle_gpus(self, worker: JobProcess, node: Environment) -> tuple[Environment, list[str]]:
        def inspect(*devices: Device) -> tuple[Environment, list[str]]:
            job = InspectJob(",".join(str(device.index) for device in devices))
            worker.submit(job, self._settings.start_timeout_s)
            return _inspected(self._await(worker))

        samples = device_choice.read_sensors(node, self._wait)
        recorded = self._session.run.environment
        chosen, notes = device_choice.choose_gpus(
            node, samples, lambda each: inspect(each)[0], recorded
        )
        environment, warnings = inspect(*chosen)
        return environment, warnings + notes

    def _in_the_cluster(self, address: str) -> ReadyDevices:
        # Some releases of Ray raise on import under such a mask, as Slurm sets. The engine uses no
        # GPU itself, and each node's own Ray says which of its GPUs are free.
        for name in VISIBILITY_VARIABLES:
            os.environ.pop(name, None)
        try:
            from rocmtune.core.workers.ray import connection
        except Exception as error:
            raise InputError(f"--ray: the installed Ray cannot be used: {error}") from None

        on_cpus, workers = self._settings.device == "cpu", {}
        self._in_a_thread(lambda: connection.connect(address))
        for node, count in connection.take_nodes(on_cpus=on_cpus).items():
            self._cleanup.callback(node.release)
            devices = "cpu" if on_cpus else ",".join(map(str, range(count)))
            workers[node] = start_worker(self._settings, node)
            job = device_choice.InspectNodeJob(devices, self._stack)
            workers[node].submit(job, self._settings.start_timeout_s)
        self._import_the_search(for_kernels=True)
        endings = {str(node.name): self._await(worker) for node, worker in workers.items()}
        chosen = device_choice.choose_nodes(endings, self._session.run.environment)
        names = {device.node for device in chosen.environment.devices}
        for node in [node for node in workers if node.name not in names]:
            node.release()
            del workers[node]
        return ReadyDevices(chosen.environment, chosen.warnings, dict(workers.items()))

    def _in_a_thread(self, work: Callable[[], None]) -> None:
        """Runs blocking work in a thread, where Ray cannot replace the engine's signal handlers."""
        outcome: Future[bool] = Future()

        def run() -> None:
            try:
                work()
                outcome.set_result(True)
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self._until(lambda: outcome.done() or None, [])
        outcome.result()

    def _await(self, worker: JobProcess) -> Ending:
        return self._until(worker.poll, [worker])

    def _until(self, poll: Callable[[], T | None], children: Sequence[JobProcess]) -> T:
        while (found := poll()) is None:
            if self._is_stopping():
                raise StoppedError
            self._wait(children, _TICK_S)
        return found


def _inspected(ending: Ending) -> tuple[Environment, list[str]]:
    if isinstance(ending, Died):
        raise RocmtuneError(f"the first worker could not start: {ending.failure.text}")
    if isinstance(ending, Raised):
        raise error_for(ending.text, ending.exit_code)
    return cast(tuple[Environment, list[str]], ending.value)
