"""This is the Triton source of the reductions.

A program holds ROWS whole rows, so each is read once.
It is here because the plug-in runs the norm too. Raise the providers' `revision` with any change
that can move a timing.
"""

import triton
import triton.language as tl


@triton.jit
def _places(
    m: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the first row's offset, in 64 bits; the smaller offsets from it; and their mask."""
    first_row = tl.program_id(0) * ROWS
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    return first_row.to(tl.int64) * N, rows * N + columns, (first_row + rows < m) & (columns < N)


@triton.jit
def _read(
    pointers: tl.tensor, inside: tl.tensor, other: tl.constexpr, STREAM: tl.constexpr
) -> tl.tensor:
    if STREAM:
        values = tl.load(pointers, mask=inside, other=other, eviction_policy="evict_first")
    else:
        values = tl.load(pointers, mask=inside, other=other)
    return values.to(tl.float32)


@triton.jit
def softmax(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STREAM: tl.constexpr,
) -> None:
    origin, offsets, inside = _places(m, N, ROWS, WIDTH)
    x = _read(x_ptr + origin + offsets, inside, -float("inf"), STREAM)
    powers = tl.exp(x - tl.max(x, axis=1)[:, None])
    shares = powers * (1 / tl.sum(powers, axis=1))[:, None]
    tl.store(out_ptr + origin + offsets, shares.to(out_ptr.dtype.element_ty), mask=inside)


# One binary serves every row count, so that none has to be compiled while a graph is captured.
@triton.jit(do_not_specialize=["m"])
def rms_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    eps: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STREAM: tl.constexpr,
    STACKED: tl.constexpr,
) -> None:
    """Writes the normalised sum and the sum, which may take the places of x and the residual.

    With STACKED, both pointers are to one tensor of [2, m, N], and the sum is its second half.
    """
    origin, offsets, inside = _places(m, N, ROWS, WIDTH)
    columns = tl.arange(0, WIDTH)[None, :]
    total = _read(x_ptr + origin + offsets, inside, 0.0, STREAM)
    total += _read(residual_ptr + origin + offsets, inside, 0.0, STREAM)
    weight = tl.load(weight_ptr + columns, mask=columns < N, other=0.0)
    sum_origin = origin + tl.cast(m, tl.int64) * (N * STACKED)
    tl.store(sum_ptr + sum_origin + offsets, total.to(out_ptr.dtype.element_ty), mask=inside)
    scale = tl.rsqrt(tl.sum(total * total, axis=1) / N + eps)
    normed = total * scale[:, None] * weight.to(tl.float32)
    tl.store(out_ptr + origin + offsets, normed.to(out_ptr.dtype.element_ty), mask=inside)
