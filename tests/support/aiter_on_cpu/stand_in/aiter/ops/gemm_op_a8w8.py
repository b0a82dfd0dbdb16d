import torch
from aiter import triton_gemms
from aiter.jit.core import AITER_CONFIGS, find_row, kernels_in
from aiter.ops.opus.gemm_op_a16w16 import require_compiled
from native_kernels import KERNELS

gemm_a8w8_tune = KERNELS["gemm_a8w8_tune"]
gemm_a8w8_bpreshuffle_tune = KERNELS["gemm_a8w8_bpreshuffle_tune"]
gemm_a8w8_bpreshuffle_cktile_tune = KERNELS["gemm_a8w8_bpreshuffle_cktile_tune"]
gemm_a8w8_blockscale_tune = KERNELS["gemm_a8w8_blockscale_tune"]
gemm_a8w8_blockscale_cktile_tune = KERNELS["gemm_a8w8_blockscale_cktile_tune"]
gemm_a8w8_blockscale_bpreshuffle_tune = KERNELS["gemm_a8w8_blockscale_bpreshuffle_tune"]
gemm_a8w8_blockscale_bpreshuffle_cktile_tune = KERNELS[
    "gemm_a8w8_blockscale_bpreshuffle_cktile_tune"
]
batched_gemm_a8w8_tune = KERNELS["batched_gemm_a8w8_tune"]
batched_gemm_bf16_tune = KERNELS["batched_gemm_bf16_tune"]


def get_CKGEMM_config(M, N, K, tuned_file):
    return find_row(tuned_file, M, N, K)


def get_GEMM_config_with_quant_type(M, N, K, q_dtype_w, tuned_file):
    return find_row(tuned_file, M, N, K, q_dtype_w=q_dtype_w)


def _run(kernel, module, table, x, w, *scales):
    m, n, k = x.shape[-2], *w.shape[-2:]
    if x.dim() == 3:
        row = find_row(table, m, n, k, B=len(x))
    elif "blockscale" in kernel:
        row = get_CKGEMM_config(m, n, k, table)
    else:
        row = get_GEMM_config_with_quant_type(m, n, k, w.dtype, table)
    libtype = row and row.get("libtype", "ck")
    if libtype == "triton":
        return triton_gemms.gemm_a8w8_blockscale_preshuffle(x, w.view(n // 16, -1), *scales)
    if libtype == "opus":
        require_compiled(int(row["kernelId"]))
    compiled = kernels_in(f"{module}_cktile" if libtype == "cktile" else module, table)
    if libtype in ("ck", "cktile") and row["kernelName"] not in compiled:
        raise RuntimeError(f"{row['kernelName']} is not compiled into {module}")
    out = torch.empty(*x.shape[:-1], n, dtype=torch.bfloat16)
    if row and row["kernelName"] == "ck_7":
        return KERNELS[kernel.removesuffix("_ck") + "_tune"](x, w, *scales, out, 7, 0)
    return KERNELS[kernel](x, w, *scales, out)


def gemm_a8w8(x, w, x_scale, w_scale):
    table = AITER_CONFIGS.AITER_CONFIG_GEMM_A8W8_FILE
    return _run("gemm_a8w8_ck", "module_gemm_a8w8", table, x, w, x_scale, w_scale)


def gemm_a8w8_ASM(x, w, x_scale, w_scale, bias):
    table = AITER_CONFIGS.AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE_FILE
    return _run("gemm_a8w8_asm", "module_gemm_a8w8_asm", table, x, w, x_scale, w_scale)


def gemm_a8w8_bpreshuffle(x, w, x_scale, w_scale):
    table = AITER_CONFIGS.AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE_FILE
    module = "module_gemm_a8w8_bpreshuffle"
    return _run("gemm_a8w8_bpreshuffle_ck", module, table, x, w, x_scale, w_scale)


def gemm_a8w8_bpreshuffle_flydsl(x, w, x_scale, w_scale, out, config):
    assert config["kernelName"].startswith("flydsl_")
    return KERNELS["gemm_a8w8_bpreshuffle_ck"](x, w, x_scale, w_scale, out)


def gemm_a8w8_blockscale(x, w, x_scale, w_scale):
    table = AITER_CONFIGS.AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_FILE
    module = "module_gemm_a8w8_blockscale"
    return _run("gemm_a8w8_blockscale_ck", module, table, x, w, x_scale, w_scale)


def gemm_a8w8_blockscale_bpreshuffle(x, w, x_scale, w_scale):
    table = AITER_CONFIGS.AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE_FILE
    module = "module_gemm_a8w8_blockscale_bpreshuffle"
    return _run("gemm_a8w8_blockscale_bpreshuffle_ck", module, table, x, w, x_scale, w_scale)


def batched_gemm_a8w8_CK(x, w, x_scale, w_scale):
    table = AITER_CONFIGS.AITER_CONFIG_A8W8_BATCHED_GEMM_FILE
    return _run("batched_gemm_a8w8", "module_batched_gemm_a8w8", table, x, w, x_scale, w_scale)


def batched_gemm_bf16_CK(x, w):
    table = AITER_CONFIGS.AITER_CONFIG_BF16_BATCHED_GEMM_FILE
    return _run("batched_gemm_bf16", "module_batched_gemm_bf16", table, x, w)


def gemm_a8w8_asm(x, w, x_scale, w_scale, out, kernelName, bias, *, splitK):
    return KERNELS["gemm_a8w8_asm"](x, w, x_scale, w_scale, out)


def gemm_a8w8_blockscale_bpreshuffle_asm(x, w, out, x_scale, w_scale, *, splitK, kernelName):
    return KERNELS["gemm_a8w8_blockscale_bpreshuffle_asm"](x, w, out, x_scale, w_scale)
