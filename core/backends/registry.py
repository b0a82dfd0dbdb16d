"""The table of backends, which are named here and imported on first use."""

from __future__ import annotations

import functools
import importlib
import os
import pkgutil
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.kernels.registry import PLUGIN_VARIABLE

if TYPE_CHECKING:
    from rocmtune.core.backends.backend import Backend
    from rocmtune.core.backends.export import ExportFormat
    from rocmtune.core.kernels.family import Family

# `doctor` lists each stack's providers in this order.
_BUILT_IN = (
    "rocmtune.core.backends.inductor.backend:InductorBackend",
    "rocmtune.core.backends.tunableop.backend:TunableOpBackend",
    "rocmtune.core.backends.stack_layers:VllmOwnBackend",
    "rocmtune.core.backends.stack_layers:SglangOwnBackend",
    "rocmtune.core.backends.triton_moe.backend:TritonMoeBackend",
    "rocmtune.core.backends.stack_attention.backend:VllmAttentionBackend",
    "rocmtune.core.backends.stack_attention.backend:SglangAttentionBackend",
    "rocmtune.core.backends.aiter.backend:AiterTritonBackend",
    "rocmtune.core.backends.aiter.backend:AiterGemmBackend",
    "rocmtune.core.backends.aiter.backend:AiterMoeBackend",
    "rocmtune.core.backends.mxfp4_moe.backend:Mxfp4MoeBackend",
    "rocmtune.core.backends.own_norm:OwnNormBackend",
)


@functools.cache
def backends() -> dict[str, Backend]:
    """Returns every backend by name, after a plug-in's `register_backends(backends)` has run.

    Of the backends that apply to a target, the last one in this table takes it. A plug-in's
    therefore comes before the built-in ones.
    """
    built_in: list[Backend] = [pkgutil.resolve_name(name)() for name in _BUILT_IN]
    table = {backend.name: backend for backend in built_in}
    if module_name := os.environ.get(PLUGIN_VARIABLE):
        plugin = importlib.import_module(module_name)
        if hasattr(plugin, "register_backends"):
            plugin.register_backends(table)
        elif not hasattr(plugin, "register"):
            raise InputError(
                f"${PLUGIN_VARIABLE} names {module_name}, which has neither `register(families)` "
                "nor `register_backends(backends)`"
            )
    return table


def backend(name: str) -> Backend:
    """Returns the backend of that name, and raises InputError if there is none."""
    if name not in backends():
        raise InputError(f"{name} kernels cannot be tuned yet")
    return backends()[name]


def families() -> list[Family]:
    """Returns a new `Family` for each backend. The table of kernel families calls this."""
    return [backend.make_family() for backend in backends().values()]


def export_formats() -> dict[str, ExportFormat]:
    """Returns the backends' export formats by name, in the order in which they are listed."""
    formats = [each for backend in backends().values() for each in backend.export_formats]
    return {each.name: each for each in sorted(formats, key=lambda each: each.position)}


def triton_modules(families: Iterable[str], stack: str) -> list[str]:
    """Returns the stack's modules whose kernels the compile pool may build for those families."""
    serving = (e for e in backends().values() if any(e.serves(name, stack) for name in families))
    return [each.triton_modules[stack] for each in serving if stack in each.triton_modules]


def runs_on_stack(family: str, stack: str) -> bool:
    """Returns whether the stack runs that family on kernels of its own that a backend tunes."""
    return any(backend.serves(family, stack) for backend in backends().values())
