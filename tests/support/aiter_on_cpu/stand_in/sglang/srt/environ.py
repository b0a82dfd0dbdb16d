import os
from types import SimpleNamespace


def _switch(name, default):
    return SimpleNamespace(get=lambda: os.environ.get(name, default) == "1")


class Envs:
    SGLANG_ROCM_USE_AITER_FP4_ASM_GEMM = _switch("SGLANG_ROCM_USE_AITER_FP4_ASM_GEMM", "0")
    SGLANG_AITER_GFX942_BLOCKSCALE_USE_CK = _switch("SGLANG_AITER_GFX942_BLOCKSCALE_USE_CK", "1")
