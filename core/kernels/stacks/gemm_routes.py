"""Which table a stack reads for a GEMM.

Checked against vLLM 0.35, SGLang 1.0.1 and ATOM ffdf3bb5. Where their choice turns on more than the
shape, only their own log can tell, and a list harvested from it is named after the table.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from unittest import mock

from rocmtune.core.formats.aiter import families
from rocmtune.core.hardware import stacks
from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.provider import ListedProvider
from rocmtune.core.kernels.stacks.gemm_workload import StackGemm
from rocmtune.core.kernels.stacks.inquiry import Inquiry, NothingToLoadError
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Environment, Params

if TYPE_CHECKING:
    from torch import Tensor

TUNABLEOP = "tunableop"
VLLM_OWN = "vllm_own"
FROM_THE_LOG = "take the shapes from its log, with `rocmtune configs harvest LOG -o FOLDER/`"


def uses_aiter(stack: str, *, for_moe: bool = False) -> bool:
    if stack == "vllm":
        ops = _vllm_aiter_ops()
        return bool(ops.is_fused_moe_enabled() if for_moe else ops.is_linear_enabled())
    if stack == "sglang":
        is_asked = os.environ.get("SGLANG_USE_AITER", "").lower() in ("1", "true", "yes", "y")
        return is_asked and stacks.is_installed("aiter")
    return stack == "atom"


def route_of(inquiry: Inquiry, gemm: StackGemm) -> str:
    """One of AITER's families, TUNABLEOP or VLLM_OWN."""
    stack, shape = inquiry.environment.stack, gemm.shape
    has_aiter = uses_aiter(stack)
    named = families.named_in(inquiry.target.source)
    if has_aiter and named and _fits(named, gemm):
        return named.name
    if gemm.scales in ("none", "tensor"):
        is_linear = shape.batch == 1 and gemm.layout is None
        if stack == "vllm" and is_linear and not shape.variant:
            return _watch_vllm(inquiry, gemm)
        return "bf16" if has_aiter and is_linear else TUNABLEOP
    if has_aiter and shape.batch == 1:
        return _quantised_route(inquiry, gemm)
    if (shape.dtype, gemm.scales) == ("fp8", "row"):
        return TUNABLEOP
    raise NothingToLoadError(f"without AITER, {stack} has no table that rocmtune can tune for it")


def _fits(family: families.Family, gemm: StackGemm) -> bool:
    """A list of 16-bit shapes is anybody's, and --dtype may have changed what a list said."""
    if "B" in family.shape:
        return gemm.scales == ("none" if family.name == "bf16_batched" else "row")
    if "q_dtype_w" in family.shape:
        return family.name != "fmoe" and gemm.scales == "row"
    return gemm.scales == ("mx" if family.name == "a4w4" else "block") and family.name != "bf16"


def _quantised_route(inquiry: Inquiry, gemm: StackGemm) -> str:
    stack, n, k = inquiry.environment.stack, gemm.shape.n, gemm.shape.k
    kind = "int8" if gemm.shape.dtype == "int8" else gemm.scales
    is_plain = os.environ.get("ATOM_FP8_BLOCKSCALE_WEIGHT_PRESHUFFLE", "1") != "1"
    match stack, kind:
        case ("atom" | "vllm", "int8"):
            return "a8w8"
        case ("atom" | "sglang", "row"):
            return "a8w8_bpreshuffle"
        case ("atom", "block"):
            return "a8w8_blockscale" if is_plain else "a8w8_blockscale_bpreshuffle"
        case ("atom", "mx"):
            return "a4w4"
        case ("vllm", "row"):
            # vLLM gives a layer to AITER only if a table has it already.
            ops, dtype = _vllm_aiter_ops(), tensors.fp8_dtype(inquiry.timer.device)
            if ops.is_shuffled_per_token_w8a8_gemm_tuned(n, k, dtype):
                return "a8w8_bpreshuffle"
            return "a8w8" if ops.is_per_token_w8a8_gemm_tuned(n, k, dtype) else TUNABLEOP
        case ("vllm", "block"):
            is_gfx942 = inquiry.environment.arch == "gfx942"
            if is_gfx942 or not _vllm_aiter_ops().is_triton_gemm_w8a8_tuned(n, k):
                return "a8w8_blockscale"
            raise NothingToLoadError("vLLM gives this layer to a Triton kernel that reads no CSV")
    raise NothingToLoadError(f"{stack} has several kernels for such a GEMM; {FROM_THE_LOG}")


def _vllm_aiter_ops() -> Any:
    return importlib.import_module("vllm._aiter_ops").rocm_aiter_ops


def _vllm_linear() -> Callable[..., Tensor]:
    layers = importlib.import_module("vllm.model_executor.layers.utils")
    if layers.current_platform.is_cpu():
        raise NothingToLoadError("vLLM reads no tuned table on a CPU")
    # The function itself, since nothing inside a custom op could be watched.
    if layers.current_platform.is_rocm():
        return functools.partial(layers.rocm_unquantized_gemm_impl)
    return functools.partial(layers.dispatch_unquantized_gemm(), None)


def _watch_vllm(inquiry: Inquiry, gemm: StackGemm) -> str:
    """Its rules for its own skinny kernels change with each release, so a call is watched."""
    import torch

    def spy_on(owner: Any, name: str) -> Any:
        return spies.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))

    linear, inputs = _vllm_linear(), inquiry.inputs_of(gemm)
    with contextlib.ExitStack() as spies:
        reached = {}
        if uses_aiter("vllm"):
            reached["bf16"] = spy_on(importlib.import_module("aiter.tuned_gemm").tgemm, "mm")
        reached[TUNABLEOP] = spy_on(torch.nn.functional, "linear")
        linear(inputs[0], inputs[1], gemm.bias_in(inputs))
    return next((route for route, spy in reached.items() if spy.called), VLLM_OWN)


class VllmLinear(ListedProvider[StackGemm]):
    name = "vllm"

    def warm_up(self, workload: StackGemm) -> None:
        _vllm_linear()

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        linear = _vllm_linear()
        return Kernel(
            lambda inputs, *_: [linear(inputs[0], inputs[1], workload.bias_in(inputs))],
            returns_outputs=True,
        )
