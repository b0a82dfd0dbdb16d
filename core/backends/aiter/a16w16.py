"""The kernels of the bf16 table, each run by the function that AITER calls for its row."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from rocmtune.core.backends.aiter import installation
from rocmtune.core.backends.aiter.screening import Listers
from rocmtune.core.backends.aiter.tables import prepare_script
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.kernels.provider import allocating_kernel
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULT_SOLUTION = -1
_SPLITS = (2, 3, 4, 6, 8, 12, 16)
_SEMAPHORES = 1024


def today(gemm: StackGemm) -> Kernel:
    """Returns the call by which a stack runs the GEMM with the tables in use."""
    tgemm = installation.module("tuned_gemm").tgemm

    def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
        return [tgemm.mm(*inputs[:2], gemm.bias_in(inputs), out.dtype, *gemm.scales_in(inputs))]

    return Kernel(run, prepack=_prepack(gemm), returns_outputs=True)


def row_today(gemm: StackGemm, key: dict[str, str]) -> dict[str, str]:
    """Returns the cells that AITER uses today, which are a default where no table has a row."""
    shape = gemm.shape
    config = installation.module("tuned_gemm").get_GEMM_A16W16_config(
        *(shape.m, shape.n, shape.k, shape.bias, key["dtype"], key["outdtype"]),
        *(gemm.scales != "none", gemm.is_preshuffled),
    )
    return {name: str(value) for name, value in config.items() if value is not None}


def candidate(gemm: StackGemm, libtype: str, row: Params) -> Kernel:
    """Returns the kernel that a row with that libtype and those cells would run."""
    function = installation.module("tuned_gemm").solMap[libtype]

    def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
        operands = *inputs[:2], row.get("solidx", 0), gemm.bias_in(inputs), out.dtype
        scales = *gemm.scales_in(inputs), None
        return [function(*operands, *scales, gemm.is_preshuffled, config=dict(row))]

    return allocating_kernel(run, _prepack(gemm))


def offers(gemm: StackGemm, inputs: Sequence[Tensor], cu_count: int) -> Listers:
    """Returns, for each libtype that could run the GEMM, a function that lists its candidates."""
    shape, is_plain = gemm.shape, gemm.scales == "none" and not gemm.is_preshuffled

    def skinny() -> list[Params]:
        fits = installation.module("tuned_gemm").is_skinny_default_shape
        return [{"solidx": 2}] if fits(shape.m, shape.n, shape.k, inputs[0].dtype) else []

    found: Listers = {
        "hipblaslt": lambda: _hipblaslt(gemm, inputs),
        "asm": lambda: _asm(gemm, cu_count),
    }
    if is_plain and gemm.result_dtype == shape.dtype:
        found |= {"torch": lambda: [{"kernelName": "native"}], "skinny": skinny}
    return found


def kernel_names(solutions: Sequence[Params]) -> dict[str, str]:
    """Returns each hipBLASLt solution's name, by which later releases of AITER check a row."""
    # Asking for the name of the default, which has none, would end the process.
    numbers = [each["solidx"] for each in solutions if each["solidx"] != _DEFAULT_SOLUTION]
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):
        return {
            str(number): installation.module().getHipblasltKernelName(number) for number in numbers
        }
    return {}


@functools.cache
def hipblaslt_build() -> dict[str, str] | None:
    """Identifies the hipBLASLt that this process has loaded.

    Solution numbers hold only for that build.
    """
    paths = [Path(each.path) for each in psutil.Process().memory_maps()]
    loaded = next((p for p in paths if p.name.startswith("libhipblaslt.so") and p.is_file()), None)
    return prepare_script.build_of(loaded) if loaded else None


def _hipblaslt(gemm: StackGemm, inputs: Sequence[Tensor]) -> list[Params]:
    # A first product has AITER make its hipBLASLt handle, which must happen only once.
    default = candidate(gemm, "hipblaslt", {"solidx": _DEFAULT_SOLUTION})
    x, w, *_ = packed = default.packed(inputs)
    out = x.new_empty(0, dtype=gemm.output_dtype)
    default.run(packed, out, out)
    x_scale, w_scale = gemm.scales_in(inputs)
    solutions = installation.module().hipb_findallsols(
        x,
        w.t(),
        bias=gemm.bias_in(inputs),
        out_dtype=gemm.output_dtype,
        scaleA=x_scale,
        scaleB=w_scale,
        bpreshuffle=gemm.is_preshuffled,
    )
    return [{"solidx": number} for number in dict.fromkeys([_DEFAULT_SOLUTION, *solutions])]


def _asm(gemm: StackGemm, cu_count: int) -> Iterator[Params]:
    shape = gemm.shape
    is_gfx950 = installation.gfx_of_the_gpu() == "gfx950"
    if shape.dtype != "bf16" or shape.k % 64 or (is_gfx950 and shape.n % 64):
        return
    for kernel in installation.asm_kernels("bf16gemm/bf16gemm_fp32bf16.csv"):
        if int(kernel["bpreshuffle"]) != gemm.is_preshuffled or shape.bias > int(kernel["bias"]):
            continue
        tiles = math.ceil(shape.m / int(kernel["tilem"])) * math.ceil(
            shape.n / int(kernel["tilen"])
        )
        most = min(cu_count // tiles, shape.k // max(1, int(kernel["subk"])))
        splits = [split for split in _SPLITS if split <= most and tiles <= _SEMAPHORES]
        for split in splits if int(kernel["splitk"]) else [1]:
            yield {"kernelName": kernel["knlname"], "splitK": split}


def _prepack(gemm: StackGemm) -> dict[int, Callable[[Any], Any]]:
    return {1: installation.module("ops.shuffle").shuffle_weight} if gemm.is_preshuffled else {}
