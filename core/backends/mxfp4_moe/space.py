"""This module decides which tiles `_matmul_ogs` can take, given the layout of a layer's scales."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rocmtune.core.backends.mxfp4_moe.workload import Mxfp4Moe
from rocmtune.core.kernels.gemm.triton_space import amd_choices, at_most, blocks, fits
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.tensors import ELEMENT_BYTES, MX_BLOCK
from rocmtune.core.kernels.triton_options import lanes_per_warp
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.settings import Value


@dataclass(frozen=True)
class _Layout:
    """A layout gives the multiples that tiles must be of, and that the scales are padded to."""

    block_n: int
    block_k: int
    padding: tuple[int, int] | None = None
    """Swizzled scales are read without a mask, so no tile may reach past their padded N and K."""
    warps: tuple[int, ...] = (2, 4, 8)

    def sizes(self, *gemms: tuple[int, int]) -> dict[str, Sequence[Value]]:
        """Returns the sizes of a tile that suit each of those GEMMs, given as its N and K."""
        padding_n, padding_k = self.padding or (None, None)
        return {
            "block_n": _sizes(self.block_n, padding_n, *(n for n, _ in gemms)),
            "block_k": _sizes(self.block_k, padding_k, *(k for _, k in gemms)),
        }


_CDNA4 = _Layout(32, 256, (32, 256))
LAYOUTS = {
    # With a shorter K, Triton 3.6 often cannot compile the kernel for gfx942.
    "StridedLayout": _Layout(32, 128),
    "CDNA4MXScaleLayout": _CDNA4,
    "GFX950MXScaleLayout": _CDNA4,
    # vLLM swizzles these for eight warps, each of which takes 32 columns.
    "HopperMXScaleLayout": _Layout(256, 64, (256, 128), (8,)),
}
"""These are the layouts of scales that can be tuned, by the names of their classes."""
# With this many registers to a lane, two workgroups of eight warps share one of NVIDIA's SMs.
_REGISTERS_FOR_TWO = 128
# Weights are unpacked into registers. More than this many spill, and compile for ages.
_MOST_WEIGHTS_IN_A_LANE = 512


def gemms_of(layer: Mapping[str, Any]) -> list[tuple[int, int]]:
    """Returns the padded N and K of a layer's two GEMMs."""
    return [(2 * layer["N"], layer["K"]), (layer["K"], layer["N"])]


def nearest(wanted: Mapping[str, Any], choices: Mapping[str, Sequence[Value]]) -> Params:
    return {
        name: wanted[name] if wanted[name] in values else at_most(wanted[name], values)
        for name, values in choices.items()
    }


def space_of(moe: Mxfp4Moe, environment: Environment) -> Space:
    today = json.loads(moe.today)
    layer, is_amd = today["layer"], environment.kind == "rocm"
    layout = LAYOUTS[layer["layout"]]
    usual_rows = math.ceil(moe.pairs / (moe.active or moe.experts))
    most_rows = max(4 * usual_rows, moe.m * moe.busiest_pct // 100, today["tiles"]["block_m"])
    choices: dict[str, Sequence[Value]] = {
        # The routing prepares its tables for these heights and no others.
        "block_m": blocks(min(most_rows, 256 if is_amd else 128), smallest=16),
        **layout.sizes(*gemms_of(layer)),
        "num_warps": layout.warps,
        "num_stages": (1, 2, 3) if is_amd else (2, 3, 4, 5, 6),
        "group_m": (1, 4, 8),
        # On NVIDIA, vLLM itself forbids splitting K.
        "split_k": (1, 2, 4) if is_amd and moe.pairs <= moe.experts else (1,),
    }
    if is_amd:
        choices |= amd_choices(environment) | {"w_cache_modifier": ("", ".cg")}
        choices["xcd_swizzle"] = sorted({1, environment.xcds})
    else:
        choices["maxnreg"] = (0, _REGISTERS_FOR_TWO)

    now = dict.fromkeys(choices, 0) | today["tiles"]
    guesses = [now | {"block_m": rows} for rows in (2 * usual_rows, usual_rows)]
    guesses += [guesses[0] | change for change in _changes(is_amd)]
    starts = [nearest(each, choices) for each in guesses]
    return Space(choices, lambda params: can_run(params, environment), starts)


def _sizes(multiple: int, padding: int | None, *lengths: int) -> list[int]:
    """Returns the sizes of a tile along one axis that suit each of those lengths."""

    def covered(length: int, step: int) -> int:
        return math.ceil(length / step) * step

    return [
        size
        for size in (32, 64, 128, 256, 512)
        if size % multiple == 0
        if not padding or all(covered(n, size) <= covered(n, padding) for n in lengths)
    ]


def _changes(is_amd: bool) -> list[dict[str, int]]:
    if is_amd:
        tiles = (64, 256, 4), (128, 256, 4), (128, 128, 4), (256, 128, 8)
        return [{"block_n": n, "block_k": k, "num_warps": warps} for n, k, warps in tiles]
    return [{"block_k": 64}, {"num_stages": 3}, {"block_k": 64, "maxnreg": _REGISTERS_FOR_TWO}]


def lds_bytes(params: Params, environment: Environment, token_bytes: int = ELEMENT_BYTES) -> int:
    """Returns the size of the operands' tiles in LDS. Tests hold this against the compiler."""
    block_m, block_n, block_k = (int(params[f"block_{axis}"]) for axis in "mnk")
    tokens = token_bytes * block_m * block_k
    weights = block_n * (block_k // 2 + block_k // MX_BLOCK)
    # One stage is in registers, except that Hopper multiplies the tokens straight from LDS.
    stages = int(params["num_stages"])
    buffered = (tokens + weights) * (stages - 1) + (tokens if environment.kind == "cuda" else 0)
    return buffered or max(tokens, block_n * block_k // 2)


def can_run(params: Params, environment: Environment, token_bytes: int = ELEMENT_BYTES) -> bool:
    """Returns whether one GEMM's tiles fit the GPU's LDS and registers."""
    if lds_bytes(params, environment, token_bytes) > (environment.lds_bytes or math.inf):
        return False
    lanes = int(params["num_warps"]) * lanes_per_warp(environment)
    if int(params["block_n"]) * int(params["block_k"]) > _MOST_WEIGHTS_IN_A_LANE * lanes:
        return False
    if params.get("maxnreg") and int(params["block_m"]) > 64:
        return False  # The accumulator alone would take all of those registers.
    # The operands have been counted above, as their two types differ in size.
    return fits(params, environment, element_bytes=0)
