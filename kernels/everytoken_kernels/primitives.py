"""Triton helpers that several operations share."""

import triton
import triton.language as tl


@triton.jit
def release_next(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start. It touches none of our data before its `await_previous`."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def await_previous(OVERLAP: tl.constexpr) -> None:
    """Wait for all earlier kernels. It must precede every store, and every load of their output."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def find_tile(
    starts: tl.tensor, rows: tl.tensor, index: tl.tensor, SCALE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Map a program's index to a row of a ragged batch, and to a tile of BLOCK items in that row.

    A token has SCALE items. Row r's tiles begin at starts[r] * SCALE // BLOCK + r, which needs no
    running total and leaves each row at most one spare tile. `tile_count` gives the grid's size.
    """
    low = rows * 0
    high = rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) * SCALE // BLOCK + middle <= index
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low, index - (tl.load(starts + low) * SCALE // BLOCK + low)


def tile_count(items: int, rows: int, block: int) -> int:
    return items // block + rows


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(x.to(tl.float32) * -1.4426950408889634))  # cheaper than dividing
    return root * root


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) * sigmoid(x)


@triton.jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    """To the nearest. Adding 1.5 * 2^23 leaves it in the low byte, far faster than a cast."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
