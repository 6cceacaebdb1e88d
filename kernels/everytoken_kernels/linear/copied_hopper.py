"""The product of 2 to 64 rows for Hopper cards, in Gluon, fed by the copy engine.

A ring of buffers in shared memory fills with weights while the kernel before is still running. It
asks for PACE of them at a time: a burst would hold up that kernel's own last loads.

The tensor cores take 64 rows of weights. In a narrower tile each row is folded: it fills several of
those with as many runs of its columns, each row of input does too, and only products of like runs
are kept. So memory is read in longer stretches, and a weight has enough tiles without being split.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from everytoken_kernels.gluon_names import barrier
from everytoken_kernels.linear import parts
from everytoken_kernels.linear.words import widen
from everytoken_kernels.primitives import await_previous, release_next

_FLAT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))


def describe(
    matrix: torch.Tensor, *, rows: int, fold: int, run: int, gated: bool = False
) -> TensorDescriptor:
    """The copy engine's view of a matrix, in pieces of so many rows by `fold` runs of columns."""
    if matrix.element_size() == 1:  # bytes travel in pairs
        matrix, run = matrix.view(torch.int16), run // 2
    (n, k), stride = matrix.shape, matrix.stride(0)
    shape, strides, piece = [n], [stride], [rows]
    if gated:
        shape, strides, piece = [n // 2, 2], [stride, n // 2 * stride], [rows // 2, 2]
    layout = gl.NVMMASharedLayout(128, 16, rank=len(shape) + 2)
    return TensorDescriptor(
        matrix, [*shape, k // run, run], [*strides, run, 1], [*piece, fold, run], layout
    )


@gluon.constexpr_function
def _ring_shape(count: int, piece: list[int]) -> list[int]:
    return [count, *piece]


@gluon.jit
def _open_ring(matrix: gl.tensor, BUFFERS: gl.constexpr, PIECES: gl.constexpr) -> gl.tuple:
    """Its buffers' pieces, and a barrier for each buffer that says when it is full."""
    pieces = gl.allocate_shared_memory(
        matrix.dtype, _ring_shape(BUFFERS * PIECES, matrix.block_shape), matrix.layout
    )
    filled = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(BUFFERS):
        mbarrier.init(filled.index(slot), count=1)
    return pieces, filled


@gluon.jit
def _fill(
    matrix: gl.tensor,
    ring: gl.shared_memory_descriptor,
    filled: gl.shared_memory_descriptor,
    tile: gl.tensor,
    step: gl.tensor,
    slot: gl.tensor,
) -> None:
    PIECES: gl.constexpr = ring.shape[0] // filled.shape[0]
    mbarrier.expect(filled.index(slot), PIECES * matrix.block_type.nbytes)
    for piece in gl.static_range(PIECES):
        top, run = tile * ring.shape[1], (step * PIECES + piece) * ring.shape[-2]
        buffer = ring.index(slot * PIECES + piece)
        if len(buffer.shape) == 4:
            tma.async_copy_global_to_shared(matrix, [top, 0, run, 0], filled.index(slot), buffer)
        else:
            tma.async_copy_global_to_shared(matrix, [top, run, 0], filled.index(slot), buffer)


@gluon.jit
def _left(
    ring: gl.shared_memory_descriptor,
    index: gl.tensor,
    acc: gl.tensor,
    dtype: gl.constexpr,
    FP8: gl.constexpr,
) -> gl.tensor:
    """A piece of weights as the tensor cores take it: where it lies, or widened in registers."""
    piece = ring.index(index)._reinterpret(ring.dtype, [acc.shape[0], ring.shape[-1]], _FLAT)
    if ring.dtype == dtype:
        left = piece
    else:
        wide = widen(piece.load(gl.DotOperandLayout(0, acc.type.layout, 1)), FP8, dtype)
        left = gl.convert_layout(
            wide, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True
        )
    return left


@gluon.jit
def _multiply(
    acc: gl.tensor,
    w_ring: gl.shared_memory_descriptor,
    x_ring: gl.shared_memory_descriptor,
    first: gl.tensor,
    scales: gl.tuple,  # each piece's, if they go by blocks
    SHAPE: gl.constexpr,
    PIECES: gl.constexpr,
) -> gl.tensor:
    """Add the products of one buffer's pieces."""
    RIGHT: gl.constexpr = [acc.shape[1], x_ring.shape[-1]]
    left, pending = _left(w_ring, first, acc, x_ring.dtype, SHAPE.FP8), acc
    for piece in gl.static_range(PIECES):
        right = x_ring.index(first + piece)._reinterpret(x_ring.dtype, RIGHT, _FLAT)
        busy = left
        if SHAPE.BLOCK_STRIDE:
            pending = gl.zeros_like(acc)
        pending = hopper.warpgroup_mma(
            left, right.permute((1, 0)), pending, use_acc=not SHAPE.BLOCK_STRIDE, is_async=True
        )
        if piece + 1 < PIECES:  # widened while the tensor cores work
            left = _left(w_ring, first + piece + 1, acc, x_ring.dtype, SHAPE.FP8)
        if w_ring.dtype != x_ring.dtype or piece + 1 == PIECES:
            pending = hopper.warpgroup_mma_wait(0, deps=[pending, busy])[0]
            acc = acc + pending * scales[piece] if SHAPE.BLOCK_STRIDE else pending
    return acc


@gluon.jit
def _tile(
    x: gl.tensor,
    weight: gl.tensor,
    scales: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    squares: gl.tensor,
    eps: gl.tensor,
    next_norm: gl.tensor,
    gained: gl.tensor,
    out_squares: gl.tensor,
    partial: gl.tensor,
    arrivals: gl.tensor,
    rows: gl.tensor,
    tile: gl.tensor,
    SHAPE: gl.constexpr,
    SHARES: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    BUFFERS: gl.constexpr,
    SPLITS: gl.constexpr,
    SPLIT_TILES: gl.constexpr,
    PACE: gl.constexpr,
) -> None:
    FOLD: gl.constexpr = x.block_shape[1]
    RUN: gl.constexpr = x.block_shape[2]
    PIECES: gl.constexpr = BLOCK_K // (FOLD * RUN)
    W_LANES: gl.constexpr = BLOCK_N * FOLD
    X_LANES: gl.constexpr = BLOCK_M * FOLD
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, X_LANES, 16])
    ACROSS: gl.constexpr = 16 if BLOCK_N >= 64 else 8
    OUTPUT: gl.constexpr = gl.BlockedLayout(
        [1, ACROSS // 4], [32 // ACROSS, ACROSS], [WARPS, 1], [1, 0]
    )
    STEPS: gl.constexpr = (SHAPE.K + BLOCK_K - 1) // BLOCK_K
    first, end = parts.split_steps(STEPS, SPLITS, SPLIT_TILES)
    w_ring, w_filled = _open_ring(weight, BUFFERS, PIECES)
    x_ring, x_filled = _open_ring(x, BUFFERS, PIECES)
    hopper.fence_async_shared()
    barrier()
    release_next(True)
    w_lane = gl.arange(0, W_LANES, gl.SliceLayout(1, SUMS))[:, None]
    own = parts.weight_row(tile, w_lane // FOLD, BLOCK_N, SHAPE)
    row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUTPUT))[:, None]
    lane = gl.arange(0, BLOCK_N, gl.SliceLayout(0, OUTPUT))[None, :]
    for slot in range(gl.minimum(BUFFERS, end - first)):
        if slot >= PACE:
            mbarrier.wait(w_filled.index(slot - PACE), 0)
        _fill(weight, w_ring, w_filled, tile, first + slot, slot)
    await_previous(True)
    for slot in range(gl.minimum(BUFFERS, end - first)):
        _fill(x, x_ring, x_filled, 0, first + slot, slot)
    factor = parts.row_scales(scales, own, SHAPE)
    added = parts.load_residual(residual, row, tile * BLOCK_N + lane, rows, SHAPE)
    gains = parts.load_gains(next_norm, tile * BLOCK_N + lane, SHAPE)
    shares = parts.load_squares(squares, row, lane, rows, SHARES)

    acc = gl.zeros([W_LANES, X_LANES], gl.float32, SUMS)
    for step in range(first, end):
        slot, turn = (step - first) % BUFFERS, (step - first) // BUFFERS & 1
        by_piece: gl.tuple = ()
        if SHAPE.BLOCK_STRIDE:
            for piece in gl.static_range(PIECES):
                column = step * BLOCK_K + (piece * FOLD + w_lane % FOLD) * RUN
                scale = parts.block_scales(scales, own, column, SHAPE)
                by_piece = by_piece + (scale,)  # noqa: RUF005 (Triton cannot unpack a tuple here)
        mbarrier.wait(x_filled.index(slot), turn)
        mbarrier.wait(w_filled.index(slot), turn)
        acc = _multiply(acc, w_ring, x_ring, slot * PIECES, by_piece, SHAPE, PIECES)
        barrier()
        if step + BUFFERS < end:
            _fill(weight, w_ring, w_filled, tile, step + BUFFERS, slot)
            _fill(x, x_ring, x_filled, 0, step + BUFFERS, slot)
    for slot in gl.static_range(BUFFERS):
        mbarrier.invalidate(w_filled.index(slot))
        mbarrier.invalidate(x_filled.index(slot))
    sums = acc * factor
    if FOLD > 1:
        x_lane = gl.arange(0, X_LANES, gl.SliceLayout(0, SUMS))[None, :]
        alike = gl.where(w_lane % FOLD == x_lane % FOLD, sums, 0.0)
        sums = gl.sum(gl.sum(alike.reshape([BLOCK_N, FOLD, BLOCK_M, FOLD]), 3), 1)
    sums = gl.convert_layout(sums.permute((1, 0)), OUTPUT)
    parts.finish(
        sums * parts.norm_factors(shares, eps, SHAPE),
        added, gains, row, lane, tile, rows, out, gained, out_squares,
        partial, arrivals, SHAPE, SPLITS, SPLIT_TILES,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["rows"])
