"""This module decides which tiles AITER's kernels of MXFP4 experts can take, for each GEMM."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rocmtune.core.backends.mxfp4_moe.space import LAYOUTS, can_run, gemms_of, nearest
from rocmtune.core.backends.mxfp4_moe.workload import Mxfp4Moe
from rocmtune.core.kernels.gemm.triton_space import amd_choices
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.tensors import ELEMENT_BYTES
from rocmtune.core.kernels.triton_options import next_power_of_two
from rocmtune.core.plug_in.mxfp4_moe import GEMMS, tiles_of_gemm
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.settings import Value

_FEWEST_ROWS, _MOST_ROWS = 16, 128
# Each guess is a block_n, a block_k and a number of warps.
_GUESSES = ((64, 256, 4), (128, 256, 4), (128, 128, 4), (256, 256, 8))


def block_m_at(tokens: int, layer: Mapping[str, Any]) -> int:
    """Returns the height of the tiles, which AITER's routing fixes before either GEMM runs."""
    rows = next_power_of_two(max(1, tokens * layer["topk"] // layer["E"]))
    return max(_FEWEST_ROWS, min(rows, _MOST_ROWS))


def space_of(moe: Mxfp4Moe, environment: Environment) -> Space:
    """Returns the layer's tiles, with those that AITER picks today as the first guess.

    K is never split, since the kernels would then mask its end wrongly and round partial sums.
    """
    today = json.loads(moe.today)
    layer, now, is_amd = today["layer"], today["tiles"], environment.kind == "rocm"
    choices: dict[str, Sequence[Value]] = {
        "block_m": (now["w1_block_m"],),
        "group_m": (1, 4, 8),
        "xcd_swizzle": sorted({1, environment.xcds, now["w1_xcd_swizzle"]}),
        "w_cache_modifier": ("", ".cg"),
    }
    now |= {name: now[f"w1_{name}"] for name in choices}
    layout, options = LAYOUTS[layer["layout"]], amd_choices(environment)
    if is_amd and now["block_m"] == _FEWEST_ROWS:
        options["matrix_instr_nonkdim"] = (_FEWEST_ROWS,)
    options |= {"num_warps": (2, 4, 8), "num_stages": (1, 2, 3) if is_amd else (1, 2, 3, 4)}
    for prefix, gemm in zip(GEMMS, gemms_of(layer), strict=True):
        own = layout.sizes(gemm) | options
        if not layout.padding:
            own["block_k"] = sorted({*own["block_k"], now[f"{prefix}block_k"]})
        choices |= {prefix + name: values for name, values in own.items()}
    as_today = nearest(now, choices)

    def is_valid(params: Params) -> bool:
        # A GEMM may keep today's tiles, which run whatever the estimate says, as the other varies.
        return all(
            (tiles := tiles_of_gemm(params, prefix)) == tiles_of_gemm(as_today, prefix)
            or can_run(tiles, environment, 1 if moe.has_fp8_tokens else ELEMENT_BYTES)
            for prefix in GEMMS
        )

    def guess(block_n: int, block_k: int, warps: int) -> Params:
        wanted = {"block_n": block_n, "block_k": block_k, "num_warps": warps}
        wanted["num_stages"] = 2 if is_amd else 3
        return nearest(now | {p + name: v for p in GEMMS for name, v in wanted.items()}, choices)

    return Space(choices, is_valid, [as_today, *(guess(*each) for each in _GUESSES)])
