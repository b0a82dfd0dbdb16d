from native_kernels import KERNELS

from aiter.jit.core import AITER_CONFIGS, find_row
from aiter.jit.utils.chip_info import get_gfx


def get_GEMM_A16W16_config(M, N, K, bias, dtype, otype, scaleAB=False, bpreshuffle=False):
    key = {"bias": bias, "dtype": dtype, "outdtype": otype}
    key |= {"scaleAB": scaleAB, "bpreshuffle": bpreshuffle}
    row = find_row(AITER_CONFIGS.AITER_CONFIG_GEMM_BF16_FILE, M, N, K, get_gfx(), **key)
    return row or {"libtype": "torch", "solidx": 0}


def is_skinny_default_shape(M, N, K, dtype):
    return False


def _solution(x, w, number, bias, dtype, x_scale, w_scale, out_scale, is_shuffled, *, config):
    return KERNELS["hipb_mm"](x, w.t(), number, bias, dtype, x_scale, w_scale, None, is_shuffled)


solMap = dict.fromkeys(("hipblaslt", "asm", "skinny", "torch"), _solution)


class TunedGemm:
    def mm(self, x, w, bias=None, otype=None, scale_a=None, scale_b=None):
        otype, is_shuffled = otype or x.dtype, getattr(w, "is_shuffled", False)
        key = bias is not None, str(x.dtype), str(otype), scale_a is not None, is_shuffled
        row = get_GEMM_A16W16_config(len(x), *w.shape, *key)
        operands = x, w, int(row["solidx"]), bias, otype, scale_a, scale_b, None, is_shuffled
        return _solution(*operands, config=row)


tgemm = TunedGemm()
