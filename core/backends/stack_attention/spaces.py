"""The tiles and launch options that are searched for each stack's Triton attention."""

import math
from collections.abc import Mapping, Sequence

from rocmtune.core.backends.stack_attention.workload import PagedAttention
from rocmtune.core.kernels import tensors, triton_options
from rocmtune.core.kernels.gemm.triton_space import at_most
from rocmtune.core.kernels.space import Space
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.settings import Value

# A lane has this many registers for its share of the scores and of the output.
_MOST_ACCUMULATORS_IN_A_LANE = 256
_SMALLEST_DOT = 16
_SIZES = (16, 32, 64, 128)
# Each of these is a tile's rows, its keys and its warps.
_GUESSES = ((64, 64, 4), (128, 64, 8), (128, 32, 4), (64, 128, 4))


def of_vllm(step: PagedAttention, environment: Environment) -> Space:
    # A tile's rows hold all the query heads of one KV head, for one or more tokens.
    group = step.heads // step.kv_heads
    fewest_rows = max(_SMALLEST_DOT, triton_options.next_power_of_two(group))
    rows = [each for each in _SIZES if fewest_rows <= each <= group * step.m] or [fewest_rows]
    stages = (1, 2, 3) if environment.kind == "rocm" else (2, 3, 4)
    choices = {"BLOCK_M": rows, "TILE_SIZE": _SIZES, "num_warps": (2, 4, 8), "num_stages": stages}
    return _space(step, environment, choices, "TILE_SIZE")


def of_sglang(step: PagedAttention, environment: Environment) -> Space:
    choices: dict[str, Sequence[int]] = {"BLOCK_N": _SIZES, "num_warps": (2, 4, 8)}
    if not step.is_decoding:
        # A tile's rows are the tokens of one head.
        most_rows = max(_SMALLEST_DOT, triton_options.next_power_of_two(step.m))
        choices["BLOCK_M"] = [each for each in _SIZES if each <= most_rows]
    else:
        choices["num_warps"] = (1, 2, 4, 8)
        if step.heads == step.kv_heads:
            # Without groups of heads the kernel has no matrix product, and takes smaller tiles.
            choices["BLOCK_N"] = (8, *_SIZES)
    return _space(step, environment, choices | {"num_stages": (1, 2, 3)}, "BLOCK_N")


def _space(
    step: PagedAttention,
    environment: Environment,
    tiles: Mapping[str, Sequence[int]],
    name_of_keys: str,
) -> Space:
    """Returns the tiles that fit the registers and the LDS, with AMD's option added."""
    choices: dict[str, Sequence[Value]] = {**tiles}
    if environment.kind == "rocm":
        choices["waves_per_eu"] = (0, 1, 2, 4)
    depth = triton_options.next_power_of_two(step.k)

    def is_valid(params: Params) -> bool:
        rows, keys = int(params.get("BLOCK_M", _SMALLEST_DOT)), int(params[name_of_keys])
        lanes = int(params["num_warps"]) * triton_options.lanes_per_warp(environment)
        buffers = max(1, int(params["num_stages"]) - 1)
        lds_bytes = 2 * buffers * keys * depth * tensors.ELEMENT_BYTES
        has_registers = rows * (depth + keys) <= _MOST_ACCUMULATORS_IN_A_LANE * lanes
        return has_registers and lds_bytes <= (environment.lds_bytes or math.inf)

    guesses = [
        {"BLOCK_M": rows, name_of_keys: keys, "num_warps": warps, "num_stages": 2}
        for rows, keys, warps in _GUESSES
    ]
    nearest: list[Params] = [
        {name: at_most(guess.get(name, 0), values) for name, values in choices.items()}
        for guess in guesses
    ]
    return Space(choices, is_valid, nearest)
