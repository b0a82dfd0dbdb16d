"""This module does one rank's part in checking and timing a collective."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.kernels import tensors
from rocmtune.core.workers.jobs import CandidateError, Heartbeat

if TYPE_CHECKING:
    from torch import Tensor

    from rocmtune.core.measure.timers import Call, Timer

# The same on every rank, so it cannot depend on a timing.
_BYTES_IN_A_BUNDLE = 32 << 20
_MOST_RUNS_IN_A_BUNDLE = 32
# Small enough that 16 bits hold any sum of these exactly.
_PATTERN_PERIOD = 13


@dataclass(frozen=True)
class Place:
    """A place says which rank a process is, and where it meets the others."""

    rank: int
    ranks: int
    device: str
    store_path: str


@dataclass(frozen=True)
class Collective:
    """A collective is one operation at one size and dtype."""

    family: str
    size_bytes: int
    """This is the size of the larger of one rank's input and output."""
    dtype: str


@dataclass(frozen=True)
class SampleJob:
    """This job takes one sample on one rank. A new collective is checked first."""

    place: Place
    collective: Collective

    def run(self, heartbeat: Heartbeat) -> float:
        import torch.distributed as dist

        timer = _joined(self.place)
        replay, runs = _prepared(self.place, self.collective)
        dist.barrier()
        return timer.sample_us(replay) / runs


@functools.cache
def _joined(place: Place) -> Timer:
    import torch
    import torch.distributed as dist

    from rocmtune.core.measure.timers import shared_timer

    # The ranks share one node, and need no port that others could reach.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    timer, is_cpu = shared_timer(place.device, 0), place.device == "cpu"
    torch.set_num_threads(1)
    dist.init_process_group(
        # torch calls RCCL nccl too.
        "gloo" if is_cpu else "nccl",
        init_method=f"file://{place.store_path}",
        rank=place.rank,
        world_size=place.ranks,
        device_id=None if is_cpu else timer.device,
    )
    return timer


@functools.lru_cache(maxsize=1)
def _prepared(place: Place, collective: Collective) -> tuple[Call, int]:
    import torch

    timer = _joined(place)
    share = max(1, collective.size_bytes // tensors.ELEMENT_BYTES // place.ranks)
    positions = torch.arange(place.ranks * share, device=timer.device, dtype=torch.int32)

    def sent_by(rank: int) -> Tensor:
        values = (positions + 3 * rank) % _PATTERN_PERIOD
        return values.to(tensors.torch_dtype(collective.dtype)).view(place.ranks, share)

    call, result, expected = _call(collective.family, place, sent_by)
    call()
    if not torch.equal(result.flatten(), expected.flatten()):
        raise CandidateError("wrong", f"{collective.family} gave a wrong result")
    # Or a sum in place would grow without end.
    result.zero_()
    runs = max(1, min(_BYTES_IN_A_BUNDLE // collective.size_bytes, _MOST_RUNS_IN_A_BUNDLE))
    timer.synchronize()
    replay = timer.bundled([call] * runs)
    timer.sample_us(replay)
    return replay, runs


def _call(
    family: str, place: Place, sent_by: Callable[[int], Tensor]
) -> tuple[Call, Tensor, Tensor]:
    """Returns the collective's call, the tensor that it fills, and what that should then hold."""
    import torch
    import torch.distributed as dist

    own, everyone = sent_by(place.rank).flatten(), range(place.ranks)
    if family in ("all_reduce", "reduce_scatter"):
        total = functools.reduce(torch.add, map(sent_by, everyone))
        if family == "all_reduce":
            return lambda: dist.all_reduce(own), own, total
        part = torch.full_like(total[0], torch.nan)
        return lambda: dist.reduce_scatter_tensor(part, own), part, total[place.rank]
    out = torch.full_like(own, torch.nan)
    if family == "all_gather":
        first = sent_by(place.rank)[0].clone()
        gathered = torch.cat([sent_by(rank)[0] for rank in everyone])
        return lambda: dist.all_gather_into_tensor(out, first), out, gathered
    exchanged = torch.cat([sent_by(rank)[place.rank] for rank in everyone])
    return lambda: dist.all_to_all_single(out, own), out, exchanged
