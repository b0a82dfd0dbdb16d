"""This module defines the MoE layer's workload, and the ways to compute it in torch.

The inputs are vLLM's: x [M, K], w1 [E, 2N, K] with the gate first, w2 [E, K, N], and for each token
the weights and the numbers of its distinct experts, [M, topk].
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.gemm.shape import experts_touched
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_STEEPEST_EXPONENT, _EXPONENT_TOLERANCE = 16.0, 1e-4


@dataclass(frozen=True)
class Moe(Workload):
    """This workload is one MoE layer's shape, with its test data and its reference."""

    m: int
    n: int
    k: int
    experts: int
    top_k: int
    dtype: str
    active: int = 0
    """So many experts get tokens. With 0, each token picks its own uniformly at random."""
    busiest_pct: int = 0
    """The busiest of those experts gets this percentage of the tokens."""

    @classmethod
    def from_spec(cls, spec: Params) -> Moe:
        m, n, k, experts, top_k = (int(spec[name]) for name in ("M", "N", "K", "E", "topk"))
        if top_k > experts:
            raise InputError(f"a token cannot take {top_k} of {experts} experts")
        if n % 16 or k % 16:
            raise InputError("a MoE layer's N and K must be multiples of 16")
        dtype = tensors.require_16_bits(spec["dtype"], "MoE layers")
        # An export is also checked at other token counts, which may not fill as many experts.
        active = max(top_k, min(int(spec["active"]), m * top_k)) if "active" in spec else 0
        return cls(m, n, k, experts, top_k, dtype, active, int(spec.get("busiest_pct", 0)))

    @property
    def pairs(self) -> int:
        return self.m * self.top_k

    @property
    def input_bytes(self) -> int:
        return self._bytes_with(self.experts)

    @property
    def read_bytes(self) -> int:
        return self._bytes_with(self.active or experts_touched(self.experts, self.top_k, self.m))

    def _bytes_with(self, experts: float) -> int:
        return int(tensors.ELEMENT_BYTES * (self.m + 3 * experts * self.n) * self.k)

    @property
    def output_shape(self) -> tuple[int, int]:
        return self.m, self.k

    @property
    def output_dtype(self) -> torch.dtype:
        return tensors.torch_dtype(self.dtype)

    @property
    def least_eps(self) -> float:
        """Returns twice the dtype's epsilon.

        Both GEMMs and the activation round, so over millions of elements a right result is three of
        its dtype's epsilons off.
        """
        import torch

        return 2 * torch.finfo(self.output_dtype).eps

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        import torch

        scores, chosen = tensors.normal(generator, torch.float32, self.m, self.experts).topk(
            self.top_k
        )
        chosen = self._as_recorded(generator) if self.active else chosen
        x = tensors.normal(generator, self.output_dtype, self.m, self.k)
        w1, w2, *scales = self._make_weights(generator)
        return [x, w1, w2, scores.softmax(dim=-1), chosen.int(), *scales]

    def _as_recorded(self, generator: torch.Generator) -> Tensor:
        """Returns each token's experts, with their loads falling off as a power of their rank."""
        import torch

        shuffled = functools.partial(torch.randperm, generator=generator, device=generator.device)
        counts = _loads(self.pairs, self.active, min(self.busiest_pct * self.m / 100, self.m))
        in_order = shuffled(self.experts)[: self.active].repeat_interleave(
            torch.tensor(counts, device=generator.device)
        )
        # No expert has more than M pairs, so dealing them out in turn gives no token one twice.
        return in_order.view(self.top_k, self.m).t()[shuffled(self.m)].contiguous()

    def _make_weights(self, generator: torch.Generator) -> list[Tensor]:
        normal = functools.partial(tensors.normal, generator, self.output_dtype)
        return [
            normal(self.experts, 2 * self.n, self.k, deviation=self.k**-0.5),
            normal(self.experts, self.k, self.n, deviation=self.n**-0.5),
        ]

    def _expert(self, inputs: Sequence[Tensor], expert: int) -> list[Tensor]:
        return [weights[expert].float() for weights in inputs[1:3]]

    def reference(self, inputs: Sequence[Tensor]) -> Tensor:
        import torch

        torch.set_float32_matmul_precision("highest")
        x, _, _, weights, chosen = inputs[:5]
        total = torch.zeros(self.output_shape, device=x.device)
        for expert in range(self.experts):
            tokens, places = torch.where(chosen == expert)
            if len(tokens):
                w1, w2 = self._expert(inputs, expert)
                gate, up = (x[tokens].float() @ w1.t()).chunk(2, dim=-1)
                hidden = gate / (1 + (-gate).exp()) * up
                total[tokens] += hidden @ w2.t() * weights[tokens, places, None]
        return total


