"""These GEMM providers call torch: the vendor's library, and alternatives on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rocmtune.core.kernels.gemm.workload import Gemm
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.torch_routes import thread_counts, threads
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor


_FEWEST_INT8_ROWS = 32


class VendorGemm(Provider[Gemm]):
    """This baseline is the library that torch calls for a linear layer, such as hipBLASLt."""

    name = "vendor"
    revision = 1

    def space(self, workload: Gemm, environment: Environment) -> Space:
        return Space()

    def bind(self, workload: Gemm, params: Params, environment: Environment) -> Kernel:
        import torch

        if workload.is_scaled:
            return Kernel(
                lambda inputs, *_: scaled_in_torch(workload, inputs), returns_outputs=True
            )

        # The calls that F.linear makes, with `out=` so that the output can be poisoned first.
        def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
            if workload.bias:
                torch.addmm(inputs[2], inputs[0], inputs[1].t(), out=out)
            elif workload.batch > 1:
                torch.bmm(inputs[0], inputs[1].transpose(1, 2), out=out)
            else:
                torch.mm(inputs[0], inputs[1].t(), out=out)

        return Kernel(run)


def scaled_in_torch(gemm: Gemm, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Computes a GEMM of 8 bits. torch fuses the scales for fp8 only, and not for int8."""
    import torch

    x, w, x_scale, w_scale = inputs[:4]
    if not x.is_cuda:
        product = x.bfloat16() @ w.bfloat16().t()
    elif gemm.dtype == "fp8":
        bias = inputs[4] if gemm.bias else None
        scales = x_scale[:, None], w_scale[None, :]
        return [torch._scaled_mm(x, w.t(), *scales, bias=bias, out_dtype=torch.bfloat16)]
    else:
        missing = max(0, _FEWEST_INT8_ROWS - gemm.m)
        padded = torch.nn.functional.pad(x, (0, 0, 0, missing)) if missing else x
        product = torch._int_mm(padded, w.t())[: gemm.m]
    return [scaled(gemm, product, inputs).bfloat16()]


def scaled(gemm: Gemm, product: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    result = (product * inputs[2][:, None]).mul_(inputs[3])
    return result.add_(inputs[4]) if gemm.bias else result


class CpuGemm(Provider[Gemm]):
    """This provider offers real ways to compute a GEMM on a CPU, for machines with no GPU.

    The `layout` `nk` keeps the weight as it is, `kn` stores it transposed, `swapped` computes the
    transposed product, w @ x.T, and `onednn` prepacks it into oneDNN's blocked format. `compute` is
    in the inputs' own type, or in fp32 with the weight converted once. `blocks` is the number of
    pieces that the output's columns are computed in.

    Batched GEMMs and those of 8 bits, which are widened on every call, have only `compute` and
    `threads`.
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
