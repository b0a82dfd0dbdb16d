"""The attention back ends that vLLM can select, each on its own paged cache."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rocmtune.core.backends.discovery_context import DiscoveryContext, NothingToLoadError
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels.attention.workload import Attention
from rocmtune.core.kernels.provider import ListedProvider, allocating_kernel
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session import attention_choice
from rocmtune.core.session.records import Discovery, Environment, Params

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rocmtune.core.backends.vllm_attention.layer import PagedLayer

CONSUMER = attention_choice.CONSUMER
_BACKENDS = {
    "rocm": ("ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"),
    # ROCM_ATTN's Triton kernels run on NVIDIA too.
    "cuda": ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "ROCM_ATTN"),
}


@dataclass(frozen=True)
class PagedAttention(Attention):
    """The inputs are q [B x M, H x K]; all keys and values, [2, B, N, HKV, K]; and this step's own
    of those, [2, B x M, HKV x K], which the layer also writes to its cache."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch * self.m, self.heads * self.k

    def make_inputs(self, generator: torch.Generator) -> list[Tensor]:
        import torch

        queries, *others = (each.transpose(1, 2) for each in super().make_inputs(generator))
        cached = torch.stack(others)
        new = cached[:, :, self.n - self.m :].reshape(2, self.batch * self.m, -1)
        return [queries.reshape(self.output_shape), cached, new.clone()]

    def reference(self, inputs: Sequence[Tensor]) -> Tensor:
        by_token = inputs[0].view(self.batch, self.m, self.heads, self.k), *inputs[1]
        out = super().reference([each.transpose(1, 2) for each in by_token])
        return out.transpose(1, 2).reshape(self.output_shape)


@functools.lru_cache(maxsize=16)
def _layer(shape: PagedAttention, backend: str | None) -> PagedLayer:
    import torch

    from rocmtune.core.backends.vllm_attention.layer import PagedLayer

    return PagedLayer(shape, backend, torch.device("cuda", torch.cuda.current_device()))


class Backend(ListedProvider[PagedAttention]):
    def __init__(self, name: str) -> None:
        self.name = name

    def warm_up(self, workload: PagedAttention) -> None:
        _layer(workload, None)

    def bind(self, workload: PagedAttention, params: Params, environment: Environment) -> Kernel:
        layer = _layer(workload, str(params["backend"]) if params else None)
        return allocating_kernel(lambda inputs, *_: [layer.step(*inputs)], {1: layer.filled_cache})


TODAY, RIVAL = Backend("as_today"), Backend("backend")


def discover(inquiry: DiscoveryContext) -> Discovery:
    shape, environment = PagedAttention.from_spec(inquiry.target.spec), inquiry.environment
    assert isinstance(shape, PagedAttention)
    if environment.kind == "cpu" or (shape.m > 1 and not shape.is_causal):
        raise NothingToLoadError("vLLM's back ends are compared on a GPU, and with causal=true")
    with inquiry.patiently():
        today = _layer(shape, None).backend
    inputs = inquiry.inputs_of(shape)
    inquiry.started(shape, TODAY.bind(shape, {}, environment), inputs)
    if inquiry.settings.collect:
        return Discovery(consumer=CONSUMER, note=f"vLLM chooses {today}")
    listed: list[Params] = []
    notes = [f"vLLM chooses {today}"]
    for name in [name for name in _BACKENDS[environment.kind] if name != today]:
        try:
            with inquiry.patiently():
                kernel = RIVAL.bind(shape, {"backend": name}, environment)
            inquiry.started(shape, kernel, inputs)
        except Exception as error:
            notes.append(f"{name} cannot run: {first_line(str(error))[:160]}")
        else:
            listed.append({"backend": name})
    return Discovery(consumer=CONSUMER, listed={RIVAL.name: listed}, note="\n".join(notes))
