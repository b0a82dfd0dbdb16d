"""The provider of every family of AITER's Triton GEMMs, and the baseline where no row leads to one.

A candidate gets its tiles through AITER's own lookup, just as an exported winner does.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rocmtune.core.backends import stack_layers
from rocmtune.core.backends.aiter import installation, tile_families, tile_space
from rocmtune.core.backends.aiter.tile_families import TileFamily
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.errors import InputError
from rocmtune.core.kernels.provider import ListedProvider, Provider, allocating_kernel
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.plug_in import aiter_tiles as carrier
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor

PROVIDER = "triton"


def family_of(gemm: StackGemm) -> TileFamily:
    """Returns the family of a GEMM that must have one."""
    if (family := tile_families.family_of(gemm)) is None:
        raise InputError(f"AITER has no family of Triton tiles for {gemm.shape.name}")
    return family


def tiles_of(params: Params) -> dict[str, Any]:
    """Returns a candidate's parameters as AITER's files have them."""
    return {name: None if value == "" else value for name, value in params.items()}


def tiles_in_the_files(gemm: StackGemm) -> dict[str, Any]:
    """Returns the tiles that AITER's own lookup finds for the GEMM."""
    family, shape = family_of(gemm), gemm.shape
    named: dict[str, object] = {"B": shape.batch} if family.has_files_by_batch else {}
    named |= {"bounds": family.bounds} if family.bounds else {}
    lookup = installation.module("ops.triton.utils.gemm_config_utils").get_gemm_config
    return dict(lookup(family.name, shape.m, shape.n, shape.k, **named)[0])


def spec_of_today(gemm: StackGemm) -> Params:
    """Returns what a discovery adds to the spec, so that the search tries those tiles too."""
    return {"tiles_today": json.dumps(tiles_in_the_files(gemm))}


def _as_the_stack_calls_it(gemm: StackGemm) -> Kernel:
    if gemm.is_watched and gemm.tiles:
        return stack_layers.kernel_of(gemm.stack, gemm)
    family = family_of(gemm)
    function = getattr(installation.module(family.module_name), family.function)

    def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
        return [family.call(function, gemm, inputs)]

    return Kernel(run, prepack=family.layouts(gemm), returns_outputs=True)


class TilesToday(ListedProvider[StackGemm]):
    """This baseline runs the stack's layer, or else the function that it calls, as it is today."""

    name = "as_today"

    def warm_up(self, workload: StackGemm) -> None:
        installation.module(family_of(workload).module_name)
        if workload.is_watched:
            stack_layers.warm_up(workload.stack, workload)

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        if workload.is_watched:
            return stack_layers.kernel_of(workload.stack, workload)
        return _as_the_stack_calls_it(workload)


class AiterTriton(Provider[StackGemm]):
    """This provider searches the tiles of whichever family a GEMM has."""

    name = PROVIDER
    revision = 1
    compiles_at_launch = True

    def space(self, workload: StackGemm, environment: Environment) -> Space | None:
        family = tile_families.family_of(workload) if workload.has_triton else None
        return tile_space.space_of(family, workload, environment) if family else None

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        kernel, family = _as_the_stack_calls_it(workload), family_of(workload)
        tiles = tiles_of(params)

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> Any:
            with carrier.trying(family.name, tiles):
                return kernel.run(inputs, out, workspace)

        return replace(kernel, run=allocating_kernel(run).run)
