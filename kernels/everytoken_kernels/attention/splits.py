"""A prompt's few new tokens, deep in a context, would leave most SMs idle. So its keys are split.

Each split's program leaves its own weighted values, and `merge` weighs those by their totals.
"""

import torch
import triton
import triton.language as tl

from everytoken_kernels.attention.batch import Batch, gate_arguments
from everytoken_kernels.primitives import find_tile, sigmoid, tile_count
from everytoken_kernels.tape import launch

_UNIT = tl.constexpr(64)  # a split begins on a tile of keys
_LEAST_KEYS = 512
_OVERHEAD_KEYS = 256  # a program's start, its end and its merge take as long as so many
_MOST_SPLITS = 32
_MOST_WAVES = 8
_SCRATCH_BYTES = 64 << 20
_MERGED_ROWS = 8


def count_splits(*, programs: int, keys: int, split_bytes: int, processors: int) -> int:
    """The number with which the last wave of programs ends soonest."""
    most = min(keys // _LEAST_KEYS, _MOST_WAVES * processors // programs, _MOST_SPLITS)
    most = min(most, _SCRATCH_BYTES // split_bytes)
    return min(
        range(1, max(most, 1) + 1),
        key=lambda splits: -(-programs * splits // processors) * (keys / splits + _OVERHEAD_KEYS),
    )


@triton.jit
def row_splits(new: tl.tensor, length: tl.tensor, splits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys in each, and how many the row has. The last takes the rest.

    None begins after the first new token, so every query sees a key in each.
    """
    share = (length // (splits * _UNIT) + 1) * _UNIT
    return share, (length - new) // share + 1


@triton.jit(
    do_not_specialize=["rows", "shortest", "splits", "tokens"],
    do_not_specialize_on_alignment=["lengths", "query_starts"],
)
def _merge_prefills(
    partial: tl.tensor,  # (splits, tokens, HEADS, HEAD)
    log_totals: tl.tensor,  # (splits, tokens, HEADS)
    out: tl.tensor,
    gate: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    rows: tl.tensor,
    shortest: tl.tensor,
    splits: tl.tensor,
    tokens: tl.tensor,
    gate_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    row, tile = find_tile(query_starts, rows, tl.program_id(0), HEADS, BLOCK_M)
    first_token = tl.load(query_starts + row)
    new = tl.load(query_starts + row + 1) - first_token
    length = tl.load(lengths + row)
    if (tile * BLOCK_M >= new * HEADS) | (new < shortest) | (length < new):
        return
    packed = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    at = first_token * HEADS + tl.minimum(packed, new * HEADS - 1)
    dims = tl.arange(0, HEAD)[None, :]
    result = tl.zeros([BLOCK_M, HEAD], tl.float32)
    peak = tl.full([BLOCK_M, 1], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M, 1], tl.float32)
    for split in range(row_splits(new, length, splits)[1]):
        own = split * tokens * HEADS + at
        logs = tl.load(log_totals + own)
        new_peak = tl.maximum(peak, logs)
        weight, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        result = result * fade + tl.load(partial + own * HEAD + dims) * weight
        peak, total = new_peak, total * fade + weight
    result /= total
    if gate is not None:
        opening = gate + at // HEADS * gate_stride + at % HEADS * gate_head_stride
        result *= sigmoid(tl.load(opening + dims))
    tl.store(out + at * HEAD + dims, result.to(out.dtype.element_ty), packed < new * HEADS)


def merge(
    *,
    partial: torch.Tensor,
    log_totals: torch.Tensor,
    out: torch.Tensor,
    gate: torch.Tensor | None,
    batch: Batch,
    shortest: int,
) -> None:
    (splits, tokens, heads, head), rows = partial.shape, len(batch.lengths)
    launch(
        _merge_prefills,
        (tile_count(tokens * heads, rows, _MERGED_ROWS),),
        partial=partial,
        log_totals=log_totals,
        out=out,
        lengths=batch.lengths,
        query_starts=batch.query_starts,
        rows=rows,
        shortest=shortest,
        splits=splits,
        tokens=tokens,
        **gate_arguments(gate),
        HEADS=heads,
        HEAD=head,
        BLOCK_M=_MERGED_ROWS,
    )
