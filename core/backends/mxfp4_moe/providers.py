"""The candidates for gpt-oss's experts: vLLM's own function, with today's tiles or with others."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rocmtune.core.backends.mxfp4_moe import aiter_space, space
from rocmtune.core.backends.mxfp4_moe.workload import MATMUL_OGS, Mxfp4Moe
from rocmtune.core.kernels.provider import ListedProvider, Provider, allocating_kernel
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.plug_in import mxfp4_moe as carrier
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor


@functools.cache
def vllms_layer() -> ModuleType:
    from rocmtune.core.backends.mxfp4_moe import layer

    # Otherwise an export that is active would join the baseline only after the first candidate.
    carrier.install()
    return layer


@dataclass(frozen=True, kw_only=True)
class _LoadedTogether(Kernel):
    """This kernel packs all of its inputs at once, as vLLM swizzles a weight with its scales."""

    moe: Mxfp4Moe

    def packed(self, inputs: Sequence[Tensor]) -> list[Any]:
        return [vllms_layer().step_of(self.moe, inputs)]


def _kernel(moe: Mxfp4Moe, tiles: Params) -> Kernel:
    def run(steps: Sequence[Any], out: Tensor, workspace: Tensor) -> list[Tensor]:
        with carrier.trying(tiles) if tiles else contextlib.nullcontext():
            return [vllms_layer().run(moe, *steps)]

    return _LoadedTogether(allocating_kernel(run).run, returns_outputs=True, moe=moe)


class ExpertsToday(ListedProvider[Mxfp4Moe]):
    """This baseline runs vLLM's function with the tiles that it gets today."""

    name = "as_today"

    def warm_up(self, workload: Mxfp4Moe) -> None:
        vllms_layer().function_of(workload)

    def bind(self, workload: Mxfp4Moe, params: Params, environment: Environment) -> Kernel:
        return _kernel(workload, {})


class MatmulOgs(Provider[Mxfp4Moe]):
    """This provider searches one set of tiles for both GEMMs, which the plug-in can set."""

    name = MATMUL_OGS
    revision = 1
    compiles_at_launch = True

    def space(self, workload: Mxfp4Moe, environment: Environment) -> Space | None:
        return space.space_of(workload, environment) if workload.kernel == MATMUL_OGS else None

    def bind(self, workload: Mxfp4Moe, params: Params, environment: Environment) -> Kernel:
        return _kernel(workload, params)


class AiterMoeGemm(MatmulOgs):
    """This provider searches each GEMM's own tiles, as AITER's table has an entry for each."""

    name = "moe_gemm"

    def space(self, workload: Mxfp4Moe, environment: Environment) -> Space | None:
        is_aiters = workload.kernel in carrier.AITER_CALLERS
        return aiter_space.space_of(workload, environment) if is_aiters else None


TODAY, TILES, AITER_TILES = ExpertsToday(), MatmulOgs(), AiterMoeGemm()
