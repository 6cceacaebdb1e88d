"""The product of one row for any card: multiply and reduce, with the norm fused."""

import triton
import triton.language as tl

from everytoken_kernels.linear import parts
from everytoken_kernels.primitives import await_previous, release_next, silu


@triton.jit
def _load_columns(
    at: tl.tensor, columns: tl.tensor, K: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    at += columns
    if at.dtype.element_ty == tl.int8:
        # Eight to a thread, as the inputs are. Sixteen would have to cross shared memory.
        at = tl.max_contiguous(at, [1, 8])
    if K // columns.shape[1] * columns.shape[1] == K:
        values = tl.load(at, eviction_policy=POLICY)
    else:
        values = tl.load(at, columns < K, 0, eviction_policy=POLICY)
    return values


@triton.jit
def _fold(products: tl.tensor) -> tl.tensor:
    """Sum each run of 8, which one thread holds, so that the accumulator stays small."""
    return tl.sum(tl.reshape(products, [products.shape[0], products.shape[1] // 8, 8]), 2)


@triton.jit
def _load_weights(
    weight_rows: tl.tensor, columns: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    UP: tl.constexpr = SHAPE.N * SHAPE.STRIDE * SHAPE.GATED
    if weight_rows.dtype.element_ty == tl.int8:
        # Eight to a thread, as the inputs are. Sixteen would have to cross shared memory.
        columns = tl.max_contiguous(columns + 0, [1, 8])
    w = _load_columns(weight_rows, columns, SHAPE.K, "evict_first")
    return w, _load_columns(weight_rows + UP, columns, SHAPE.K, "evict_first") if UP else w


@triton.jit
def _products(
    w: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    own: tl.tensor,
    start: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    folded = _fold(parts.widen(w, SHAPE) * values)
    if SHAPE.BLOCK_STRIDE:
        folded *= parts.block_scales(
            scales, own, start + 8 * tl.arange(0, folded.shape[1])[None, :], SHAPE
        )
    return folded


@triton.jit
def _accumulate(
    sums: tl.tuple,
    weights: tl.tuple,
    x: tl.tensor,
    norm: tl.tensor,
    scales: tl.tensor,
    own: tl.tensor,
    start: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    acc, up, squares = sums
    columns = start + tl.arange(0, weights[0].shape[1])[None, :]
    x += tl.zeros([squares.shape[0], 1], tl.int32)
    values = _load_columns(x, columns, SHAPE.K, "").to(tl.float32)
    if norm is not None:
        squares += _fold(values * values)
        values *= 1.0 + _load_columns(
            norm + tl.zeros([squares.shape[0], 1], tl.int32), columns, SHAPE.K, ""
        ).to(tl.float32)
    acc += _products(weights[0], values, scales, own, start, SHAPE)
    if SHAPE.GATED:
        up += _products(weights[1], values, scales, own + SHAPE.N, start, SHAPE)
    return acc, up, squares


@triton.jit
def _tile(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    tile: tl.tensor,
    SHAPE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    X_COPIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    K: tl.constexpr = SHAPE.K
    # Tiles of weights that are loaded while the kernel before is still running.
    HELD: tl.constexpr = STAGES - 1 if STAGES <= K // BLOCK_K else K // BLOCK_K
    first = tile * BLOCK_N
    weight += first.to(tl.int64) * SHAPE.STRIDE
    release_next(OVERLAP)
    lane = tl.arange(0, BLOCK_N)[:, None]
    within = tl.minimum(lane, SHAPE.N - first - 1)
    weight_rows, own = weight + within * SHAPE.STRIDE, first + within
    columns = tl.arange(0, BLOCK_K)[None, :]
    held: tl.tuple = ()
    for step in tl.static_range(HELD):
        ahead = _load_weights(weight_rows, step * BLOCK_K + columns, SHAPE)
        held = held + (ahead,)  # noqa: RUF005 (Triton 3.4 cannot unpack a tuple here)
    await_previous(OVERLAP)
    zeros = tl.zeros([BLOCK_N, BLOCK_K // 8], tl.float32)
    sums = (zeros, zeros, tl.zeros([X_COPIES, BLOCK_K // 8], tl.float32))
    for step in tl.static_range(HELD):
        sums = _accumulate(sums, held[step], x, norm, scales, own, step * BLOCK_K, SHAPE)
    for start in tl.range(HELD * BLOCK_K, K, BLOCK_K, num_stages=1):
        weights = _load_weights(weight_rows, start + columns, SHAPE)
        sums = _accumulate(sums, weights, x, norm, scales, own, start, SHAPE)
    acc, up, squares = sums
    # The norm's divisor is one number, so it can wait until after the product.
    factor = 1.0 if norm is None else tl.rsqrt(tl.sum(squares) / (K * X_COPIES) + eps)
    if SHAPE.FP8:
        factor *= parts.FP8_SHORTFALL
    result = tl.sum(acc, 1)[:, None] * factor * parts.row_scales(scales, own, SHAPE)
    if SHAPE.GATED:
        factor *= parts.row_scales(scales, own + SHAPE.N, SHAPE)
        result = silu(result) * (tl.sum(up, 1)[:, None] * factor)
    real = first + lane < SHAPE.N
    if residual is not None:
        result += tl.load(residual + first + lane, real).to(tl.float32)
    tl.store(out + first + lane, result.to(out.dtype.element_ty), real)


@triton.jit
def vector_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    side_weight: tl.tensor,
    side_scales: tl.tensor,
    side_out: tl.tensor,
    residual: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    SHAPE: tl.constexpr,
    SIDE: tl.constexpr,
    SIDE_TILES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    X_COPIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    if tile >= SIDE_TILES:
        _tile(
            x, weight, scales, residual, out, norm, eps, tile - SIDE_TILES,
            SHAPE, BLOCK_N, BLOCK_K, STAGES, X_COPIES, OVERLAP,
        )  # fmt: skip
    elif SIDE_TILES:
        _tile(
            x, side_weight, side_scales, None, side_out, norm, eps, tile,
            SIDE, BLOCK_N, BLOCK_K, STAGES, X_COPIES, OVERLAP,
        )  # fmt: skip
