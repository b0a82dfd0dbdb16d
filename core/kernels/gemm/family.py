"""This module describes `gemm`, and `batched_gemm` for a batch of more than one."""

from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.shape import GemmShape
from rocmtune.core.kernels.gemm.torch_providers import CpuGemm, VendorGemm
from rocmtune.core.kernels.gemm.triton_provider import TritonGemm, TritonGemv
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.session.records import Cost, Params


def families() -> list[Family]:
    return [
        Family(
            "gemm",
            Gemm.from_spec,
            VendorGemm(),
            [TritonGemm(), TritonGemv(), CpuGemm()],
            sizes=("M", "N", "K"),
            options={"bias": False, "scales": ""},
            label=_label,
            cost=_cost,
            normalise=_normalise,
            selftest_shapes={
                "gemm, 16 bits": "gemm:M=19,N=264,K=520,bias=true",
                "gemm, fp8": "gemm:M=19,N=272,K=528,dtype=fp8,bias=true",
                "gemm, int8": "gemm:M=19,N=272,K=528,dtype=int8,bias=true",
            },
        ),
        Family(
            "batched_gemm",
            Gemm.from_spec,
            VendorGemm(),
            [TritonGemm(), CpuGemm()],
            sizes=("B", "M", "N", "K"),
            options={"bias": False},
            label=_label,
            cost=_cost,
            normalise=_normalise,
            selftest_shapes={"batched_gemm": "batched_gemm:B=3,M=19,N=72,K=136"},
        ),
    ]


def _label(spec: Params) -> str:
    return GemmShape.of(spec).name


def _cost(spec: Params) -> Cost | None:
    return GemmShape.of(spec).cost


def _normalise(spec: Params) -> tuple[str, Params]:
    """Returns the family and the spec to store, in which a batch of one is a plain GEMM."""
    shape = GemmShape.of(spec)
    return shape.family, shape.spec
