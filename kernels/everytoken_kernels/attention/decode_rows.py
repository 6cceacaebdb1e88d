"""How a decode step's keys are shared out, as both forms of attention and their merge see it.

There are a number of slots, each a program for every KV head. A row gets them in proportion to its
length, and at least one, so a long row among short ones holds up no step. Rows' slots lie in order.
"""

import triton
import triton.language as tl

AT_ONCE = tl.constexpr(128)  # rows


@triton.jit
def _own_keys(step: tl.tuple, row: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """None for padding, and for a row that is left to prefill attention."""
    lengths, query_starts, rows = step[0], step[1], step[2]
    keys = tl.load(lengths + row, row < rows, 0)
    if query_starts is not None:
        new = tl.load(query_starts + row + 1, row < rows, 0)
        new -= tl.load(query_starts + row, row < rows, 0)
        keys = tl.where((new > 0) & (new <= TOKENS), keys, 0)
    return keys


@triton.jit
def _count_splits(step: tl.tuple, keys: tl.tensor, total: tl.tensor) -> tl.tensor:
    slots, least = step[3], step[4]
    fair = tl.minimum(keys * slots // tl.maximum(total, 1), keys // least)
    return tl.maximum(fair, (keys > 0).to(tl.int32))


@triton.jit
def locate(
    step: tl.tuple,  # lengths, query starts, rows or None for one, slots, the least keys in a split
    each: tl.tensor,  # 0 to AT_ONCE, in the caller's layout
    index: tl.tensor,
    BY_SLOT: tl.constexpr,  # whether the index is of a slot, or of a row
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A row, its first slot and token, how many tokens are ours, its length, and a split's keys.

    A slot that no row needs gives the last row, and lies past its end.
    """
    lengths, query_starts, rows = step[0], step[1], step[2]
    row, slot, total = index * 0, index * 0, index * 0
    if rows is not None:
        for first in range(0, rows, AT_ONCE):
            total += tl.sum(_own_keys(step, first + each, TOKENS), 0)
        reached = index * 0
        for first in range(0, rows, AT_ONCE):
            counts = _count_splits(step, _own_keys(step, first + each, TOKENS), total)
            ends = reached + tl.cumsum(counts, 0)
            is_before = ends <= index if BY_SLOT else first + each < index
            is_before &= first + each < rows - 1
            row += tl.sum(is_before.to(tl.int32), 0)
            slot += tl.sum(tl.where(is_before, counts, 0), 0)
            reached += tl.sum(counts, 0)
    length, token, new = tl.load(lengths + row), row, row * 0 + 1
    if query_starts is not None:
        token = tl.load(query_starts + row)
        new = tl.load(query_starts + row + 1) - token
        new = tl.where(new <= TOKENS, new, 0)
    splits = tl.maximum(_count_splits(step, length, length if rows is None else total), 1)
    share = tl.maximum(tl.cdiv(tl.cdiv(length, splits), 16), 1) * 16
    return row, slot, token.to(tl.int64), new, length, share
