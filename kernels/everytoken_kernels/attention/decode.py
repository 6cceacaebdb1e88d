"""Decode attention for up to 8 new tokens a row, with the keys split.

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
from everytoken_kernels.tape import launch

MOST_NEW = 8
_MAX_SPLITS = 128


@triton.jit
def _row_span(
    lengths: tl.tensor,
    query_starts: tl.tensor,
    row: tl.tensor,
    splits: tl.tensor,
    least: tl.tensor,  # keys in a split
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The row's first token, how many are ours, its length, and the keys in each of its splits."""
    length = tl.load(lengths + row)
    token, new = row, row * 0 + 1
    if query_starts is not None:
        token = tl.load(query_starts + row)
        new = tl.load(query_starts + row + 1) - token
        new = tl.where(new <= TOKENS, new, 0)
    share = tl.maximum(tl.cdiv(tl.cdiv(length, splits), 16) * 16, least)
    return token.to(tl.int64), new, length, share


@triton.jit(
    do_not_specialize=["splits", "offset_stride"],
    do_not_specialize_on_alignment=["lengths", "query_starts"],
)
def _decode_attention(
    query: tl.tensor,
    cache: tl.tensor,
    partial: tl.tensor,  # (rows, TOKENS, heads, splits, HEAD): each split's own weighted values
    log_totals: tl.tensor,  # (rows, TOKENS, heads, splits)
    kv_offsets: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    splits: tl.tensor,
    least: tl.tensor,
    scale: tl.tensor,
    offset_stride: tl.tensor,
    query_stride: tl.tensor,
    LAYOUT: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    KV_HEADS: tl.constexpr = LAYOUT.KV_HEADS
    HEAD: tl.constexpr = LAYOUT.HEAD
    kv_head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    release_next(OVERLAP)
    # The lengths are set before the forward pass begins, so they need no wait.
    token, new, length, share = _row_span(lengths, query_starts, row, splits, least, TOKENS)
    await_previous(OVERLAP)
    if (new > 0) & (split * share < length):
        # The heads that share these keys are packed along the tile's rows, token after token.
        packed = tl.arange(0, BLOCK_M)
        step, head = packed // GROUP, kv_head * GROUP + packed % GROUP
        dims = tl.arange(0, HEAD)[None, :]
        real = step[:, None] < new
        q = tl.load(
            query + ((token + step) * query_stride + head * HEAD)[:, None] + dims, real, 0.0
        )
        end = tl.minimum(split * share + share, length)
        acc, peak, total = attend_keys(
            q,
            tl.zeros([BLOCK_M, HEAD], tl.float32),
            tl.full([BLOCK_M], -1e30, tl.float32),  # an early token may see none of the last split
            tl.zeros([BLOCK_M], tl.float32),
            cache,
            kv_head,
            kv_offsets + row * offset_stride,
            split * share,
            end,
            tl.minimum(length - new + step, end - 1),
            scale,
            LAYOUT, BLOCK_N, PTX,
        )  # fmt: skip
        total = tl.where(total > 0, total, 1.0)
        at = ((row * TOKENS + step) * KV_HEADS * GROUP + head) * splits + split
        tl.store(partial + at[:, None] * HEAD + dims, acc * (1.0 / total)[:, None], real)
        tl.store(log_totals + at, peak + tl.log2(total), step < new)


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
    least: tl.tensor,
    gate_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    HEAD: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
    EARLY: tl.constexpr,  # whether the next product may load its weights while attention runs
    OVERLAP: tl.constexpr,
) -> None:
    head, heads = tl.program_id(1), tl.num_programs(1)
    row, step = tl.program_id(2) // TOKENS, tl.program_id(2) % TOKENS
    dims = tl.program_id(0) * DIMS + tl.arange(0, DIMS)
    token, new, length, share = _row_span(lengths, query_starts, row, splits, least, TOKENS)
    release_next(OVERLAP and EARLY)
    await_previous(OVERLAP)
    release_next(OVERLAP and not EARLY)
    if step < new:
        token += step
        if gate is not None:  # asked for now, so that the end need not wait for it
            opening = tl.load(gate + token * gate_stride + head * gate_head_stride + dims)
        result, peak, total = tl.zeros([DIMS], tl.float32), -1e30, 0.0
        for first in range(0, tl.cdiv(length, share), SPLITS):
            split = first + tl.arange(0, SPLITS)[:, None]
            used = split * share < length
            at = (tl.program_id(2) * heads + head) * splits + split
            logs = tl.load(log_totals + at, used, -1e30)
            values = tl.load(partial + at * HEAD + dims[None, :], used, 0.0)
            new_peak = tl.maximum(peak, tl.max(logs))
            weights, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            result = result * fade + tl.sum(values * weights, 0)
            peak, total = new_peak, total * fade + tl.sum(weights)
        result /= tl.maximum(total, 1.0)  # only an empty row's is less
        if gate is not None:
            result *= sigmoid(opening)
        tl.store(out + (token * heads + head) * HEAD + dims, result.to(out.dtype.element_ty))


