"""The kernels of a small model's steps, as a server's graph replays them."""

from support.model_configs import DENSE
from support.traces import vllm_label

GEMM, NORM = ("Cijk_Alik_Bljk", 20), ("rms_norm_kernel", 4)
ATTENTION = ("reshape_and_cache_kernel", 3), ("paged_attention_kernel", 30), ("reduce_segments", 5)
MLP = GEMM, ("act_and_mul_kernel", 4), GEMM
MOE = DENSE | {"model_type": "mixtral", "intermediate_size": 256}
MOE |= {"num_local_experts": 8, "num_experts_per_tok": 2}
EXPERT_WEIGHTS = 3 * 512 * 256


def experts(kernel="fused_moe_kernel", time_us=50):
    routing = ("topkGatingSoftmax", 4), ("moe_align_block_size_kernel", 4)
    main = kernel, time_us / 2
    return GEMM, *routing, main, ("act_and_mul_kernel", 0), main, ("moe_sum_kernel", 0)


def model_pass(feed_forward=MLP, mixers=(ATTENTION,) * 4, reduce=()):
    layers = [(NORM, GEMM, *mixer, GEMM, *reduce, NORM, *feed_forward, *reduce) for mixer in mixers]
    return [kernel for layer in layers for kernel in layer]


def decoding(requests, context=100):
    return vllm_label(contexts=[context] * requests)
