"""The candidates for vLLM's attention: its back ends, and the tiles of its Triton kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rocmtune.core.backends.vllm_attention.workload import PagedAttention
from rocmtune.core.kernels import tensors, triton_options
from rocmtune.core.kernels.gemm.triton_space import at_most
from rocmtune.core.kernels.provider import ListedProvider, Provider, allocating_kernel
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.plug_in import attention as carrier
from rocmtune.core.session.attention_choice import TRITON
from rocmtune.core.session.records import Environment, Params
from rocmtune.core.session.settings import Value

if TYPE_CHECKING:
    from torch import Tensor

    from rocmtune.core.backends.vllm_attention.layer import PagedLayer

# A lane has this many registers for its share of the scores and of the output.
_MOST_ACCUMULATORS_IN_A_LANE = 256


@functools.lru_cache(maxsize=16)
def layer_of(shape: PagedAttention, backend: str | None) -> PagedLayer:
    import torch

    from rocmtune.core.backends.vllm_attention.layer import PagedLayer

    return PagedLayer(shape, backend, torch.device("cuda", torch.cuda.current_device()))


class AttentionLayer(ListedProvider[PagedAttention]):
    """This provider runs vLLM's layer on a named back end or, given none, on today's."""

    def __init__(self, name: str) -> None:
        self.name = name

    def warm_up(self, workload: PagedAttention) -> None:
        layer_of(workload, workload.backend)

    def bind(self, workload: PagedAttention, params: Params, environment: Environment) -> Kernel:
        layer = layer_of(workload, str(params["backend"]) if params else workload.backend)
        return allocating_kernel(lambda inputs, *_: [layer.step(*inputs)], {1: layer.filled_cache})


class TritonTiles(Provider[PagedAttention]):
    """This provider searches the tiles of the Triton back end, which the plug-in can set."""

    name = "triton_attn"
    revision = 1
    compiles_at_launch = True

    def space(self, workload: PagedAttention, environment: Environment) -> Space | None:
        if not triton_options.has_triton(environment):
            return None
        # A tile's rows hold all the query heads of one KV head, for one or more tokens.
        group, is_amd = workload.heads // workload.kv_heads, environment.kind == "rocm"
        fewest_rows = max(16, triton_options.next_power_of_two(group))
        most_rows = max(fewest_rows, min(128, group * workload.m))
        choices: dict[str, Sequence[Value]] = {
            "BLOCK_M": [rows for rows in (16, 32, 64, 128) if fewest_rows <= rows <= most_rows]
            or [fewest_rows],
            "TILE_SIZE": (16, 32, 64, 128),
            "num_warps": (2, 4, 8),
            "num_stages": (1, 2, 3) if is_amd else (2, 3, 4),
            **({"waves_per_eu": (0, 1, 2, 4)} if is_amd else {}),
        }
        depth = triton_options.next_power_of_two(workload.k)

        def is_valid(params: Params) -> bool:
            rows, keys = int(params["BLOCK_M"]), int(params["TILE_SIZE"])
            lanes = int(params["num_warps"]) * triton_options.lanes_per_warp(environment)
            buffers = max(1, int(params["num_stages"]) - 1)
            lds_bytes = 2 * buffers * keys * depth * tensors.ELEMENT_BYTES
            has_registers = rows * (depth + keys) <= _MOST_ACCUMULATORS_IN_A_LANE * lanes
            return has_registers and lds_bytes <= (environment.lds_bytes or math.inf)

        guesses = [
            {"BLOCK_M": rows, "TILE_SIZE": keys, "num_warps": warps, "num_stages": 2}
            for rows, keys, warps in ((64, 64, 4), (128, 64, 8), (128, 32, 4), (64, 128, 4))
        ]
        nearest: list[Params] = [
            {name: at_most(guess.get(name, 0), values) for name, values in choices.items()}
            for guess in guesses
        ]
        return Space(choices, is_valid, nearest)

    def bind(self, workload: PagedAttention, params: Params, environment: Environment) -> Kernel:
        layer = layer_of(workload, TRITON)
        options = {name: int(value) for name, value in params.items()}

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
            with carrier.trying(options):
                return [layer.step(*inputs)]

        return allocating_kernel(run, {1: layer.filled_cache})


TODAY, RIVAL, TILES = AttentionLayer("as_today"), AttentionLayer("backend"), TritonTiles()