def decode_attention(
    query: torch.Tensor,  # (tokens, heads, head)
    cache: torch.Tensor,  # (blocks, 2, page, kv_heads, head), the new tokens already in it
    out: torch.Tensor,
    batch: Batch,
    scale: float,
    settings: Settings,
    gate: torch.Tensor | None = None,  # the output is multiplied by its sigmoid
    mixed: bool = False,  # there are longer rows, which are left alone
    most_new: int = 1,  # tokens in a row: one and its drafts. With 1, unmixed, row i is token i
) -> None:
    """Rows of length 0 get zeros."""
    layout = check_layout(query, cache, out, gate)
    _, heads, head = query.shape
    kv_heads = layout.KV_HEADS
    rows, group = len(batch.lengths), heads // kv_heads
    if not 1 <= most_new <= MOST_NEW:
        raise ValueError(f"a row may have 1 to {MOST_NEW} new tokens, not {most_new}")
    starts = batch.query_starts if mixed or most_new > 1 else None
    if starts is None and rows > len(query):
        raise ValueError(f"{rows} rows need as many queries, not {len(query)}")
    options = dict(settings)
    early = options.pop("EARLY", 0)
    splits = max(1, min(options.pop("programs") // (rows * kv_heads), _MAX_SPLITS))
    # Many rows fill the card without small shares, which would only add to the merge.
    least = 16 * min(max(rows * 3 // 8, 4), 12)
    partial = query.new_empty((rows, most_new, heads, splits, head), dtype=torch.float32)
    log_totals = query.new_empty((rows, most_new, heads, splits), dtype=torch.float32)
    launch(
        _decode_attention,
        (kv_heads, splits, rows),
        query=query,
        cache=cache,
        partial=partial,
        log_totals=log_totals,
        kv_offsets=batch.kv_offsets,
        lengths=batch.lengths,
        query_starts=starts,
        splits=splits,
        least=least,
        scale=scale * LOG2_E,
        offset_stride=batch.kv_offsets.stride(0),
        query_stride=query.stride(0),
        LAYOUT=layout,
        GROUP=group,
        TOKENS=most_new,
        BLOCK_M=max(16, triton.next_power_of_2(group * most_new)),
        PTX=speaks_ptx(),
        **options,
        **overlap(),
    )
    # One row has many splits and few programs to merge them. Several rows have the opposite.
    at_once, dims = (triton.next_power_of_2(splits), 64) if rows == 1 else (16, head)
    launch(
        _merge_splits,
        (head // dims, heads, rows * most_new),
        partial=partial,
        log_totals=log_totals,
        out=out,
        lengths=batch.lengths,
        query_starts=starts,
        splits=splits,
        least=least,
        **gate_arguments(gate),
        HEAD=head,
        TOKENS=most_new,
        SPLITS=at_once,
        DIMS=dims,
        EARLY=early,
        **overlap(),
    )
