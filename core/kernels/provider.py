"""This module defines the provider interface, and helps to write one that wraps a library."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from rocmtune.core.kernels.space import Space
from rocmtune.core.measure import triton_binary
from rocmtune.core.measure.contracts import Kernel, Workload
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.workers.jobs import Binary

if TYPE_CHECKING:
    from torch import Tensor


W = TypeVar("W", bound=Workload)


class Provider(ABC, Generic[W]):
    """A provider offers one family's candidates, and turns each into a kernel.

    Instances are sent to workers by pickle. The engine calls `space` and `binaries`, so these must
    not import torch.
    """

    name: str
    revision: int
    """Raise this whenever a candidate's timing may change. It is part of a session's fingerprint.
    """
    compiles_at_launch: bool = False
    """Its candidates launch Triton kernels that `binaries` cannot describe, such as a stack's.

    The pool then compiles what a candidate's first run asks for, and imports the kernels' modules
    to do so.
    """

    @abstractmethod
    def space(self, workload: W, environment: Environment) -> Space | None:
        """Returns the candidates for this workload on this device, or None if there are none."""

    def binaries(self, workload: W, params: Params, environment: Environment) -> Sequence[Binary]:
        """Returns what the compile pool should build before the candidate runs."""
        return []

    def warm_up(self, workload: W) -> None:
        """Imports or compiles what a new worker needs first, free of a candidate's time limit.

        It is called only on a family's baseline.
        """
        return

    @abstractmethod
    def bind(self, workload: W, params: Params, environment: Environment) -> Kernel:
        """Returns the kernel of one candidate. The baseline's `params` are empty."""


class TritonProvider(Provider[W]):
    """This is the base of the providers whose candidates are rocmtune's own Triton kernels."""

    name = "triton"

    def __init__(self, load: triton_binary.Loader = triton_binary.load) -> None:
        """Takes the function that loads a binary. Tests pass one that runs Triton's interpreter."""
        self._load = load


class ListedProvider(Provider[W]):
    """This is the base of the providers whose candidates are listed by a target's discovery."""

    revision = 1

    def space(self, workload: W, environment: Environment) -> None:
        return None


def allocating_kernel(
    run: Callable[[Sequence[Tensor], Tensor, Tensor], Sequence[Tensor]],
    prepack: Mapping[int, Callable[[Tensor], Tensor]] | None = None,
) -> Kernel:
    """Returns the kernel of a function that allocates its own outputs.

    In its first call new tensors start as NaN, so an output that it does not write fails the check.
    """
    is_first = True

    def guarded(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> Sequence[Tensor]:
        nonlocal is_first
        with _new_tensors_poisoned(is_first and not is_capturing(out)):
            is_first = False
            return run(inputs, out, workspace)

    return Kernel(guarded, prepack=prepack or {}, returns_outputs=True)


def is_capturing(out: Tensor) -> bool:
    """Returns whether a graph is being captured on the tensor's GPU."""
    import torch

    return out.is_cuda and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _new_tensors_poisoned(is_wanted: bool) -> Iterator[None]:
    """Makes torch fill new tensors with NaN, as it does in its deterministic mode.

    Otherwise `torch.empty` could hand a candidate the memory that holds an earlier one's right
    answer.
    """
    import torch

    if not is_wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
