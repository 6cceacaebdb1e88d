"""Paged prefill attention for Hopper cards, in Triton's lower-level dialect, Gluon.

One warp feeds keys and values to shared memory through the copy engine. Two groups of four warps
each take 64 packed query rows, and one's softmax hides behind the other's matrix products.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from everytoken_kernels.attention.batch import HOPPER_BLOCK_M
from everytoken_kernels.attention.splits import row_splits
from everytoken_kernels.cache_layout import layout_of
from everytoken_kernels.gluon_names import barrier
from everytoken_kernels.primitives import find_tile, sigmoid

BLOCK_M = gl.constexpr(HOPPER_BLOCK_M)
_HALF = gl.constexpr(64)
# A tile that crosses a page or a row's end is copied in pieces of 16 keys by 64 dimensions.
_PIECE_KEYS = gl.constexpr(16)
_PIECE_DIMS = gl.constexpr(64)
_TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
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
        TensorDescriptor(cache, [keys, width], [width, 1], [block_n, head], _TILE_LAYOUT.value),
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
    whole, pieces, k_offsets, kv_head, first_key, length = source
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
            # Scores of unused keys are masked later. Unused values must be zeros.
            unused = gl.minimum(gl.maximum(key + _PIECE_KEYS - length, 0), _PIECE_KEYS) * VALUES
            for across in gl.static_range(ACROSS):
                tma.async_copy_global_to_shared(
                    pieces,
                    [at - unused, unused, column + across * _PIECE_DIMS],
                    arrived,
                    parts.index(across * DOWN + down),
                )


@gluon.jit
def _feed(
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
    empty = gl.zeros([_HALF, KEYS], gl.float32, LAYOUT)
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
def _by_row(vector: gl.tensor, acc: gl.tensor) -> gl.tensor:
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
    return acc * _by_row(fade, acc), _operand(fresh, acc, q.dtype), peak, total


@gluon.jit
def _attend(
    tensors: gl.tuple,
    gate: gl.tensor,
    span: gl.tuple,
    q: gl.shared_memory_descriptor,
    k_ring: gl.tuple,
    v_ring: gl.tuple,
    first_packed: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    query, out, log_totals, query_stride, gate_stride, gate_head_stride, scale = tensors
    first_token, new, past, kv_head, tiles = span  # `past` counts from the split's first key
    HEAD: gl.constexpr = q.shape[1]
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD, 16])

    packed = first_packed + gl.arange(0, _HALF, gl.SliceLayout(1, ROWS))[:, None]
    token = (first_token + gl.minimum(packed // GROUP, new - 1)).to(gl.int64)
    head = kv_head * GROUP + packed % GROUP
    dims = gl.arange(0, HEAD, gl.SliceLayout(0, ROWS))[None, :]
    q.store(gl.load(query + token * query_stride + head * HEAD + dims))
    hopper.fence_async_shared()
    barrier()

    score_rows = first_packed + gl.arange(0, _HALF, gl.SliceLayout(1, SCORES))
    positions = past + gl.minimum(score_rows // GROUP, new - 1)
    seen_by_all = (past + gl.minimum(first_packed // GROUP, new - 1) + 1) // BLOCK_N
    seen_by_all = gl.minimum(seen_by_all, tiles)
    acc = gl.zeros([_HALF, HEAD], gl.float32, OUTPUT)
    peak = gl.full([_HALF], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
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
    at = (first_token + score_rows // GROUP) * KV_HEADS * GROUP + kv_head * GROUP
    gl.store(log_totals + at + score_rows % GROUP, peak + gl.log2(total), score_rows < new * GROUP)

    # The query's buffer turns the result into rows that can be stored 16 bytes at a time.
    barrier()
    q.store((acc * _by_row(1.0 / total, acc)).to(q.dtype))
    barrier()
    result = q.load(ROWS)
    if gate is not None and gl.num_programs(1) == 1:
        opening = gl.load(gate + token * gate_stride + head * gate_head_stride + dims)
        result = (result * sigmoid(opening)).to(q.dtype)
    gl.store(out + (token * KV_HEADS * GROUP + head) * HEAD + dims, result, packed < new * GROUP)


@gluon.jit
def _ring(
    dtype: gl.constexpr, BUFFERS: gl.constexpr, BLOCK_N: gl.constexpr, HEAD: gl.constexpr
) -> gl.tuple:
    buffers = gl.allocate_shared_memory(dtype, [BUFFERS, BLOCK_N, HEAD], _TILE_LAYOUT)
    filled = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(BUFFERS):
        mbarrier.init(filled.index(index), count=1)
        mbarrier.init(drained.index(index), count=2)
    return buffers, filled, drained


@gluon.jit(
    do_not_specialize=["rows", "shortest", "tokens", "offset_stride"],
    do_not_specialize_on_alignment=["lengths", "query_starts"],
)
def prefill_attention_hopper(
    query: gl.tensor,
    whole: gl.tensor,
    pieces: gl.tensor,
    out: gl.tensor,  # (splits, tokens, heads, HEAD)
    log_totals: gl.tensor,
    gate: gl.tensor,  # left to the merge, if there is one
    kv_offsets: gl.tensor,
    lengths: gl.tensor,
    query_starts: gl.tensor,
    rows: gl.tensor,
    shortest: gl.tensor,
    tokens: gl.tensor,
    scale: gl.tensor,
    offset_stride: gl.tensor,
    query_stride: gl.tensor,
    gate_stride: gl.tensor,
    gate_head_stride: gl.tensor,
    LAYOUT: gl.constexpr,
    GROUP: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> None:
    KV_HEADS: gl.constexpr = LAYOUT.KV_HEADS
    HEAD: gl.constexpr = LAYOUT.HEAD
    index = gl.num_programs(0) - 1 - gl.program_id(0)
    kv_head = index % KV_HEADS
    row, tile = find_tile(query_starts, rows, index // KV_HEADS, GROUP, BLOCK_M)
    first_token = gl.load(query_starts + row)
    new = gl.load(query_starts + row + 1) - first_token
    length = gl.load(lengths + row)
    first, split = tile * BLOCK_M, gl.program_id(1)
    share, used = row_splits(new, length, gl.num_programs(1))
    if (first < new * GROUP) & (new >= shortest) & (length >= new) & (split < used):
        first_key = split * share
        end = gl.minimum(length - new + (first + BLOCK_M - 1) // GROUP + 1, length)
        tiles = gl.cdiv(gl.where(split < used - 1, share, end - first_key), BLOCK_N)
        upper = gl.allocate_shared_memory(whole.dtype, [_HALF, HEAD], _TILE_LAYOUT)
        lower = gl.allocate_shared_memory(whole.dtype, [_HALF, HEAD], _TILE_LAYOUT)
        k_ring = _ring(whole.dtype, BUFFERS, BLOCK_N, HEAD)
        v_ring = _ring(whole.dtype, BUFFERS, BLOCK_N, HEAD)
        hopper.fence_async_shared()
        source = (whole, pieces, kv_offsets + row * offset_stride, kv_head, first_key, length)
        before = split * tokens * KV_HEADS * GROUP
        tensors = (
            query, out + before * HEAD, log_totals + before,
            query_stride, gate_stride, gate_head_stride, scale,
        )  # fmt: skip
        span = (first_token, new, length - new - first_key, kv_head, tiles)
        second = first + _HALF
        gl.warp_specialize(
            [
                (_attend, (tensors, gate, span, upper, k_ring, v_ring, first, KV_HEADS, GROUP)),
                (_attend, (tensors, gate, span, lower, k_ring, v_ring, second, KV_HEADS, GROUP)),
                (_feed, (source, k_ring, v_ring, tiles, LAYOUT)),
            ],
            [4, 1],
            [240, 24],
        )
