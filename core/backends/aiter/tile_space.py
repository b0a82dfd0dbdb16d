"""The tiles that are worth trying on one of AITER's Triton GEMMs."""

import json
import math
from collections.abc import Sequence

from rocmtune.core.backends.aiter.tile_families import SHUFFLED_SCALE_ROWS, TileFamily
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES
from rocmtune.core.kernels.gemm.triton_space import at_most, blocks, fits
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.tensors import SCALE_BLOCK
from rocmtune.core.kernels.triton_options import next_power_of_two
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.settings import Value

_Choices = dict[str, Sequence[Value]]
_SMALLEST_MATRIX_INSTRUCTION = 16
_MOST_TOKENS_TO_SPLIT, _SHORTEST_SPLIT = 256, 256
# Each guess is a BLOCK_SIZE_N, and the bytes in one row of a block of K.
_GUESSES = ((32, 512), (64, 256), (128, 128))


def space_of(family: TileFamily, gemm: StackGemm, environment: Environment) -> Space:
    """Returns the family's tiles for the GEMM, with those that AITER uses today as one of them."""
    m, n, k = gemm.shape.m, gemm.shape.n, gemm.shape.k
    element_bytes = ELEMENT_BYTES[gemm.shape.dtype]
    choices = _choices(family, gemm, environment)
    today, tallest = _today(gemm, choices), int(choices["BLOCK_SIZE_M"][-1])
    for name, value in today.items():
        choices[name] = sorted({*choices[name], value})

    def is_valid(params: Params) -> bool:
        block_k = int(params.get("BLOCK_SIZE_K", SCALE_BLOCK))
        splits = int(params.get("NUM_KSPLIT", 1))
        is_even = splits == 1 or family.splits_unevenly or k % (splits * block_k) == 0
        ours = {"waves_per_eu": 0} | params
        ours["block_m"] = max(int(params["BLOCK_SIZE_M"]), _SMALLEST_MATRIX_INSTRUCTION)
        ours |= {"block_n": params["BLOCK_SIZE_N"], "block_k": int(block_k * element_bytes)}
        suits = is_even and int(params["BLOCK_SIZE_M"]) <= tallest
        return params == today or (suits and fits(ours, environment, element_bytes=1))

    def guess(block_n: int, row_bytes: int) -> Params:
        wanted = {"BLOCK_SIZE_M": min(tallest, 128), "BLOCK_SIZE_N": block_n, "num_warps": 4}
        wanted |= {"BLOCK_SIZE_K": int(row_bytes / element_bytes), "waves_per_eu": 2}
        wanted["num_stages"] = 3 if environment.kind == "cuda" else 2
        point = {
            name: at_most(wanted.get(name, 0), values)
            for name, values in choices.items()
            if name != "cache_modifier"
        }
        if "cache_modifier" in choices:
            point["cache_modifier"] = ".cg" if m <= 64 else ""
        most = environment.compute_units // (gemm.shape.batch * math.ceil(n / block_n))
        split = [point | {"NUM_KSPLIT": s} for s in choices.get("NUM_KSPLIT", ()) if int(s) <= most]
        return next(filter(is_valid, reversed(split)), point)

    guesses = [guess(*each) for each in _GUESSES]
    return Space(choices, is_valid, [*guesses, today] if today else guesses)


def _choices(family: TileFamily, gemm: StackGemm, environment: Environment) -> _Choices:
    m, n, k = gemm.shape.m, gemm.shape.n, gemm.shape.k
    splits = (2, 4, 8) if family.splits_unevenly else (2, 3, 4, 6, 7, 8, 14, 16)
    can_split = family.splits_k and m <= _MOST_TOKENS_TO_SPLIT
    covering = max([*family.block_k[:1], next_power_of_two(k)])
    choices: _Choices = {
        "BLOCK_SIZE_M": blocks(m, smallest=16),
        "BLOCK_SIZE_N": blocks(n, smallest=16),
        "BLOCK_SIZE_K": [size for size in family.block_k if size <= covering],
        "GROUP_SIZE_M": (1,) if m <= 64 else (1, 4, 8),
        "num_warps": (2, 4, 8),
        "num_stages": (1, 2, 3),
        "waves_per_eu": (0, 1, 2, 4),
        "matrix_instr_nonkdim": (16, 32),
        "cache_modifier": ("", ".cg"),
        "NUM_KSPLIT": [1, *(s for s in splits if can_split and _SHORTEST_SPLIT * s <= k)],
    }
    if family.has_shuffled_scales:
        rows = SHUFFLED_SCALE_ROWS
        choices["BLOCK_SIZE_M"] = blocks(m, smallest=rows) if m >= rows else (16,)
        choices["BLOCK_SIZE_N"] = blocks(max(n, rows), smallest=rows)
    if environment.arch == "gfx942":
        choices["kpack"] = (1, 2)
    if environment.kind == "cuda":
        choices |= {"num_stages": (2, 3, 4, 5), "waves_per_eu": (), "matrix_instr_nonkdim": ()}
    return {name: values for name, values in choices.items() if values and name not in family.lacks}


def _today(gemm: StackGemm, choices: _Choices) -> Params:
    """Returns the tiles that AITER uses today, or nothing if they have other parameters."""
    tiles: Params = {"cache_modifier": "", "NUM_KSPLIT": 1, "kpack": 1, "waves_per_eu": 0}
    tiles |= {name: v for name, v in json.loads(gemm.tiles_today or "{}").items() if v is not None}
    is_whole = all(type(tiles.get(name)) is type(values[0]) for name, values in choices.items())
    return {name: tiles[name] for name in choices} if is_whole else {}
