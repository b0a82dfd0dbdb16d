"""The operator's choice of a row. It takes the sizes in place of tensors, and returns the row."""

import logging
import os

from aiter.jit.core import AITER_CONFIGS, rows_of

FP4, FP8, BF16 = "torch.float4_e2m1fn_x2", "torch.float8_e4m3fn", "torch.bfloat16"


def fused_moe(shape, gate_mode="separated"):
    key = shape | {"token": str(2 ** (int(shape["token"]) - 1).bit_length())}
    if key["q_dtype_w"] == FP4:
        # The operator picks the activations' type itself.
        is_small = int(key["token"]) < int(os.environ.get("AITER_BF16_FP8_MOE_BOUND", 256))
        if gate_mode == "interleave":
            key["q_dtype_a"] = BF16 if is_small else FP8
        else:
            key["q_dtype_a"] = BF16 if is_small and "Swiglu" in key["act_type"] else FP4
    rows = rows_of(AITER_CONFIGS.AITER_CONFIG_FMOE_FILE)
    row = next((r for r in rows if key.items() <= r.items()), None)
    if row and row["kernelName1"] == "discarded":
        row = None
    kernelName1, kernelName2 = (row[f"kernelName{n}"] if row else "" for n in (1, 2))
    tag = f"({kernelName1=}, {kernelName2=})" if row else "default"
    logging.getLogger("aiter").info(
        f"[fused_moe] using 2stage {tag} for {('gfx950', 256, *key.values())} "
    )
    return row
