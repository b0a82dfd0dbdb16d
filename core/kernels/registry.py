"""The registry finds kernel families by name, and imports each when it is first used."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

from rocmtune.core.errors import InputError

if TYPE_CHECKING:
    from rocmtune.core.kernels.family import Family
    from rocmtune.core.kernels.provider import Provider
    from rocmtune.core.kernels.space import Space
    from rocmtune.core.measure.contracts import Workload
    from rocmtune.core.session.records import Discovery, Environment, Params, Target

PLUGIN_VARIABLE = "ROCMTUNE_PLUGIN"
"""This variable names a module whose `register(families)` may add or change families.

It comes from the environment and never from a session, so that opening a session runs no code that
the session chose.
"""

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
SERVER_NORM = "server_norm"

# Each of these modules has a function `families()`, which returns new `Family` objects.
_BUILT_IN_MODULES = {
    "gemm": "rocmtune.core.kernels.gemm.family",
    "batched_gemm": "rocmtune.core.kernels.gemm.family",
    "rms_norm": "rocmtune.core.kernels.reduction.family",
    SERVER_NORM: "rocmtune.core.kernels.reduction.family",
    "softmax": "rocmtune.core.kernels.reduction.family",
    "moe": "rocmtune.core.kernels.moe.family",
    "attention": "rocmtune.core.kernels.attention.family",
    **dict.fromkeys(COLLECTIVES, "rocmtune.core.kernels.collective.family"),
    "custom": "rocmtune.core.kernels.custom.family",
    "command": "rocmtune.core.kernels.custom.family",
}
_BACKENDS_MODULE = "rocmtune.core.backends.registry"


class FamilyTable(MutableMapping[str, "Family"]):
    """The table maps names to families: the built-in ones, the backends' and a plug-in's.

    Looking up a built-in family imports only its own module. The backends are imported for any
    other name, and when the table is iterated over.
    """

    def __init__(self) -> None:
        self._families: dict[str, Family | None] = dict.fromkeys(_BUILT_IN_MODULES)
        """A built-in family is None until its module has been imported."""
        self._has_backends = False

    def __getitem__(self, name: str) -> Family:
        if name not in self._families:
            self._add_backends()
        return self._families[name] or self._import_built_in(name)

    def __setitem__(self, name: str, family: Family) -> None:
        self._families[name] = family

    def __delitem__(self, name: str) -> None:
        self._add_backends()
        del self._families[name]

    def __iter__(self) -> Iterator[str]:
        self._add_backends()
        return iter(self._families)

    def __len__(self) -> int:
        self._add_backends()
        return len(self._families)

    def sizes_of(self, name: str) -> tuple[str, ...]:
        """Returns a family's sizes, or none for an unknown name.

        No backend is imported, since a backend's family is never named by its sizes.
        """
        return self[name].sizes if name in self._families else ()

    def nameable(self) -> list[Family]:
        """Returns the families that have sizes, and so can be named on the command line."""
        return [self[name] for name in list(self._families) if self.sizes_of(name)]

    def _import_built_in(self, name: str) -> Family:
        described: list[Family] = importlib.import_module(_BUILT_IN_MODULES[name]).families()
        self[name] = next(family for family in described if family.name == name)
        return self[name]

    def _add_backends(self) -> None:
        if not self._has_backends:
            for family in importlib.import_module(_BACKENDS_MODULE).families():
                self._families.setdefault(family.name, family)
            self._has_backends = True


@functools.cache
def families() -> FamilyTable:
    """Returns this process's table of families, with the changes of any plug-in."""
    table = FamilyTable()
    if module_name := os.environ.get(PLUGIN_VARIABLE):
        plugin = importlib.import_module(module_name)
        # One that only adds backends has `register_backends` instead.
        if hasattr(plugin, "register"):
            plugin.register(table)
    return table


def family(name: str) -> Family:
    """Returns the family of that name, and raises InputError if there is none."""
    if name not in families():
        raise InputError(f"{name} kernels cannot be tuned yet")
    return families()[name]


def is_built_in(family_name: str) -> bool:
    """Returns whether the family is rocmtune's own, and not a backend's or a plug-in's."""
    return family_name in _BUILT_IN_MODULES


def sizes(family_name: str) -> tuple[str, ...]:
    """Returns the names of a family's sizes, or none if it is unknown or cannot be named."""
    return families().sizes_of(family_name)


def provider(family_name: str, name: str) -> Provider[Any]:
    """Returns a family's provider of that name, and raises InputError if there is none."""
    providers = family(family_name).all_providers
    if name not in providers:
        raise InputError(f"this rocmtune has no {family_name} provider named {name!r}")
    return providers[name]


def workload(family_name: str, spec: Params) -> Workload:
    """Returns the workload of a spec, and raises InputError if the spec cannot be tuned."""
    build = family(family_name).workload
    if build is None:
        raise InputError(f"{family_name} kernels run only inside their library")
    return build(spec)


def routed(target: Target, discovery: Discovery | None) -> tuple[str, Params]:
    """Returns the family and the spec that a target is tuned as: its backend's, if it has one."""
    if discovery and discovery.consumer:
        return discovery.consumer, target.spec | discovery.spec
    return target.family, target.spec


def spaces(family_name: str, spec: Params, environment: Environment) -> dict[str, Space]:
    """Returns the space of each provider that has candidates for the spec, by provider."""
    if family(family_name).workload is None:
        return {}
    found = workload(family_name, spec)
    offered = {p.name: p.space(found, environment) for p in family(family_name).providers}
    return {name: space for name, space in offered.items() if space is not None}


def revisions() -> dict[str, int]:
    """Returns the revision of every provider, by `family/provider`."""
    return {
        f"{family.name}/{name}": provider.revision
        for family in families().values()
        for name, provider in family.all_providers.items()
    }
