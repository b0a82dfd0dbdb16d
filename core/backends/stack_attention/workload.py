"""A step of attention with the inputs that a server's layer takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
    """So many more requests decode a token in the same step. They come first, as in vLLM."""
    backend: str | None = None
    """The server runs this back end today. If it is not known, the stack chooses."""
    is_on_a_cpu: bool = False
    takes_tiles: bool = field(default=True, compare=False)
    """This is false if the Triton back end gives the step to a kernel whose tiles are not tuned."""

    @classmethod
    def from_spec(cls, spec: Params) -> PagedAttention:
        if (m := int(spec["M"])) > int(spec["N"]):
            raise InputError("a request's N tokens include its M new ones, so N must be at least M")
        whole = Attention.from_spec(spec | {"M": spec["N"]})
        step = replace(whole, m=m, is_causal=whole.is_causal and m > 1)
        backend = str(spec["backend"]) if "backend" in spec else None
        return cls(
            **vars(step),
            decodes=int(spec.get("decodes", 0)),
            backend=backend,
            is_on_a_cpu=bool(spec.get("is_on_a_cpu")),
            takes_tiles=bool(spec.get("takes_tiles", True)),
        )

    @property
    def new_tokens(self) -> list[int]:
        """Returns the number of new tokens of each request."""
        return [1] * self.decodes + [self.m] * self.batch

    @property
    def is_decoding(self) -> bool:
        return self.m == 1

    def cache_places(
        self, block_tokens: int, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each request's blocks, the slots of all its tokens, and those of the new tokens.

        The blocks are scattered, as in a server that has been running. Both stacks reserve block 0.
        """
        import torch

        new = torch.tensor(self.new_tokens, device=device)
        count = len(new) * math.ceil(self.n / block_tokens)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        blocks = (1 + order).view(len(new), -1).to(device)
        positions = torch.arange(self.n, device=device)
        slots = blocks[:, positions // block_tokens] * block_tokens + positions % block_tokens
        return blocks, slots, slots[positions >= self.n - new[:, None]]

    def model_config(self, context_tokens: int) -> dict[str, object]:
        """Returns the `config.json` of a model with one such layer, without its architecture."""
        return {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.k,
            "hidden_size": self.heads * self.k,
            "max_position_embeddings": context_tokens,
        }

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
