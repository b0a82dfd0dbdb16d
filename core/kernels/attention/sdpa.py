"""The back ends of torch's `scaled_dot_product_attention`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rocmtune.core.kernels.attention.workload import Attention, in_torch
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.workers.jobs import CandidateError

if TYPE_CHECKING:
    from torch import Tensor

_TORCH_NAMES = {
    "flash": "FLASH_ATTENTION",
    "flash_ck": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "math": "MATH",
}
_BY_DEVICE = {
    "cpu": ("flash", "math"),
    "cuda": ("flash", "cudnn", "efficient", "math"),
    "rocm": ("flash", "flash_ck", "efficient", "math"),
}
_MOST_SCORES_IN_MEMORY = 2**28


class Sdpa(Provider[Attention]):
    name = "sdpa"
    revision = 1

    def space(self, workload: Attention, environment: Environment) -> Space:
        scores = workload.batch * workload.heads * workload.m * workload.n
        unsuited = {
            "math": scores > _MOST_SCORES_IN_MEMORY,
            "efficient": environment.kind == "cuda" and workload.heads != workload.kv_heads,
        }
        names = [name for name in _BY_DEVICE[environment.kind] if not unsuited.get(name)]
        return Space.of_list([{"backend": name} for name in names])

    def bind(self, workload: Attention, params: Params, environment: Environment) -> Kernel:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        name = str(params["backend"])
        backend = getattr(SDPBackend, _TORCH_NAMES[name])

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
            with sdpa_kernel(backend), _on_ck() if name == "flash_ck" else contextlib.nullcontext():
                return in_torch(workload, inputs)

        return Kernel(run, returns_outputs=True)


@contextlib.contextmanager
def _on_ck() -> Iterator[None]:
    """In place of AOTriton. A torch that was built without CK only warns."""
    import torch

    prefer = torch.backends.cuda.preferred_rocm_fa_library
    usual = prefer()
    try:
        if prefer("ck") != torch._C._ROCmFABackend.Ck:
            raise CandidateError("error", "this torch was built without CK's attention")
        yield
    finally:
        prefer(usual)