def _loads(pairs: int, experts: int, most: float) -> list[int]:
    """Divides the pairs so that each expert has some, and the first as near to `most` as can be."""

    def shares(exponent: float) -> list[float]:
        weights = [rank**-exponent for rank in range(1, experts + 1)]
        scale = (pairs - experts) / sum(weights)
        return [weight * scale for weight in weights]

    low, high = 0.0, _STEEPEST_EXPONENT
    while high - low > _EXPONENT_TOLERANCE:
        middle = (low + high) / 2
        low, high = (middle, high) if 1 + shares(middle)[0] <= most else (low, middle)
    ends = [round(total) for total in itertools.accumulate(shares(low), initial=0.0)]
    return [1 + end - start for start, end in itertools.pairwise(ends)]


def _swiglu(both: Tensor) -> Tensor:
    import torch

    gate, up = both.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def in_torch(moe: Moe, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Takes the best route that torch has without waiting for the GPU, which a graph forbids."""
    x = inputs[0]
    if not x.is_cuda:
        return expert_by_expert(moe, inputs)
    return (grouped if _groups_without_waiting(x.device, x.dtype) else every_expert)(moe, inputs)


@functools.cache
def _groups_without_waiting(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether torch has a grouped kernel. Without one it reads the groups' sizes back."""
    import torch

    x, w = (torch.zeros(shape, device=device, dtype=dtype) for shape in ((16, 16), (1, 16, 16)))
    ends = torch.full((1,), 16, device=device, dtype=torch.int32)
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch._grouped_mm(x, w.transpose(1, 2), offs=ends)
    except (AttributeError, RuntimeError):
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True


def grouped(moe: Moe, inputs: Sequence[Tensor]) -> list[Tensor]:
    import torch

    x, w1, w2, weights, chosen = inputs
    experts, order = chosen.flatten().sort()
    every = torch.arange(moe.experts, device=x.device, dtype=experts.dtype)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    hidden = _swiglu(torch._grouped_mm(x[order // moe.top_k], w1.transpose(1, 2), offs=ends))
    by_expert = torch._grouped_mm(hidden, w2.transpose(1, 2), offs=ends)
    by_token = (
        torch.empty_like(by_expert).index_copy_(0, order, by_expert).view(moe.m, moe.top_k, -1)
    )
    return [(by_token * weights[..., None]).sum(dim=1).to(x.dtype)]


def every_expert(moe: Moe, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Runs all experts on all tokens, and gives those that were not chosen a weight of zero."""
    x, w1, w2, weights, chosen = inputs
    shares = weights.new_zeros(moe.m, moe.experts).scatter_(1, chosen.long(), weights)
    by_expert = _swiglu(x @ w1.transpose(1, 2)) @ w2.transpose(1, 2)
    return [(by_expert * shares.t()[..., None]).sum(dim=0).to(x.dtype)]


def expert_by_expert(moe: Moe, inputs: Sequence[Tensor], *, in_fp32: bool = False) -> list[Tensor]:
    import torch

    x, w1, w2, weights, chosen = inputs
    dtype = torch.float32 if in_fp32 else x.dtype
    total = torch.zeros(moe.output_shape, device=x.device)
    for expert in sorted(set(chosen.flatten().tolist())):
        tokens, places = torch.where(chosen == expert)
        hidden = _swiglu(x[tokens].to(dtype) @ w1[expert].to(dtype).t())
        total.index_add_(
            0, tokens, hidden @ w2[expert].to(dtype).t() * weights[tokens, places, None]
        )
    return [total.to(x.dtype)]


def expert_by_expert_in_fp32(moe: Moe, inputs: Sequence[Tensor]) -> list[Tensor]:
    return expert_by_expert(moe, inputs, in_fp32=True)
