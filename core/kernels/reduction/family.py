"""This module describes the norms and `softmax`, and their Triton provider."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rocmtune.core.kernels import triton_options
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.shape import ELEMENT_BYTES
from rocmtune.core.kernels.provider import TritonProvider
from rocmtune.core.kernels.reduction.workload import (
    RmsNorm,
    Softmax,
    rms_norm_by_vector_norm,
    rms_norm_in_torch,
    softmax_in_fp32,
    softmax_in_torch,
)
from rocmtune.core.kernels.registry import SERVER_NORM
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.torch_routes import CpuRoutes, TorchBaseline
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.measure.triton_binary import Argument, TritonBinary
from rocmtune.core.session.records import Cost, Environment, Params
from rocmtune.core.session.settings import Value

if TYPE_CHECKING:
    from torch import Tensor


_FLOPS_PER_ELEMENT = 5.0
_MODULE = "rocmtune.core.plug_in.reduction_kernels"
# Inductor stops at 4,096 elements to a program, which can leave the best tile out.
_MOST_ELEMENTS = 32_768
_MOST_ELEMENTS_PER_LANE = 128
_POINTERS_OF_THE_NORM = ("x_ptr", "residual_ptr", "weight_ptr", "out_ptr", "sum_ptr")


class TritonReduction(TritonProvider[Softmax]):
    """This provider offers kernels whose programs each hold several whole rows."""

    revision = 1

    def space(self, workload: Softmax, environment: Environment) -> Space | None:
        if not triton_options.has_triton(environment):
            return None
        width = triton_options.next_power_of_two(workload.n)
        lanes = triton_options.lanes_per_warp(environment)
        most_rows = min(triton_options.next_power_of_two(workload.m), _MOST_ELEMENTS // width, 512)
        choices: dict[str, Sequence[Value]] = {
            "rows": [1 << power for power in range(most_rows.bit_length())],
            "num_warps": [
                warps
                for warps in (1, 2, 4, 8, 16, 32)
                if warps * lanes <= triton_options.MOST_LANES
            ],
            "stream": (0, 1),
        }
        if environment.kind == "rocm":
            # Triton's AMD back end has no use for an eviction policy.
            choices |= {"stream": (0,), "waves_per_eu": (0, 2, 4)}

        def is_valid(params: Params) -> bool:
            per_lane = int(params["rows"]) * width / (int(params["num_warps"]) * lanes)
            return (
                per_lane >= 1 or params["num_warps"] == 1
            ) and per_lane <= _MOST_ELEMENTS_PER_LANE

        def point(elements: int, per_lane: int) -> Params:
            rows = min(max(elements // width, 1), most_rows)
            warps = min(
                max(rows * width // (per_lane * lanes), 1), triton_options.MOST_LANES // lanes
            )
            return {name: values[0] for name, values in choices.items()} | {
                "rows": rows,
                "num_warps": warps,
            }

        # The first is the tiny tile of PyTorch's PR 163908.
        guesses = [point(512, 8), point(2048, 16), point(4096, 32), point(8192, 16)]
        return Space(choices, is_valid, guesses)

    def binaries(
        self, workload: Softmax, params: Params, environment: Environment
    ) -> list[TritonBinary]:
        is_norm = isinstance(workload, RmsNorm)
        names = _POINTERS_OF_THE_NORM if is_norm else ("x_ptr", "out_ptr")
        pointers = [
            triton_options.pointer(n, workload.dtype, workload.input_bytes, environment)
            for n in names
        ]
        binary = TritonBinary(
            _MODULE,
            "rms_norm" if is_norm else "softmax",
            environment.arch,
            environment.lds_bytes,
            arguments=(
                *pointers,
                *([Argument("eps", "fp32")] if is_norm else []),
                Argument("m", "i32"),
            ),
            constants=(
                ("N", workload.n),
                ("ROWS", int(params["rows"])),
                ("WIDTH", triton_options.next_power_of_two(workload.n)),
                ("STREAM", int(params["stream"])),
                *([("STACKED", 1)] if is_norm else []),
            ),
            options=triton_options.compiler_options(params),
        )
        return [binary]

    def bind(self, workload: Softmax, params: Params, environment: Environment) -> Kernel:
        [binary] = self.binaries(workload, params, environment)
        launch = self._load(binary, (math.ceil(workload.m / int(params["rows"])), 1, 1))

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            if isinstance(workload, RmsNorm):
                launch(*inputs, out, out, workload.eps, workload.m)
            else:
                launch(*inputs, out, workload.m)

        return Kernel(run)


def families() -> list[Family]:
    norm_routes = {
        "native": rms_norm_in_torch,
        "vector_norm": rms_norm_by_vector_norm,
    }
    softmax_routes = {"native": softmax_in_torch, "fp32": softmax_in_fp32}
    return [
        Family(
            "rms_norm",
            RmsNorm.from_spec,
            TorchBaseline(rms_norm_in_torch),
            [TritonReduction(), CpuRoutes(norm_routes)],
            sizes=("M", "N"),
            cost=_rms_norm_cost,
            selftest_shapes={"rms_norm": "rms_norm:M=19,N=1000"},
        ),
        # This is the same norm as a server runs it. A backend gives it its baseline and its rivals.
        Family(
            SERVER_NORM,
            RmsNorm.from_spec,
            TorchBaseline(rms_norm_in_torch),
            sizes=("M", "N"),
            cost=_rms_norm_cost,
        ),
        Family(
            "softmax",
            Softmax.from_spec,
            TorchBaseline(softmax_in_torch),
            [TritonReduction(), CpuRoutes(softmax_routes)],
            sizes=("M", "N"),
            cost=_softmax_cost,
            selftest_shapes={"softmax": "softmax:M=19,N=1000,dtype=fp16"},
        ),
    ]


def _rms_norm_cost(spec: Params) -> Cost:
    """Counts reading x, the residual and one row of weights, and writing two outputs."""
    return _cost(spec, rows_moved=4 * int(spec["M"]) + 1)


def _softmax_cost(spec: Params) -> Cost:
    return _cost(spec, rows_moved=2 * int(spec["M"]))


def _cost(spec: Params, rows_moved: int) -> Cost:
    m, n = int(spec["M"]), int(spec["N"])
    moved_bytes = rows_moved * n * ELEMENT_BYTES[str(spec["dtype"])]
    return Cost(_FLOPS_PER_ELEMENT * m * n, moved_bytes, "fp32")
