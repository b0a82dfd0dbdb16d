"""This is the Triton source of the hardware probe."""

import triton
import triton.language as tl


@triton.jit
def matrix_loop(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """Multiplies the same two tiles again and again, so that only the matrix cores set the pace."""
    rows = tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N)
    depths = tl.arange(0, BLOCK_K)
    a = tl.load(a_ptr + rows[:, None] * BLOCK_K + depths[None, :])
    b = tl.load(b_ptr + columns[None, :] * BLOCK_K + depths[:, None])
    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=out_ptr.dtype.element_ty)
    for _ in range(steps):
        if TF32:
            total = tl.dot(a, b, total, input_precision="tf32")
        else:
            total = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)
    tl.store(out_ptr + rows[:, None] * BLOCK_N + columns[None, :], total)


@triton.jit
def read_stream(
    in_ptr: tl.tensor, out_ptr: tl.tensor, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
) -> None:
    """Reads BLOCKS x BLOCK numbers, and writes only their sum."""
    start = in_ptr + tl.program_id(0).to(tl.int64) * (BLOCK * BLOCKS) + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), dtype=tl.float32)
    for index in tl.static_range(BLOCKS):
        total += tl.load(start + index * BLOCK, cache_modifier=".cg")
    tl.store(out_ptr + tl.program_id(0), tl.sum(total))
