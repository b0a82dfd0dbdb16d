"""The backend that chooses among vLLM's attention back ends, each on its own paged cache."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rocmtune.core.backends.activation import AddFlag, flags_of
from rocmtune.core.backends.backend import (
    Availability,
    Backend,
    DiscoveryContext,
    LoadCheck,
    NothingToLoadError,
    why_no_triton,
)
from rocmtune.core.backends.export import Export, ExportFormat, TargetResult, file_at
from rocmtune.core.hardware import stacks
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels.attention.workload import Attention
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.provider import ListedProvider, allocating_kernel
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session import attention_choice
from rocmtune.core.session.records import Discovery, Environment, Params
from rocmtune.core.session.state import Session

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from rocmtune.core.backends.vllm_attention.layer import PagedLayer


_FLAG = "--attention-backend"
_BACKENDS = {
    "rocm": ("ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"),
    # ROCM_ATTN's Triton kernels run on NVIDIA too.
    "cuda": ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "ROCM_ATTN"),
}


@dataclass(frozen=True)
class PagedAttention(Attention):
    """This workload is attention with the inputs that vLLM's layer takes.

    They are q [B x M, H x K]; all keys and values, [2, B, N, HKV, K]; and this step's own keys and
    values, [2, B x M, HKV x K], which the layer also writes to its cache.
    """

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


class AttentionLayer(ListedProvider[PagedAttention]):
    """This provider runs vLLM's layer on a named back end or, given none, on vLLM's choice."""

    def __init__(self, name: str) -> None:
        self.name = name

    def warm_up(self, workload: PagedAttention) -> None:
        _layer(workload, None)

    def bind(self, workload: PagedAttention, params: Params, environment: Environment) -> Kernel:
        layer = _layer(workload, str(params["backend"]) if params else None)
        return allocating_kernel(lambda inputs, *_: [layer.step(*inputs)], {1: layer.filled_cache})


TODAY, RIVAL = AttentionLayer("as_today"), AttentionLayer("backend")


def _discover(context: DiscoveryContext, backend_name: str) -> Discovery:
    shape, environment = PagedAttention.from_spec(context.target.spec), context.environment
    assert isinstance(shape, PagedAttention)
    if environment.kind == "cpu" or (shape.m > 1 and not shape.is_causal):
        raise NothingToLoadError("vLLM's back ends are compared on a GPU, and with causal=true")
    with context.keep_alive():
        today = _layer(shape, None).backend
    inputs = context.inputs_of(shape)
    context.run_once(shape, TODAY.bind(shape, {}, environment), inputs)
    if context.settings.collect:
        return Discovery(consumer=backend_name, note=f"vLLM chooses {today}")
    listed: list[Params] = []
    notes = [f"vLLM chooses {today}"]
    for name in [name for name in _BACKENDS[environment.kind] if name != today]:
        try:
            with context.keep_alive():
                kernel = RIVAL.bind(shape, {"backend": name}, environment)
            context.run_once(shape, kernel, inputs)
        except Exception as error:
            notes.append(f"{name} cannot run: {first_line(str(error))[:160]}")
        else:
            listed.append({"backend": name})
    return Discovery(consumer=backend_name, listed={RIVAL.name: listed}, note="\n".join(notes))


def _export(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    """Returns the flag that selects a back end, which is one choice for every shape."""
    path = file_at(output, "attention.txt")
    leaderboards = [result.leaderboard for result in reversed(results)]
    choice = attention_choice.choose(leaderboards, session.settings.margin)
    if choice.params is None:
        return Export({path: ""}, [], choice.doubts)
    step = AddFlag("vllm serve", _FLAG, str(choice.params["backend"]))
    return Export({path: f"{step.words}\n"}, [step], choice.doubts)


class VllmAttentionBackend(Backend):
    """This backend compares vLLM's attention back ends, and exports the flag that selects one.

    It has no log pattern. vLLM names its choice only at debug level, and refuses to start with a
    back end that it cannot use.
    """

    name = attention_choice.BACKEND_NAME
    export_formats = (ExportFormat("attention", _export, position=40),)

    def make_family(self) -> Family:
        return Family(self.name, PagedAttention.from_spec, TODAY, [RIVAL])

    def availability(self, environment: Environment) -> Iterable[Availability]:
        no_vllm = stacks.unavailability_reason("vllm") or why_no_triton(environment)
        no_sglang = "only a server's session compares them"
        sample = "attention:B=3,H=8,HKV=2,M=1,N=200,K=128"
        return [
            Availability("vLLM attention", RIVAL.name, no_vllm, "vllm", sample),
            Availability("SGLang attention", RIVAL.name, no_sglang, "sglang"),
        ]

    def serves(self, family: str, stack: str) -> bool:
        return family == "attention" and stack == "vllm"

    def discover(self, context: DiscoveryContext) -> Discovery:
        return _discover(context, self.name)

    def stack_kernel(self, workload: PagedAttention, check: LoadCheck) -> Kernel:
        # A flag is no part of the environment, so it is handed over as a server's would be.
        return TODAY.bind(workload, check.winner.params, check.environment)

    def is_loaded(self, workload: PagedAttention, check: LoadCheck) -> bool:
        return flags_of(check.steps).get(_FLAG) == check.winner.params["backend"]
