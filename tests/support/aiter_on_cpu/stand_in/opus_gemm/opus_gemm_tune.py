import os
from pathlib import Path

from opus_gemm_common import kernels_list


def candidate_kids_for_shape(M, N, K, bias, cu_num):
    return frozenset(kernels_list)


def kid_rejects_shape(k_inst, M, N, K):
    return N % k_inst.B_N != 0


def kid_rejects_bias(k_inst, bias):
    return bias and k_inst.name == "opus_200"


def candidate_splitK(M, N, K, batch, cu_num, k_inst):
    return [0, 2]


def _ensure_kids_compiled(candidate_kids):
    if os.environ.get("STAND_IN_HAS_NO_COMPILER"):
        raise RuntimeError("hipcc is missing")
    folder = Path(os.environ.get("AITER_JIT_DIR") or Path(__file__).parents[2] / "aiter/jit")
    (folder / "module_deepgemm_opus.py").write_text(f"KIDS = {list(map(int, candidate_kids))}")
