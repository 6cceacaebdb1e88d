"""What both forms of `verify` need to know of a row."""

import triton
import triton.language as tl


@triton.jit
def locate_row(
    row: tl.tensor,
    starts: tl.tensor,
    accepted: tl.tensor,
    accepted_stride: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Where a row's tokens and states lie.

    That is its first token and their count, the drafts that the last step kept, its slots, and
    the two of those that hold the convolution's inputs and the memory to start from.
    """
    first = tl.load(starts + row)
    count = tl.load(starts + row + 1) - first
    first = first.to(tl.int64)
    kept = tl.maximum(tl.load(accepted + row * accepted_stride) - 1, 0)
    slots += row * slot_stride
    home, source = tl.load(slots).to(tl.int64), tl.load(slots + kept).to(tl.int64)
    return first, count, kept, slots, home, source
