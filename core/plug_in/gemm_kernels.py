"""This is the Triton source of the built-in GEMM.

Only what changes the generated code is a constexpr. The shape, the split count and the tile order
are run-time arguments, so one binary serves many shapes and many candidates.
It is here because the plug-in runs it too. Raise the providers' `revision` with any change
that can move a timing.
"""

import triton
import triton.language as tl


@triton.jit
def gemm_tiles(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    group_m: tl.tensor,
    xcds: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    ADD_BIAS: tl.constexpr,
    SCALED: tl.constexpr,
    BATCHED: tl.constexpr,
) -> None:
    """Computes one tile over one slice of K. `out_ptr` is [slices, m, n] or [batch, m, n]."""
    if BATCHED:
        member = tl.program_id(2).to(tl.int64)
        x_ptr += member * m * k
        w_ptr += member * n * k
        out_ptr += member * m * n
    tiles_m = tl.cdiv(m, BLOCK_M)
    tiles_n = tl.cdiv(n, BLOCK_N)

    # The hardware deals workgroups to the XCDs in turn, and each XCD has an L2 of its own.
    # Renumbering gives every XCD a run of neighbouring tiles, which share operands.
    tiles = tiles_m * tiles_n
    xcd = tl.program_id(0) % xcds
    tile = xcd * (tiles // xcds) + tl.minimum(xcd, tiles % xcds) + tl.program_id(0) // xcds

    # Walking down `group_m` tile rows before moving right reuses each weight tile from cache.
    band = tile // (group_m * tiles_n)
    band_height = tl.minimum(group_m, tiles_m - band * group_m)
    in_band = tile % (group_m * tiles_n)
    first_row = (band * group_m + in_band % band_height) * BLOCK_M
    first_column = (in_band // band_height) * BLOCK_N

    steps = tl.cdiv(k, BLOCK_K)
    steps_per_slice = tl.cdiv(steps, tl.num_programs(1))
    first_step = tl.program_id(1) * steps_per_slice
    end_step = tl.minimum(first_step + steps_per_slice, steps)

    # Lanes past an edge read the last row again, which spares the loop its masks. Only a tile's
    # origin needs 64 bits.
    rows = tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N)
    depths = tl.arange(0, BLOCK_K)
    x_offsets = tl.minimum(rows, m - 1 - first_row)[:, None] * k + depths[None, :]
    w_offsets = tl.minimum(columns, n - 1 - first_column)[None, :] * k + depths[:, None]
    x_tile = x_ptr + (first_row.to(tl.int64) * k + first_step * BLOCK_K) + x_offsets
    w_tile = w_ptr + (first_column.to(tl.int64) * k + first_step * BLOCK_K) + w_offsets

    is_integer: tl.constexpr = x_ptr.dtype.element_ty == tl.int8
    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.int32 if is_integer else tl.float32)
    for step in range(first_step, end_step):
        if EVEN_K:
            x = tl.load(x_tile)
            w = tl.load(w_tile)
        else:
            inside_k = depths < k - step * BLOCK_K
            x = tl.load(x_tile, mask=inside_k[None, :], other=0.0)
            w = tl.load(w_tile, mask=inside_k[:, None], other=0.0)
        if is_integer:
            total = tl.dot(x, w, total, out_dtype=tl.int32)
        elif SCALED:
            # Hopper adds fp8 products up in fewer bits than fp32 has, unless told when to stop.
            total = tl.dot(x, w, total, max_num_imprecise_acc=BLOCK_K)
        else:
            total = tl.dot(x, w, total)
        x_tile += BLOCK_K
        w_tile += BLOCK_K

    inside_n = first_column + columns < n
    if SCALED:
        x_scale = tl.load(x_scale_ptr + tl.minimum(first_row + rows, m - 1))
        w_scale = tl.load(w_scale_ptr + first_column + columns, mask=inside_n, other=0.0)
        total = total.to(tl.float32) * x_scale[:, None] * w_scale[None, :]
    if ADD_BIAS:
        bias = tl.load(bias_ptr + first_column + columns, mask=inside_n, other=0.0)
        total += bias.to(tl.float32)[None, :]
    origin = (tl.program_id(1).to(tl.int64) * m + first_row) * n + first_column
    tl.store(
        out_ptr + origin + (rows[:, None] * n + columns[None, :]),
        total.to(out_ptr.dtype.element_ty),
        mask=(first_row + rows < m)[:, None] & inside_n[None, :],
    )


@triton.jit
def sum_slices(
    slices_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    elements: tl.tensor,
    n: tl.tensor,
    slices: tl.tensor,
    BLOCK: tl.constexpr,
    MAX_SLICES: tl.constexpr,
    ADD_BIAS: tl.constexpr,
) -> None:
    """Adds up split-K's fp32 slices. Unlike atomics, this gives the same bits on every run."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < elements
    total = tl.zeros((BLOCK,), dtype=tl.float32)
    # Unrolled, so that the loads are in flight together.
    for index in tl.static_range(MAX_SLICES):
        wanted = offsets < tl.where(index < slices, elements, 0)
        total += tl.load(slices_ptr + index * elements + offsets, mask=wanted, other=0.0)
    if ADD_BIAS:
        total += tl.load(bias_ptr + offsets % n, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + offsets, total.to(out_ptr.dtype.element_ty), mask=inside)


@triton.jit
def gemv_rows(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ADD_BIAS: tl.constexpr,
) -> None:
    """Multiplies a few rows of w by the one row of x. With no matrix instruction to fill, a program
    can be so small that thousands of them keep loads in flight."""
    first = tl.program_id(0) * BLOCK_N
    rows = tl.arange(0, BLOCK_N)
    w_rows = w_ptr + first.to(tl.int64) * k + tl.minimum(rows, n - 1 - first)[:, None] * k
    products = tl.zeros((BLOCK_N, BLOCK_K), dtype=tl.float32)
    for start in range(0, k, BLOCK_K):
        depths = start + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptr + depths, mask=depths < k, other=0.0, eviction_policy="evict_last")
        w = tl.load(w_rows + depths, mask=depths < k, other=0.0, eviction_policy="evict_first")
        products += x.to(tl.float32) * w.to(tl.float32)
    total = tl.sum(products, axis=1)
    inside = first + rows < n
    if ADD_BIAS:
        total += tl.load(bias_ptr + first + rows, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + first + rows, total.to(out_ptr.dtype.element_ty), mask=inside)
