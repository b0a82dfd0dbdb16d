"""The calls through which vLLM chooses a kernel for gpt-oss's experts, loads them and runs them.

This module imports torch and vLLM, so only a worker may import it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import vllm.distributed
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as experts
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as oracle

from rocmtune.core.backends.mxfp4_moe.workload import SCALE_BLOCK, Mxfp4Moe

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


def chosen_backend(moe: Mxfp4Moe) -> str:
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
    # That function reads a flag of the server's from a model's configuration, and there is none.
    with mock.patch.object(oracle, "_user_moe_activation_override", return_value=None):
        backend, _ = oracle.select_mxfp4_moe_backend(layer)
    return str(backend.name)


def step_of(moe: Mxfp4Moe, inputs: Sequence[Tensor]) -> Step:
    """Returns the inputs padded and swizzled by vLLM, with the routing as a router's scores."""
    if inputs[0] not in _steps:
        _steps[inputs[0]] = _loaded(moe, inputs)
    step: Step = _steps[inputs[0]]
    return step


def run(moe: Mxfp4Moe, step: Step) -> Tensor:
    out: Tensor = experts.triton_kernel_moe_forward(
        step.x,
        step.w1,
        step.w2,
        step.scores,
        topk=moe.top_k,
        renormalize=True,
        quant_config=step.quantisation,
    )
    return out[:, : moe.k]


def _loaded(moe: Mxfp4Moe, inputs: Sequence[Tensor]) -> Step:
    x, w1, w2, scores, chosen, scales1, scales2, bias1, bias2 = inputs
    backend = oracle.Mxfp4MoeBackend.TRITON
    k, n = oracle.mxfp4_round_up_hidden_size_and_intermediate_size(backend, moe.k, moe.n)
    padded = {
        "w13_weight": _padded(w1, 2 * n, k // 2),
        "w2_weight": _padded(w2, k, n // 2),
        "w13_weight_scale": _padded(scales1, 2 * n, k // SCALE_BLOCK),
        "w2_weight_scale": _padded(scales2, k, n // SCALE_BLOCK),
        "w13_bias": _padded(bias1, 2 * n),
        "w2_bias": _padded(bias2, k),
    }
    layer = torch.nn.Module()
    for name, tensor in padded.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    # On gfx950, the layout of the scales depends on how many ranks share the experts. A whole
    # expert of gpt-oss is as wide as the hidden size.
    ranks = max(1, round(moe.k / moe.n))
    with mock.patch.object(vllm.distributed, "get_tensor_model_parallel_world_size", lambda: ranks):
        w1, w2, scales1, scales2, bias1, bias2 = (
            oracle.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(
                backend, layer, *padded.values()
            )
        )
    quantisation = config.mxfp4_w4a16_moe_quant_config(scales1, scales2, bias1, bias2)
    all_scores = scores.new_full((moe.m, moe.experts), _NEVER_CHOSEN)
    return Step(_padded(x, k), w1, w2, all_scores.scatter(1, chosen.long(), scores), quantisation)


def _padded(tensor: Tensor, *sizes: int) -> Tensor:
    """Returns a copy in which zeros bring all axes but the first to those sizes."""
    padded = tensor.new_zeros(len(tensor), *sizes)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
