"""`@triton.autotune` over the tiles of our own kernel."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import triton

from rocmtune.core.plug_in.gemm_kernels import gemm_tiles

from .common import GEMMS, Linear, inputs_of, say_the_time_so_far
from .judging import judge

_MOST_ACCUMULATORS_PER_WARP = 4096


def grid(lds_bytes: int) -> list[Any]:
    sizes = (16, 32, 64, 128), (32, 64, 128, 256), (64, 128, 256)
    return [
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=w, num_stages=stages)
        for m, n, k, w, stages in itertools.product(*sizes, (4, 8), (3, 4))
        if 2 * (m + n) * k * stages <= lds_bytes and m * n <= w * _MOST_ACCUMULATORS_PER_WARP
    ]


def suitable(configs: Sequence[Any], arguments: dict[str, Any], **_: Any) -> list[Any]:
    """Drops the tiles that are far shorter than M, or taller, as a careful user would."""
    covering = max(16, arguments["m"])
    return [c for c in configs if min(covering, 64) <= c.kwargs["BLOCK_M"] <= covering]


def linear_of(kernel: Any, **config: Any) -> Linear:
    def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        (m, k), n = x.shape, len(weight)
        out = x.new_empty(m, n)

        def programs(meta: dict[str, int]) -> tuple[int]:
            return (triton.cdiv(m, meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"]),)

        flags = {"EVEN_K": True, "ADD_BIAS": False, "SCALED": False, "BATCHED": False}
        kernel[programs](x, weight, x, x, x, out, m, n, k, 8, 1, **flags, **config)
        return out

    return linear


def main(folder: Path) -> None:
    limit = triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"]
    configs = grid(limit)
    tuner = triton.autotune(
        configs, key=["m", "n", "k"], prune_configs_by={"early_config_prune": suitable}
    )(gemm_tiles)
    winners = []
    for gemm in GEMMS:
        linear_of(tuner)(*inputs_of(gemm))
        winners.append(linear_of(gemm_tiles, **tuner.best_config.all_kwargs()))
    say_the_time_so_far(f"@triton.autotune over {len(configs)} configurations")
    judge(winners, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
