"""These providers compile and launch rocmtune's own Triton GEMMs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rocmtune.core.hardware.architectures import fp8_names
from rocmtune.core.kernels import triton_options
from rocmtune.core.kernels.gemm.cost_model import TileCost
from rocmtune.core.kernels.gemm.triton_space import triton_space
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.provider import TritonProvider
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.tensors import ELEMENT_BYTES
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.measure.triton_binary import Argument, TritonBinary
from rocmtune.core.plug_in.gemm import MAX_SPLIT_K, SUM_BLOCK
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor


_MODULE = "rocmtune.core.plug_in.gemm_kernels"
# From one 16-byte load for each lane, to as many as its registers hold.
_ELEMENTS_PER_LANE = range(8, 65)


class TritonGemm(TritonProvider[Gemm]):
    """This provider offers the tiled GEMM, with or without split-K."""

    revision = 1

    def space(self, workload: Gemm, environment: Environment) -> Space | None:
        if not triton_options.has_triton(environment):
            return None
        if (space := triton_space(workload, environment)) is None:
            return None
        return replace(
            space,
            estimate=TileCost(workload, environment),
            binary_of=lambda params: tiles_binary(workload, params, environment),
        )

    def binaries(
        self, workload: Gemm, params: Params, environment: Environment
    ) -> list[TritonBinary]:
        tiles = tiles_binary(workload, params, environment)
        return [tiles] if params["split_k"] == 1 else [tiles, _sum_binary(workload, environment)]

    def bind(self, workload: Gemm, params: Params, environment: Environment) -> Kernel:
        m, n, k = workload.m, workload.n, workload.k
        slices = int(params["split_k"])
        tiles = math.ceil(m / int(params["block_m"])) * math.ceil(n / int(params["block_n"]))
        order = int(params["group_m"]), environment.xcds if params.get("xcd_remap") else 1
        multiply = self._load(
            tiles_binary(workload, params, environment), (tiles, slices, workload.batch)
        )

        # With no scales or no bias, other inputs stand in for pointers that are never read.
        def operands(inputs: Sequence[Tensor]) -> list[Tensor]:
            return [*inputs[:2], *(inputs[2:4] if workload.is_scaled else inputs[:2]), inputs[-1]]

        def run_whole(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            multiply(*operands(inputs), out, m, n, k, *order)

        if slices == 1:
            return Kernel(run_whole)
        add_up = self._load(
            _sum_binary(workload, environment), (math.ceil(m * n / SUM_BLOCK), 1, 1)
        )

        def run_split(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            multiply(*operands(inputs), workspace, m, n, k, *order)
            add_up(workspace, inputs[-1], out, m * n, n, slices)

        return Kernel(run_split, workspace_floats=slices * m * n)


def tiles_binary(gemm: Gemm, params: Params, environment: Environment) -> TritonBinary:
    is_split = params["split_k"] != 1
    largest_bytes = max(
        gemm.input_bytes,
        gemm.batch * gemm.m * gemm.n * (4 * MAX_SPLIT_K if is_split else ELEMENT_BYTES),
    )
    operands = {"int8": "i8", "fp8": (fp8_names(environment.arch) or [""])[0]}

    def pointer(name: str, dtype: str) -> Argument:
        return triton_options.pointer(name, dtype, largest_bytes, environment)

    return TritonBinary(
        _MODULE,
        "gemm_tiles",
        environment.arch,
        environment.lds_bytes,
        arguments=(
            *(pointer(name, operands.get(gemm.dtype, gemm.dtype)) for name in ("x_ptr", "w_ptr")),
            *(pointer(name, "fp32") for name in ("x_scale_ptr", "w_scale_ptr")),
            pointer("bias_ptr", gemm.result_dtype),
            pointer("out_ptr", "fp32" if is_split else gemm.result_dtype),
            Argument("m", "i32"),
            Argument("n", "i32", multiple_of_16=gemm.n % 16 == 0),
            Argument("k", "i32", multiple_of_16=gemm.k % 16 == 0),
            Argument("group_m", "i32"),
            Argument("xcds", "i32"),
        ),
        constants=(
            ("BLOCK_M", int(params["block_m"])),
            ("BLOCK_N", int(params["block_n"])),
            ("BLOCK_K", int(params["block_k"])),
            ("EVEN_K", gemm.k % int(params["block_k"]) == 0),
            ("ADD_BIAS", gemm.bias and not is_split),
            ("SCALED", gemm.is_scaled),
            ("BATCHED", gemm.batch > 1),
        ),
        options=triton_options.compiler_options(params),
    )


def _sum_binary(gemm: Gemm, environment: Environment) -> TritonBinary:
    return TritonBinary(
        _MODULE,
        "sum_slices",
        environment.arch,
        environment.lds_bytes,
        arguments=(
            Argument("slices_ptr", "*fp32", multiple_of_16=True),
            Argument("bias_ptr", f"*{gemm.result_dtype}", multiple_of_16=True),
            Argument("out_ptr", f"*{gemm.result_dtype}", multiple_of_16=True),
            Argument("elements", "i32", multiple_of_16=gemm.n % 16 == 0),
            Argument("n", "i32", multiple_of_16=gemm.n % 16 == 0),
            Argument("slices", "i32"),
        ),
        constants=(("BLOCK", SUM_BLOCK), ("MAX_SLICES", MAX_SPLIT_K), ("ADD_BIAS", gemm.bias)),
        options=(("num_warps", 2 if environment.kind == "rocm" else 4),),
    )


class TritonGemv(TritonProvider[Gemm]):
    """This provider offers a kernel for a single row of x, as in one request's decode step."""

    name = "gemv"
    revision = 1

    def space(self, workload: Gemm, environment: Environment) -> Space | None:
        is_one_row = workload.m == workload.batch == 1 and not workload.is_scaled
        is_addressable = 8 * workload.k < 2**31 and workload.n < 2**31
        if not (is_one_row and is_addressable and triton_options.has_triton(environment)):
            return None
        lanes = triton_options.lanes_per_warp(environment)
        depth = max(512, triton_options.next_power_of_two(workload.k))

        def is_valid(params: Params) -> bool:
            tile = int(params["block_n"]) * int(params["block_k"])
            return tile // (int(params["num_warps"]) * lanes) in _ELEMENTS_PER_LANE

        choices = {
            "block_n": (1, 2, 4, 8),
            "block_k": [size for size in (512, 1024, 2048, 4096) if size <= depth],
            "num_warps": (2, 4, 8, 16),
        }
        guesses: list[Params] = [
            {"block_n": n, "block_k": min(k, depth), "num_warps": warps}
            for n, k, warps in [(2, 2048, 8), (1, 2048, 4), (4, 1024, 4), (8, 512, 4)]
        ]
        return Space(
            choices,
            is_valid,
            guesses,
            binary_of=lambda params: self.binaries(workload, params, environment)[0],
        )

    def binaries(
        self, workload: Gemm, params: Params, environment: Environment
    ) -> list[TritonBinary]:
        pointers = [
            triton_options.pointer(name, workload.dtype, workload.input_bytes, environment)
            for name in ("x_ptr", "w_ptr", "bias_ptr", "out_ptr")
        ]
        binary = TritonBinary(
            _MODULE,
            "gemv_rows",
            environment.arch,
            environment.lds_bytes,
            arguments=(*pointers, Argument("n", "i32"), triton_options.size("k", workload.k)),
            constants=(
                ("BLOCK_N", int(params["block_n"])),
                ("BLOCK_K", int(params["block_k"])),
                ("ADD_BIAS", workload.bias),
            ),
            options=triton_options.compiler_options(params),
        )
        return [binary]

    def bind(self, workload: Gemm, params: Params, environment: Environment) -> Kernel:
        [binary] = self.binaries(workload, params, environment)
        launch = self._load(binary, (math.ceil(workload.n / int(params["block_n"])), 1, 1))

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            launch(*inputs[:2], inputs[-1], out, workload.n, workload.k)

        return Kernel(run)
