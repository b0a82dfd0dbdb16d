"""The executor leases a session's devices to jobs, and keeps a replaceable worker for each."""

import fcntl
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rocmtune.core.session import lock, places
from rocmtune.core.session.records import Device
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import DeviceResult, Job
from rocmtune.core.workers.process import HERE, Done, Ending, JobProcess, Node, Raised

# Most jobs reach a heartbeat sooner, and a new worker takes seconds to start.
_CANCEL_GRACE_S = 1.0

WORKER_MODULES = ["rocmtune.core.measure.runner", "rocmtune.core.measure.buffers"]
"""A timing worker imports these, and so torch, before the deadline of its first job begins."""

Devices = tuple[Device, ...]


def start_worker(settings: Settings, node: Node = HERE, *more_modules: str) -> JobProcess:
    return node.start([*WORKER_MODULES, *more_modules], settings.start_timeout_s)


class GpuLocks:
    """These locks keep this user's other sessions off a GPU. CPU sessions share their cores."""

    def __init__(self) -> None:
        self.refused: set[Device] = set()
        self._descriptors: dict[str, int] = {}

    def take(self, device: Device) -> bool:
        """Locks the device, and returns False if another session holds it."""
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
    """A lease is a job's sole use of some devices. The job runs in the first device's worker."""

    devices: Devices
    kill_at: float | None = None
    """Once the job is cancelled, this is the monotonic time at which its worker is killed."""
    taken_at: float = field(default_factory=time.monotonic)


class Executor:
    """The executor runs at most one job on each device, and replaces workers that die or age.

    One more job may wait in a device's worker, so that the device does not wait for the engine.
    """

    def __init__(self, devices: Devices, first_workers: Mapping[Node, JobProcess]) -> None:
        """Takes over the one worker that each node has already, which found the node's devices."""
        self.devices = devices
        self.locks = GpuLocks()
        self._nodes = {node.name: node for node in first_workers}
        own = {node: [d for d in devices if d.node == node.name] for node in first_workers}
        self.device_counts = {node: len(its) for node, its in own.items()}
        self._workers = {own[node][0]: worker for node, worker in first_workers.items()}
        self._started_at = dict.fromkeys(self._workers, time.monotonic())
        self._spares: dict[Device, JobProcess] = {}
        self._leases: dict[Device, list[Lease]] = {}
        """This holds each leased device's leases, in the order of their jobs."""

    @property
    def children(self) -> list[JobProcess]:
        return list(self._workers.values())

    @property
    def free_devices(self) -> list[Device]:
        return [device for device in self.devices if device not in self._leases]

    def lease(self, choices: Sequence[Device], count: int) -> Lease | None:
        """Leases the first `count` choices that are free and on one node, or returns None."""
        by_node: dict[str | None, list[Device]] = defaultdict(list)
        for device in choices:
            is_free = device not in self._leases and not self._nodes[device.node].loss
            if is_free and self.locks.take(device):
                by_node[device.node].append(device)
                if len(by_node[device.node]) == count:
                    lease = Lease(tuple(by_node[device.node]))
                    self._leases |= {each: [lease] for each in lease.devices}
                    return lease
        return None

    def lease_next_turn(self, device: Device, settings: Settings) -> Lease | None:
        """Leases a device from the end of its present job, if the same worker can run both.

        Only this machine's workers can. A job for another node carries its binaries, and handing
        that much to a hung worker would block the node's agent.
        """
        leases, worker = self._leases.get(device, []), self._workers.get(device)
        is_alone = len(leases) == 1 and leases[0].devices == (device,) and not leases[0].kill_at
        if is_alone and device.node is None and worker and worker.jobs_run < settings.recycle_after:
            leases.append(Lease((device,)))
            return leases[-1]
        return None

    def submit(
        self, lease: Lease, job: Job, settings: Settings, *, started_after: float = -math.inf
    ) -> None:
        """Starts the job, in a new worker if the old one began before `started_after`, a monotonic
        time.
        """
        device = lease.devices[0]
        # Loaded kernels and graph pools pile up in a process until it ends.
        if device in self._workers and (
            self._workers[device].jobs_run >= settings.recycle_after
            or self._started_at[device] < started_after
        ):
            self._workers.pop(device).kill()
        if device not in self._workers:
            self._started_at[device] = time.monotonic()
            spare = self._spares.pop(device, None)
            self._workers[device] = spare or start_worker(settings, self._nodes[device.node])
        self._workers[device].submit(job, settings.run_timeout_s)

    def start_a_spare(self, device: Device, settings: Settings, modules: Sequence[str]) -> None:
        """Has the next worker of a device do its imports now. It opens the GPU only in its turn."""
        if device not in self._spares and device.node is None:
            self._spares[device] = start_worker(settings, HERE, *modules)

    def cancel(self, lease: Lease) -> None:
        """Cancels a lease's job, and with it any other in the same worker."""
        if lease.kill_at is None:
            device = lease.devices[0]
            is_over = self._workers[device].cancel()
            for each in self._leases[device]:
                each.kill_at = time.monotonic() + (0 if is_over else _CANCEL_GRACE_S)

    def collect(self) -> list[tuple[Lease, Ending]]:
        """Returns the jobs that have ended, with each device's in the order in which they ran.

        A job ends as `Done(None)` if it was cancelled, or was still waiting when its worker ended.
        """
        ended = []
        for device, worker in list(self._workers.items()):
            own = [lease for lease in self._leases.get(device, ()) if lease.devices[0] == device]
            ended += _endings_in(worker, deque(own))
            if worker.is_dead:
                del self._workers[device]
        for lease, _ in ended:
            for device in lease.devices:
                self._leases[device].remove(lease)
                if not self._leases[device]:
                    del self._leases[device]
        return ended

    def drop_lost_nodes(self) -> list[Node]:
        """Forgets and returns the lost nodes whose jobs have all been collected."""
        lost = [node for node in self._nodes.values() if node.loss]
        lost = [node for node in lost if all(d.node != node.name for d in self._workers)]
        for node in lost:
            del self._nodes[node.name], self.device_counts[node]
            self.devices = tuple(device for device in self.devices if device.node != node.name)
        return lost

    def close(self) -> None:
        for worker in (*self._workers.values(), *self._spares.values()):
            worker.kill()
        self._workers.clear()
        self._spares.clear()
        self._leases.clear()
        self.locks.close()


def _endings_in(worker: JobProcess, leases: deque[Lease]) -> list[tuple[Lease, Ending]]:
    """Returns the leases whose jobs have ended, and kills a worker that must not go on."""
    ended: list[tuple[Lease, Ending]] = []
    while not worker.is_dead and (ending := worker.poll()):
        if _spoils_the_worker(ending):
            worker.kill()
        if leases:
            lease = leases.popleft()
            ended.append((lease, ending if lease.kill_at is None else Done(None)))
    is_overdue = any(each.kill_at and each.kill_at <= time.monotonic() for each in leases)
    if is_overdue and worker.is_working:
        worker.kill()
    if is_overdue or worker.is_dead:
        ended += [(lease, Done(None)) for lease in leases]
    return ended


def _spoils_the_worker(ending: Ending) -> bool:
    if isinstance(ending, Done):
        return isinstance(ending.value, DeviceResult) and ending.value.device_is_lost
    return isinstance(ending, Raised) and not ending.was_foreseen
