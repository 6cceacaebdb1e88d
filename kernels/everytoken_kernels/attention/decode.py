"""Decode attention for up to 8 new tokens a row, with the keys split.

The step's keys are shared out among the programs, and a second launch merges each row's results.
The grid depends on the number of rows alone and lengths are read on the device, so a captured
graph serves any lengths.
"""

import torch
import triton
import triton.language as tl

from everytoken_kernels.attention.batch import LOG2_E, Batch, check_layout, gate_arguments
from everytoken_kernels.attention.decode_rows import AT_ONCE, locate
from everytoken_kernels.attention.tiles import attend_keys
from everytoken_kernels.cache_layout import is_a_matrix
from everytoken_kernels.card import Settings, overlap, speaks_ptx
from everytoken_kernels.primitives import await_previous, release_next, sigmoid
from everytoken_kernels.tape import launch

MOST_NEW = 8
_HOPPER_PORTABLE: Settings = {"programs": 132, "BLOCK_N": 64, "num_warps": 4, "num_stages": 3}
_HOPPER_ROWS = 64  # packed, in a program of the Gluon kernel
_MAX_SPLITS = 128
_MOST_SLOTS = 1024  # times a length of up to two million, it fits 32 bits
_ANY_LENGTH = 1 << 30


@triton.jit(
    do_not_specialize=["rows", "slots", "least", "offset_stride"],
    do_not_specialize_on_alignment=["lengths", "query_starts"],
)
def _decode_attention(
    query: tl.tensor,
    cache: tl.tensor,
    partial: tl.tensor,  # (slots, TOKENS, heads, HEAD): each split's own weighted values
    log_totals: tl.tensor,  # (slots, TOKENS, heads)
    kv_offsets: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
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
    kv_head, slot = tl.program_id(0), tl.program_id(1)
    release_next(OVERLAP)
    # The lengths are set before the forward pass begins, so they need no wait.
    plan, each = (lengths, query_starts, rows, slots, least), tl.arange(0, AT_ONCE)
    row, own, token, new, length, share = locate(plan, each, slot, True, TOKENS)
    split = slot - own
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
        at = (slot * TOKENS + step) * KV_HEADS * GROUP + head
        tl.store(partial + at[:, None] * HEAD + dims, acc * (1.0 / total)[:, None], real)
        tl.store(log_totals + at, peak + tl.log2(total), step < new)


@triton.jit(
    do_not_specialize=["rows", "slots", "least"],
    do_not_specialize_on_alignment=["lengths", "query_starts"],
)
def _merge_splits(
    partial: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    gate: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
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
    plan, each = (lengths, query_starts, rows, slots, least), tl.arange(0, AT_ONCE)
    _, own, token, new, length, share = locate(plan, each, row, False, TOKENS)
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
            at = ((own + split) * TOKENS + step) * heads + head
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


def _plan(rows: int, *, slots: int) -> tuple[int, int]:
    """The slots to share out, and the least keys in a split."""
    if rows == 1:
        return min(slots, _MAX_SPLITS), 64
    if rows > slots:  # they run in several waves, and smaller shares shorten the last
        slots = max(4 * slots, rows * 3 // 2)
    # Many rows fill the card without small shares, which would only add to the merge.
    return min(slots, _MOST_SLOTS), 16 * min(max(rows * 3 // 8, 4), 12)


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
    if "BUFFERS" in settings and not (is_a_matrix(layout) and group * most_new <= _HOPPER_ROWS):
        settings = _HOPPER_PORTABLE
    options = dict(settings)
    early = options.pop("EARLY", 0)
    slots, least = _plan(rows, slots=max(1, options.pop("programs") // kv_heads))
    grid = (kv_heads, slots + rows - 1)
    partial = query.new_empty((grid[1], most_new, heads, head), dtype=torch.float32)
    log_totals = query.new_empty((grid[1], most_new, heads), dtype=torch.float32)
    shared = {
        "partial": partial,
        "log_totals": log_totals,
        "lengths": batch.lengths,
        "query_starts": starts,
        "rows": rows if rows > 1 else None,
        "slots": slots,
        "least": least,
        "TOKENS": most_new,
    }
    arguments = {
        "query": query,
        "kv_offsets": batch.kv_offsets,
        "scale": scale * LOG2_E,
        "offset_stride": batch.kv_offsets.stride(0),
        "query_stride": query.stride(0),
        "LAYOUT": layout,
        "GROUP": group,
        **shared,
        **options,
    }
    if "BUFFERS" in options:  # imported late, because it needs a newer Triton than the rest
        from everytoken_kernels.attention import decode_hopper, tiles_hopper

        whole, pieces = tiles_hopper.describe(cache, options["BLOCK_N"])
        launch(
            decode_hopper.hopper_decode_attention,
            grid,
            whole=whole,
            pieces=pieces,
            # A row may share a page with another, whose new tokens fill it in this very step.
            unsettled=_ANY_LENGTH if mixed else 2 * MOST_NEW,
            **arguments,
            maxnreg=168,
            launch_pdl=True,
        )
    else:
        block_m = max(16, triton.next_power_of_2(group * most_new))
        arguments |= {"cache": cache, "BLOCK_M": block_m, "PTX": speaks_ptx(), **overlap()}
        launch(_decode_attention, grid, **arguments)
    # One row has many splits and few programs to merge them. Several rows have the opposite.
    at_once, dims = (triton.next_power_of_2(slots), 64) if rows == 1 else (16, head)
    launch(
        _merge_splits,
        (head // dims, heads, rows * most_new),
        out=out,
        **shared,
        **gate_arguments(gate),
        HEAD=head,
        SPLITS=at_once,
        DIMS=dims,
        EARLY=early,
        **overlap(),
    )
