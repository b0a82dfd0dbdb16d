"""This module offers every built-in family as a function that runs a winner where it has one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.attention import workload as attention
from rocmtune.core.kernels.attention.workload import Attention
from rocmtune.core.kernels.gemm.torch_providers import scaled_in_torch
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.moe import workload as moe
from rocmtune.core.kernels.moe.workload import Moe
from rocmtune.core.kernels.reduction import workload as reduction
from rocmtune.core.kernels.reduction.workload import RmsNorm, Softmax
from rocmtune.core.kernels.runtime import winners
from rocmtune.core.measure.contracts import Kernel, Workload

_Expected = tuple[tuple[int, ...], torch.dtype]
_SPOTS_CHECKED = 64


@dataclass
class _Bound:
    """This holds a winner's kernel, and the weights that have been packed for it."""

    kernel: Kernel
    packed_weights: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary)

    def packed(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the weight as the kernel wants it, and packs it again if it has changed."""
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
    """This is a drop-in for `torch.nn.functional.linear` that runs a session's winners."""

    def __init__(self, known: winners.Winners) -> None:
        self._winners = known
        self._bound: dict[tuple[Gemm, torch.device], _Bound] = {}

    @property
    def shapes(self) -> list[tuple[int, int, int, str, bool]]:
        """Returns the (M, N, K, dtype, bias) that have a winner."""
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
    """Returns the call's workload, or None if the call differs from what was checked and timed."""
    if x.dtype not in winners.DTYPE_NAMES or x.dim() < 1 or weight.dim() != 2 or not weight.numel():
        return None
    n, k = weight.shape
    if x.shape[-1] != k or (bias is not None and bias.shape != (n,)):
        return None
    inputs = [x, weight] if bias is None else [x, weight, bias]
    if any(tensor.dtype != x.dtype for tensor in inputs) or not winners.are_as_timed(inputs):
        return None
    return Gemm(x.numel() // k, n, k, winners.DTYPE_NAMES[x.dtype], bias is not None)


class TunedKernels:
    """Each function here runs the winner for its arguments' shape, or else torch's own kernel."""

    def __init__(self, known: winners.Winners) -> None:
        self.linear = TunedLinear(known)
        self._winners = known

    def scaled_linear(
        self,
        x: Tensor,
        weight: Tensor,
        x_scale: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Multiplies fp8 or int8 x [M, K] and weight [N, K] into bf16. Rows have fp32 scales."""
        if x.dim() != 2:
            flat = self.scaled_linear(
                x.reshape(-1, x.shape[-1]), weight, x_scale, weight_scale, bias
            )
            return flat.view(*x.shape[:-1], -1)
        (m, k), n = x.shape, weight.shape[0]
        is_int8 = x.dtype == torch.int8
        gemm, dtype = Gemm(m, n, k, "int8" if is_int8 else "fp8", bias is not None), torch.int8
        if not is_int8:
            dtype = tensors.fp8_dtype(x.device)
        inputs = [
            x,
            weight,
            x_scale.flatten(),
            weight_scale.flatten(),
            *([] if bias is None else [bias]),
        ]
        expected = [
            ((m, k), dtype),
            ((n, k), dtype),
            ((m,), torch.float32),
            ((n,), torch.float32),
            ((n,), torch.bfloat16),
        ]
        return self._call(gemm, inputs, expected[: len(inputs)], scaled_in_torch)[0]

    def batched_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """Multiplies x [B, M, K] by the transpose of weight [B, N, K]."""
        (batch, m, k), n = x.shape, weight.shape[1]
        if batch == 1:
            return self.linear(x, weight[0])
        gemm = Gemm(m, n, k, _name_of(x), False, batch)
        expected = [((batch, m, k), x.dtype), ((batch, n, k), x.dtype)]
        return self._call(gemm, [x, weight], expected, lambda *_: [x @ weight.transpose(1, 2)])[0]

    def softmax(self, x: Tensor) -> Tensor:
        """Returns the softmax over the last dimension."""
        rows = Softmax(x.shape[:-1].numel(), x.shape[-1], _name_of(x))
        return self._call(rows, [x], [(x.shape, x.dtype)], reduction.softmax_in_torch)[0].view(
            x.shape
        )

    def rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
    ) -> tuple[Tensor, Tensor]:
        """Returns the RMSNorm of `x + residual` over the last dimension, and that sum."""
        rows = RmsNorm(x.shape[:-1].numel(), x.shape[-1], _name_of(x), eps)
        expected = [(x.shape, x.dtype), (x.shape, x.dtype), (x.shape[-1:], x.dtype)]
        normed, total = self._call(
            rows, [x, residual, weight], expected, reduction.rms_norm_in_torch
        )
        return normed.reshape(x.shape), total.reshape(x.shape)

    def fused_moe(
        self, x: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor
    ) -> Tensor:
        """Runs x [M, K] through its experts: w1 [E, 2N, K] with the gate first, w2 [E, K, N]."""
        if x.dim() != 2:
            x_rows, *routing = (
                each.reshape(-1, each.shape[-1]) for each in (x, topk_weights, topk_ids)
            )
            return self.fused_moe(x_rows, w1, w2, *routing).view(x.shape)
        (m, k), (experts, _, n), top_k = x.shape, w2.shape, topk_ids.shape[1]
        inputs = [x, w1, w2, topk_weights.float(), topk_ids.int()]
        expected = [((m, k), x.dtype), ((experts, 2 * n, k), x.dtype), ((experts, k, n), x.dtype)]
        expected += [((m, top_k), torch.float32), ((m, top_k), torch.int32)]
        return self._call(
            Moe(m, n, k, experts, top_k, _name_of(x)), inputs, expected, moe.in_torch
        )[0]

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False
    ) -> Tensor:
        """Returns the attention of query [B, H, M, K] over key and value [B, HKV, N, K]."""
        (batch, heads, m, k), (_, kv_heads, n, _) = query.shape, key.shape
        shape = Attention(batch, heads, kv_heads, m, n, k, _name_of(query), is_causal)
        expected = [(query.shape, query.dtype), *[((batch, kv_heads, n, k), query.dtype)] * 2]
        return self._call(shape, [query, key, value], expected, attention.in_torch)[0]

    def _call(
        self,
        workload: Workload,
        inputs: Sequence[Tensor],
        expected: Sequence[_Expected],
        in_torch: Callable[[Any, Sequence[Tensor]], Sequence[Tensor]],
    ) -> Sequence[Tensor]:
        is_as_timed = [(t.shape, t.dtype) for t in inputs] == list(
            expected
        ) and winners.are_as_timed(inputs)
        kernel = self._winners.kernel_for(workload, inputs[0].device) if is_as_timed else None
        if kernel is None:
            return in_torch(workload, inputs)
        out = inputs[0].new_empty(workload.output_shape, dtype=workload.output_dtype)
        returned = kernel.run(
            inputs, out, out.new_empty(kernel.workspace_floats, dtype=torch.float32)
        )
        if kernel.returns_outputs:
            assert isinstance(returned, Sequence)
            return returned
        return out.unbind() if isinstance(workload, RmsNorm) else [out]


def _name_of(tensor: Tensor) -> str:
    return winners.DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
