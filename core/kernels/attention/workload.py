"""This module defines attention's workload.

The inputs are q [B, H, M, K], and k and v [B, HKV, N, K].
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.kernels import tensors
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Attention(Workload):
    """This workload is one attention shape, with its test data and its reference."""

    batch: int
    heads: int
    kv_heads: int
    m: int
    n: int
    k: int
    dtype: str
    is_causal: bool
    """This means what it does in torch, so one query that decodes, and sees every key, is not
    causal.
    """

    @classmethod
    def from_spec(cls, spec: Params) -> Attention:
        batch, heads, kv_heads, m, n, k = (int(spec[s]) for s in ("B", "H", "HKV", "M", "N", "K"))
        if heads % kv_heads:
            raise InputError(f"{heads} query heads cannot share {kv_heads} KV heads equally")
        is_causal = bool(spec["causal"]) and m > 1
        if is_causal and m != n:
            raise InputError("causal attention is tuned for whole prompts (M=N) and decoding (M=1)")
        dtype = tensors.require_16_bits(spec["dtype"], "attention layers")
        return cls(batch, heads, kv_heads, m, n, k, dtype, is_causal)

    @property
    def input_bytes(self) -> int:
        rows = self.heads * self.m + 2 * self.kv_heads * self.n
        return tensors.ELEMENT_BYTES * self.batch * rows * self.k

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self._query_shape

    @property
    def _query_shape(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.m, self.k

    @property
    def output_dtype(self) -> torch.dtype:
        return tensors.torch_dtype(self.dtype)

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        import torch

        keys = self.batch, self.kv_heads, self.n, self.k
        shapes = self._query_shape, keys, keys
        inputs = [tensors.normal(generator, self.output_dtype, *shape) for shape in shapes]
        if self.is_causal:
            # A late query averages more values. This keeps its result as large as an early one's,
            # whose rounding would otherwise count as an error beside it.
            inputs[2] *= torch.arange(1, self.n + 1, device=generator.device).sqrt()[:, None]
        return inputs

    def reference(self, inputs: Sequence[Tensor]) -> Tensor:
        import torch

        torch.set_float32_matmul_precision("highest")
        queries, keys, values = inputs
        out = queries.new_empty(self._query_shape, dtype=torch.float32)
        for head in range(self.heads):
            shared = head // (self.heads // self.kv_heads)
            scores = queries[:, head].float() @ keys[:, shared].float().mT * self.k**-0.5
            if self.is_causal:
                scores += scores.new_full((self.m, self.n), -torch.inf).triu_(1 + self.n - self.m)
            out[:, head] = scores.softmax(dim=-1) @ values[:, shared].float()
        return out


def in_torch(attention: Attention, inputs: Sequence[Tensor]) -> list[Tensor]:
    import torch

    queries, keys, values = inputs
    is_grouped = attention.heads != attention.kv_heads
    return [
        torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=attention.is_causal, enable_gqa=is_grouped
        )
    ]
