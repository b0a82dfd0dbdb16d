"""This module describes the `attention` family, and its one provider."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rocmtune.core.kernels.attention.workload import Attention, in_torch
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.torch_routes import TorchBaseline
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Cost, Environment, Params
from rocmtune.core.workers.jobs import CandidateError

if TYPE_CHECKING:
    from torch import Tensor


_SIZES = ("B", "H", "HKV", "M", "N", "K")
_SDP_BACKEND_NAMES = {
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
    """This provider offers the back ends of torch's `scaled_dot_product_attention`."""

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
        backend = getattr(SDPBackend, _SDP_BACKEND_NAMES[name])

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
            with sdpa_kernel(backend), _on_ck() if name == "flash_ck" else contextlib.nullcontext():
                return in_torch(workload, inputs)

        return Kernel(run, returns_outputs=True)


@contextlib.contextmanager
def _on_ck() -> Iterator[None]:
    """Selects CK in place of AOTriton, and raises where torch lacks CK and would only warn."""
    import torch

    prefer = torch.backends.cuda.preferred_rocm_fa_library
    usual = prefer()
    try:
        if prefer("ck") != torch._C._ROCmFABackend.Ck:
            raise CandidateError("error", "this torch was built without CK's attention")
        yield
    finally:
        prefer(usual)


def families() -> list[Family]:
    return [
        Family(
            "attention",
            Attention.from_spec,
            TorchBaseline(in_torch),
            [Sdpa()],
            sizes=_SIZES,
            options={"causal": False},
            label=_label,
            cost=_cost,
            selftest_shapes={"attention": "attention:B=2,H=4,HKV=2,M=72,N=72,K=64,causal=true"},
        )
    ]


def _label(spec: Params) -> str:
    batch, heads, kv_heads, m, n, k = (int(spec[name]) for name in _SIZES)
    mask = " causal" if spec["causal"] else ""
    mask += f" +{spec['decodes']} decoding" if spec.get("decodes") else ""
    return f"attention {batch}x{m}x{n}x{k} {heads}/{kv_heads}{mask} {spec['dtype']}"


def _cost(spec: Params) -> Cost:
    batch, heads, kv_heads, m, n, k = (int(spec[name]) for name in _SIZES)
    dtype = str(spec["dtype"])
    pairs = m * n - (m * (m - 1) / 2 if spec["causal"] and m <= n else 0)
    elements = 2 * batch * (heads * m + kv_heads * n) * k
    decodes = int(spec.get("decodes", 0))
    elements += 2 * decodes * (heads + kv_heads * n) * k
    return Cost(
        4.0 * (batch * pairs + decodes * n) * heads * k, elements * ELEMENT_BYTES[dtype], dtype
    )
