"""Real ways to compute a GEMM on a CPU, for machines with no GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rocmtune.core.kernels.gemm.vendor import scaled
from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.torch_routes import thread_counts, threads
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor


class CpuGemm(Provider[Gemm]):
    """
    layout: `nk` keeps the weight as it is; `kn` stores it transposed; `swapped` computes the
    transposed product, w @ x.T; `onednn` prepacks it into oneDNN's blocked format.
    compute: in the inputs' own type, or in fp32 with the weight converted once.
    blocks: the number of pieces that the output's columns are computed in.

    Batched GEMMs and those of 8 bits, which are widened on every call, have only `compute`.
    """

    name = "cpu"
    revision = 1

    def space(self, workload: Gemm, environment: Environment) -> Space | None:
        if environment.kind != "cpu":
            return None
        if workload.is_scaled or workload.batch > 1:
            return Space({"compute": ("native", "fp32"), "threads": thread_counts(environment)})

        def is_valid(params: Params) -> bool:
            if params["layout"] != "onednn":
                return True
            feature = "onednn" if params["compute"] == "fp32" else f"onednn_{workload.dtype}"
            return params["blocks"] == 1 and feature in environment.features

        return Space(
            {
                "layout": ("nk", "kn", "swapped", "onednn"),
                "compute": ("native", "fp32"),
                "blocks": (1, 2, 4, 8),
                "threads": thread_counts(environment),
            },
            is_valid,
        )

    def bind(self, workload: Gemm, params: Params, environment: Environment) -> Kernel:
        import torch

        dtype = torch.float32 if params["compute"] == "fp32" else workload.output_dtype

        def run_widened(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            with threads(int(params["threads"])):
                product = inputs[0].to(dtype) @ inputs[1].to(dtype).transpose(-1, -2)
                out.copy_(scaled(workload, product, inputs) if workload.is_scaled else product)

        if "layout" not in params:
            return Kernel(run_widened)
        layout, blocks = params["layout"], int(params["blocks"])

        def pack(weight: Tensor) -> Tensor:
            weight = weight.to(dtype)
            if layout == "onednn":
                packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, workload.m)
                return packed
            return weight.t().contiguous().t() if layout == "kn" else weight

        def product(x: Tensor, weight: Tensor) -> Tensor:
            if layout == "onednn":
                result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
                return result
            return torch.mm(weight, x.t()).t() if layout == "swapped" else torch.mm(x, weight.t())

        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            with threads(int(params["threads"])):
                x = inputs[0].to(dtype)
                if blocks == 1:
                    out.copy_(product(x, inputs[1]))
                else:
                    pieces = zip(inputs[1].chunk(blocks), out.chunk(blocks, dim=1), strict=True)
                    for weight, columns in pieces:
                        columns.copy_(product(x, weight))
                if workload.bias:
                    out.add_(inputs[2])

        return Kernel(run, prepack={1: pack})
