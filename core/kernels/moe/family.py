"""This module describes the `moe` family, and its Triton provider."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rocmtune.core.kernels import triton_options
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES, experts_touched
from rocmtune.core.kernels.gemm.triton_space import amd_choices, at_most, blocks, fits
from rocmtune.core.kernels.moe.workload import Moe, every_expert, expert_by_expert_in_fp32, in_torch
from rocmtune.core.kernels.provider import TritonProvider
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.torch_routes import CpuRoutes, TorchBaseline
from rocmtune.core.kernels.triton_options import size
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.measure.triton_binary import Argument, TritonBinary
from rocmtune.core.session.records import Cost, Environment, Params
from rocmtune.core.session.settings import Value

if TYPE_CHECKING:
    from torch import Tensor


_SIZES = ("M", "N", "K", "E", "topk")
_MODULE = "rocmtune.core.kernels.moe.triton_kernel"
_ROUTE_BLOCK = 2048
_COMBINE_BLOCK = 1024


class TritonMoe(TritonProvider[Moe]):
    """This provider runs four kernels, which route, compute gate and up, compute down, and combine.

    The first GEMM computes `block_n` columns of the gate and as many of up; the second, twice
    `block_n` of its own. Both then hold the same tiles.
    """

    revision = 1

    def space(self, workload: Moe, environment: Environment) -> Space | None:
        moe = workload
        # Offsets are 32 bits wide, apart from an expert's origin.
        largest = max(moe.pairs * max(moe.n, moe.k), 2 * moe.n * moe.k, moe.experts * moe.m)
        if not triton_options.has_triton(environment) or largest >= 2**31:
            return None
        usual_rows = math.ceil(moe.pairs / moe.experts)
        is_amd = environment.kind == "rocm"
        choices: dict[str, Sequence[Value]] = {
            "block_m": blocks(min(2 * usual_rows, 128), smallest=32 if usual_rows >= 128 else 16),
            "block_n": blocks(min(moe.n, 128), smallest=16 if usual_rows < 16 else 32),
            "block_k": blocks(min(moe.n, moe.k), smallest=32),
            "num_warps": (2, 4, 8),
            "num_stages": (2, 3) if is_amd else (3, 4, 5),
            **amd_choices(environment),
        }
        guesses = [
            {"block_m": 2 * usual_rows, "block_n": n, "block_k": k, "num_warps": warps}
            | {"num_stages": 2 if is_amd else 4}
            for n, k, warps in ((32, 128, 4), (64, 64, 4), (128, 64, 8), (64, 128, 4))
        ]
        return Space(
            choices,
            lambda params: (
                fits(params | {"block_n": 2 * int(params["block_n"])}, environment)
                and int(params.get("matrix_instr_nonkdim", 16)) <= int(params["block_n"])
            ),
            [
                {n: at_most(guess.get(n, 0), values) for n, values in choices.items()}
                for guess in guesses
            ],
        )

    def binaries(
        self, workload: Moe, params: Params, environment: Environment
    ) -> list[TritonBinary]:
        moe = workload
        largest_bytes = max(moe.input_bytes, 2 * moe.pairs * max(moe.n, moe.k))

        def pointer(name: str, dtype: str = moe.dtype) -> Argument:
            return triton_options.pointer(f"{name}_ptr", dtype, largest_bytes, environment)

        def binary(
            function: str, arguments: list[Argument], tuned: Params, **constants: int
        ) -> TritonBinary:
            return TritonBinary(
                _MODULE,
                function,
                environment.arch,
                environment.lds_bytes,
                tuple(arguments),
                tuple(constants.items()),
                triton_options.compiler_options(tuned),
            )

        lists = [pointer("lists", "i32"), pointer("counts", "i32"), Argument("m", "i32")]

        def tiles(n: int, k: int, *, is_gated: bool) -> TritonBinary:
            sizes = [
                size("n", n),
                size("k", k),
                Argument("experts", "i32"),
                Argument("pairs_per_row", "i32"),
            ]
            return binary(
                "expert_tiles",
                [pointer("x"), pointer("w"), pointer("out"), *lists, *sizes],
                params,
                BLOCK_M=int(params["block_m"]),
                BLOCK_N=int(params["block_n"]) * (1 if is_gated else 2),
                BLOCK_K=int(params["block_k"]),
                MOST_EXPERTS=triton_options.next_power_of_two(max(moe.experts, 2)),
                EVEN_K=k % int(params["block_k"]) == 0,
                GATED=is_gated,
            )

        return [
            binary(
                "route",
                [pointer("chosen", "i32"), *lists, Argument("pairs", "i32")],
                {},
                BLOCK=_ROUTE_BLOCK,
            ),
            tiles(moe.n, moe.k, is_gated=True),
            tiles(moe.k, moe.n, is_gated=False),
            binary(
                "combine",
                [pointer("by_pair"), pointer("weights", "fp32"), pointer("out"), size("k", moe.k)],
                {},
                TOP_K=moe.top_k,
                BLOCK=_COMBINE_BLOCK,
            ),
        ]

    def bind(self, workload: Moe, params: Params, environment: Environment) -> Kernel:
        import torch

        moe, block_n = workload, int(params["block_n"])
        bands = min(moe.pairs, moe.pairs // int(params["block_m"]) + moe.experts)
        grids = [
            (moe.experts, 1, 1),
            (bands * math.ceil(moe.n / block_n), 1, 1),
            (bands * math.ceil(moe.k / (2 * block_n)), 1, 1),
            (moe.m, math.ceil(moe.k / _COMBINE_BLOCK), 1),
        ]
        route, gate_and_up, down, combine = map(
            self._load, self.binaries(moe, params, environment), grids
        )
        # In floats, each a multiple of 16 bytes.
        wanted = (moe.experts * moe.m, moe.experts, moe.pairs * moe.n // 2, moe.pairs * moe.k // 2)
        lengths = [-(-length // 4) * 4 for length in wanted]
        dtypes = (torch.int32, torch.int32, moe.output_dtype, moe.output_dtype)

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            x, w1, w2, weights, chosen = inputs
            pieces = zip(workspace.split(lengths), dtypes, strict=True)
            lists, counts, hidden, by_pair = itertools.starmap(torch.Tensor.view, pieces)
            route(chosen, lists, counts, moe.m, moe.pairs)
            gate_and_up(x, w1, hidden, lists, counts, moe.m, moe.n, moe.k, moe.experts, moe.top_k)
            down(hidden, w2, by_pair, lists, counts, moe.m, moe.k, moe.n, moe.experts, 1)
            combine(by_pair, weights, out, moe.k)

        return Kernel(run, workspace_floats=sum(lengths))


def families() -> list[Family]:
    routes = {
        "native": in_torch,
        "fp32": expert_by_expert_in_fp32,
        "dense": every_expert,
    }
    return [
        Family(
            "moe",
            Moe.from_spec,
            TorchBaseline(in_torch),
            [TritonMoe(), CpuRoutes(routes)],
            sizes=_SIZES,
            options={"scales": "", "activations": ""},
            label=_label,
            cost=_cost,
            selftest_shapes={"moe": "moe:M=19,N=80,K=144,E=5,topk=2"},
        )
    ]


def _label(spec: Params) -> str:
    m, n, k, experts, top_k = (int(spec[name]) for name in _SIZES)
    return f"moe {m}x{n}x{k} {top_k}/{experts} {spec['dtype']} {spec.get('variant', '')}".strip()


def _cost(spec: Params) -> Cost:
    m, n, k, experts, top_k = (int(spec[name]) for name in _SIZES)
    dtype = str(spec["dtype"])
    elements = 2 * m * k + 3 * n * k * float(
        spec.get("active") or experts_touched(experts, top_k, m)
    )
    return Cost(6.0 * m * top_k * n * k, elements * ELEMENT_BYTES[dtype], dtype)
