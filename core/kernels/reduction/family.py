"""The families that reduce along a row: `rms_norm` and `softmax`."""

from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES
from rocmtune.core.kernels.reduction import workload
from rocmtune.core.kernels.reduction.triton_provider import TritonReduction
from rocmtune.core.kernels.torch_routes import CpuRoutes, TorchBaseline
from rocmtune.core.session.records import Cost, Params

_FLOPS_PER_ELEMENT = 5.0


def families() -> list[Family]:
    norm_routes = {
        "native": workload.rms_norm_in_torch,
        "vector_norm": workload.rms_norm_by_vector_norm,
    }
    softmax_routes = {"native": workload.softmax_in_torch, "fp32": workload.softmax_in_fp32}
    return [
        Family(
            "rms_norm",
            workload.RmsNorm.from_spec,
            TorchBaseline(workload.rms_norm_in_torch),
            [TritonReduction(), CpuRoutes(norm_routes)],
            sizes=("M", "N"),
            cost=_rms_norm_cost,
            selftest_shapes={"rms_norm": "rms_norm:M=19,N=1000"},
        ),
        Family(
            "softmax",
            workload.Softmax.from_spec,
            TorchBaseline(workload.softmax_in_torch),
            [TritonReduction(), CpuRoutes(softmax_routes)],
            sizes=("M", "N"),
            cost=_softmax_cost,
            selftest_shapes={"softmax": "softmax:M=19,N=1000,dtype=fp16"},
        ),
    ]


def _rms_norm_cost(spec: Params) -> Cost:
    """The kernel reads x, the residual and one row of weights, and writes two outputs."""
    return _cost(spec, rows_moved=4 * int(spec["M"]) + 1)


def _softmax_cost(spec: Params) -> Cost:
    return _cost(spec, rows_moved=2 * int(spec["M"]))


def _cost(spec: Params, rows_moved: int) -> Cost:
    m, n = int(spec["M"]), int(spec["N"])
    moved_bytes = rows_moved * n * ELEMENT_BYTES[str(spec["dtype"])]
    return Cost(_FLOPS_PER_ELEMENT * m * n, moved_bytes, "fp32")
