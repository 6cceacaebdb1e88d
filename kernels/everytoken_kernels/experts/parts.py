"""What both forms of the expert layer share."""

import triton
import triton.language as tl


@triton.jit
def gated_row(feature: tl.tensor, half: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The row of a feature's gate for half 0, and of what that multiplies for half 1."""
    row = feature + (half ^ LAYOUT.GATE_LAST) * LAYOUT.RUN
    if LAYOUT.RUN < LAYOUT.N:
        row += feature // LAYOUT.RUN * LAYOUT.RUN
    return row


@triton.jit
def load_scales(
    scales: tl.tensor, expert: tl.tensor, row: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    at = scales + expert * LAYOUT.EXPERT_SCALE_STRIDE
    at += row // LAYOUT.SCALE_ROWS * LAYOUT.SCALE_STRIDE
    if LAYOUT.BLOCK_STRIDE:
        at += column // 128 * LAYOUT.BLOCK_STRIDE
    return tl.load(at) * LAYOUT.WORTH


@triton.jit
def load_gains(norm: tl.tensor, column: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    return 1.0 + tl.load(norm + column, column < HIDDEN, 0.0).to(tl.float32)


@triton.jit
def load_normed(
    x: tl.tensor, gains: tl.tensor, eps: tl.tensor, column: tl.tensor, HIDDEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One row times the norm's gains, and what must yet multiply it."""
    values = tl.load(x + column, column < HIDDEN, 0.0).to(tl.float32)
    return values * gains, tl.rsqrt(tl.sum(values * values) / HIDDEN + eps)
