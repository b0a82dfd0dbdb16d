"""The kernel families of the backends, which `kernels.registry` imports by name."""

from rocmtune.core.backends import gemm_routes
from rocmtune.core.backends.aiter import fused_moe, gemm
from rocmtune.core.backends.aiter.triton_gemm import AiterTriton
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.inductor.provider import InductorBlocks, InductorKernel
from rocmtune.core.backends.moe_workload import StackMoe
from rocmtune.core.backends.stack_layers import StackLayer
from rocmtune.core.backends.triton_moe import provider
from rocmtune.core.backends.tunableop.provider import TorchGemm, TunableOp
from rocmtune.core.backends.vllm_attention import provider as vllm_attention
from rocmtune.core.kernels.family import Family


def families() -> list[Family]:
    """Returns one family for each backend, under the name that a target's discovery gives."""
    aiter_kernels = [*gemm.LIBTYPES.values(), AiterTriton()]
    return [
        Family(
            "inductor",
            InductorKernel.from_spec,
            InductorBlocks("as_today"),
            [InductorBlocks("blocks")],
        ),
        Family(gemm_routes.TUNABLEOP, StackGemm.from_spec, TorchGemm(), [TunableOp()]),
        Family(gemm_routes.VLLM_OWN, StackGemm.from_spec, StackLayer("vllm", "vllm")),
        Family(gemm_routes.SGLANG_OWN, StackGemm.from_spec, StackLayer("sglang", "sglang")),
        Family(
            gemm_routes.AITER_TRITON, StackGemm.from_spec, StackLayer("as_today"), [AiterTriton()]
        ),
        Family(gemm.CONSUMER, StackGemm.from_spec, gemm.AiterToday(), aiter_kernels),
        Family(provider.CONSUMER, StackMoe.from_spec, provider.MoeToday(), [provider.FusedMoe()]),
        Family(
            vllm_attention.CONSUMER,
            vllm_attention.PagedAttention.from_spec,
            vllm_attention.TODAY,
            [vllm_attention.RIVAL],
        ),
        Family(
            fused_moe.CONSUMER, None, gemm.AiterToday(), external_timer=fused_moe.OperatorStopwatch
        ),
    ]
