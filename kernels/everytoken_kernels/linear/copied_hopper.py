"""The product of up to 64 rows for Hopper cards, in Gluon, fed by the copy engine.

A ring of buffers in shared memory fills with weights while the kernel before is still running.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from everytoken_kernels.linear import parts
from everytoken_kernels.linear.words import values_of, widen_pair
from everytoken_kernels.primitives import await_previous, release_next

_FLAT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
_PAIRED = gl.NVMMASharedLayout(128, 16, rank=3)


def describe(
    matrix: torch.Tensor, rows: int, columns: int, gated: bool = False
) -> TensorDescriptor:
    """The copy engine's view of a matrix in tiles. Bytes travel in pairs."""
    if matrix.element_size() == 1:
        matrix, columns = matrix.view(torch.int16), columns // 2
    (n, k), stride = matrix.shape, matrix.stride(0)
    if not gated:
        return TensorDescriptor(matrix, [n, k], [stride, 1], [rows, columns], _FLAT.value)
    strides = [stride, n // 2 * stride, 1]
    return TensorDescriptor(matrix, [n // 2, 2, k], strides, [rows // 2, 2, columns], _PAIRED)


@gluon.jit
def _copy_weights(
    weight: gl.tensor,
    tile: gl.tensor,
    step: gl.tensor,
    arrived: gl.tensor,
    buffer: gl.tensor,
    wanted: gl.tensor,
) -> None:
    top, left = tile * buffer.shape[0], step * buffer.shape[-1]
    if len(buffer.shape) == 3:
        tma.async_copy_global_to_shared(weight, [top, 0, left], arrived, buffer, wanted)
    else:
        tma.async_copy_global_to_shared(weight, [top, left], arrived, buffer, wanted)


@gluon.jit
def _ask_ahead(
    address: gl.tensor,
    tile: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    step: gl.tensor,
    SHAPE: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    AHEAD: gl.constexpr,
) -> None:
    """Each step asks for the next AHEAD steps' columns of a few rows."""
    if AHEAD:
        lane = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        since = step - first
        start = step + 1
        count = gl.minimum(AHEAD, end - start)
        own = parts.weight_row(
            tile, (since + AHEAD) % AHEAD * (BLOCK_N // AHEAD) + lane, BLOCK_N, SHAPE
        )
        size = gl.where(
            (lane < BLOCK_N // AHEAD) & (count > 0),
            count * BLOCK_K * (address.dtype.element_ty.primitive_bitwidth // 8),
            0,
        )
        gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0;"
            " @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
            "=r,l,r",
            [address + own.to(gl.int64) * SHAPE.STRIDE + start * BLOCK_K, size],
            gl.int32,
            False,
            1,
        )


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
    BLOCK_N: gl.constexpr,
    BUFFERS: gl.constexpr,
    SPLITS: gl.constexpr,
    LATE: gl.constexpr,
    AHEAD: gl.constexpr,
    address: gl.tensor,
) -> None:
    BLOCK_M: gl.constexpr = x.block_shape[0]
    BLOCK_K: gl.constexpr = x.block_shape[1]
    WIDTH: gl.constexpr = weight.block_shape[-1]
    BYTES: gl.constexpr = 2 * (BLOCK_N * WIDTH + BLOCK_M * BLOCK_K)
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BLOCK_M, 16])
    OUTPUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [WARPS, 1], [1, 0])
    STEPS: gl.constexpr = (SHAPE.K + BLOCK_K - 1) // BLOCK_K
    first, end = parts.split_steps(gl.program_id(0) % SPLITS, STEPS, SPLITS)
    if SHAPE.GATED:
        w_ring = gl.allocate_shared_memory(
            weight.dtype, [BUFFERS, BLOCK_N // 2, 2, WIDTH], weight.layout
        )
    else:
        w_ring = gl.allocate_shared_memory(weight.dtype, [BUFFERS, BLOCK_N, WIDTH], weight.layout)
    x_ring = gl.allocate_shared_memory(x.dtype, [BUFFERS, BLOCK_M, BLOCK_K], x.layout)
    filled = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(BUFFERS):
        mbarrier.init(filled.index(slot), count=1)
    hopper.fence_async_shared()
    gl.thread_barrier()
    if not LATE:
        release_next(True)
    for slot in range(gl.minimum(BUFFERS, end - first)):
        mbarrier.expect(filled.index(slot), BYTES)
        _copy_weights(weight, tile, first + slot, filled.index(slot), w_ring.index(slot), True)
    own = parts.weight_row(
        tile, gl.arange(0, BLOCK_N, gl.SliceLayout(1, SUMS))[:, None], BLOCK_N, SHAPE
    )
    factor = parts.row_scales(scales, own, SHAPE)
    if SHAPE.BLOCK_STRIDE:
        scale = parts.block_scales(scales, own, first * BLOCK_K, SHAPE)
    await_previous(True)
    for slot in range(gl.minimum(BUFFERS, end - first)):
        at = [0, (first + slot) * BLOCK_K]
        tma.async_copy_global_to_shared(x, at, filled.index(slot), x_ring.index(slot))
    row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUTPUT))[:, None]
    lane = gl.arange(0, BLOCK_N, gl.SliceLayout(0, OUTPUT))[None, :]
    added = parts.load_residual(residual, row, tile * BLOCK_N + lane, rows, SHAPE)

    acc = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, SUMS)
    for step in range(first, end):
        slot = (step - first) % BUFFERS
        if LATE:  # noqa: SIM102
            if step == gl.maximum(end - BUFFERS, first):
                release_next(True)
        if SHAPE.BLOCK_STRIDE:
            next_scale = parts.block_scales(scales, own, (step + 1) * BLOCK_K, SHAPE)
        mbarrier.wait(filled.index(slot), (step - first) // BUFFERS & 1)
        w = w_ring.index(slot)._reinterpret(weight.dtype, [BLOCK_N, WIDTH], _FLAT)
        values = x_ring.index(slot).permute((1, 0))
        if scales is None:
            acc = hopper.warpgroup_mma(w, values, acc)
        else:
            PAIRS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 1)
            wide = widen_pair(
                w.load(PAIRS).to(gl.uint16, bitcast=True).to(gl.int32), False, SHAPE.FP8, x.dtype
            )
            left = gl.convert_layout(
                values_of(wide, x.dtype), gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True
            )
            if SHAPE.BLOCK_STRIDE:
                acc += hopper.warpgroup_mma(left, values, gl.zeros_like(acc), use_acc=False) * scale
                scale = next_scale
            else:
                acc = hopper.warpgroup_mma(left, values, acc)
        gl.thread_barrier()
        if step + BUFFERS < end:
            _ask_ahead(
                address, tile, first, end, step + BUFFERS + 1, SHAPE, BLOCK_N, BLOCK_K, AHEAD
            )
            mbarrier.expect(filled.index(slot), BYTES)
            _copy_weights(
                weight, tile, step + BUFFERS, filled.index(slot), w_ring.index(slot), True
            )
            at = [0, (step + BUFFERS) * BLOCK_K]
            tma.async_copy_global_to_shared(x, at, filled.index(slot), x_ring.index(slot))
    for slot in gl.static_range(BUFFERS):
        mbarrier.invalidate(filled.index(slot))
    sums = gl.convert_layout((acc * factor).permute((1, 0)), OUTPUT)
    parts.finish(sums, added, row, lane, tile, rows, out, partial, arrivals, SHAPE, SPLITS)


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
    SIDE_BUFFERS: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BUFFERS: gl.constexpr,
    SPLITS: gl.constexpr,
    LATE: gl.constexpr,
    AHEAD: gl.constexpr,
    address: gl.tensor,
) -> None:
    tile = gl.program_id(0) // SPLITS
    if tile >= SIDE_TILES:
        _tile(
            x, weight, scales, residual, out, partial, arrivals, rows, tile - SIDE_TILES,
            SHAPE, BLOCK_N, BUFFERS, SPLITS, LATE, AHEAD, address,
        )  # fmt: skip
    elif SIDE_TILES:
        _tile(
            x, side_weight, side_scales, None, side_out, partial, arrivals, rows, tile,
            SIDE, BLOCK_N, SIDE_BUFFERS, SPLITS, LATE, 0, address,
        )  # fmt: skip
