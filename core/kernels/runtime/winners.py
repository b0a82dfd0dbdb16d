"""This module finds and binds a session's winners for a program that calls them."""

import functools
import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from rocmtune.core.errors import InputError
from rocmtune.core.hardware import identity
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.shape import aiter_paddings
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.reduction.workload import RmsNorm
from rocmtune.core.kernels.runtime.winners_file import WinnerRow
from rocmtune.core.kernels.tensors import TORCH_DTYPE_NAMES
from rocmtune.core.measure.contracts import Kernel, Workload
from rocmtune.core.session.records import Environment, describe

_MOST_MISSES_KEPT = 10_000
DTYPE_NAMES = {getattr(torch, torch_name): name for name, torch_name in TORCH_DTYPE_NAMES.items()}


def _environment_of(device: torch.device) -> Environment:
    return identity.inspect("cpu" if device.type == "cpu" else str(device.index))[0]


class Winners:
    """This holds the winners that the Python API runs, and binds each on its first use."""

    def __init__(self, rows: Sequence[WinnerRow], *, pad_m: bool = False) -> None:
        self.rows = {
            registry.workload(row.winner.family, row.winner.spec): row
            for row in rows
            if row.winner.replaces_baseline and registry.sizes(row.winner.family)
        }
        self._pad_m = pad_m
        self._bound: dict[tuple[Workload, torch.device], Kernel | None] = {}

    def kernel_for(self, workload: Workload, device: torch.device) -> Kernel | None:
        """Returns the kernel that replaces torch's for this workload, or None if there is none."""
        if (workload, device) not in self._bound:
            tuned = next((each for each in self._stand_ins(workload) if each in self.rows), None)
            row = self.rows[tuned] if tuned else None
            kernel = _bind(row, tuned, workload, _environment_of(device)) if row and tuned else None
            if len(self._bound) > len(self.rows) + _MOST_MISSES_KEPT:
                # A server meets a new M with nearly every prompt.
                self._bound = {key: each for key, each in self._bound.items() if each}
            self._bound[workload, device] = kernel
            _log_lookup(workload, row if kernel else None)
        return self._bound[workload, device]

    def _stand_ins(self, workload: Workload) -> list[Workload]:
        """Returns the workloads whose winners may serve this one, the closest first."""
        if isinstance(workload, RmsNorm):
            # eps is an argument of the kernel, so a winner holds for any.
            return [replace(workload, eps=RmsNorm.eps)]
        if self._pad_m and isinstance(workload, Gemm) and workload.batch == 1 and workload.m:
            padded = [workload.m, *(m for m, _ in aiter_paddings(workload.m, workload.n))]
            return [replace(workload, m=m) for m in padded if m >= workload.m]
        return [workload]


def _bind(row: WinnerRow, tuned: Workload, workload: Workload, now: Environment) -> Kernel | None:
    """Returns the winner's kernel. Warns and returns None if it was tuned elsewhere."""
    winner = row.winner
    now = replace(now, providers=registry.revisions())
    then = replace(
        now,
        name=winner.device,
        arch=winner.arch,
        compute_units=winner.compute_units,
        toolchain=winner.toolchain,
        providers=winner.kernel_revisions,
    )
    if differences := then.differences(now):
        warnings.warn(
            f"these winners were tuned elsewhere ({'; '.join(differences)}), "
            "so torch's own kernel runs instead",
            stacklevel=4,
        )
        return None
    provider = registry.provider(winner.family, winner.provider)
    space = provider.space(tuned, now)
    if space is None or winner.params not in space:
        raise InputError(f"{row.place}: {winner.params} is not a {winner.provider} candidate")
    return provider.bind(workload, winner.params, now)


def are_as_timed(tensors: Sequence[torch.Tensor]) -> bool:
    """Returns whether the tensors are like those that a winner was timed on.

    They must be contiguous, aligned and on the current device, and need neither autograd nor
    autocast.
    """
    first = tensors[0]
    is_current_gpu = first.is_cuda and first.device.index == torch.cuda.current_device()
    if not (is_current_gpu or first.is_cpu) or torch.is_autocast_enabled(first.device.type):
        return False
    return all(
        tensor.device == first.device
        and tensor.is_contiguous()
        and tensor.data_ptr() % 16 == 0
        and not (tensor.requires_grad and torch.is_grad_enabled())
        for tensor in tensors
    )


def _log_lookup(workload: Workload, row: WinnerRow | None) -> None:
    """Logs whether a shape has a winner, if AITER_LOG_TUNED_CONFIG is set.

    A 16-bit GEMM's miss has the form of AITER's, so that `rocmtune configs harvest` reads both.
    """
    if os.environ.get("AITER_LOG_TUNED_CONFIG", "0") in ("", "0"):
        return
    if row is None:
        outcome = "not found tuned config in rocmtune, will use default config!"
    else:
        winner = row.winner
        outcome = (
            f"is tuned as M:{winner.M} in {row.place}: {winner.provider} {describe(winner.params)}"
        )
    _logger().info("shape is %s, %s", _shape_text(workload), outcome)


def _shape_text(workload: Workload) -> str:
    if not isinstance(workload, Gemm) or workload.is_scaled or workload.batch > 1:
        return repr(workload)
    dtype = f"'torch.{TORCH_DTYPE_NAMES[workload.dtype]}'"
    sizes = f"M:{workload.m}, N:{workload.n}, K:{workload.k}"
    return f"{sizes} dtype={dtype} otype={dtype} bias={workload.bias}"


@functools.cache
def _logger() -> logging.Logger:
    logger = logging.getLogger("rocmtune.dispatch")
    logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[rocmtune] %(message)s"))
        logger.addHandler(handler)
    return logger
