"""The kernel families. A new family or provider is one module and one entry here."""

import functools
import importlib
import os
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.kernels.custom.function import UserFunction, UserWorkload
from rocmtune.core.kernels.gemm.cpu import CpuGemm
from rocmtune.core.kernels.gemm.triton_provider import TritonGemm
from rocmtune.core.kernels.gemm.vendor import VendorGemm
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.moe import workload as moe
from rocmtune.core.kernels.moe.triton_provider import TritonMoe
from rocmtune.core.kernels.provider import Family, Provider
from rocmtune.core.kernels.reduction import workload as reduction
from rocmtune.core.kernels.reduction.triton_provider import TritonReduction
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.torch_routes import CpuRoutes, TorchBaseline
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.records import Environment, Params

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
        # A command has a user's space too, but is timed by a job of its own.
        *(
            Family(name, UserWorkload.from_spec, as_today, [varied])
            for name in ("custom", "command")
        ),
        Family("gemm", Gemm.from_spec, VendorGemm(), [TritonGemm(), CpuGemm()]),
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


@functools.cache
def families() -> dict[str, Family]:
    table = {family.name: family for family in _built_in()}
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
    return family(family_name).workload(spec)


def spaces(family_name: str, spec: Params, environment: Environment) -> dict[str, Space]:
    """The rivals to the baseline, by provider."""
    found = workload(family_name, spec)
    offers = {p.name: p.space(found, environment) for p in family(family_name).providers}
    return {name: space for name, space in offers.items() if space is not None}


def revisions() -> dict[str, int]:
    return {
        f"{family.name}/{name}": provider.revision
        for family in families().values()
        for name, provider in family.all_providers.items()
    }
