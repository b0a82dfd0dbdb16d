"""As much of AITER as rocmtune calls, on a CPU. Its files are under $STAND_IN_AITER.

The tests that use it also run against AITER's own source, where that is given.
"""

import csv
import functools
import logging
import os
import sys
import types
from pathlib import Path

import torch
from native_kernels import KERNELS, linear

from rocmtune.core.formats.aiter import lookup
from rocmtune.core.formats.aiter.families import FAMILIES

_ROOT = Path(os.environ["STAND_IN_AITER"])
logger = logging.getLogger("aiter")
logger.setLevel(logging.INFO)
dtypes = types.SimpleNamespace(fp4x2=torch.uint8, fp8_e8m0=torch.uint8)
globals().update({name: kernel for name, kernel in KERNELS.items() if name.endswith("_tune")})


def _module(name, **contents):
    parent, _, child = f"aiter.{name}".rpartition(".")
    if parent not in sys.modules:
        _module(parent.removeprefix("aiter."))
    module = sys.modules[f"aiter.{name}"] = types.ModuleType(f"aiter.{name}")
    vars(module).update(contents)
    setattr(sys.modules[parent], child, module)


def row_of(family_name, x, w):
    family = FAMILIES[family_name]
    m, n, k = x.shape[-2], w.shape[-2], x.shape[-1] * (2 if family_name == "a4w4" else 1)
    path = os.environ.get(family.variable) or _ROOT / "aiter/configs" / f"{family.stem}.csv"
    with open(path) as file:  # noqa: PTH123
        rows = {(int(r["M"]), int(r["N"]), int(r["K"])): r for r in csv.DictReader(file)}
    for padded in lookup.sizes_tried(family, m, n):
        if (padded, n, k) in rows:
            logger.info(f"shape is M:{m}, N:{n}, K:{k} is tuned in {path}")
            return rows[padded, n, k]
    return None


def _as_stacks_call(family_name, kernel_name):
    def call(x, w, *scales):
        row_of(family_name, x, w)
        m = x.shape[-2]
        out = torch.empty(*x.shape[:-2], -(-m // 32) * 32, w.shape[-2], dtype=torch.bfloat16)
        return KERNELS[kernel_name](x, w, *scales[:2], out)[..., :m, :]

    return call


gemm_a8w8 = _as_stacks_call("a8w8", "gemm_a8w8_ck")
gemm_a8w8_ASM = _as_stacks_call("a8w8_bpreshuffle", "gemm_a8w8_asm")
gemm_a8w8_bpreshuffle = _as_stacks_call("a8w8_bpreshuffle", "gemm_a8w8_bpreshuffle_ck")
gemm_a8w8_blockscale = _as_stacks_call("a8w8_blockscale", "gemm_a8w8_blockscale_ck")
gemm_a8w8_blockscale_bpreshuffle = _as_stacks_call(
    "a8w8_blockscale_bpreshuffle", "gemm_a8w8_blockscale_bpreshuffle_ck"
)
gemm_a4w4 = _as_stacks_call("a4w4", "gemm_a4w4_asm")
batched_gemm_a8w8_CK = _as_stacks_call("a8w8_batched", "batched_gemm_a8w8")
batched_gemm_bf16_CK = _as_stacks_call("bf16_batched", "batched_gemm_bf16")


def hipb_findallsols(x, w_t, *, bias, out_dtype, scaleA, scaleB, bpreshuffle):
    return KERNELS["hipb_findallsols"]()


def gemm_a8w8_asm(x, w, x_scale, w_scale, out, kernelName, bias, *, splitK):
    return KERNELS["gemm_a8w8_asm"](x, w, x_scale, w_scale, out)


def gemm_a4w4_asm(x, w, x_scale, w_scale, out, kernelName, *, bpreshuffle, log2_k_split):
    return KERNELS["gemm_a4w4_asm"](x, w, x_scale, w_scale, out)


def gemm_a8w8_blockscale_bpreshuffle_asm(x, w, out, x_scale, w_scale, *, splitK, kernelName):
    return KERNELS["gemm_a8w8_blockscale_bpreshuffle_asm"](x, w, out, x_scale, w_scale)


def _solution(x, w, number, bias, dtype, x_scale, w_scale, out_scale, is_shuffled, *, config):
    return KERNELS["hipb_mm"](x, w.t(), number, bias, dtype, x_scale, w_scale, None, is_shuffled)


def _mm(x, w, bias=None, dtype=None, x_scale=None, w_scale=None):
    number = int((row_of("bf16", x, w) or {"solidx": 0})["solidx"])
    is_shuffled = getattr(w, "is_shuffled", False)
    return _solution(
        x, w, number, bias, dtype or x.dtype, x_scale, w_scale, None, is_shuffled, config={}
    )


def _config(m, n, k, *_):
    x, w = (torch.empty(rows, k, device="meta") for rows in (m, n))
    return row_of("bf16", x, w) or {"libtype": "torch", "solidx": 0}


def _triton_gemm(x, w, *, bias, dtype, config):
    return linear(x, w, bias, torch.empty(len(x), len(w), dtype=dtype), False, 0)


def _flipped(tensor):
    raw = tensor.view({1: torch.uint8, 2: torch.int16}[tensor.element_size()])
    flipped = raw.flip(0).view(tensor.dtype)
    flipped.is_shuffled = True
    return flipped


_module("jit.utils.chip_info", get_gfx=lambda: "gfx950", get_cu_num=lambda: 256)
_module(
    "jit.core",
    AITER_ROOT_DIR=str(_ROOT),
    AITER_CSRC_DIR=str(_ROOT / "csrc"),
    AITER_CONFIGS=types.SimpleNamespace(get_config_file=functools.cache(lambda: None)),
    get_asm_dir=lambda: str(_ROOT / "hsa"),
)
_module(
    "tuned_gemm",
    tgemm=types.SimpleNamespace(mm=_mm),
    solMap=dict.fromkeys(("hipblaslt", "asm", "skinny", "torch"), _solution),
    get_GEMM_A16W16_config=_config,
    is_skinny_default_shape=lambda m, n, k, dtype: False,
)
_module("ops.shuffle", shuffle_weight=_flipped, shuffle_scale=_flipped)
_module("ops.triton.utils.core", AITER_TRITON_CONFIGS_PATH=str(_ROOT / "triton"))
_module("ops.triton.utils.gemm_config_utils", compute_splitk_params=lambda config, k: config)
_module("ops.triton.gemm.basic.gemm_a16w16", gemm_a16w16=_triton_gemm)
