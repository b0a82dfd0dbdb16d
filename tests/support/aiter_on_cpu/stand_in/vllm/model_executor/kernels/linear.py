from types import SimpleNamespace

import aiter
import torch
from aiter.ops.shuffle import shuffle_weight
from aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale import gemm_a8w8_blockscale
from aiter.ops.triton.utils.gemm_config_utils import get_gemm_config
from native_kernels import by_blocks, by_rows, scaled_mm
from vllm._aiter_ops import rocm_aiter_ops
from vllm.model_executor.layers.quantization.utils.fp8_utils import _maybe_pad_fp8_weight

torch._scaled_mm = scaled_mm


class Kernel:
    def __init__(self, scales, weight_shape):
        self.scales, self.shape = scales, weight_shape
        self.is_by_columns = scales == "block" and weight_shape[0] == 2048
        self.is_triton = (
            scales == "block" and get_gemm_config("GEMM-A8W8_BLOCKSCALE", 128, *weight_shape)[1]
        )
        self.quant_fp8 = SimpleNamespace(column_major_scales=self.is_by_columns)
        self.is_shuffled = (
            scales == "row"
            and rocm_aiter_ops.is_linear_enabled()
            and rocm_aiter_ops.is_shuffled_per_token_w8a8_gemm_tuned(
                *weight_shape, torch.float8_e4m3fn
            )
        )

    def process_weights_after_loading(self, layer):
        if self.is_shuffled:
            # In place, as vLLM does wherever the shapes allow.
            layer.weight.data = layer.weight.t().copy_(shuffle_weight(layer.weight.t()))
        elif self.scales == "block":
            layer.weight.data = _maybe_pad_fp8_weight(layer.weight.data)

    def apply_weights(self, layer, x, bias=None):
        (x, x_scale), w, w_scale = self.quant_fp8(x), layer.weight, layer.weight_scale
        out = torch.empty(len(x), self.shape[0], dtype=torch.bfloat16)
        if self.is_shuffled:
            out = aiter.gemm_a8w8_bpreshuffle(x, w, x_scale, w_scale)
            return out if bias is None else out + bias
        if self.is_by_columns:
            # As a native kernel does, it takes the layout for granted.
            x_scale = x_scale.as_strided(x_scale.shape, (1, len(x)))
            return by_blocks(x, w, x_scale, w_scale, out)
        if self.is_triton:
            return gemm_a8w8_blockscale(x, w, x_scale, w_scale)
        if self.scales == "block":
            return aiter.gemm_a8w8_blockscale(x, w, x_scale, w_scale)
        if self.scales == "tensor" and len(x) <= 4:
            return by_rows(x, w.t(), x_scale, w_scale, out)
        return torch._scaled_mm(
            x, w, scale_a=x_scale, scale_b=w_scale.t(), bias=bias, out_dtype=out.dtype
        )


def init_fp8_linear_kernel(
    activation_quant_key, weight_quant_key, input_dtype, out_dtype, weight_shape
):
    return Kernel(weight_quant_key, weight_shape)
