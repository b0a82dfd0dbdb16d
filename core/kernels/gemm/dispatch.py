"""A drop-in for `torch.nn.functional.linear` that runs a session's winners."""

from dataclasses import dataclass, field

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from rocmtune.core.kernels import winners
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.measure.contracts import Kernel

_SPOTS_CHECKED = 64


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
    def __init__(self, known: winners.Winners) -> None:
        self._winners = known
        self._bound: dict[tuple[Gemm, torch.device], _Bound] = {}

    @property
    def shapes(self) -> list[tuple[int, int, int, str, bool]]:
        """The (M, N, K, dtype, bias) that have a winner."""
        gemms = [each for each in self._winners.rows if isinstance(each, Gemm)]
        return [(g.m, g.n, g.k, g.dtype, g.bias) for g in gemms if g.batch == 1 and not g.is_scaled]

    def __call__(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        gemm = _gemm_of(x, weight, bias)
        kernel = self._winners.kernel_for(gemm, x.device) if gemm else None
        if gemm is None or kernel is None:
            return torch.nn.functional.linear(x, weight, bias)
        if (bound := self._bound.get((gemm, x.device))) is None:
            bound = self._bound[gemm, x.device] = _Bound(kernel)
        inputs = [x.view(gemm.m, gemm.k), bound.packed(weight), *([] if bias is None else [bias])]
        out = x.new_empty(gemm.m, gemm.n)
        workspace = x.new_empty(bound.kernel.workspace_floats, dtype=torch.float32)
        bound.kernel.run(inputs, out, workspace)
        return out.view(*x.shape[:-1], gemm.n)


def _gemm_of(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Gemm | None:
    """None for any call that differs from what was checked and timed."""
    if x.dtype not in winners.DTYPE_NAMES or x.dim() < 1 or weight.dim() != 2 or not weight.numel():
        return None
    n, k = weight.shape
    if x.shape[-1] != k or (bias is not None and bias.shape != (n,)):
        return None
    inputs = [x, weight] if bias is None else [x, weight, bias]
    if any(tensor.dtype != x.dtype for tensor in inputs) or not winners.are_as_timed(inputs):
        return None
    return Gemm(x.numel() // k, n, k, winners.DTYPE_NAMES[x.dtype], bias is not None)
