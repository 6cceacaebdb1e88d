"""Paged prefill attention for Hopper cards, in Triton's lower-level dialect, Gluon.

Two groups of warps read each tile, and one's softmax hides behind the other's matrix products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from everytoken_kernels.attention.batch import HOPPER_BLOCK_M
from everytoken_kernels.attention.splits import row_splits
from everytoken_kernels.attention.tiles_hopper import (
    HEIGHT,
    TILE_LAYOUT,
    attend_tiles,
    by_row,
    feed,
    open_ring,
)
from everytoken_kernels.gluon_names import barrier
from everytoken_kernels.primitives import find_tile, sigmoid

BLOCK_M = gl.constexpr(HOPPER_BLOCK_M)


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

    packed = first_packed + gl.arange(0, HEIGHT, gl.SliceLayout(1, ROWS))[:, None]
    token = (first_token + gl.minimum(packed // GROUP, new - 1)).to(gl.int64)
    head = kv_head * GROUP + packed % GROUP
    dims = gl.arange(0, HEAD, gl.SliceLayout(0, ROWS))[None, :]
    q.store(gl.load(query + token * query_stride + head * HEAD + dims))
    hopper.fence_async_shared()
    barrier()

    score_rows = first_packed + gl.arange(0, HEIGHT, gl.SliceLayout(1, SCORES))
    positions = past + gl.minimum(score_rows // GROUP, new - 1)
    seen_by_all = (past + gl.minimum(first_packed // GROUP, new - 1) + 1) // BLOCK_N
    acc, peak, total = attend_tiles(q, k_ring, v_ring, positions, scale, seen_by_all, tiles)
    at = (first_token + score_rows // GROUP) * KV_HEADS * GROUP + kv_head * GROUP
    gl.store(log_totals + at + score_rows % GROUP, peak + gl.log2(total), score_rows < new * GROUP)

    # The query's buffer turns the result into rows that can be stored 16 bytes at a time.
    barrier()
    q.store((acc * by_row(1.0 / total, acc)).to(q.dtype))
    barrier()
    result = q.load(ROWS)
    if gate is not None and gl.num_programs(1) == 1:
        opening = gl.load(gate + token * gate_stride + head * gate_head_stride + dims)
        result = (result * sigmoid(opening)).to(q.dtype)
    gl.store(out + (token * KV_HEADS * GROUP + head) * HEAD + dims, result, packed < new * GROUP)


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
        upper = gl.allocate_shared_memory(whole.dtype, [HEIGHT, HEAD], TILE_LAYOUT)
        lower = gl.allocate_shared_memory(whole.dtype, [HEIGHT, HEAD], TILE_LAYOUT)
        k_ring = open_ring(whole.dtype, BUFFERS, BLOCK_N, HEAD, 2)
        v_ring = open_ring(whole.dtype, BUFFERS, BLOCK_N, HEAD, 2)
        hopper.fence_async_shared()
        source = (whole, pieces, kv_offsets + row * offset_stride, kv_head, first_key, length, None)
        before = split * tokens * KV_HEADS * GROUP
        tensors = (
            query, out + before * HEAD, log_totals + before,
            query_stride, gate_stride, gate_head_stride, scale,
        )  # fmt: skip
        span = (first_token, new, length - new - first_key, kv_head, tiles)
        second = first + HEIGHT
        gl.warp_specialize(
            [
                (_attend, (tensors, gate, span, upper, k_ring, v_ring, first, KV_HEADS, GROUP)),
                (_attend, (tensors, gate, span, lower, k_ring, v_ring, second, KV_HEADS, GROUP)),
                (feed, (source, k_ring, v_ring, tiles, LAYOUT)),
            ],
            [4, 1],
            [240, 24],
        )
