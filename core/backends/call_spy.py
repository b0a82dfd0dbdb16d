"""Finds out which table or library function a call of a stack's layer reaches."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from unittest import mock

from rocmtune.core.backends.aiter import installation
from rocmtune.core.backends.aiter.tables.kinds import FAMILIES

if TYPE_CHECKING:
    import torch

# Each of AITER's lookups, with the families that it serves. Those with two are given the file.
TABLE_LOOKUPS = {
    ("tuned_gemm", "get_GEMM_A16W16_config"): ("bf16",),
    ("ops.gemm_op_a8w8", "get_GEMM_config_with_quant_type"): ("a8w8_bpreshuffle", "a8w8"),
    ("ops.gemm_op_a8w8", "get_CKGEMM_config"): ("a8w8_blockscale_bpreshuffle", "a8w8_blockscale"),
}
TILE_LOOKUP = "ops.triton.utils.gemm_config_utils", "_get_gemm_config_cached"


@dataclass(frozen=True)
class TorchCall:
    """A call of `linear` or `_scaled_mm`, which TunableOp would see."""

    weight_row_stride: int
    result_dtype: torch.dtype | None


@dataclass(frozen=True)
class Reached:
    """What one call used. If nothing is set, it ran a kernel of the stack's own."""

    table: str | None
    """The family of AITER's CSV table that it looked a row up in."""
    tiles: str | None
    """The name of the JSON files that one of AITER's Triton kernels took its tiles from."""
    torch_call: TorchCall | None


def watch(call: Callable[[], object], has_aiter: bool) -> Reached:
    import torch

    def spy_on(owner: Any, name: str) -> mock.Mock:
        return spies.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))

    def spy_on_aiter(module: str, name: str) -> mock.Mock:
        if has_aiter or "aiter" in sys.modules:
            # Where a lookup is gone, the call counts as the stack's own, and nothing is tuned.
            with contextlib.suppress(ImportError, AttributeError):
                return spy_on(importlib.import_module(f"aiter.{module}"), name)
        return mock.Mock()

    with contextlib.ExitStack() as spies:
        lookups = {families: spy_on_aiter(*place) for place, families in TABLE_LOOKUPS.items()}
        tiles = spy_on_aiter(*TILE_LOOKUP)
        linear, scaled = spy_on(torch.nn.functional, "linear"), spy_on(torch, "_scaled_mm")
        call()
    torch_call = None
    if scaled.called:
        weight = scaled.call_args.args[1]
        torch_call = TorchCall(weight.stride(1), scaled.call_args.kwargs.get("out_dtype"))
    elif linear.called:
        weight = linear.call_args.args[1]
        torch_call = TorchCall(weight.stride(0), weight.dtype)
    tables = (_family_of(spy, families) for families, spy in lookups.items() if spy.called)
    return Reached(
        next(filter(None, tables), None),
        str(_arguments_of(tiles)[0]) if tiles.called else None,
        torch_call,
    )


def _arguments_of(spy: mock.Mock) -> list[object]:
    return [*spy.call_args.args, *spy.call_args.kwargs.values()]


def _family_of(spy: mock.Mock, families: tuple[str, ...]) -> str | None:
    if len(families) == 1:
        return families[0]
    files, given = installation.module("jit.core").AITER_CONFIGS, _arguments_of(spy)
    return next(
        (n for n in families if getattr(files, f"{FAMILIES[n].variable}_FILE") in given), None
    )
