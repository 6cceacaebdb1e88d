"""`decode` for Hopper cards, in Gluon. Old keys are fetched while the kernel before still runs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from everytoken_kernels.attention.decode_rows import AT_ONCE, locate
from everytoken_kernels.attention.tiles_hopper import (
    HEIGHT,
    TILE_LAYOUT,
    attend_tiles,
    by_row,
    feed,
    open_ring,
)
from everytoken_kernels.gluon_names import barrier
from everytoken_kernels.primitives import await_previous, release_next


@gluon.jit
def _attend(
    tensors: gl.tuple,
    span: gl.tuple,
    q: gl.shared_memory_descriptor,
    k_ring: gl.tuple,
    v_ring: gl.tuple,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    query, partial, log_totals, query_stride, scale = tensors  # at this program's first
    new, past, keys, tiles = span  # `past` counts from the split's first key
    HEAD: gl.constexpr = q.shape[1]
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    packed = gl.arange(0, HEIGHT, gl.SliceLayout(1, ROWS))[:, None]
    query += packed // GROUP * query_stride + packed % GROUP * HEAD
    query += gl.arange(0, HEAD, gl.SliceLayout(0, ROWS))[None, :]
    await_previous(True)
    q.store(gl.load(query, packed < new * GROUP, 0.0))
    hopper.fence_async_shared()
    barrier()

    row = gl.arange(0, HEIGHT, gl.SliceLayout(1, SCORES))
    positions, seen_by_all = gl.minimum(past + row // GROUP, keys - 1), gl.minimum(past + 1, keys)
    acc, peak, total = attend_tiles(
        q, k_ring, v_ring, positions, scale, seen_by_all // BLOCK_N, tiles
    )
    total = gl.where(total > 0, total, 1.0)
    at = row // GROUP * HEADS + row % GROUP
    gl.store(log_totals + at, peak + gl.log2(total), row < new * GROUP)
    dims = gl.arange(0, HEAD, gl.SliceLayout(0, acc.type.layout))[None, :]
    values, real = acc * by_row(1.0 / total, acc), by_row(row, acc) < new * GROUP
    gl.store(partial + by_row(at, acc) * HEAD + dims, values, real)


@gluon.jit(
    do_not_specialize=["rows", "slots", "least", "unsettled", "offset_stride"],
    do_not_specialize_on_alignment=["lengths", "query_starts"],
)
def hopper_decode_attention(
    query: gl.tensor,
    whole: gl.tensor,
    pieces: gl.tensor,
    partial: gl.tensor,
    log_totals: gl.tensor,
    kv_offsets: gl.tensor,
    lengths: gl.tensor,
    query_starts: gl.tensor,
    rows: gl.tensor,
    slots: gl.tensor,
    least: gl.tensor,
    unsettled: gl.tensor,  # how many of a row's last keys this step may write
    scale: gl.tensor,
    offset_stride: gl.tensor,
    query_stride: gl.tensor,
    LAYOUT: gl.constexpr,
    GROUP: gl.constexpr,
    TOKENS: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> None:
    HEADS: gl.constexpr = LAYOUT.KV_HEADS * GROUP
    HEAD: gl.constexpr = LAYOUT.HEAD
    kv_head, slot = gl.program_id(0), gl.program_id(1)
    release_next(True)
    # The lengths are set before the forward pass begins, so they need no wait.
    plan = (lengths, query_starts, rows, slots, least)
    each = gl.arange(0, AT_ONCE, gl.BlockedLayout([4], [32], [4], [0]))  # whole in every warp
    row, rows_slot, token, new, length, share = locate(plan, each, slot, True, TOKENS)
    first = (slot - rows_slot) * share
    if (new > 0) & (first < length):
        end = gl.minimum(first + share, length)
        tiles = gl.cdiv(end - first, BLOCK_N)
        q = gl.allocate_shared_memory(whole.dtype, [HEIGHT, HEAD], TILE_LAYOUT)
        k_ring = open_ring(whole.dtype, BUFFERS, BLOCK_N, HEAD, 1)
        v_ring = open_ring(whole.dtype, BUFFERS, BLOCK_N, HEAD, 1)
        hopper.fence_async_shared()
        pages = kv_offsets + row * offset_stride
        source = (whole, pieces, pages, kv_head, first, end, length - unsettled)
        at = slot * TOKENS * HEADS + kv_head * GROUP
        own = query + token * query_stride + kv_head * GROUP * HEAD
        tensors = (own, partial + at * HEAD, log_totals + at, query_stride, scale)
        span = (new, length - new - first, end - first, tiles)
        gl.warp_specialize(
            [
                (_attend, (tensors, span, q, k_ring, v_ring, HEADS, GROUP)),
                (feed, (source, k_ring, v_ring, tiles, LAYOUT)),
            ],
            [1],
            [24],
        )
    elif slot == 0:  # one must wait, for the kernels after. The others make room at once
        await_previous(True)
