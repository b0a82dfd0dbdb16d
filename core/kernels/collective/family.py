"""This module describes the collective families, and times them in a group of rank processes."""

import functools
import os
import tempfile
import time
from dataclasses import dataclass
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.kernels.collective.rank import Collective, Place, SampleJob
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.provider import ListedProvider
from rocmtune.core.kernels.registry import COLLECTIVES
from rocmtune.core.kernels.tensors import require_16_bits
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.measure.reported_times import ReportedTimesJob
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.workers.jobs import CandidateError, Heartbeat
from rocmtune.core.workers.process import Done, Raised, WorkerProcess

_MOST_RANKS = 8
_POLL_S = 0.002


class Distributed(ListedProvider[Any]):
    """This baseline only names torch.distributed. The family's timer is what runs it."""

    name = "torch.distributed"

    def bind(self, workload: Any, params: Params, environment: Environment) -> Kernel:
        raise InputError("a collective runs only among its ranks")


class _Group:
    """A group has one process for each rank. A worker keeps it from one timing to the next."""

    def __init__(self, devices: list[str], start_timeout_s: float) -> None:
        self.devices, self.is_new = devices, True
        # It has no name, so it leaves nothing behind when the worker is killed.
        self._store = tempfile.TemporaryFile()  # noqa: SIM115
        self._ranks = [WorkerProcess(["torch.distributed"], start_timeout_s) for _ in devices]

    def times_us(
        self, collective: Collective, timeout_s: float, heartbeat: Heartbeat
    ) -> list[float]:
        store_path = f"/proc/{os.getpid()}/fd/{self._store.fileno()}"
        for index, (rank, device) in enumerate(zip(self._ranks, self.devices, strict=True)):
            place = Place(index, len(self._ranks), device, store_path)
            rank.submit(SampleJob(place, collective), timeout_s)
        self.is_new, waiting, found = False, dict(enumerate(self._ranks)), []
        while waiting:
            heartbeat()
            time.sleep(_POLL_S)
            for index, rank in list(waiting.items()):
                if isinstance(ending := rank.poll(), Done):
                    assert isinstance(ending.value, float)
                    found.append(ending.value)
                    del waiting[index]
                elif ending:
                    kind = ending.kind if isinstance(ending, Raised) else ending.failure.kind
                    raise CandidateError(kind, f"rank {index}: {ending.text}")
        return found

    def close(self) -> None:
        for rank in self._ranks:
            rank.kill()
        self._store.close()


_groups: list[_Group] = []


@dataclass(frozen=True)
class CollectiveTimer:
    """This timer runs one collective on every rank, and starts the ranks if they are not there."""

    family: str
    spec: Params

    def time_us(self, params: Params, job: ReportedTimesJob, heartbeat: Heartbeat) -> float:
        ranks, settings = int(self.spec["ranks"]), job.settings
        if ranks > _MOST_RANKS:
            raise CandidateError("error", f"collectives are timed on up to {_MOST_RANKS} ranks")
        dtype = require_16_bits(self.spec["dtype"], "collectives")
        is_cpu = job.environment.kind == "cpu"
        devices = ["cpu"] * ranks if is_cpu else [f"cuda:{d.index}" for d in job.devices]
        if _groups and _groups[0].devices != devices:
            _groups.pop().close()
        if not _groups:
            _groups.append(_Group(devices, settings.start_timeout_s))
        timeout_s = settings.start_timeout_s if _groups[0].is_new else settings.run_timeout_s
        try:
            collective = Collective(self.family, int(self.spec["bytes"]), dtype)
            # The ranks end together, so the one that began last has not timed a wait for the rest.
            return min(_groups[0].times_us(collective, timeout_s, heartbeat))
        except BaseException:
            # The other ranks may be waiting for one that will never come.
            _groups.pop().close()
            raise


def families() -> list[Family]:
    return [
        Family(
            name,
            None,
            Distributed(),
            external_timer=functools.partial(CollectiveTimer, name),
            sizes=("ranks", "bytes"),
            label=functools.partial(_label, name),
            device_count=lambda spec: int(spec["ranks"]),
        )
        for name in COLLECTIVES
    ]


def _label(family_name: str, spec: Params) -> str:
    return f"{family_name} {spec['bytes']} B on {spec['ranks']} {spec['dtype']}"
