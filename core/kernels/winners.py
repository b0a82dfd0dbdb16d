"""Binds a session's winners for a program that calls them."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from rocmtune.core.errors import InputError
from rocmtune.core.formats.winners import WinnerRow
from rocmtune.core.hardware import identity
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.tensors import TORCH_DTYPE_NAMES
from rocmtune.core.measure.contracts import Kernel, Workload
from rocmtune.core.session.records import Environment

DTYPE_NAMES = {getattr(torch, torch_name): name for name, torch_name in TORCH_DTYPE_NAMES.items()}


def environment_of(device: torch.device) -> Environment:
    return identity.inspect("cpu" if device.type == "cpu" else str(device.index))[0]


def bind_if_it_holds(row: WinnerRow, workload: Workload, now: Environment) -> Kernel | None:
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
    space = provider.space(workload, now)
    if space is None or winner.params not in space:
        raise InputError(f"{row.place}: {winner.params} is not a {winner.provider} candidate")
    return provider.bind(workload, winner.params, now)


def are_as_timed(tensors: Sequence[torch.Tensor]) -> bool:
    """Contiguous, aligned, on the current device, and with nothing for autograd or autocast."""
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
