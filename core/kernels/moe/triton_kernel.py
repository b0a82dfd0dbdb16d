"""This is the Triton source of the fused MoE. A pair is one token with one of its experts.

No step needs the host, or an atomic, so the result has the same bits on every run.
Raise `TritonMoe.revision` with any change here that can move a timing.
"""

import triton
import triton.language as tl


@triton.jit
def route(
    chosen_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    m: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Lists one expert's pairs. `lists_ptr` is [experts, m], as a token takes an expert once."""
    expert = tl.program_id(0)
    count = 0
    for start in range(0, pairs, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        is_ours = tl.load(chosen_ptr + numbers, mask=numbers < pairs, other=-1) == expert
        places = count + tl.cumsum(is_ours.to(tl.int32), axis=0) - 1
        tl.store(lists_ptr + expert * m + places, numbers, mask=is_ours & (places < m))
        count += tl.sum(is_ours.to(tl.int32), axis=0)
    tl.store(counts_ptr + expert, tl.minimum(count, m))


@triton.jit
def expert_tiles(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    experts: tl.tensor,
    pairs_per_row: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MOST_EXPERTS: tl.constexpr,
    EVEN_K: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Multiplies one tile of one expert's pairs by its weights. `out_ptr` is [pairs, n].

    With GATED, the weights are [experts, 2n, k], and the output is silu(gate) * up.
    """
    tiles_n = tl.cdiv(n, BLOCK_N)
    band = tl.program_id(0) // tiles_n
    every = tl.arange(0, MOST_EXPERTS)
    counts = tl.load(counts_ptr + every, mask=every < experts, other=0)
    bands = tl.cdiv(counts, BLOCK_M)
    is_before = tl.cumsum(bands, axis=0) <= band
    expert = tl.sum(is_before.to(tl.int32), axis=0)
    # The launch is sized for the most uneven routing.
    if expert >= experts:
        return
    count = tl.load(counts_ptr + expert)
    places = (band - tl.sum(tl.where(is_before, bands, 0), axis=0)) * BLOCK_M + tl.arange(
        0, BLOCK_M
    )
    # Lanes past an edge read the last row again, which spares the loop its masks.
    pairs = tl.load(lists_ptr + expert * m + tl.minimum(places, count - 1))
    columns = tl.program_id(0) % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    depths = tl.arange(0, BLOCK_K)
    x_tile = x_ptr + ((pairs // pairs_per_row)[:, None] * k + depths[None, :])
    w_origin = expert.to(tl.int64) * n * k * (2 if GATED else 1)
    w_tile = w_ptr + w_origin + (tl.minimum(columns, n - 1)[None, :] * k + depths[:, None])

    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, k, BLOCK_K):
        inside_k = depths < k - start
        x = _read(x_tile, inside_k[None, :], EVEN_K)
        total = tl.dot(x, _read(w_tile, inside_k[:, None], EVEN_K), total)
        if GATED:
            up = tl.dot(x, _read(w_tile + n * k, inside_k[:, None], EVEN_K), up)
        x_tile += BLOCK_K
        w_tile += BLOCK_K
    if GATED:
        total = total * tl.sigmoid(total) * up
    tl.store(
        out_ptr + (pairs[:, None] * n + columns[None, :]),
        total.to(out_ptr.dtype.element_ty),
        mask=(places < count)[:, None] & (columns < n)[None, :],
    )


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor, ALL_INSIDE: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if ALL_INSIDE else tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def combine(
    by_pair_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    k: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), dtype=tl.float32)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        values = tl.load(by_pair_ptr + pair * k + columns, mask=columns < k, other=0.0)
        total += tl.load(weights_ptr + pair) * values.to(tl.float32)
    tl.store(out_ptr + token * k + columns, total.to(out_ptr.dtype.element_ty), mask=columns < k)
