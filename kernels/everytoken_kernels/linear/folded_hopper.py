"""The product of a few rows with 16-bit weights for Hopper cards, in Gluon, fed by the copy engine.

The tensor cores take 64 rows of weights. Here each row fills FOLD of those with as many runs of its
columns, each row of input does too, and only products of like runs are kept. So memory is read in
longer stretches than by `copied_hopper`, and a weight has enough tiles without being split.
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
from everytoken_kernels.primitives import await_previous, release_next

_RUN = gl.constexpr(64)


def describe(matrix: torch.Tensor, rows: int, fold: int, gated: bool = False) -> TensorDescriptor:
    """The copy engine's view of a matrix, in pieces of so many rows by `fold` runs."""
    (n, k), stride, run = matrix.shape, matrix.stride(0), _RUN.value
    shape, strides, piece = [n], [stride], [rows]
    if gated:
        shape, strides, piece = [n // 2, 2], [stride, n // 2 * stride], [rows // 2, 2]
    layout = gl.NVMMASharedLayout(128, 16, rank=len(shape) + 2)
    return TensorDescriptor(
        matrix, [*shape, k // run, run], [*strides, run, 1], [*piece, fold, run], layout
    )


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
        top, run = tile * ring.shape[1], (step * PIECES + piece) * ring.shape[-2]
        buffer = ring.index(slot * PIECES + piece)
        if len(buffer.shape) == 4:
            tma.async_copy_global_to_shared(matrix, [top, 0, run, 0], filled.index(slot), buffer)
        else:
            tma.async_copy_global_to_shared(matrix, [top, run, 0], filled.index(slot), buffer)


@gluon.jit
def _tile(
    x: gl.tensor,
    weight: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    rows: gl.tensor,
    tile: gl.tensor,
    SHAPE: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    BUFFERS: gl.constexpr,
    FOLD: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = BLOCK_K // (FOLD * _RUN)
    W_LANES: gl.constexpr = BLOCK_N * FOLD
    X_LANES: gl.constexpr = BLOCK_M * FOLD
    BYTES: gl.constexpr = 2 * BLOCK_K * (BLOCK_N + BLOCK_M)
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, X_LANES, 16])
    OUTPUT: gl.constexpr = gl.BlockedLayout([1, 2], [4, 8], [WARPS, 1], [1, 0])
    STEPS: gl.constexpr = (SHAPE.K + BLOCK_K - 1) // BLOCK_K
    w_ring = gl.allocate_shared_memory(
        weight.dtype, ring_shape(BUFFERS * PIECES, weight.block_shape), weight.layout
    )
    x_ring = gl.allocate_shared_memory(
        x.dtype, ring_shape(BUFFERS * PIECES, x.block_shape), x.layout
    )
    filled = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    open_barriers(filled, BUFFERS)
    release_next(True)
    for slot in range(min(BUFFERS, STEPS)):
        mbarrier.expect(filled.index(slot), BYTES)
        _copy(weight, w_ring, filled, tile, slot, slot)
    await_previous(True)
    for slot in range(min(BUFFERS, STEPS)):
        _copy(x, x_ring, filled, 0, slot, slot)
    row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUTPUT))[:, None]
    feature = tile * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(0, OUTPUT))[None, :]
    added = parts.load_residual(residual, row, feature, rows, SHAPE)

    acc = gl.zeros([W_LANES, X_LANES], gl.float32, SUMS)
    for step in range(STEPS):
        slot = step % BUFFERS
        mbarrier.wait(filled.index(slot), step // BUFFERS & 1)
        pending = acc
        for piece in gl.static_range(PIECES):
            left = w_ring.index(slot * PIECES + piece)._reinterpret(x.dtype, [W_LANES, _RUN], FLAT)
            right = x_ring.index(slot * PIECES + piece)._reinterpret(x.dtype, [X_LANES, _RUN], FLAT)
            pending = hopper.warpgroup_mma(left, right.permute((1, 0)), pending, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, deps=[pending])
        barrier()
        if step + BUFFERS < STEPS:
            mbarrier.expect(filled.index(slot), BYTES)
            _copy(weight, w_ring, filled, tile, step + BUFFERS, slot)
            _copy(x, x_ring, filled, 0, step + BUFFERS, slot)
    for slot in gl.static_range(BUFFERS):
        mbarrier.invalidate(filled.index(slot))
    w_lane = gl.arange(0, W_LANES, gl.SliceLayout(1, SUMS))[:, None]
    x_lane = gl.arange(0, X_LANES, gl.SliceLayout(0, SUMS))[None, :]
    alike = gl.where(w_lane % FOLD == x_lane % FOLD, acc, 0.0)
    sums = gl.sum(gl.sum(alike.reshape([BLOCK_N, FOLD, BLOCK_M, FOLD]), 3), 1)
    parts.store(
        out, gl.convert_layout(sums.permute((1, 0)), OUTPUT) + added, row, feature, rows, SHAPE
    )


@gluon.jit(do_not_specialize=["rows"])
def folded_product(
    x: gl.tensor,
    weight: gl.tensor,
    out: gl.tensor,
    side_weight: gl.tensor,
    side_out: gl.tensor,
    residual: gl.tensor,
    rows: gl.tensor,
    SHAPE: gl.constexpr,
    SIDE: gl.constexpr,
    SIDE_TILES: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    BUFFERS: gl.constexpr,
    FOLD: gl.constexpr,
) -> None:
    tile = gl.program_id(0)
    if tile >= SIDE_TILES:
        _tile(
            x, weight, residual, out, rows, tile - SIDE_TILES,
            SHAPE, BLOCK_M, BLOCK_N, BLOCK_K, BUFFERS, FOLD,
        )  # fmt: skip
    elif SIDE_TILES:
        _tile(
            x, side_weight, None, side_out, rows, tile,
            SIDE, BLOCK_M, BLOCK_N, BLOCK_K, BUFFERS, FOLD,
        )  # fmt: skip
