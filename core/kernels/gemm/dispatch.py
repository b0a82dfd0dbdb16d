"""A drop-in for `torch.nn.functional.linear` that runs a session's winners."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from rocmtune.core.errors import InputError
from rocmtune.core.formats.winners import WinnerRow
from rocmtune.core.hardware import identity
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.gemm.workload import TORCH_DTYPE_NAMES, Gemm
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Environment

_SPOTS_CHECKED = 64
_DTYPES = {getattr(torch, torch_name): name for name, torch_name in TORCH_DTYPE_NAMES.items()}


@dataclass
class _Bound:
    kernel: Kernel
    packed_weights: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary)

    def packed(self, weight: torch.Tensor) -> torch.Tensor:
        if 1 not in self.kernel.prepack:
            return weight
        version = weight.data_ptr(), 0 if weight.is_inference() else weight._version
        # A write through `.data` leaves the version as it was, so some values are compared too.
        spots = weight.detach().view(-1)[:: max(1, weight.numel() // _SPOTS_CHECKED) | 1]
        known = self.packed_weights.get(weight)
        if known is None or known[0] != version or not torch.equal(known[2], spots):
            # Detached, or a packed form that is the weight itself would keep its own key alive.
            known = version, self.kernel.prepack[1](weight.detach()), spots.clone()
            self.packed_weights[weight] = known
        packed: torch.Tensor = known[1]
        return packed


class TunedLinear:
    def __init__(self, rows: Sequence[WinnerRow]) -> None:
        self._rows = {
            Gemm(w.M, w.N, w.K, w.dtype, w.bias): row
            for row in rows
            if (w := row.winner).family == "gemm" and w.replaces_baseline
        }
        self._bound: dict[tuple[Gemm, torch.device], _Bound | None] = {}

    @property
    def shapes(self) -> list[tuple[int, int, int, str, bool]]:
        """The (M, N, K, dtype, bias) that have a winner."""
        return [(g.m, g.n, g.k, g.dtype, g.bias) for g in self._rows]

    def __call__(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        gemm = _gemm_of(x, weight, bias)
        bound = self._bind(gemm, x.device) if gemm in self._rows else None
        if gemm is None or bound is None:
            return torch.nn.functional.linear(x, weight, bias)
        inputs = [x.view(gemm.m, gemm.k), bound.packed(weight), *([] if bias is None else [bias])]
        out = x.new_empty(gemm.m, gemm.n)
        workspace = x.new_empty(bound.kernel.workspace_floats, dtype=torch.float32)
        bound.kernel.run(inputs, out, workspace)
        return out.view(*x.shape[:-1], gemm.n)

    def _bind(self, gemm: Gemm, device: torch.device) -> _Bound | None:
        if (gemm, device) not in self._bound:
            environment, _ = identity.inspect("cpu" if device.type == "cpu" else str(device.index))
            self._bound[gemm, device] = _bind_if_it_holds(self._rows[gemm], gemm, environment)
        return self._bound[gemm, device]


def _bind_if_it_holds(row: WinnerRow, gemm: Gemm, now: Environment) -> _Bound | None:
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
    provider = registry.provider("gemm", winner.provider)
    space = provider.space(gemm, now)
    if space is None or winner.params not in space:
        raise InputError(f"{row.place}: {winner.params} is not a {winner.provider} candidate")
    return _Bound(provider.bind(gemm, winner.params, now))


def _gemm_of(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Gemm | None:
    """None for any call that differs from what was checked and timed."""
    if x.dtype not in _DTYPES or x.dim() < 1 or weight.dim() != 2 or not weight.numel():
        return None
    n, k = weight.shape
    if x.shape[-1] != k or (bias is not None and bias.shape != (n,)):
        return None
    is_current_gpu = x.is_cuda and x.device.index == torch.cuda.current_device()
    if not (is_current_gpu or x.is_cpu) or torch.is_autocast_enabled(x.device.type):
        return None
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        if (
            tensor.dtype != x.dtype
            or tensor.device != x.device
            or not tensor.is_contiguous()
            or tensor.data_ptr() % 16
            or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return None
    return Gemm(x.numel() // k, n, k, _DTYPES[x.dtype], bias is not None)