def copied_product(
    x: gl.tensor,
    weight: gl.tensor,
    scales: gl.tensor,
    out: gl.tensor,
    side_weight: gl.tensor,
    side_scales: gl.tensor,
    side_out: gl.tensor,
    residual: gl.tensor,
    squares: gl.tensor,
    eps: gl.tensor,
    next_norm: gl.tensor,
    gained: gl.tensor,
    out_squares: gl.tensor,
    partial: gl.tensor,
    arrivals: gl.tensor,
    rows: gl.tensor,
    SHAPE: gl.constexpr,
    SIDE: gl.constexpr,
    SIDE_TILES: gl.constexpr,
    SIDE_K: gl.constexpr,
    SHARES: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    BUFFERS: gl.constexpr,
    SPLITS: gl.constexpr,
    SPLIT_TILES: gl.constexpr,
    PACE: gl.constexpr,
) -> None:
    tile = parts.own_tile(SPLITS, SPLIT_TILES)
    if tile >= SIDE_TILES:
        _tile(
            x, weight, scales, residual, out, squares, eps, next_norm, gained, out_squares,
            partial, arrivals, rows, tile - SIDE_TILES,
            SHAPE, SHARES, BLOCK_M, BLOCK_N, BLOCK_K, BUFFERS, SPLITS, SPLIT_TILES, PACE,
        )  # fmt: skip
    elif SIDE_TILES:
        _tile(
            x, side_weight, side_scales, None, side_out, squares, eps, None, None, None,
            partial, arrivals, rows, tile,
            SIDE, SHARES, BLOCK_M, BLOCK_N, SIDE_K, BUFFERS, SPLITS, SPLIT_TILES, PACE,
        )  # fmt: skip
