"""Split-KV decode attention.

Each row's keys are shared out among several programs, and a second launch merges their results.
The grid depends on the number of rows alone and lengths are read on the device, so a captured
graph serves any lengths.
"""

import torch
import triton
import triton.language as tl

from everytoken_kernels.attention.batch import LOG2_E, Batch, check_layout, gate_arguments
from everytoken_kernels.attention.tiles import attend_keys
from everytoken_kernels.card import Settings, overlap, speaks_ptx
from everytoken_kernels.primitives import await_previous, release_next, sigmoid

_MAX_SPLITS = 128


@triton.jit
def _row_span(
    lengths: tl.tensor, query_starts: tl.tensor, row: tl.tensor, splits: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The row's token, whether it is ours, its length, and the keys in each of its splits."""
    length = tl.load(lengths + row)
    token = row
    ours = row >= 0
    if query_starts is not None:
        token = tl.load(query_starts + row)
        ours = tl.load(query_starts + row + 1) == token + 1
    share = tl.maximum(tl.cdiv(tl.cdiv(length, splits), 16) * 16, 64)
    return token.to(tl.int64), ours, length, share


@triton.jit(
    do_not_specialize=["splits", "offset_stride"],
    do_not_specialize_on_alignment=["lengths", "query_starts"],
)
def _decode_attention(
    query: tl.tensor,
    cache: tl.tensor,
    partial: tl.tensor,  # (rows, heads, splits, HEAD): each split's own softmax-weighted values
    log_totals: tl.tensor,  # (rows, heads, splits)
    kv_offsets: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    offset_stride: tl.tensor,
    query_stride: tl.tensor,
    LAYOUT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    KV_HEADS: tl.constexpr = LAYOUT.KV_HEADS
    HEAD: tl.constexpr = LAYOUT.HEAD
    kv_head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    release_next(OVERLAP)
    await_previous(OVERLAP)
    token, ours, length, share = _row_span(lengths, query_starts, row, splits)
    if ours & (split * share < length):
        member = tl.arange(0, BLOCK_M)
        head = kv_head * GROUP + member
        dims = tl.arange(0, HEAD)[None, :]
        real = member[:, None] < GROUP
        q = tl.load(query + token * query_stride + head[:, None] * HEAD + dims, real, 0.0)
        end = tl.minimum(split * share + share, length)
        acc, peak, total = attend_keys(
            q,
            tl.zeros([BLOCK_M, HEAD], tl.float32),
            tl.full([BLOCK_M], float("-inf"), tl.float32),
            tl.zeros([BLOCK_M], tl.float32),
            cache,
            kv_head,
            kv_offsets + row * offset_stride,
            split * share,
            end,
            tl.zeros([BLOCK_M], tl.int32) + end - 1,
            scale,
            LAYOUT, BLOCK_N, PTX,
        )  # fmt: skip
        at = (row * KV_HEADS * GROUP + head) * splits + split
        tl.store(partial + at[:, None] * HEAD + dims, acc * (1.0 / total)[:, None], real)
        tl.store(log_totals + at, peak + tl.log2(total), member < GROUP)


@triton.jit(
    do_not_specialize=["splits"], do_not_specialize_on_alignment=["lengths", "query_starts"]
)
def _merge_splits(
    partial: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    gate: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    splits: tl.tensor,
    gate_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    HEAD: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, row, heads = tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    dims = tl.program_id(0) * DIMS + tl.arange(0, DIMS)
    await_previous(OVERLAP)
    release_next(OVERLAP)
    token, ours, length, share = _row_span(lengths, query_starts, row, splits)
    if ours:
        result, peak, total = tl.zeros([DIMS], tl.float32), -1e30, 0.0
        for first in range(0, tl.cdiv(length, share), SPLITS):
            split = first + tl.arange(0, SPLITS)[:, None]
            used = split * share < length
            at = (row * heads + head) * splits + split
            logs = tl.load(log_totals + at, used, -1e30)
            values = tl.load(partial + at * HEAD + dims[None, :], used, 0.0)
            new_peak = tl.maximum(peak, tl.max(logs))
            weights, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            result = result * fade + tl.sum(values * weights, 0)
            peak, total = new_peak, total * fade + tl.sum(weights)
        result /= tl.maximum(total, 1.0)  # only an empty row's is less
        if gate is not None:
            result *= sigmoid(tl.load(gate + token * gate_stride + head * gate_head_stride + dims))
        tl.store(out + (token * heads + head) * HEAD + dims, result.to(out.dtype.element_ty))


def decode_attention(
    query: torch.Tensor,  # (tokens, heads, head)
    cache: torch.Tensor,  # (blocks, 2, page, kv_heads, head), the new tokens already in it
    out: torch.Tensor,
    batch: Batch,
    scale: float,
    settings: Settings,
    gate: torch.Tensor | None = None,  # the output is multiplied by its sigmoid
    mixed: bool = False,  # serve only the rows of one new token; otherwise row i is token i
) -> None:
    """Rows of length 0 get zeros."""
    layout = check_layout(query, cache, out, gate)
    _, heads, head = query.shape
    kv_heads = layout.KV_HEADS
    rows, group = len(batch.lengths), heads // kv_heads
    if not mixed and rows > len(query):
        raise ValueError(f"{rows} rows need as many queries, not {len(query)}")
    options = dict(settings)
    splits = max(1, min(options.pop("programs") // (rows * kv_heads), _MAX_SPLITS))
    partial = query.new_empty((rows, heads, splits, head), dtype=torch.float32)
    log_totals = query.new_empty((rows, heads, splits), dtype=torch.float32)
    starts = batch.query_starts if mixed else None
    _decode_attention[kv_heads, splits, rows](
        *(query, cache, partial, log_totals, batch.kv_offsets, batch.lengths, starts, splits),
        *(scale * LOG2_E, batch.kv_offsets.stride(0), query.stride(0)),
        LAYOUT=layout,
        GROUP=group,
        BLOCK_M=max(16, triton.next_power_of_2(group)),
        PTX=speaks_ptx(),
        **options,
        **overlap(),
    )
    # One row has many splits and few programs to merge them. Several rows have the opposite.
    at_once, dims = (triton.next_power_of_2(splits), 64) if rows == 1 else (16, head)
    _merge_splits[head // dims, heads, rows](
        partial=partial,
        log_totals=log_totals,
        out=out,
        lengths=batch.lengths,
        query_starts=starts,
        splits=splits,
        **gate_arguments(gate),
        HEAD=head,
        SPLITS=at_once,
        DIMS=dims,
        **overlap(),
    )
