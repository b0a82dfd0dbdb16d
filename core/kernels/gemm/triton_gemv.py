"""Our Triton kernel for a single row of x, which is what a decode step of one request has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rocmtune.core.kernels import triton_options
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.provider import TritonProvider
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.measure.triton_binary import Argument, TritonBinary
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor

# From one 16-byte load for each lane, to as many as its registers hold.
_ELEMENTS_PER_LANE = range(8, 65)


class TritonGemv(TritonProvider[Gemm]):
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
            "rocmtune.core.kernels.gemm.triton_kernel",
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
