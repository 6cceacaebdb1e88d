"""What both attention kernels for Hopper cards do with a tile of keys, in Gluon.

One warp feeds keys and values to rings in shared memory, through the copy engine. Each group of
four warps that reads them has HEIGHT packed query rows.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from everytoken_kernels.cache_layout import layout_of
from everytoken_kernels.gluon_names import barrier
from everytoken_kernels.primitives import await_previous

HEIGHT = gl.constexpr(64)
# A tile that crosses a page or a row's end is copied in pieces of 16 keys by 64 dimensions.
_PIECE_KEYS = gl.constexpr(16)
_PIECE_DIMS = gl.constexpr(64)
TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
_PIECE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=3))


def describe(cache: torch.Tensor, block_n: int) -> tuple[TensorDescriptor, TensorDescriptor]:
    """The copy engine's two views of the cache: by whole tiles, and by pieces.

    The second is a window of 16 keys at every key. A copy that starts n keys into a window runs
    n keys past its edge, and those arrive as zeros: that is how unused cache is kept out.
    """
    layout = layout_of(cache)
    head, width = layout.HEAD, layout.TOKEN_STRIDE
    last = sum((size - 1) * step for size, step in zip(cache.shape, cache.stride(), strict=True))
    keys = last // width + 1
    piece = [1, _PIECE_KEYS.value, _PIECE_DIMS.value]
    return (
        TensorDescriptor(cache, [keys, width], [width, 1], [block_n, head], TILE_LAYOUT.value),
        TensorDescriptor(
            cache, [keys, piece[1], width], [width, width, 1], piece, _PIECE_LAYOUT.value
        ),
    )


@gluon.jit
def _copy_tile(
    source: gl.tuple, ring: gl.tuple, tile: gl.tensor, VALUES: gl.constexpr, LAYOUT: gl.constexpr
) -> None:
    PAGE: gl.constexpr = LAYOUT.PAGE
    BLOCK_ROWS: gl.constexpr = LAYOUT.BLOCK_STRIDE // LAYOUT.TOKEN_STRIDE
    whole, pieces, k_offsets, kv_head, first_key, length, settled = source
    # Each stride is so many whole rows of the copy engine's matrix, and so many columns.
    top = kv_head * (LAYOUT.HEAD_STRIDE // LAYOUT.TOKEN_STRIDE)
    top += VALUES * (LAYOUT.VALUE_STRIDE // LAYOUT.TOKEN_STRIDE)
    column = kv_head * (LAYOUT.HEAD_STRIDE % LAYOUT.TOKEN_STRIDE)
    column += VALUES * (LAYOUT.VALUE_STRIDE % LAYOUT.TOKEN_STRIDE)
    buffers, filled, drained = ring
    BUFFERS: gl.constexpr = buffers.shape[0]
    BLOCK_N: gl.constexpr = buffers.shape[1]
    HEAD: gl.constexpr = buffers.shape[2]
    DOWN: gl.constexpr = BLOCK_N // _PIECE_KEYS
    ACROSS: gl.constexpr = HEAD // _PIECE_DIMS
    start = first_key + tile * BLOCK_N
    slot = top + (gl.load(k_offsets + start // PAGE) >> 1) * BLOCK_ROWS + start % PAGE
    buffer = buffers.index(tile % BUFFERS)
    arrived = filled.index(tile % BUFFERS)
    mbarrier.wait(drained.index(tile % BUFFERS), (tile // BUFFERS & 1) ^ 1)
    if settled is not None and start + BLOCK_N > settled:  # the last kernel may be writing these
        await_previous(True)
    mbarrier.expect(arrived, BLOCK_N * HEAD * 2)
    if (start % PAGE + BLOCK_N <= PAGE) & (start + BLOCK_N <= length):
        tma.async_copy_global_to_shared(whole, [slot, column], arrived, buffer)
    else:
        parts = buffer._reinterpret(
            buffer.dtype, [ACROSS * DOWN, 1, _PIECE_KEYS, _PIECE_DIMS], _PIECE_LAYOUT
        )
        for down in range(DOWN):
            key = start + down * _PIECE_KEYS
            page = gl.minimum(key, length - 1) // PAGE
            at = top + (gl.load(k_offsets + page) >> 1) * BLOCK_ROWS + key % PAGE
            unused = gl.minimum(gl.maximum(key + _PIECE_KEYS - length, 0), _PIECE_KEYS)
            for across in gl.static_range(ACROSS):
                tma.async_copy_global_to_shared(
                    pieces,
                    [at - unused, unused, column + across * _PIECE_DIMS],
                    arrived,
                    parts.index(across * DOWN + down),
                )


@gluon.jit
def feed(
    source: gl.tuple, k_ring: gl.tuple, v_ring: gl.tuple, tiles: gl.tensor, LAYOUT: gl.constexpr
) -> None:
    _copy_tile(source, k_ring, tiles * 0, 0, LAYOUT)
    for tile in range(1, tiles):
        _copy_tile(source, k_ring, tile, 0, LAYOUT)
        _copy_tile(source, v_ring, tile - 1, 1, LAYOUT)
    _copy_tile(source, v_ring, tiles - 1, 1, LAYOUT)


@gluon.jit
def _take(ring: gl.tuple, tile: gl.tensor) -> gl.shared_memory_descriptor:
    buffers, filled, _ = ring
    mbarrier.wait(filled.index(tile % buffers.shape[0]), tile // buffers.shape[0] & 1)
    return buffers.index(tile % buffers.shape[0])


@gluon.jit
def _give_back(ring: gl.tuple, tile: gl.tensor) -> None:
    buffers, _, drained = ring
    barrier()  # one thread speaks for all four warps
    mbarrier.arrive(drained.index(tile % buffers.shape[0]))


@gluon.jit
def _start_scores(q: gl.tensor, k_ring: gl.tuple, tile: gl.tensor) -> gl.tensor:
    k = _take(k_ring, tile)
    KEYS: gl.constexpr = k.shape[0]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    empty = gl.zeros([HEIGHT, KEYS], gl.float32, LAYOUT)
    return hopper.warpgroup_mma(q, k.permute((1, 0)), empty, use_acc=False, is_async=True)


@gluon.jit
def _softmax(
    scores: gl.tensor,
    peak: gl.tensor,
    total: gl.tensor,
    tile: gl.tensor,
    positions: gl.tensor,
    scale: gl.tensor,
    MASKED: gl.constexpr,
) -> gl.tuple:
    if MASKED:
        keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        seen = keys[None, :] <= (positions - tile * scores.shape[1])[:, None]
        scores = gl.where(seen, scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights = gl.exp2(scores * scale - new_peak[:, None])
    fade = gl.exp2(peak - new_peak)
    return weights, fade, new_peak, total * fade + gl.sum(weights, 1)


@gluon.jit
def by_row(vector: gl.tensor, acc: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _operand(weights: gl.tensor, acc: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def _step(state: gl.tuple, context: gl.tuple, tile: gl.tensor, MASKED: gl.constexpr) -> gl.tuple:
    """Add the previous tile's values to the output, and weigh this tile's keys."""
    acc, weights, peak, total = state
    q, k_ring, v_ring, positions, scale = context
    scores = _start_scores(q, k_ring, tile)
    acc = hopper.warpgroup_mma(weights, _take(v_ring, tile - 1), acc, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, deps=[scores])
    _give_back(k_ring, tile)
    fresh, fade, peak, total = _softmax(scores, peak, total, tile, positions, scale, MASKED)
    acc, weights = hopper.warpgroup_mma_wait(0, deps=[acc, weights])
    _give_back(v_ring, tile - 1)
    return acc * by_row(fade, acc), _operand(fresh, acc, q.dtype), peak, total


@gluon.jit
def open_ring(
    dtype: gl.constexpr,
    BUFFERS: gl.constexpr,
    BLOCK_N: gl.constexpr,
    HEAD: gl.constexpr,
    READERS: gl.constexpr,
) -> gl.tuple:
    buffers = gl.allocate_shared_memory(dtype, [BUFFERS, BLOCK_N, HEAD], TILE_LAYOUT)
    filled = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(BUFFERS):
        mbarrier.init(filled.index(index), count=1)
        mbarrier.init(drained.index(index), count=READERS)
    return buffers, filled, drained


@gluon.jit
def attend_tiles(
    q: gl.shared_memory_descriptor,
    k_ring: gl.tuple,
    v_ring: gl.tuple,
    positions: gl.tensor,  # each row's last key, counted from the first tile
    scale: gl.tensor,
    seen_by_all: gl.tensor,  # tiles that need no mask
    tiles: gl.tensor,
) -> gl.tuple:
    """The rows' weighted values, their highest scores, and their sums of weights."""
    HEAD: gl.constexpr = q.shape[1]
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD, 16])
    seen_by_all = gl.minimum(seen_by_all, tiles)
    acc = gl.zeros([HEIGHT, HEAD], gl.float32, OUTPUT)
    peak = gl.full([HEIGHT], -1e30, gl.float32, positions.type.layout)  # a row may see no key
    scores = hopper.warpgroup_mma_wait(0, deps=[_start_scores(q, k_ring, tiles * 0)])
    _give_back(k_ring, tiles * 0)
    fresh, _, peak, total = _softmax(scores, peak, gl.zeros_like(peak), 0, positions, scale, True)
    state = (acc, _operand(fresh, acc, q.dtype), peak, total)
    context = (q, k_ring, v_ring, positions, scale)
    for tile in range(1, seen_by_all):
        state = _step(state, context, tile, False)
    for tile in range(gl.maximum(seen_by_all, 1), tiles):
        state = _step(state, context, tile, True)
    acc, weights, peak, total = state
    acc = hopper.warpgroup_mma(weights, _take(v_ring, tiles - 1), acc)
    return acc, peak, total
