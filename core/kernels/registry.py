"""The kernel families. A new family or provider is one module and one entry here."""

import functools
import importlib
import os
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.formats.kernel_names import COLLECTIVES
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
from rocmtune.core.kernels.inductor.provider import InductorBlocks, InductorKernel
from rocmtune.core.kernels.moe import workload as moe
from rocmtune.core.kernels.moe.triton_provider import TritonMoe
from rocmtune.core.kernels.provider import Family, Provider
from rocmtune.core.kernels.reduction import workload as reduction
from rocmtune.core.kernels.reduction.triton_provider import TritonReduction
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.stacks import gemm_routes, triton_moe, vllm_attention
from rocmtune.core.kernels.stacks.aiter import fused_moe
from rocmtune.core.kernels.stacks.aiter import gemm as aiter_gemm
from rocmtune.core.kernels.stacks.aiter.triton_gemm import AiterTriton
from rocmtune.core.kernels.stacks.gemm_workload import StackGemm
from rocmtune.core.kernels.stacks.moe_workload import StackMoe
from rocmtune.core.kernels.stacks.tunableop import TorchGemm, TunableOp
from rocmtune.core.kernels.torch_routes import CpuRoutes, TorchBaseline
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.records import Discovery, Environment, Params, Target

# Names a module whose `register(families)` may change the table. It comes from the environment and
# never from a session, so that opening a session runs no code of its choosing.
PLUGIN_VARIABLE = "ROCMTUNE_PLUGIN"


def _built_in() -> list[Family]:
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


def _of_the_stacks() -> list[Family]:
    """By the consumer that a target's discovery names."""
    aiter_kernels = [*aiter_gemm.LIBTYPES.values(), AiterTriton()]
    return [
        Family(gemm_routes.TUNABLEOP, StackGemm.from_spec, TorchGemm(), [TunableOp()]),
        Family(gemm_routes.VLLM_OWN, StackGemm.from_spec, gemm_routes.VllmLinear()),
        Family(aiter_gemm.CONSUMER, StackGemm.from_spec, aiter_gemm.AiterToday(), aiter_kernels),
        Family(
            triton_moe.CONSUMER, StackMoe.from_spec, triton_moe.MoeToday(), [triton_moe.FusedMoe()]
        ),
        Family(
            vllm_attention.CONSUMER,
            vllm_attention.PagedAttention.from_spec,
            vllm_attention.TODAY,
            [vllm_attention.RIVAL],
        ),
        Family(fused_moe.CONSUMER, None, aiter_gemm.AiterToday(), [], fused_moe.OperatorStopwatch),
    ]


@functools.cache
def families() -> dict[str, Family]:
    table = {family.name: family for family in (*_built_in(), *_of_the_stacks())}
    if module := os.environ.get(PLUGIN_VARIABLE):
        importlib.import_module(module).register(table)
    return table


def family(name: str) -> Family:
    if name not in families():
        raise InputError(f"{name} kernels cannot be tuned yet")
    return families()[name]


def provider(family_name: str, name: str) -> Provider[Any]:
    providers = family(family_name).all_providers
    if name not in providers:
        raise InputError(f"this rocmtune has no {family_name} provider named {name!r}")
    return providers[name]


def workload(family_name: str, spec: Params) -> Workload:
    build = family(family_name).workload
    if build is None:
        raise InputError(f"{family_name} kernels run only inside their library")
    return build(spec)


def routed(target: Target, discovery: Discovery | None) -> tuple[str, Params]:
    """The family and the spec that it is tuned as."""
    if discovery and discovery.consumer:
        return discovery.consumer, target.spec | discovery.spec
    return target.family, target.spec


def spaces(family_name: str, spec: Params, environment: Environment) -> dict[str, Space]:
    """The rivals to the baseline, by provider."""
    if family(family_name).workload is None:
        return {}
    found = workload(family_name, spec)
    offers = {p.name: p.space(found, environment) for p in family(family_name).providers}
    return {name: space for name, space in offers.items() if space is not None}


def revisions() -> dict[str, int]:
    return {
        f"{family.name}/{name}": provider.revision
        for family in families().values()
        for name, provider in family.all_providers.items()
    }
