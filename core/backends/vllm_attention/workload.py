"""A step of attention with the inputs that vLLM's layer takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.kernels.attention.workload import Attention
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class PagedAttention(Attention):
    """This workload is a step in which each of B requests has M new tokens, the last of its N.

    The inputs are q [tokens, H x K]; all keys and values, [2, requests, N, HKV, K]; and this step's
    own keys and values, [2, tokens, HKV x K], which the layer also writes to its cache.
    """

    decodes: int = 0
    """So many more requests decode a token in the same step. vLLM puts them first."""
    backend: str | None = None
    """The server runs this back end today. If it is not known, vLLM chooses."""

    @classmethod
    def from_spec(cls, spec: Params) -> PagedAttention:
        if (m := int(spec["M"])) > int(spec["N"]):
            raise InputError("a request's N tokens include its M new ones, so N must be at least M")
        whole = Attention.from_spec(spec | {"M": spec["N"]})
        step = replace(whole, m=m, is_causal=whole.is_causal and m > 1)
        backend = str(spec["backend"]) if "backend" in spec else None
        return cls(**vars(step), decodes=int(spec.get("decodes", 0)), backend=backend)

    @property
    def new_tokens(self) -> list[int]:
        """Returns the number of new tokens of each request."""
        return [1] * self.decodes + [self.m] * self.batch

    @property
    def _phases(self) -> list[Attention]:
        sizes = self.heads, self.kv_heads
        prompts = Attention(self.batch, *sizes, self.m, self.n, self.k, self.dtype, self.is_causal)
        decoding = replace(prompts, batch=self.decodes, m=1, is_causal=False)
        return [decoding, prompts] if self.decodes else [prompts]

    @property
    def input_bytes(self) -> int:
        return sum(phase.input_bytes for phase in self._phases)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return sum(self.new_tokens), self.heads * self.k

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        import torch

        queries, cached, new = [], [], []
        for phase in self._phases:
            own, *others = (each.transpose(1, 2) for each in phase.make_inputs(generator))
            queries.append(own.flatten(0, 1).flatten(1))
            cached.append(torch.stack(others))
            new.append(cached[-1][:, :, self.n - phase.m :].flatten(1, 2).flatten(2))
        return [torch.cat(queries), torch.cat(cached, dim=1), torch.cat(new, dim=1)]

    def reference(self, inputs: Sequence[Tensor]) -> Tensor:
        import torch

        phases, outputs = self._phases, []
        queries = inputs[0].split([phase.batch * phase.m for phase in phases])
        caches = inputs[1].split([phase.batch for phase in phases], dim=1)
        for phase, own, cache in zip(phases, queries, caches, strict=True):
            by_token = own.view(phase.batch, phase.m, self.heads, self.k), *cache
            out = phase.reference([each.transpose(1, 2) for each in by_token])
            outputs.append(out.transpose(1, 2).reshape(own.shape))
        return torch.cat(outputs)
