from native_kernels import KERNELS

from aiter import triton_gemms
from aiter.jit.core import AITER_CONFIGS, find_row
from aiter.jit.utils.chip_info import get_gfx
from aiter.ops.opus.gemm_op_a16w16 import require_compiled


def get_GEMM_A16W16_config(M, N, K, bias, dtype, otype, scaleAB=False, bpreshuffle=False):
    key = {"bias": bias, "dtype": dtype, "outdtype": otype}
    key |= {"scaleAB": scaleAB, "bpreshuffle": bpreshuffle}
    row = find_row(AITER_CONFIGS.AITER_CONFIG_GEMM_BF16_FILE, M, N, K, get_gfx(), **key)
    return row or {"libtype": "torch", "solidx": 0}


def is_skinny_default_shape(M, N, K, dtype):
    return False


def _solution(x, w, number, bias, dtype, x_scale, w_scale, out_scale, is_shuffled, *, config):
    return KERNELS["hipb_mm"](x, w.t(), number, bias, dtype, x_scale, w_scale, None, is_shuffled)


def _opus(x, w, number, *others, config):
    require_compiled(number)
    return _solution(x, w, 0, *others, config=config)


def _flydsl(x, w, number, *others, config):
    assert config["kernelName"].startswith("flydsl_")
    return _solution(x, w, 0, *others, config=config)


def _triton(x, w, number, bias, dtype, *_, config):
    return triton_gemms.gemm_a16w16(x, w, bias, dtype)


solMap = dict.fromkeys(("hipblaslt", "asm", "skinny", "torch"), _solution)
solMap |= {"opus": _opus, "flydsl": _flydsl, "triton": _triton}


class TunedGemm:
    def mm(self, x, w, bias=None, otype=None, scale_a=None, scale_b=None):
        otype, is_shuffled = otype or x.dtype, getattr(w, "is_shuffled", False)
        key = bias is not None, str(x.dtype), str(otype), scale_a is not None, is_shuffled
        row = get_GEMM_A16W16_config(len(x), *w.shape, *key)
        operands = x, w, int(row["solidx"]), bias, otype, scale_a, scale_b, None, is_shuffled
        return solMap[row["libtype"]](*operands, config=row)


tgemm = TunedGemm()
