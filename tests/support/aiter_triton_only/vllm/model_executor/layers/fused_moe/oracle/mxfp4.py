"""Gives fp8 tokens to the back end that they get on gfx950, and bf16 ones to that of gfx942."""

import enum
from types import SimpleNamespace

import vllm.distributed

Mxfp4MoeBackend = enum.Enum("Mxfp4MoeBackend", ["AITER_MXFP4_FP8", "AITER_TRITON_MXFP4_BF16"])
_user_moe_activation_override = None


class StridedLayout:
    label = None


class CDNA4MXScaleLayout:
    label = "CDNA4_SCALE"


def select_mxfp4_moe_backend(config, activation_key):
    return Mxfp4MoeBackend["AITER_MXFP4_FP8" if activation_key else "AITER_TRITON_MXFP4_BF16"], None


def mxfp4_round_up_hidden_size_and_intermediate_size(backend, *sizes):
    return [size + -size % 256 for size in sizes]


def _stored(data, shape, layout=None):
    return SimpleNamespace(shape=shape, storage=SimpleNamespace(data=data, layout=layout))


def convert_gpt_oss_weight_to_mxfp4_moe_kernel_format(backend, layer, *tensors):
    has_fp8_tokens = backend == Mxfp4MoeBackend.AITER_MXFP4_FP8
    is_swizzled = has_fp8_tokens and vllm.distributed.get_tensor_model_parallel_world_size() <= 2

    def precision(scales, name):
        layout = StridedLayout()
        if is_swizzled:
            from aiter.ops.triton.utils.shuffle import shuffle_scale_moe

            scales, layout = shuffle_scale_moe(scales), CDNA4MXScaleLayout()
        return SimpleNamespace(
            weight_scale=_stored(scales, scales.shape, layout),
            input_scale=getattr(layer, name).max() if has_fp8_tokens else None,
        )

    weights = [_stored(w.mT, (len(w), 2 * w.shape[2], w.shape[1])) for w in tensors[:2]]
    scales = precision(tensors[2].mT, "w13_input_scale"), precision(tensors[3].mT, "w2_input_scale")
    return *weights, *scales, *(bias.float() for bias in tensors[4:])
