"""Candidates that allocate their own outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rocmtune.core.measure.contracts import Kernel

if TYPE_CHECKING:
    from torch import Tensor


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
