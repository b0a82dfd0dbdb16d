"""This module holds a workload's tensors on one device, and checks a kernel against them."""

import copy
import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from rocmtune.core.measure.accuracy import CHUNK_ELEMENTS, Reference, tolerance_for
from rocmtune.core.measure.contracts import Kernel, Workload, WrongResultError
from rocmtune.core.measure.timers import Call
from rocmtune.core.session.records import Environment
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import Heartbeat

_GUARD_ELEMENTS = 4096
_MIB = 1 << 20
_SMALLEST_GAP_MIB, _LARGEST_GAP_MIB = 64, 512


def rotation_bytes(settings: Settings, environment: Environment) -> int:
    """Returns how much other memory is read between two uses of an input."""
    return int(settings.rotate_factor * environment.cache_bytes) if settings.cache == "cold" else 0


def input_copies(workload: Workload, settings: Settings, environment: Environment) -> int:
    """Returns enough copies that a bundle meets one again only after a whole rotation.

    Between bundles the timer sweeps the cache, so more copies than runs in a bundle are not needed.
    """
    for_rotation = math.ceil(rotation_bytes(settings, environment) / workload.read_bytes)
    affordable = environment.memory_bytes // 4 // workload.input_bytes
    return max(1, min(for_rotation, affordable, settings.bundle or settings.max_bundle))


def bytes_needed(workload: Workload, copies: int) -> int:
    """Returns the memory for the inputs and their copies, the output, and the check's tensors."""
    elements = math.prod(workload.output_shape)
    output_and_reference = elements * (workload.output_dtype.itemsize + 4)
    temporaries = 4 * 4 * min(elements, CHUNK_ELEMENTS)
    return (copies + 3) * workload.input_bytes + output_and_reference + temporaries


def _have_the_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares two tensors as bytes, since not every torch can compare fp8."""
    return torch.equal(
        *(tensor.reshape(-1).contiguous().view(torch.uint8) for tensor in (first, second))
    )


class BenchmarkBuffers:
    """The buffers of a workload are its rotated inputs, its guarded output and its reference."""

    def __init__(self, workload: Workload, device: torch.device, copies: int, seed: int) -> None:
        generator = torch.Generator(device).manual_seed(seed % 2**63)
        self._pristine = workload.make_inputs(generator)
        self._reference = Reference.of(workload, self._pristine)
        self._copy_the_inputs(copies)
        elements = math.prod(workload.output_shape) + 2 * _GUARD_ELEMENTS
        self._guarded = torch.empty(elements, dtype=workload.output_dtype, device=device)
        self._out = self._guarded[_GUARD_ELEMENTS:-_GUARD_ELEMENTS].view(workload.output_shape)
        self._workload = workload
        self._returned = WeakTensorKeyDictionary()
        """This holds the latest outputs of each kernel that makes its own, by its workspace."""

    def elsewhere(self, count: int, free_bytes: int) -> list["BenchmarkBuffers"]:
        """Returns up to `count` more buffers for timing, with their inputs and output in other
        memory.

        Their outputs have no guards, and so are aligned as a program's own would be.
        """
        own_bytes = self._out.nbytes + sum(t.nbytes for inputs in self._copies for t in inputs)
        gap_bytes = _LARGEST_GAP_MIB * _MIB if self._out.is_cuda else 0
        count = min(count, free_bytes // (2 * own_bytes + gap_bytes) // 2)
        if count and self._out.is_cuda:
            # Or they would all be cut from the blocks that earlier shapes have left behind.
            torch.cuda.empty_cache()
        gaps, others = [], []
        for _ in range(count):
            if self._out.is_cuda:
                # Neighbouring allocations behave alike, and evenly spaced ones may too.
                size = random.randint(_SMALLEST_GAP_MIB, _LARGEST_GAP_MIB) * _MIB
                gaps.append(torch.empty(size, dtype=torch.uint8, device=self._out.device))
            other = copy.copy(self)
            other._copy_the_inputs(len(self._copies))
            other._out = torch.empty_like(self._out)
            others.append(other)
        return others

    def _copy_the_inputs(self, copies: int) -> None:
        self._copies = [[tensor.clone() for tensor in self._pristine] for _ in range(copies)]
        self._input_addresses = {
            tensor.untyped_storage().data_ptr() for inputs in self._copies for tensor in inputs
        }

    def workspace_for(self, kernel: Kernel) -> torch.Tensor:
        return torch.empty(kernel.workspace_floats, dtype=torch.float32, device=self._out.device)

    def calls(self, kernel: Kernel, workspace: torch.Tensor, count: int) -> list[Call]:
        """Returns `count` calls of the kernel, each on the next copy of the inputs."""

        def keeping_outputs(*arguments: Any) -> None:
            # Dropped first, so that each run gets the same memory, as each run's `out` is.
            self._returned.pop(workspace, None)
            self._returned[workspace] = kernel.run(*arguments)

        run = keeping_outputs if kernel.returns_outputs else kernel.run
        distinct: list[Call] = [
            functools.partial(run, kernel.packed(inputs), self._out, workspace)
            for inputs in self._copies[:count]
        ]
        return [distinct[index % len(distinct)] for index in range(count)]

    def check_alone(self, kernel: Kernel, tolerance_eps: float) -> float:
        """Runs the kernel once with a workspace of its own, and checks it as `check` does."""
        workspace = self.workspace_for(kernel)
        return self.check(self.calls(kernel, workspace, 1)[0], workspace, tolerance_eps)

    def check(
        self,
        call: Call,
        workspace: torch.Tensor,
        tolerance_eps: float,
        heartbeat: Heartbeat = lambda: None,
    ) -> float:
        """Makes the call and returns its error. Raises WrongResultError if anything is wrong."""
        # Or an earlier candidate's right answer would stand in for a write that is missing.
        self._guarded.fill_(math.nan)
        workspace.fill_(math.nan)
        for output in self._returned.get(workspace, ()):
            # One that is only a view of an input must not take that input with it.
            if (
                output.is_floating_point()
                and output.untyped_storage().data_ptr() not in self._input_addresses
            ):
                output.fill_(math.nan)
        call()
        if outputs := self._returned.get(workspace):
            self._out.copy_(
                torch.stack([each.to(self._out.dtype) for each in outputs]).view(self._out.shape)
            )
        if not all(map(_have_the_same_bits, self._copies[0], self._pristine)):
            self._restore_inputs()
            raise WrongResultError("it changed its inputs")
        guards: Sequence[torch.Tensor] = (
            self._guarded[:_GUARD_ELEMENTS],
            self._guarded[-_GUARD_ELEMENTS:],
        )
        if not torch.cat(list(guards)).isnan().all():
            raise WrongResultError("it wrote outside its output")
        tolerance = tolerance_for(self._workload, tolerance_eps)
        return self._reference.check(self._out, tolerance, heartbeat)

    def _restore_inputs(self) -> None:
        for inputs in self._copies:
            for tensor, pristine in zip(inputs, self._pristine, strict=True):
                tensor.copy_(pristine)
