"""The kernel families. A new family or provider is one module and one entry here."""

import functools
import importlib
import os
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.kernels.gemm.cpu import CpuGemm
from rocmtune.core.kernels.gemm.triton_provider import TritonGemm
from rocmtune.core.kernels.gemm.vendor import VendorGemm
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.provider import Family, Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.records import Environment, Params

# Names a module whose `register(families)` may change the table. It comes from the environment and
# never from a session, so that opening a session runs no code of its choosing.
PLUGIN_VARIABLE = "ROCMTUNE_PLUGIN"


@functools.cache
def families() -> dict[str, Family]:
    table = {"gemm": Family("gemm", Gemm.from_spec, VendorGemm(), [TritonGemm(), CpuGemm()])}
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
