"""The interfaces that a kernel family and a provider of its candidates implement."""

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
    """Instances are sent to workers by pickle. Only `bind` may import torch."""

    name: str
    revision: int
    """Part of the session's fingerprint; raised whenever a candidate's timing may change."""

    @abstractmethod
    def space(self, workload: W, environment: Environment) -> Space | None:
        """None where it has nothing to offer."""

    def binaries(self, workload: W, params: Params, environment: Environment) -> Sequence[Binary]:
        """What to compile before the candidate runs."""
        return []

    def warm_up(self, workload: W) -> None:
        """Of a baseline: what a new worker must import or compile first, however long it takes."""
        return

    @abstractmethod
    def bind(self, workload: W, params: Params, environment: Environment) -> Kernel: ...


class TritonProvider(Provider[W]):
    name = "triton"

    def __init__(self, load: triton_binary.Loader = triton_binary.load) -> None:
        """Tests pass a loader that runs Triton's interpreter."""
        self._load = load


class ListedProvider(Provider[W]):
    """Its candidates are those that the target's discovery listed."""

    revision = 1

    def space(self, workload: W, environment: Environment) -> None:
        return None


def allocating_kernel(
    run: Callable[[Sequence[Tensor], Tensor, Tensor], Sequence[Tensor]],
    prepack: Mapping[int, Callable[[Tensor], Tensor]] | None = None,
) -> Kernel:
    is_first = True

    def guarded(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> Sequence[Tensor]:
        nonlocal is_first
        with _new_tensors_poisoned(is_first and not is_capturing(out)):
            is_first = False
            return run(inputs, out, workspace)

    return Kernel(guarded, prepack=prepack or {}, returns_outputs=True)


def is_capturing(out: Tensor) -> bool:
    import torch

    return out.is_cuda and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _new_tensors_poisoned(is_wanted: bool) -> Iterator[None]:
    """`torch.empty` would hand a candidate the memory that holds an earlier one's right answer.
    In its deterministic mode, torch fills such tensors with NaN."""
    import torch

    if not is_wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
