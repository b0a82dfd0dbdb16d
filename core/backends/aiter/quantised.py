"""The a8w8, a4w4 and batched tables: their CK and asm kernels, and how each row is run.

A CK row is compiled in, so a candidate runs through the entry that AITER's own tuners use, which
takes a kernel's number. The baseline is the function that a stack calls.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rocmtune.core.backends.aiter import installation
from rocmtune.core.backends.aiter.screening import Listers
from rocmtune.core.backends.gemm_workload import StackGemm, with_row_stride
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Params

if TYPE_CHECKING:
    from torch import Tensor

_USUAL_TILE = 128
_A4W4_ROW_PADDING = 256


@dataclass(frozen=True)
class Ck:
    """This names the tuning entry of some CK kernels, and the file and variable that list them."""

    function: str
    file: str
    variable: str = "kernels_list"


@dataclass(frozen=True)
class QuantisedTable:
    """This holds the function that reads one table, and the kernels that its rows can name."""

    function: str
    ck: dict[str, Ck] = field(default_factory=dict)
    """These are its CK kernels, by libtype."""
    asm_list: str | None = None
    splits_k: bool = False
    """If true, the compiled-in CK kernels take the row's splitK."""


_BLOCKSCALE_CKTILE = (
    "ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_cktile_instance.py",
    "candidate_kernels_cktile_dict",
)


def _ck(name: str) -> Ck:
    folder = name if name.startswith("batched") else f"gemm_{name}"
    return Ck(f"{folder}_tune", f"ck_{folder}/{folder}_common.py")


TABLES = {
    "a8w8": QuantisedTable("gemm_a8w8", {"ck": _ck("a8w8")}, splits_k=True),
    "a8w8_bpreshuffle": QuantisedTable(
        "gemm_a8w8_bpreshuffle",
        {
            "ck": _ck("a8w8_bpreshuffle"),
            "cktile": Ck(
                "gemm_a8w8_bpreshuffle_cktile_tune",
                "cktile_gemm_a8w8_bpreshuffle/gemm_a8w8_bpreshuffle_cktile_common.py",
            ),
        },
        splits_k=True,
    ),
    "a8w8_blockscale": QuantisedTable(
        "gemm_a8w8_blockscale",
        {
            "ck": Ck(
                "gemm_a8w8_blockscale_tune",
                "ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_instance.py",
                "candidate_kernels_dict",
            ),
            "cktile": Ck("gemm_a8w8_blockscale_cktile_tune", *_BLOCKSCALE_CKTILE),
        },
        splits_k=True,
    ),
    "a8w8_blockscale_bpreshuffle": QuantisedTable(
        "gemm_a8w8_blockscale_bpreshuffle",
        {
            "ck": _ck("a8w8_blockscale_bpreshuffle"),
            "cktile": Ck("gemm_a8w8_blockscale_bpreshuffle_cktile_tune", *_BLOCKSCALE_CKTILE),
        },
        "fp8gemm_blockscale/fp8gemm_bf16_blockscale.csv",
    ),
    "a4w4": QuantisedTable(
        "gemm_a4w4", {"ck": _ck("a4w4_blockscale")}, "f4gemm/f4gemm_bf16_per1x32Fp4.csv"
    ),
    "a8w8_batched": QuantisedTable("batched_gemm_a8w8_CK", {"ck": _ck("batched_gemm_a8w8")}),
    "bf16_batched": QuantisedTable("batched_gemm_bf16_CK", {"ck": _ck("batched_gemm_bf16")}),
}
# The int8 rows of a8w8_bpreshuffle belong to another function, which has only asm kernels.
INT8_ASM = QuantisedTable("gemm_a8w8_ASM", asm_list="i8gemm/i8gemm_bf16_perTokenI8.csv")


def _table_of(gemm: StackGemm) -> QuantisedTable:
    is_int8_asm = (gemm.table, gemm.shape.dtype) == ("a8w8_bpreshuffle", "int8")
    return INT8_ASM if is_int8_asm else TABLES[gemm.table]


