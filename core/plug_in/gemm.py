"""Carries rocmtune's own GEMM into a server's graphs, at the shapes where it has won.

torch's matrix products are replaced only while a graph is being captured. So a replay takes the
host no longer than before, and a step outside a graph keeps torch's cheaper launch. The compiled
model stays as it is, and so does the key of its cache.
"""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from . import checks, hooks, winners

if TYPE_CHECKING:
    from torch import Tensor

SUM_BLOCK, MAX_SPLIT_K = 512, 16
COMPILER_OPTIONS = ("num_warps", "num_stages", "waves_per_eu", "matrix_instr_nonkdim", "kpack")
_OPERATORS = ("mm", "mm.out", "addmm", "addmm.out")
_Key = tuple[int, int, int, str | None, bool]


def install() -> None:
    hooks.during_captures(lambda graph: intercepting("cuda"))


def multiply(
    x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor, params: Mapping[str, Any], xcds: int
) -> Tensor:
    """Fills `out` with `linear(x, w, bias)`. Parameters without `block_m` are those of the GEMV."""
    import torch

    from . import gemm_kernels

    (m, k), n, has_bias = x.shape, w.shape[0], bias is not None
    launch = {name: params[name] for name in COMPILER_OPTIONS if name in params}
    launch |= {"BLOCK_N": params["block_n"], "BLOCK_K": params["block_k"]}
    columns = math.ceil(n / params["block_n"])
    # Other tensors stand in for the pointers that are never read.
    added = w if bias is None else bias
    if "block_m" not in params:
        gemm_kernels.gemv_rows[columns,](x, w, added, out, n, k, ADD_BIAS=has_bias, **launch)
        return out
    slices = params["split_k"]
    sums = out if slices == 1 else out.new_empty(slices * m * n, dtype=torch.float32)
    gemm_kernels.gemm_tiles[math.ceil(m / params["block_m"]) * columns, slices](
        *(x, w, x, w, added, sums, m, n, k),
        *(params["group_m"], xcds if params.get("xcd_remap") else 1),
        BLOCK_M=params["block_m"],
        EVEN_K=k % params["block_k"] == 0,
        ADD_BIAS=has_bias and slices == 1,
        SCALED=False,
        BATCHED=False,
        **launch,
    )
    if slices > 1:
        gemm_kernels.sum_slices[math.ceil(m * n / SUM_BLOCK),](
            *(sums, added, out, m * n, n, slices),
            BLOCK=SUM_BLOCK,
            MAX_SLICES=MAX_SPLIT_K,
            ADD_BIAS=has_bias,
            num_warps=2 if torch.version.hip else 4,
        )
    return out


@contextlib.contextmanager
def intercepting(device_type: str) -> Iterator[None]:
    """Gives the winners' shapes to our kernel, whichever layer or compiled code asks for them."""
    import torch

    table = {_key_of(entry): entry for entry in checks.passing("gemm", _check, device_type)}
    library, dispatch_key = torch.library.Library("aten", "IMPL"), device_type.upper()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of any operator that is overridden.
            for name in _OPERATORS if table else ():
                usual = torch.library.get_kernel(f"aten::{name}", dispatch_key)
                ours = functools.partial(_product, table, usual)
                library.impl(name, ours, dispatch_key, with_keyset=True)
        yield
    finally:
        library._destroy()


def _key_of(entry: winners.Entry) -> _Key:
    return entry["M"], entry["N"], entry["K"], entry["dtype"], entry["bias"]


def _product(
    table: Mapping[_Key, winners.Entry], usual: Any, keys: Any, *operands: Tensor, **named: Any
) -> Tensor:
    """Stands in for `mm(x, w.T)` and `addmm(bias, x, w.T)`."""
    *added, x, transposed = operands
    bias, out, entry = added[0] if added else None, named.get("out"), None
    if x.dim() == transposed.dim() == 2 and named.get("alpha", 1) == named.get("beta", 1) == 1:
        (m, k), w = x.shape, transposed.t()
        entry = table.get(
            (m, w.shape[0], k, winners.DTYPE_NAMES.get(str(x.dtype)), bias is not None)
        )
    if entry:
        out = x.new_empty(m, entry["N"]) if out is None else out
        shapes = [(x, (m, k)), (w, (entry["N"], k)), (out, (m, entry["N"])), (bias, (entry["N"],))]
        if all(checks.is_plain(tensor, shape, x) for tensor, shape in shapes):
            winners.note_a_use(entry)
            return multiply(x, w, bias, out, entry["params"], entry["xcds"])
    result: Tensor = usual.call_boxed(keys, *operands, **named)
    return result


def _check(entry: winners.Entry, device_type: str) -> None:
    import torch

    normal = checks.random_tensors(entry, device_type)
    x, w = normal(entry["M"], entry["K"]), normal(entry["N"], entry["K"])
    bias = normal(entry["N"]) if entry["bias"] else None
    theirs = torch.nn.functional.linear(x, w, bias)
    out = torch.full_like(theirs, math.nan)
    checks.require_alike(multiply(x, w, bias, out, entry["params"], entry["xcds"]), theirs)
