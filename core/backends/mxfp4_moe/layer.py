"""The calls through which vLLM chooses a kernel for gpt-oss's experts, loads them and runs them.

This module imports torch and vLLM, so only a worker may import it.
"""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import vllm.distributed
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as oracle
from vllm.model_executor.layers.quantization.utils import quant_utils

from rocmtune.core.backends.mxfp4_moe.workload import (
    ALPHA,
    FP8_SCALES,
    LIMIT,
    MATMUL_OGS,
    Mxfp4Moe,
)
from rocmtune.core.kernels.tensors import MX_BLOCK
from rocmtune.core.plug_in.mxfp4_moe import A8W4, A16W4, AITER_CALLERS, MODULE

BACKENDS = {MATMUL_OGS: "TRITON", A8W4: "AITER_MXFP4_FP8", A16W4: "AITER_TRITON_MXFP4_BF16"}
"""By kernel, this is vLLM's name for the back end that runs it."""
_CALLERS = {MATMUL_OGS: (MODULE, "triton_kernel_moe_forward"), **AITER_CALLERS}
_NEVER_CHOSEN = -100.0


@dataclass(frozen=True)
class Step:
    """A step holds the arguments of vLLM's function, as a server would have them."""

    x: Tensor
    w1: Any
    w2: Any
    scores: Tensor
    quantisation: Any


# All candidates share a step, as swizzling takes far longer than timing does.
_steps = WeakTensorKeyDictionary()


def chosen_backend(moe: Mxfp4Moe, *, wants_fp8_tokens: bool) -> str:
    """Returns vLLM's name for the back end that it gives these experts by default."""
    layer = config.FusedMoEConfig(
        num_experts=moe.experts,
        experts_per_token=moe.top_k,
        hidden_dim=moe.k,
        intermediate_size=moe.n,
        num_local_experts=moe.experts,
        num_logical_experts=moe.experts,
        activation=MoEActivation.SWIGLUOAI,
        device="cuda",
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=moe.output_dtype,
        has_bias=True,
    )
    tokens = quant_utils.kFp8StaticTensorSym if wants_fp8_tokens else None
    # That function reads a flag of the server's from a model's configuration, and there is none.
    with mock.patch.object(oracle, "_user_moe_activation_override", return_value=None):
        backend, _ = oracle.select_mxfp4_moe_backend(layer, activation_key=tokens)
    return str(backend.name)


def step_of(moe: Mxfp4Moe, inputs: Sequence[Tensor]) -> Step:
    """Returns the inputs padded and swizzled by vLLM, with the routing as a router's scores."""
    if inputs[0] not in _steps:
        _steps[inputs[0]] = _loaded(moe, inputs)
    step: Step = _steps[inputs[0]]
    return step


def function_of(moe: Mxfp4Moe) -> Any:
    """Imports and returns vLLM's function for the whole layer. Not every release has each one."""
    module, name = _CALLERS[moe.kernel]
    return getattr(importlib.import_module(module), name)


def run(moe: Mxfp4Moe, step: Step) -> Tensor:
    named = {"topk": moe.top_k, "renormalize": True, "quant_config": step.quantisation}
    if moe.kernel == A8W4:
        named |= {"unpadded_N_w1": 2 * moe.unrounded_n, "unpadded_K_w1": moe.k}
        named |= {"unpadded_N_w2": moe.k, "unpadded_K_w2": moe.unrounded_n}
    with _among_its_ranks(moe):
        out: Tensor = function_of(moe)(step.x, step.w1, step.w2, step.scores, **named)
    return out[:, : moe.k]


def _among_its_ranks(moe: Mxfp4Moe) -> AbstractContextManager[object]:
    """Tells vLLM how many ranks share the experts, which decides the scales' layout on gfx950."""
    # A whole expert of gpt-oss is as wide as the hidden size.
    ranks = max(1, round(moe.k / moe.n))
    return mock.patch.object(
        vllm.distributed, "get_tensor_model_parallel_world_size", lambda: ranks
    )


def _loaded(moe: Mxfp4Moe, inputs: Sequence[Tensor]) -> Step:
    x, w1, w2, scores, chosen, scales1, scales2, bias1, bias2 = inputs
    backend = oracle.Mxfp4MoeBackend[BACKENDS[moe.kernel]]
    k, n = oracle.mxfp4_round_up_hidden_size_and_intermediate_size(backend, moe.k, moe.n)
    padded = {
        "w13_weight": _padded(w1, 2 * n, k // 2),
        "w2_weight": _padded(w2, k, n // 2),
        "w13_weight_scale": _padded(scales1, 2 * n, k // MX_BLOCK),
        "w2_weight_scale": _padded(scales2, k, n // MX_BLOCK),
        "w13_bias": _padded(bias1, 2 * n),
        "w2_bias": _padded(bias2, k),
    }
    layer = torch.nn.Module()
    for name, tensor in padded.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    if moe.has_fp8_tokens:
        layer.w13_input_scale, layer.w2_input_scale = (
            torch.full((moe.experts,), scale, device=x.device) for scale in FP8_SCALES
        )
    with _among_its_ranks(moe):
        w1, w2, scales1, scales2, bias1, bias2 = (
            oracle.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
                backend, layer, *padded.values()
            )
        )
    if moe.has_fp8_tokens:
        quantisation = config.mxfp4_w4a8_moe_quant_config(
            scales1, scales2, w1_bias=bias1, w2_bias=bias2
        )
    else:
        quantisation = config.mxfp4_w4a16_moe_quant_config(
            scales1, scales2, bias1, bias2, gemm1_alpha=ALPHA, gemm1_clamp_limit=LIMIT
        )
    all_scores = scores.new_full((moe.m, moe.experts), _NEVER_CHOSEN)
    return Step(_padded(x, k), w1, w2, all_scores.scatter(1, chosen.long(), scores), quantisation)


def _padded(tensor: Tensor, *sizes: int) -> Tensor:
    """Returns a copy in which zeros bring all axes but the first to those sizes."""
    padded = tensor.new_zeros(len(tensor), *sizes)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
