"""This module decides by arithmetic which tilings of the Triton GEMM are worth compiling."""

import math
from collections.abc import Sequence

from rocmtune.core.hardware.architectures import fp8_names
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.tensors import ELEMENT_BYTES
from rocmtune.core.kernels.triton_options import next_power_of_two
from rocmtune.core.plug_in.gemm import MAX_SPLIT_K
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.settings import Value

_LARGEST_BLOCK = 256
_AMD_REGISTERS_PER_LANE = 512
_NVIDIA_REGISTERS_PER_LANE = 256
_ASYNC_COPY_PADDING = 1.07


def lds_bytes(params: Params, environment: Environment, element_bytes: int = ELEMENT_BYTES) -> int:
    """Returns the size of the operand tiles in LDS. Tests hold this against the compiler."""
    block_m, block_n, block_k = (int(params[f"block_{axis}"]) for axis in "mnk")
    stages = int(params["num_stages"])
    tiles = (block_m + block_n) * block_k * element_bytes
    # Loads that go straight to LDS need a buffer per stage. Otherwise one stage is in registers.
    if environment.arch == "gfx950" and environment.version_of("triton") > (3, 6):
        return int(tiles * stages * _ASYNC_COPY_PADDING)
    has_warp_groups = environment.kind == "cuda" and int(environment.arch[3:]) >= 90
    if has_warp_groups and block_m >= 64 and int(params["num_warps"]) >= 4:
        return tiles * stages
    return tiles * max(1, stages - 1)


def triton_space(gemm: Gemm, environment: Environment) -> Space | None:
    # Offsets inside a tile are 32 bits wide, and so is a launch's size.
    if max(gemm.n, gemm.k) * _LARGEST_BLOCK >= 2**31 or gemm.m * gemm.n >= 2**40:
        return None
    # Triton's dot of 8-bit types takes 32 steps of K at least.
    if gemm.is_scaled and (
        gemm.k <= 16 or (gemm.dtype == "fp8" and not fp8_names(environment.arch))
    ):
        return None
    is_amd = environment.kind == "rocm"
    # With this much work small tiles never win; they only take the longest to time.
    is_large = min(gemm.m, gemm.n) >= 512 and gemm.m * gemm.n >= 128**2 * environment.compute_units
    choices: dict[str, Sequence[Value]] = {
        "block_m": blocks(gemm.m, smallest=64 if gemm.m >= 512 else 16),
        "block_n": blocks(gemm.n, smallest=64 if is_large else 32),
        "block_k": blocks(gemm.k, smallest=32 if gemm.m > 64 and not gemm.is_scaled else 64),
        "num_warps": (2, 4, 8) if gemm.m <= 64 else (4, 8),
        "num_stages": (2, 3) if is_amd else (3, 4, 5),
        "split_k": (1,) if is_large or gemm.batch > 1 else (1, 2, 4, 8, MAX_SPLIT_K),
        "group_m": [size for size in (1, 2, 4, 8, 16) if size == 1 or 32 * size <= gemm.m],
    }
    if is_amd:
        choices |= amd_choices(environment) | {
            "xcd_remap": (0, 1) if environment.xcds > 1 else (0,)
        }
    return Space(
        choices,
        lambda params: (
            fits(params, environment, gemm.element_bytes) and _suits(params, gemm, environment)
        ),
        _starting_points(gemm, environment, choices),
    )


def amd_choices(environment: Environment) -> dict[str, Sequence[Value]]:
    if environment.kind != "rocm":
        return {}
    return {
        "waves_per_eu": (0, 1, 2, 4),
        "matrix_instr_nonkdim": (16, 32),
        "kpack": (1,) if environment.arch == "gfx950" else (1, 2),
    }


def blocks(size: int, smallest: int) -> list[int]:
    """Returns powers of two, up to the first that covers `size`."""
    covering = max(16, next_power_of_two(size))
    return [
        b for b in (16, 32, 64, 128, _LARGEST_BLOCK) if min(smallest, covering) <= b <= covering
    ]


def fits(params: Params, environment: Environment, element_bytes: int = ELEMENT_BYTES) -> bool:
    """Returns whether a tiling fits the GPU's LDS, registers and matrix instructions."""
    if lds_bytes(params, environment, element_bytes) > (environment.lds_bytes or math.inf):
        return False
    block_m, block_n = int(params["block_m"]), int(params["block_n"])
    warps = int(params["num_warps"])
    if int(params.get("matrix_instr_nonkdim", 16)) > min(block_m, block_n):
        return False
    if environment.kind == "rocm":
        # A CU has four SIMDs, and the waves on one of them share its registers.
        waves_per_simd = max(warps // 4, int(params["waves_per_eu"]), 1)
        lanes, registers = 64 * warps, _AMD_REGISTERS_PER_LANE // waves_per_simd
    else:
        lanes, registers = 32 * warps, _NVIDIA_REGISTERS_PER_LANE
    # An accumulator that takes more than half of the registers spills, and compiles for ages.
    return 2 <= block_m * block_n // lanes <= registers // 2


def _suits(params: Params, gemm: Gemm, environment: Environment) -> bool:
    tiles_m = math.ceil(gemm.m / int(params["block_m"]))
    tiles = tiles_m * math.ceil(gemm.n / int(params["block_n"]))
    if int(params["group_m"]) > tiles_m:
        return False
    split_k = int(params["split_k"])
    return split_k == 1 or (
        tiles * split_k <= 8 * environment.compute_units
        and 2 * split_k * int(params["block_k"]) <= gemm.k
        and MAX_SPLIT_K * gemm.m * gemm.n < 2**31
    )


def _starting_points(
    gemm: Gemm, environment: Environment, choices: dict[str, Sequence[Value]]
) -> list[Params]:
    """Returns common tiles, each split along K until there is about one per compute unit."""
    if gemm.m <= 64:
        tiles = [(64, 64, 128, 4), (64, 128, 128, 4), (64, 32, 256, 4), (64, 128, 64, 4)]
    else:
        tiles = [(128, 256, 64, 8), (128, 128, 64, 4), (64, 128, 64, 4), (64, 64, 128, 4)]
    points = []
    for block_m, block_n, block_k, warps in tiles:
        tiles_m = math.ceil(gemm.m / block_m)
        tiles_n = math.ceil(gemm.n / block_n)
        wanted = {
            "block_m": block_m,
            "block_n": block_n,
            "block_k": block_k * ELEMENT_BYTES // gemm.element_bytes,
            "num_warps": warps,
            "num_stages": 2 if environment.kind == "rocm" else 4,
            "split_k": min(
                environment.compute_units // (tiles_m * tiles_n), gemm.k // (2 * block_k)
            ),
            "group_m": min(8, tiles_m),
            "waves_per_eu": 0,
            "matrix_instr_nonkdim": 16,
            "kpack": 1,
            "xcd_remap": 1,
        }
        points.append({name: at_most(wanted[name], values) for name, values in choices.items()})
    return points


def at_most(limit: int, values: Sequence[Value]) -> Value:
    """Returns the largest value that is within the limit, or else the first."""
    return max((value for value in values if int(value) <= limit), key=int, default=values[0])
