"""The `moe` family: a mixture-of-experts layer, from its routed tokens to their weighted sum."""

from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES, experts_touched
from rocmtune.core.kernels.moe import workload
from rocmtune.core.kernels.moe.triton_provider import TritonMoe
from rocmtune.core.kernels.torch_routes import CpuRoutes, TorchBaseline
from rocmtune.core.session.records import Cost, Params

_SIZES = ("M", "N", "K", "E", "topk")


def families() -> list[Family]:
    routes = {
        "native": workload.in_torch,
        "fp32": workload.expert_by_expert_in_fp32,
        "dense": workload.every_expert,
    }
    return [
        Family(
            "moe",
            workload.Moe.from_spec,
            TorchBaseline(workload.in_torch),
            [TritonMoe(), CpuRoutes(routes)],
            sizes=_SIZES,
            options={"scales": ""},
            label=_label,
            cost=_cost,
            selftest_shapes={"moe": "moe:M=19,N=80,K=144,E=5,topk=2"},
        )
    ]


def _label(spec: Params) -> str:
    m, n, k, experts, top_k = (int(spec[name]) for name in _SIZES)
    return f"moe {m}x{n}x{k} {top_k}/{experts} {spec['dtype']} {spec.get('variant', '')}".strip()


def _cost(spec: Params) -> Cost:
    m, n, k, experts, top_k = (int(spec[name]) for name in _SIZES)
    dtype = str(spec["dtype"])
    elements = 2 * m * k + 3 * n * k * experts_touched(experts, top_k, m)
    return Cost(6.0 * m * top_k * n * k, elements * ELEMENT_BYTES[dtype], dtype)
