"""The product of 2 to 64 rows for any card. The weights are the left operand."""

import triton
import triton.language as tl

from everytoken_kernels.linear import parts
from everytoken_kernels.linear.parts import FP8_SHORTFALL
from everytoken_kernels.primitives import await_previous, release_next


@triton.jit
def _tile(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    squares: tl.tensor,
    eps: tl.tensor,
    next_norm: tl.tensor,
    gained: tl.tensor,
    out_squares: tl.tensor,
    partial: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    SHAPE: tl.constexpr,
    SHARES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    K: tl.constexpr = SHAPE.K
    first, end = parts.split_steps((K + BLOCK_K - 1) // BLOCK_K, SPLITS, SPLIT_TILES)
    row, lane = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)
    own = parts.weight_row(tile, lane, BLOCK_N, SHAPE)
    weight_rows = weight + own.to(tl.int64)[:, None] * SHAPE.STRIDE
    factor = parts.row_scales(scales, own[:, None], SHAPE)
    lane = lane[None, :]
    gains = parts.load_gains(next_norm, tile * BLOCK_N + lane, SHAPE)
    release_next(OVERLAP)
    await_previous(OVERLAP)
    added = parts.load_residual(residual, row, tile * BLOCK_N + lane, rows, SHAPE)
    shares = parts.load_squares(squares, row, lane, rows, SHARES)
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in tl.range(first, end, num_stages=STAGES):
        columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        if K % BLOCK_K:
            w = tl.load(weight_rows + columns, columns < K, 0, eviction_policy="evict_first")
            values = tl.load(x + row * K + columns, (row < rows) & (columns < K), 0.0)
        else:
            w = tl.load(weight_rows + columns, eviction_policy="evict_first")
            values = tl.load(x + row * K + columns, row < rows, 0.0)
        if scales is not None:
            w = parts.widen(w, SHAPE).to(values.dtype, fp_downcast_rounding="rtz")  # exact
        if SHAPE.BLOCK_STRIDE:
            scale = parts.block_scales(scales, own, step * BLOCK_K, SHAPE)
            acc += tl.dot(w, tl.trans(values)) * scale[:, None]
        else:
            acc = tl.dot(w, tl.trans(values), acc)
    if SHAPE.FP8:
        factor *= FP8_SHORTFALL
    sums = tl.trans(acc * factor)
    parts.finish(
        sums * parts.norm_factors(shares, eps, SHAPE),
        added, gains, row, lane, tile, rows, out, gained, out_squares,
        partial, arrivals, SHAPE, SPLITS, SPLIT_TILES,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def matrix_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    side_weight: tl.tensor,
    side_scales: tl.tensor,
    side_out: tl.tensor,
    residual: tl.tensor,
    squares: tl.tensor,
    eps: tl.tensor,
    next_norm: tl.tensor,
    gained: tl.tensor,
    out_squares: tl.tensor,
    partial: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    SHAPE: tl.constexpr,
    SIDE: tl.constexpr,
    SIDE_TILES: tl.constexpr,
    SHARES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile = parts.own_tile(SPLITS, SPLIT_TILES)
    if tile >= SIDE_TILES:
        _tile(
            x, weight, scales, residual, out, squares, eps, next_norm, gained, out_squares,
            partial, arrivals, rows, tile - SIDE_TILES,
            SHAPE, SHARES, BLOCK_M, BLOCK_N, BLOCK_K, STAGES, SPLITS, SPLIT_TILES, OVERLAP,
        )  # fmt: skip
    # With an else, Triton 3.8 gives each branch its own shared memory.
    if SIDE_TILES and tile < SIDE_TILES:
        _tile(
            x, side_weight, side_scales, None, side_out, squares, eps, None, None, None,
            partial, arrivals, rows, tile,
            SIDE, SHARES, BLOCK_M, BLOCK_N, BLOCK_K, STAGES, SPLITS, SPLIT_TILES, OVERLAP,
        )  # fmt: skip
