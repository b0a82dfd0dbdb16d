"""The kernel families. docs/extending.md says how to add one."""

import functools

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
from rocmtune.core.inputs.kernel_names import COLLECTIVES
from rocmtune.core.kernels.attention import workload as attention
from rocmtune.core.kernels.attention.sdpa import Sdpa
from rocmtune.core.kernels.collective.group import CollectiveStopwatch, Distributed
from rocmtune.core.kernels.custom.function import UserFunction, UserWorkload
from rocmtune.core.kernels.custom.timed_command import CommandStopwatch
from rocmtune.core.kernels.gemm.cpu import CpuGemm
from rocmtune.core.kernels.gemm.triton_gemv import TritonGemv
from rocmtune.core.kernels.gemm.triton_provider import TritonGemm
from rocmtune.core.kernels.gemm.vendor import VendorGemm
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.moe import workload as moe
from rocmtune.core.kernels.moe.triton_provider import TritonMoe
from rocmtune.core.kernels.provider import Family
from rocmtune.core.kernels.reduction import workload as reduction
from rocmtune.core.kernels.reduction.triton_provider import TritonReduction
from rocmtune.core.kernels.torch_routes import CpuRoutes, TorchBaseline


def built_in() -> list[Family]:
    softmax_routes = {"native": reduction.softmax_in_torch, "fp32": reduction.softmax_in_fp32}
    norm_routes = {
        "native": reduction.rms_norm_in_torch,
        "vector_norm": reduction.rms_norm_by_vector_norm,
    }
    moe_routes = {
        "native": moe.in_torch,
        "fp32": moe.expert_by_expert_in_fp32,
        "dense": moe.every_expert,
    }
    as_today, varied = UserFunction("as_today"), UserFunction("varied")
    return [
        Family("custom", UserWorkload.from_spec, as_today, [varied]),
        Family("command", UserWorkload.from_spec, as_today, [varied], CommandStopwatch),
        *(
            Family(name, None, Distributed(), [], functools.partial(CollectiveStopwatch, name))
            for name in COLLECTIVES
        ),
        Family(
            "inductor",
            InductorKernel.from_spec,
            InductorBlocks("as_today"),
            [InductorBlocks("blocks")],
        ),
        Family(
            "attention", attention.Attention.from_spec, TorchBaseline(attention.in_torch), [Sdpa()]
        ),
        Family("gemm", Gemm.from_spec, VendorGemm(), [TritonGemm(), TritonGemv(), CpuGemm()]),
        Family("batched_gemm", Gemm.from_spec, VendorGemm(), [TritonGemm(), CpuGemm()]),
        Family(
            "softmax",
            reduction.Softmax.from_spec,
            TorchBaseline(reduction.softmax_in_torch),
            [TritonReduction(), CpuRoutes(softmax_routes)],
        ),
        Family(
            "rms_norm",
            reduction.RmsNorm.from_spec,
            TorchBaseline(reduction.rms_norm_in_torch),
            [TritonReduction(), CpuRoutes(norm_routes)],
        ),
        Family(
            "moe",
            moe.Moe.from_spec,
            TorchBaseline(moe.in_torch),
            [TritonMoe(), CpuRoutes(moe_routes)],
        ),
    ]


def of_the_stacks() -> list[Family]:
    """By the consumer that a target's discovery names."""
    aiter_kernels = [*gemm.LIBTYPES.values(), AiterTriton()]
    return [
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
        Family(fused_moe.CONSUMER, None, gemm.AiterToday(), [], fused_moe.OperatorStopwatch),
    ]
