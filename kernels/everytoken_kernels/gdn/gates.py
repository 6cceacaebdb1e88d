"""Arithmetic that Gated DeltaNet's decode and prefill kernels share."""

import triton
import triton.language as tl

from everytoken_kernels.gdn.reference import L2_EPS

_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + dt_bias.to(tl.float32)
    softplus = tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
    return -tl.exp(a_log.to(tl.float32)) * softplus


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    """Along the second axis."""
    return x * tl.rsqrt(tl.sum(x * x, 1) + _L2_EPS)[:, None]


@triton.jit
def load_taps(conv: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, ...]:
    """The convolution's four weights, oldest input first, each in the shape of `channels`."""
    taps = tl.load(conv + channels[:, :, None] * 4 + tl.arange(0, 4)).to(tl.float32)
    even, odd = tl.split(tl.reshape(taps, [channels.shape[0], channels.shape[1], 2, 2]))
    w0, w2 = tl.split(even)
    w1, w3 = tl.split(odd)
    return w0, w1, w2, w3


@triton.jit
def columns_in_runs(SIZE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """A memory's line is read in runs, so that few threads share its sums."""
    return tl.arange(0, SIZE // RUN)[None, :, None] * RUN + tl.arange(0, RUN)[None, None, :]


@triton.jit
def cells_in_runs(LINES: tl.constexpr, SIZE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    cells = tl.arange(0, LINES)[:, None, None] * SIZE + columns_in_runs(SIZE, RUN)
    # The 2 only ranks the axes. Without it, Triton 3.8 deals a line's runs out among threads.
    return tl.max_contiguous(cells, [2, 1, RUN])
