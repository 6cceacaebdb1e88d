"""Paged prefill attention for any card.

The query heads that share a KV head are packed along a tile's rows, so each key is read once for
all of them.
"""

import torch
import triton
import triton.language as tl

from everytoken_kernels.attention.batch import (
    HOPPER_BLOCK_M,
    LOG2_E,
    Batch,
    check_layout,
    gate_arguments,
)
from everytoken_kernels.attention.splits import count_splits, merge, row_splits
from everytoken_kernels.attention.tiles import attend_keys
from everytoken_kernels.cache_layout import is_a_matrix, layout_of
from everytoken_kernels.card import Settings, processors, speaks_ptx
from everytoken_kernels.int8_cache.kernel import expand_cache
from everytoken_kernels.primitives import find_tile, sigmoid, tile_count
from everytoken_kernels.tape import launch

# An INT8 cache is expanded for the Hopper kernel while that takes no more than this.
_EXPANDED_BYTES = 320 << 20
HOPPER_PORTABLE: Settings = {"BLOCK_M": 128, "BLOCK_N": 64, "num_warps": 8, "num_stages": 2}


@triton.jit(
    do_not_specialize=["rows", "shortest", "tokens", "offset_stride"],
    do_not_specialize_on_alignment=["lengths", "query_starts"],
)
def _prefill_attention(
    query: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,  # (splits, tokens, heads, HEAD)
    log_totals: tl.tensor,
    gate: tl.tensor,  # left to the merge, if there is one
    kv_offsets: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    shortest: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    offset_stride: tl.tensor,
    query_stride: tl.tensor,
    gate_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    LAYOUT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    KV_HEADS: tl.constexpr = LAYOUT.KV_HEADS
    HEAD: tl.constexpr = LAYOUT.HEAD
    # Late tiles see the most keys, so they start first.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = index % KV_HEADS
    row, tile = find_tile(query_starts, rows, index // KV_HEADS, GROUP, BLOCK_M)
    first_token = tl.load(query_starts + row)
    new = tl.load(query_starts + row + 1) - first_token
    length = tl.load(lengths + row)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share, used = row_splits(new, length, splits)
    if (tile * BLOCK_M >= new * GROUP) | (new < shortest) | (length < new) | (split >= used):
        return

    packed = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    token = tl.minimum(packed // GROUP, new - 1)
    positions = length - new + token
    token = (first_token + token).to(tl.int64)[:, None]
    head = (kv_head * GROUP + packed % GROUP)[:, None]
    dims = tl.arange(0, HEAD)[None, :]
    q = tl.load(query + token * query_stride + head * HEAD + dims)

    seen_by_all = (length - new + tile * BLOCK_M // GROUP + 1) // BLOCK_N * BLOCK_N
    end = tl.minimum(length - new + (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1, length)
    if split < used - 1:
        end = split * share + share
        seen_by_all = end
    acc = tl.zeros([BLOCK_M, HEAD], tl.float32)
    peak = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    kv_offsets += row * offset_stride
    acc, peak, total = attend_keys(
        q, acc, peak, total, cache, kv_head, kv_offsets, split * share, seen_by_all, None, scale,
        LAYOUT, BLOCK_N, PTX,
    )  # fmt: skip
    acc, peak, total = attend_keys(
        q, acc, peak, total, cache, kv_head, kv_offsets, seen_by_all, end, positions, scale,
        LAYOUT, BLOCK_N, PTX,
    )  # fmt: skip

    acc *= (1.0 / total)[:, None]
    if gate is not None and splits == 1:
        acc *= sigmoid(tl.load(gate + token * gate_stride + head * gate_head_stride + dims))
    at, real = (split * tokens + token) * KV_HEADS * GROUP + head, (packed < new * GROUP)[:, None]
    tl.store(out + at * HEAD + dims, acc.to(out.dtype.element_ty), real)
    tl.store(log_totals + at, (peak + tl.log2(total))[:, None], real)


def prefill_attention(
    query: torch.Tensor,  # (tokens, heads, head)
    cache: torch.Tensor,  # (blocks, 2, page, kv_heads, head), the new tokens already in it
    out: torch.Tensor,
    batch: Batch,
    scale: float,
    settings: Settings,
    gate: torch.Tensor | None = None,  # the output is multiplied by its sigmoid
    skip_decodes: int = 0,  # leave rows of up to this many new tokens to decode attention
) -> None:
    layout = check_layout(query, cache, out, gate)
    tokens, heads, head = query.shape
    page, kv_heads = layout.PAGE, layout.KV_HEADS
    rows, group = len(batch.lengths), heads // kv_heads
    kv_offsets = batch.kv_offsets
    first = batch.first_prefill if skip_decodes else 0
    if "BUFFERS" in settings and cache.dtype == torch.int8:
        size = torch.Size([rows - first, triton.cdiv(batch.longest, page), 2, page, kv_heads, head])
        if size.numel() * query.element_size() > _EXPANDED_BYTES:
            settings = HOPPER_PORTABLE
        else:
            plain = query.new_empty(size)
            kv_offsets = expand_cache(cache, plain, kv_offsets, batch.lengths, first)
            cache = plain.flatten(0, 1)
            layout = layout_of(cache)
    if "BUFFERS" in settings and not is_a_matrix(layout):
        settings = HOPPER_PORTABLE
    block_m = settings.get("BLOCK_M", HOPPER_BLOCK_M)
    busy = tile_count((tokens - first) * group - 1, rows - first, block_m) * kv_heads
    splits = count_splits(
        programs=max(busy, 1), keys=batch.longest, split_bytes=out.nbytes, processors=processors()
    )
    grid = (tile_count(tokens * group, rows, block_m) * kv_heads, splits)
    partial = query.new_empty((splits, *out.shape)) if splits > 1 else out
    log_totals = query.new_empty((splits, tokens, heads), dtype=torch.float32)
    arguments = {
        "query": query,
        "out": partial,
        "log_totals": log_totals,
        "kv_offsets": kv_offsets,
        "lengths": batch.lengths,
        "query_starts": batch.query_starts,
        "rows": rows,
        "shortest": 1 + skip_decodes,
        "tokens": tokens,
        "scale": scale * LOG2_E,
        "offset_stride": kv_offsets.stride(0),
        "query_stride": query.stride(0),
        "LAYOUT": layout,
        "GROUP": group,
        **gate_arguments(gate),
        **settings,
    }
    if "BUFFERS" in settings:
        # Imported here because it needs a newer Triton than the rest.
        from everytoken_kernels.attention import prefill_hopper, tiles_hopper

        whole, pieces = tiles_hopper.describe(cache, settings["BLOCK_N"])
        launch(
            prefill_hopper.prefill_attention_hopper,
            grid,
            whole=whole,
            pieces=pieces,
            **arguments,
            num_warps=4,
            maxnreg=168,
        )
    else:
        launch(_prefill_attention, grid, cache=cache, **arguments, PTX=speaks_ptx())
    if splits > 1:
        merge(
            partial=partial,
            log_totals=log_totals,
            out=out,
            gate=gate,
            batch=batch,
            shortest=1 + skip_decodes,
        )
