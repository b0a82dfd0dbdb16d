"""Checks a winner that is a kernel of our own, and its tensors, before it replaces a library's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import hooks, winners

if TYPE_CHECKING:
    from torch import Tensor

_ALIGNMENT_BYTES = 16
_LARGEST_RELATIVE_ERROR = 0.02
_is_right: dict[str, bool] = {}


def passing(
    kind: str, check: Callable[[winners.Entry, str], None], device_type: str
) -> list[winners.Entry]:
    """Returns the winners for which `check` raises nothing.

    Each is checked once. That also compiles it before any capture has begun.
    """
    for entry in winners.entries(kind):
        if repr(entry) not in _is_right:
            _is_right[repr(entry)] = False
            with hooks.stepping_aside(entry["name"]):
                check(entry, device_type)
                _is_right[repr(entry)] = True
    return [entry for entry in winners.entries(kind) if _is_right[repr(entry)]]


def random_tensors(entry: winners.Entry, device_type: str) -> Callable[..., Tensor]:
    """Returns a function that makes tensors of the entry's type from their sizes."""
    import torch

    [dtype] = [name for name, ours in winners.DTYPE_NAMES.items() if ours == entry["dtype"]]
    # A generator of its own leaves the server's random numbers as they would have been.
    return functools.partial(
        torch.randn,
        generator=torch.Generator(device_type).manual_seed(0),
        dtype=getattr(torch, dtype.removeprefix("torch.")),
        device=device_type,
    )


def require_alike(ours: Tensor, theirs: Tensor) -> None:
    if not (ours.float() - theirs).norm() <= _LARGEST_RELATIVE_ERROR * theirs.float().norm():
        raise ValueError("its result differs from torch's")


def is_plain(tensor: Tensor | None, shape: tuple[int, ...], like: Tensor) -> bool:
    """Returns whether a tensor is laid out as it was when the winner was timed."""
    return tensor is None or (
        (tensor.shape, tensor.dtype) == (shape, like.dtype)
        and tensor.is_contiguous()
        and tensor.data_ptr() % _ALIGNMENT_BYTES == 0
    )
