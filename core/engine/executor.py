"""Leases this machine's devices to jobs, and keeps a replaceable worker for each."""

import fcntl
import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from rocmtune.core.measure.child import Child, Done, Ending, Raised
from rocmtune.core.measure.jobs import Job, JobResult
from rocmtune.core.session import lock, places
from rocmtune.core.session.records import Device
from rocmtune.core.session.settings import Settings

# Most jobs reach a heartbeat sooner, and a new worker takes seconds to start.
_CANCEL_GRACE_S = 1.0

Devices = tuple[Device, ...]


def start_worker(settings: Settings) -> Child:
    return Child(["rocmtune.core.measure.runner"], settings.start_timeout_s)


class GpuLocks:
    """Keeps this user's other sessions off a GPU. CPU sessions share the cores instead."""

    def __init__(self) -> None:
        self.refused: set[Device] = set()
        self._descriptors: dict[str, int] = {}

    def take(self, device: Device) -> bool:
        if device.uuid is None or device.uuid in self._descriptors:
            return True
        path = places.runtime_folder() / f"gpu-{device.uuid}.lock"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        if not lock.try_lock(descriptor, fcntl.LOCK_EX):
            os.close(descriptor)
            self.refused.add(device)
            return False
        self._descriptors[device.uuid] = descriptor
        return True

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


@dataclass(eq=False)
class Lease:
    """A job's sole use of some devices. It runs in the worker of the first."""

    devices: Devices
    kill_at: float | None = None
    """Set once the job is cancelled."""


class LocalExecutor:
    def __init__(self, devices: Devices, first_worker: Child) -> None:
        self.devices = devices
        self.locks = GpuLocks()
        self._workers = {devices[0]: first_worker}
        self._leases: list[Lease] = []

    @property
    def children(self) -> list[Child]:
        return list(self._workers.values())

    @property
    def free_devices(self) -> list[Device]:
        leased = {device for lease in self._leases for device in lease.devices}
        return [device for device in self.devices if device not in leased]

    def lease(self, choices: Sequence[Device], count: int) -> Lease | None:
        """The first `count` of the choices that neither this session nor another is using."""
        free = self.free_devices
        usable = (device for device in choices if device in free and self.locks.take(device))
        lease = Lease(tuple(itertools.islice(usable, count)))
        if len(lease.devices) < count:
            return None
        self._leases.append(lease)
        return lease

    def submit(self, lease: Lease, job: Job, settings: Settings) -> None:
        device = lease.devices[0]
        # Loaded kernels and graph pools pile up in a process until it ends.
        if device in self._workers and self._workers[device].jobs_run >= settings.recycle_after:
            self._workers.pop(device).kill()
        if device not in self._workers:
            self._workers[device] = start_worker(settings)
        self._workers[device].submit(job, settings.run_timeout_s)

    def cancel(self, lease: Lease) -> None:
        if lease.kill_at is None:
            is_over = self._workers[lease.devices[0]].cancel()
            lease.kill_at = time.monotonic() + (0 if is_over else _CANCEL_GRACE_S)

    def collect(self) -> list[tuple[Lease, Ending]]:
        """The jobs that have ended. A cancelled one ends as `Done(None)`, whatever it found."""
        ended = []
        leases = {lease.devices[0]: lease for lease in self._leases}
        for device, worker in list(self._workers.items()):
            lease, ending = leases.get(device), worker.poll()
            if _spoils_the_worker(ending):
                worker.kill()
            if lease and lease.kill_at is not None:
                if ending is None and time.monotonic() < lease.kill_at:
                    continue
                if worker.is_working:
                    worker.kill()
                ending = Done(None)
            if worker.is_dead:
                del self._workers[device]
            if lease and ending:
                self._leases.remove(lease)
                ended.append((lease, ending))
        return ended

    def close(self) -> None:
        for worker in self._workers.values():
            worker.kill()
        self._workers.clear()
        self._leases.clear()
        self.locks.close()


def _spoils_the_worker(ending: Ending | None) -> bool:
    if isinstance(ending, Done):
        return isinstance(ending.value, JobResult) and ending.value.device_is_lost
    return isinstance(ending, Raised) and not ending.was_foreseen
