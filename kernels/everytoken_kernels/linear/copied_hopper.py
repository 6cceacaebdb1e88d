"""The product of up to 64 rows for Hopper cards, in Gluon, fed by the copy engine.

A ring of buffers in shared memory fills with weights while the kernel before is still running.
Each buffer is a few pieces of 128 columns, which is also the width of a block of scales.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from everytoken_kernels.gluon_names import barrier
from everytoken_kernels.linear import parts
from everytoken_kernels.linear.ring_hopper import FLAT, open_barriers, ring_shape
from everytoken_kernels.linear.words import RUN, values_of, widen_pair
from everytoken_kernels.primitives import await_previous, release_next

_PAIRED = gl.NVMMASharedLayout(128, 16, rank=3)


def describe(matrix: torch.Tensor, rows: int, gated: bool = False) -> TensorDescriptor:
    """The copy engine's view of a matrix, in pieces of so many rows. Bytes travel in pairs."""
    columns = RUN.value * matrix.element_size() // 2
    if matrix.element_size() == 1:
        matrix = matrix.view(torch.int16)
    (n, k), stride = matrix.shape, matrix.stride(0)
    if not gated:
        return TensorDescriptor(matrix, [n, k], [stride, 1], [rows, columns], FLAT.value)
    strides = [stride, n // 2 * stride, 1]
    return TensorDescriptor(matrix, [n // 2, 2, k], strides, [rows // 2, 2, columns], _PAIRED)


@gluon.jit
def _copy(
    matrix: gl.tensor,
    ring: gl.shared_memory_descriptor,
    filled: gl.shared_memory_descriptor,
    tile: gl.tensor,
    step: gl.tensor,
    slot: gl.tensor,
) -> None:
    PIECES: gl.constexpr = ring.shape[0] // filled.shape[0]
    for piece in gl.static_range(PIECES):
        top, left = tile * ring.shape[1], (step * PIECES + piece) * ring.shape[-1]
        buffer = ring.index(slot * PIECES + piece)
        if len(buffer.shape) == 3:
            tma.async_copy_global_to_shared(matrix, [top, 0, left], filled.index(slot), buffer)
        else:
            tma.async_copy_global_to_shared(matrix, [top, left], filled.index(slot), buffer)


@gluon.jit
def _left(
    ring: gl.shared_memory_descriptor,
    index: gl.tensor,
    acc: gl.tensor,
    dtype: gl.constexpr,
    FP8: gl.constexpr,
) -> gl.tensor:
    """A piece of weights as the tensor cores take it: where it lies, or widened in registers."""
    piece = ring.index(index)._reinterpret(ring.dtype, [acc.shape[0], ring.shape[-1]], FLAT)
    if ring.dtype == dtype:
        left = piece
    else:
        pairs = piece.load(gl.DotOperandLayout(0, acc.type.layout, 1)).to(gl.uint16, bitcast=True)
        wide = values_of(widen_pair(pairs.to(gl.int32), False, FP8, dtype), dtype)
        left = gl.convert_layout(
            wide, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True
        )
    return left


@gluon.jit
def _tile(
    x: gl.tensor,
    weight: gl.tensor,
    scales: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    partial: gl.tensor,
    arrivals: gl.tensor,
    rows: gl.tensor,
    tile: gl.tensor,
    SHAPE: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    BUFFERS: gl.constexpr,
    SPLITS: gl.constexpr,
    SPLIT_TILES: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = BLOCK_K // RUN
    BYTES: gl.constexpr = 2 * PIECES * (BLOCK_N * weight.block_shape[-1] + BLOCK_M * RUN)
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BLOCK_M, 16])
    OUTPUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [WARPS, 1], [1, 0])
    STEPS: gl.constexpr = (SHAPE.K + BLOCK_K - 1) // BLOCK_K
    first, end = parts.split_steps(STEPS, SPLITS, SPLIT_TILES)
    w_ring = gl.allocate_shared_memory(
        weight.dtype, ring_shape(BUFFERS * PIECES, weight.block_shape), weight.layout
    )
    x_ring = gl.allocate_shared_memory(x.dtype, [BUFFERS * PIECES, BLOCK_M, RUN], x.layout)
    filled = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    open_barriers(filled, BUFFERS)
    release_next(True)
    for slot in range(gl.minimum(BUFFERS, end - first)):
        mbarrier.expect(filled.index(slot), BYTES)
        _copy(weight, w_ring, filled, tile, first + slot, slot)
    own = parts.weight_row(
        tile, gl.arange(0, BLOCK_N, gl.SliceLayout(1, SUMS))[:, None], BLOCK_N, SHAPE
    )
    factor = parts.row_scales(scales, own, SHAPE)
    await_previous(True)
    for slot in range(gl.minimum(BUFFERS, end - first)):
        _copy(x, x_ring, filled, 0, first + slot, slot)
    row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUTPUT))[:, None]
    lane = gl.arange(0, BLOCK_N, gl.SliceLayout(0, OUTPUT))[None, :]
    added = parts.load_residual(residual, row, tile * BLOCK_N + lane, rows, SHAPE)

    acc = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, SUMS)
    for step in range(first, end):
        slot = (step - first) % BUFFERS
        by_piece: gl.tuple = ()
        if SHAPE.BLOCK_STRIDE:
            for piece in gl.static_range(PIECES):
                scale = parts.block_scales(scales, own, step * BLOCK_K + piece * RUN, SHAPE)
                by_piece = by_piece + (scale,)  # noqa: RUF005
        mbarrier.wait(filled.index(slot), (step - first) // BUFFERS & 1)
        left = _left(w_ring, slot * PIECES, acc, x.dtype, SHAPE.FP8)
        for piece in gl.static_range(PIECES):
            right = x_ring.index(slot * PIECES + piece).permute((1, 0))
            busy = left
            if SHAPE.BLOCK_STRIDE:
                pending = hopper.warpgroup_mma(
                    left, right, gl.zeros_like(acc), use_acc=False, is_async=True
                )
            else:
                pending = hopper.warpgroup_mma(left, right, acc, is_async=True)
            if piece + 1 < PIECES:  # widened while the tensor cores work
                left = _left(w_ring, slot * PIECES + piece + 1, acc, x.dtype, SHAPE.FP8)
            done = hopper.warpgroup_mma_wait(0, deps=[pending, busy])[0]
            acc = acc + done * by_piece[piece] if SHAPE.BLOCK_STRIDE else done
        barrier()
        if step + BUFFERS < end:
            mbarrier.expect(filled.index(slot), BYTES)
            _copy(weight, w_ring, filled, tile, step + BUFFERS, slot)
            _copy(x, x_ring, filled, 0, step + BUFFERS, slot)
    for slot in gl.static_range(BUFFERS):
        mbarrier.invalidate(filled.index(slot))
    sums = gl.convert_layout((acc * factor).permute((1, 0)), OUTPUT)
    parts.finish(
        sums, added, row, lane, tile, rows, out, partial, arrivals, SHAPE, SPLITS, SPLIT_TILES
    )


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
    partial: gl.tensor,
    arrivals: gl.tensor,
    rows: gl.tensor,
    SHAPE: gl.constexpr,
    SIDE: gl.constexpr,
    SIDE_TILES: gl.constexpr,
    SIDE_K: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    BUFFERS: gl.constexpr,
    SPLITS: gl.constexpr,
    SPLIT_TILES: gl.constexpr,
) -> None:
    tile = parts.own_tile(SPLITS, SPLIT_TILES)
    if tile >= SIDE_TILES:
        _tile(
            x, weight, scales, residual, out, partial, arrivals, rows, tile - SIDE_TILES,
            SHAPE, BLOCK_M, BLOCK_N, BLOCK_K, BUFFERS, SPLITS, SPLIT_TILES,
        )  # fmt: skip
    elif SIDE_TILES:
        _tile(
            x, side_weight, side_scales, None, side_out, partial, arrivals, rows, tile,
            SIDE, BLOCK_M, BLOCK_N, SIDE_K, BUFFERS, SPLITS, SPLIT_TILES,
        )  # fmt: skip
