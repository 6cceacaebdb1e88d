"""The product of one row for any card: multiply and reduce, with the norm fused."""

import triton
import triton.language as tl

from everytoken_kernels.linear import packed, parts, quads
from everytoken_kernels.linear.parts import FP8_SHORTFALL
from everytoken_kernels.linear.quads import LEAST_RUNS
from everytoken_kernels.primitives import await_previous, release_next, silu


@triton.jit
def _load_columns(
    at: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr, K: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    """`at` may point to words of four 8-bit weights, which Triton keeps in one register."""
    EACH: tl.constexpr = 4 if at.dtype.element_ty == tl.int32 else 1
    columns = start // EACH + tl.arange(0, BLOCK_K // EACH)[None, :]
    at += columns
    if at.dtype.element_ty.is_int():
        # Eight to a thread, as the inputs are. Sixteen would have to cross shared memory.
        at = tl.max_contiguous(at, [1, 8 // EACH])
    if K // BLOCK_K * BLOCK_K == K:
        values = tl.load(at, eviction_policy=POLICY)
    else:
        values = tl.load(at, columns < K // EACH, 0, eviction_policy=POLICY)
    return values


@triton.jit
def _fold(products: tl.tensor) -> tl.tensor:
    """Sum each run of 8, which one thread holds, so that the accumulator stays small."""
    return tl.sum(tl.reshape(products, [products.shape[0], products.shape[1] // 8, 8]), 2)


@triton.jit
def _load_weights(
    weight_rows: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    EACH: tl.constexpr = 4 if weight_rows.dtype.element_ty == tl.int32 else 1
    UP: tl.constexpr = SHAPE.N * SHAPE.STRIDE * SHAPE.GATED // EACH
    w = _load_columns(weight_rows, start, BLOCK_K, SHAPE.K, "evict_first")
    return w, _load_columns(weight_rows + UP, start, BLOCK_K, SHAPE.K, "evict_first") if UP else w


@triton.jit
def _products(
    w: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    scale_row: tl.tensor,
    start: tl.tensor,
    SHAPE: tl.constexpr,
    QUADS: tl.constexpr,
) -> tl.tensor:
    if w.dtype == tl.int32:
        inputs = packed.narrow(values, SHAPE.FP8)
        folded, unit = packed.sum_runs(w, inputs, SHAPE.FP8), inputs[4]
    elif QUADS and w.dtype == tl.bfloat16:
        sums = quads.sum_runs(w[None, :, :], values.to(w.dtype)[None, :, :])
        folded, unit = tl.reshape(sums, [w.shape[0], w.shape[1] // 8]), 1.0
    else:
        folded, unit = _fold(parts.widen(w, SHAPE) * values), 1.0
    if SHAPE.BLOCK_STRIDE:
        columns = start + 8 * tl.arange(0, folded.shape[1])[None, :]
        unit *= parts.block_scales(scales, scale_row, columns, SHAPE)
    return folded * unit


@triton.jit
def _accumulate(
    sums: tl.tuple,
    weights: tl.tuple,
    x: tl.tensor,
    norm: tl.tensor,
    scales: tl.tensor,
    scale_row: tl.tensor,
    start: tl.tensor,
    SHAPE: tl.constexpr,
    PACKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    acc, up, squares = sums
    BLOCK_K: tl.constexpr = 8 * acc.shape[1]
    # A normed input would have to be rounded to bf16.
    QUADS: tl.constexpr = PACKED and norm is None and acc.shape[1] >= LEAST_RUNS
    copies = tl.zeros([squares.shape[0], 1], tl.int32)
    values = _load_columns(x + copies, start, BLOCK_K, SHAPE.K, "").to(tl.float32)
    if norm is not None:
        squares += _fold(values * values)
        values += values * _load_columns(norm + copies, start, BLOCK_K, SHAPE.K, "").to(tl.float32)
    acc += _products(weights[0], values, scales, scale_row, start, SHAPE, QUADS)
    if SHAPE.GATED:
        up += _products(weights[1], values, scales, scale_row + SHAPE.N, start, SHAPE, QUADS)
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
    PACKED: tl.constexpr,
    SPREAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    K: tl.constexpr = SHAPE.K
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    # Steps of weights that are on their way, the first while the kernel before is still running.
    HELD: tl.constexpr = STAGES - 1 if STAGES <= STEPS else STEPS
    X_COPIES: tl.constexpr = BLOCK_N if SPREAD else 1
    IN_WORDS: tl.constexpr = PACKED and scales is not None
    STRIDE: tl.constexpr = SHAPE.STRIDE // 4 if IN_WORDS else SHAPE.STRIDE
    if IN_WORDS:
        weight = weight.to(tl.pointer_type(tl.int32))
    first = tile * BLOCK_N
    release_next(OVERLAP)
    lane = tl.arange(0, BLOCK_N)[:, None]
    within = tl.minimum(lane, SHAPE.N - first - 1) if SHAPE.N % BLOCK_N else lane
    weight_rows, own = weight + first.to(tl.int64) * STRIDE + within * STRIDE, first + within
    real = first + lane < SHAPE.N
    # Whole tiles lie within one block of scales.
    scale_row = own if SHAPE.N % BLOCK_N else first
    held: tl.tuple = ()
    for step in tl.static_range(HELD):
        ahead = _load_weights(weight_rows, step * BLOCK_K, BLOCK_K, SHAPE)
        held = held + (ahead,)  # noqa: RUF005 (Triton 3.4 cannot unpack a tuple here)
    await_previous(OVERLAP)
    added = 0.0 if residual is None else tl.load(residual + first + lane, real)
    zeros = tl.zeros([BLOCK_N, BLOCK_K // 8], tl.float32)
    sums = (zeros, zeros, tl.zeros([X_COPIES, BLOCK_K // 8], tl.float32))
    if HELD:
        for step in tl.static_range(STEPS):
            sums = _accumulate(
                sums, held[step], x, norm, scales, scale_row, step * BLOCK_K, SHAPE, PACKED
            )
            if step + HELD < STEPS:
                ahead = _load_weights(weight_rows, (step + HELD) * BLOCK_K, BLOCK_K, SHAPE)
                held = held + (ahead,)  # noqa: RUF005
    else:
        for start in tl.range(0, K, BLOCK_K, num_stages=1):
            weights = _load_weights(weight_rows, start, BLOCK_K, SHAPE)
            sums = _accumulate(sums, weights, x, norm, scales, scale_row, start, SHAPE, PACKED)
    acc, up, squares = sums
    # The norm's divisor is one number, so it can wait until after the product.
    factor = 1.0 if norm is None else tl.rsqrt(tl.sum(squares) / (K * X_COPIES) + eps)
    if SHAPE.FP8 and not IN_WORDS:
        factor *= FP8_SHORTFALL
    result = tl.sum(acc, 1)[:, None] * factor * parts.row_scales(scales, own, SHAPE)
    if SHAPE.GATED:
        factor *= parts.row_scales(scales, own + SHAPE.N, SHAPE)
        result = silu(result) * (tl.sum(up, 1)[:, None] * factor)
    tl.store(out + first + lane, (result + added).to(out.dtype.element_ty), real)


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
    SIDE_N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    SPREAD: tl.constexpr,
    OVERLAP: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    if tile >= SIDE_TILES:
        _tile(
            x, weight, scales, residual, out, norm, eps, tile - SIDE_TILES,
            SHAPE, BLOCK_N, BLOCK_K, STAGES, PACKED, SPREAD, OVERLAP,
        )  # fmt: skip
    elif SIDE_TILES:
        _tile(
            x, side_weight, side_scales, None, side_out, norm, eps, tile,
            SIDE, SIDE_N, BLOCK_K, STAGES, PACKED, SPREAD, OVERLAP,
        )  # fmt: skip
