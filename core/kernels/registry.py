"""Finds a target's family, workload and providers."""

import functools
import importlib
import os
from typing import Any

from rocmtune.core.errors import InputError
from rocmtune.core.kernels.provider import Family, Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.records import Discovery, Environment, Params, Target

# Names a module whose `register(families)` may change the table. It comes from the environment and
# never from a session, so that opening a session runs no code of its choosing.
PLUGIN_VARIABLE = "ROCMTUNE_PLUGIN"


@functools.cache
def families() -> dict[str, Family]:
    # Imported here so that what only looks at a session starts without every provider.
    from rocmtune.core.kernels.families import built_in, of_the_stacks

    table = {family.name: family for family in (*built_in(), *of_the_stacks())}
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
