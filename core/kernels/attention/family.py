"""The `attention` family: scaled dot-product attention, with grouped KV heads."""

from rocmtune.core.kernels.attention.sdpa import Sdpa
from rocmtune.core.kernels.attention.workload import Attention, in_torch
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES
from rocmtune.core.kernels.torch_routes import TorchBaseline
from rocmtune.core.session.records import Cost, Params

_SIZES = ("B", "H", "HKV", "M", "N", "K")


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
    return f"attention {batch}x{m}x{n}x{k} {heads}/{kv_heads}{mask} {spec['dtype']}"


def _cost(spec: Params) -> Cost:
    batch, heads, kv_heads, m, n, k = (int(spec[name]) for name in _SIZES)
    dtype = str(spec["dtype"])
    pairs = m * n - (m * (m - 1) / 2 if spec["causal"] and m <= n else 0)
    elements = 2 * batch * (heads * m + kv_heads * n) * k
    return Cost(4.0 * batch * heads * pairs * k, elements * ELEMENT_BYTES[dtype], dtype)