def today(gemm: StackGemm) -> Kernel:
    """Returns the call by which a stack runs the GEMM with the tables in use."""
    function = getattr(installation.module(), _table_of(gemm).function)

    def run(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
        bias = [_zero_bias(gemm.shape.n, out.device)] if _table_of(gemm) is INT8_ASM else []
        return [function(*inputs, *bias)]

    return Kernel(run, prepack=_prepack(gemm), returns_outputs=True)


def offers(gemm: StackGemm, cu_count: int) -> Listers:
    """Returns, for each libtype of the GEMM's table, a function that lists its candidates."""
    table, shape = _table_of(gemm), gemm.shape
    tiles = math.ceil(shape.m / _USUAL_TILE) * math.ceil(shape.n / _USUAL_TILE)
    exponents = [e for e in range(4) if not e or 2**e * tiles <= cu_count]
    found: Listers = {
        libtype: functools.partial(_ck_offers, ck, exponents if table.splits_k else [0])
        for libtype, ck in table.ck.items()
    }
    if table.asm_list:
        found["asm"] = functools.partial(_asm_offers, gemm, table.asm_list, exponents)
    return found


def _ck_offers(ck: Ck, exponents: Sequence[int]) -> Iterator[Params]:
    for number, name in installation.ck_kernels(ck.file, ck.variable).items():
        for exponent in exponents:
            yield {"kernelId": number, "splitK": exponent, "kernelName": name}


def _asm_offers(gemm: StackGemm, file: str, exponents: Sequence[int]) -> Iterator[Params]:
    """Yields the asm candidates. Their splitK is an exponent for a4w4, and otherwise a count."""
    for number, kernel in enumerate(installation.asm_kernels(file)):
        for exponent in exponents if int(kernel["splitk"]) else [0]:
            if int(kernel["bpreshuffle"]) and gemm.shape.k % (_USUAL_TILE << exponent) == 0:
                split = exponent if gemm.table == "a4w4" else 2**exponent
                yield {"kernelId": number, "splitK": split, "kernelName": kernel["knlname"]}


def candidate(gemm: StackGemm, libtype: str, row: Params) -> Kernel:
    """Returns the kernel that a row with that libtype and those cells would run."""
    aiter, name, split = installation.module(), row["kernelName"], row["splitK"]

    def into(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> None:
        if libtype == "flydsl":
            aiter.gemm_a8w8_bpreshuffle_flydsl(*inputs[:4], out, dict(row))
        elif libtype == "opus":
            kernels = installation.module("ops.opus.gemm_op_a8w8")
            kernels.opus_gemm_a8w8_blockscale_bpreshuffle_tune(
                *inputs[:4], out, kernelId=row["kernelId"]
            )
        elif libtype != "asm":
            getattr(aiter, _table_of(gemm).ck[libtype].function)(
                *inputs[:4], out, row["kernelId"], split
            )
        elif gemm.table == "a4w4":
            aiter.gemm_a4w4_asm(*inputs, out, name, bpreshuffle=True, log2_k_split=split)
        elif _table_of(gemm) is INT8_ASM:
            bias = _zero_bias(gemm.shape.n, out.device)
            aiter.gemm_a8w8_asm(*inputs, out, name, bias, splitK=split)
        else:
            aiter.gemm_a8w8_blockscale_bpreshuffle_asm(
                *inputs[:2], out, *inputs[2:], splitK=split, kernelName=name
            )
        if gemm.shape.bias:
            out.add_(inputs[-1])

    if gemm.table != "a4w4":
        return Kernel(into, prepack=_prepack(gemm))
    padded: list[Tensor] = []

    def into_padded(inputs: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
        m, n = out.shape
        if not padded:
            rows = math.ceil(m / _A4W4_ROW_PADDING) * _A4W4_ROW_PADDING
            padded.append(out.new_full((rows, n), math.nan))
        into(inputs, padded[0], workspace)
        return [padded[0][:m]]

    return Kernel(into_padded, prepack=_prepack(gemm), returns_outputs=True)


@functools.cache
def _zero_bias(columns: int, device: Any) -> Tensor:
    import torch

    return torch.zeros(1, columns, device=device)


def _prepack(gemm: StackGemm) -> dict[int, Callable[[Tensor], Tensor]]:
    """Returns the changes that put the inputs in the layouts which AITER's tuners use."""
    shuffle = installation.module("ops.shuffle")
    if gemm.table == "a4w4":
        dtypes = installation.module().dtypes
        return {
            0: lambda x: x.view(dtypes.fp4x2),
            1: lambda w: shuffle.shuffle_weight(w.view(dtypes.fp4x2)),
            **dict.fromkeys((2, 3), lambda s: shuffle.shuffle_scale(s).view(dtypes.fp8_e8m0)),
        }
    if gemm.table == "a8w8_blockscale_bpreshuffle":
        return {1: shuffle.shuffle_weight, 2: lambda s: s.t().contiguous().view(s.shape)}
    if gemm.table == "a8w8_bpreshuffle":
        return {1: shuffle.shuffle_weight}
    if gemm.weight_row_stride:
        return {1: functools.partial(with_row_stride, stride=gemm.weight_row_stride)}
    if gemm.shape.dtype == "int8":
        # The tuning entries have their int8 kernels only for these scales.
        return {2: lambda s: s.bfloat16(), 3: lambda s: s.bfloat16().transpose(-1, -2).contiguous()}
    return {}
