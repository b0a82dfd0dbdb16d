from aiter.ops.opus.gemm_op_a16w16 import require_compiled
from native_kernels import by_blocks


def opus_gemm_a8w8_blockscale_bpreshuffle_tune(x, w, x_scale, w_scale, out, kernelId):
    require_compiled(kernelId)
    return by_blocks(x, w, x_scale, w_scale, out, is_shuffled=True)
