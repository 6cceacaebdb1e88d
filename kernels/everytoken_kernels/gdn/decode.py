"""One decode step of Gated DeltaNet: convolution, recurrence and gated norm in one launch."""

import torch
import triton
import triton.language as tl

from everytoken_kernels.card import Settings, overlap
from everytoken_kernels.gdn.gates import cells_in_runs, load_taps, log_decay, unit_length
from everytoken_kernels.gdn.reference import State, Weights
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.primitives import await_previous, release_next, sigmoid, silu
from everytoken_kernels.tape import launch, taped

ROW_LIMITS = (1, 4)  # up to each, and beyond the last, a step has its own settings


@triton.jit
def _by_line(products: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(products, 1), 1)


@triton.jit(do_not_specialize=["slot_stride"], do_not_specialize_on_alignment=["slots"])
def _gdn_decode(
    qkvz: tl.tensor,
    ba: tl.tensor,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,
    history: tl.tensor,
    memory: tl.tensor,
    slots: tl.tensor,
    readers: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    history_stride: tl.tensor,
    memory_stride: tl.tensor,
    slot_stride: tl.tensor,
    AGE_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PIECES: tl.constexpr,  # of a head's memory
    HELD: tl.constexpr,  # pieces that are on their way at a time
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    head, row = tl.program_id(0), tl.program_id(1)
    LINES: tl.constexpr = SIZE // PIECES
    dims = tl.arange(0, SIZE)
    release_next(OVERLAP)
    # The slots and states are set before the forward pass begins, so they need no wait.
    slot = tl.maximum(tl.load(slots + row * slot_stride), 0).to(tl.int64)
    history += slot * history_stride
    memory += slot * memory_stride + head * SIZE * SIZE
    memory += cells_in_runs(LINES, SIZE, RUN)
    loaded: tl.tuple = ()
    for piece in tl.static_range(HELD):
        loaded = loaded + (tl.load(memory + piece * LINES * SIZE),)  # noqa: RUF005 (for Triton 3.4)
    # The query, key, value and gate are the rows of one tile, so that no thread repeats another.
    part = tl.arange(0, 4)[:, None]
    key_part = part * KEY_HEADS + head // GROUP
    channels = tl.where(part < 2, key_part, 2 * KEY_HEADS + (part - 2) * HEADS + head) * SIZE
    channels += tl.arange(0, SIZE)[None, :]
    history += channels * CHANNEL_STRIDE
    w0, w1, w2, w3 = load_taps(conv, tl.where(part < 3, channels, dims[None, :]))
    x0 = tl.load(history, part < 3, 0.0)
    x1 = tl.load(history + AGE_STRIDE, part < 3, 0.0)
    x2 = tl.load(history + 2 * AGE_STRIDE, part < 3, 0.0)
    scale, rate, bias = tl.load(norm + dims), tl.load(a_log + head), tl.load(dt_bias + head)
    await_previous(OVERLAP)
    out += (row * HEADS + head) * SIZE + dims
    if slot == 0:
        tl.store(out, tl.zeros([SIZE], out.dtype.element_ty))
    else:
        x3 = tl.load(qkvz + row * (CHANNELS + HEADS * SIZE) + channels)
        b, a = tl.load(ba + 2 * row * HEADS + head), tl.load(ba + (2 * row + 1) * HEADS + head)
        mixed = silu(tl.where(part < 3, w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3, x3))
        # Several programs read one key head's history. The last to have read it replaces it.
        tl.debug_barrier()
        readers += row * KEY_HEADS + head // GROUP
        last = tl.atomic_add(readers, 1, sem="relaxed") == GROUP - 1
        even, odd = tl.split(tl.reshape(tl.trans(mixed), [SIZE, 2, 2]))
        q, v = tl.split(even)
        k, opening = tl.split(odd)
        q = tl.reshape(unit_length(q[None, :]) * SIZE**-0.5, [1, SIZE // RUN, RUN])
        k = tl.reshape(unit_length(k[None, :]), [1, SIZE // RUN, RUN])
        decay, strength = tl.exp(log_decay(a, rate, bias)), sigmoid(b)

        queue, pieces = loaded, tl.arange(0, PIECES)[:, None]
        results = tl.zeros([PIECES, LINES], tl.float32)
        for piece in tl.static_range(PIECES):
            state = queue[piece].to(tl.float32) * decay
            if piece + HELD < PIECES:
                queue = queue + (tl.load(memory + (piece + HELD) * LINES * SIZE),)  # noqa: RUF005
            if PIECES > 1:
                own = tl.sum(tl.where(pieces == piece, tl.reshape(v, [PIECES, LINES]), 0.0), 0)
            else:
                own = v
            state += (strength * (own - _by_line(state * k)))[:, None, None] * k
            tl.store(memory + piece * LINES * SIZE, state.to(memory.dtype.element_ty))
            results = tl.where(pieces == piece, _by_line(state * q)[None, :], results)
        result = tl.reshape(results, [SIZE])
        result *= tl.rsqrt(tl.sum(result * result) / SIZE + eps)
        tl.store(out, (result * opening * scale).to(out.dtype.element_ty))

        tl.store(readers, 0, last)
        ours = (part == 2) | ((part < 2) & last)
        tl.store(history, x1, ours)
        tl.store(history + AGE_STRIDE, x2, ours)
        tl.store(history + 2 * AGE_STRIDE, x3.to(x2.dtype), ours)


@taped
def gdn_decode(
    qkvz: torch.Tensor,  # (rows, channels + heads * size): the convolution's input, then the gate
    ba: torch.Tensor,  # (rows, 2 * heads)
    weights: Weights,
    norm: Norm,
    state: State,
    slots: torch.Tensor,  # (rows,), 0 or -1 for padding
    readers: torch.Tensor,  # (rows, key heads) or more of int32 zeros, which it leaves as zeros
    out: torch.Tensor,  # (rows, heads, size)
    settings: Settings,
) -> None:
    """Advance `state` by one token a row. Padding rows get zeros."""
    key_heads, heads, size = state.heads()
    rows = len(qkvz)
    if qkvz.shape[1] != 2 * (key_heads + heads) * size or ba.shape != (rows, 2 * heads):
        raise ValueError(f"projections of {qkvz.shape} and {ba.shape} do not fit the state")
    if not (qkvz.is_contiguous() and ba.is_contiguous() and out.is_contiguous()):
        raise ValueError("the projections and the output must be contiguous")
    if len(slots) < rows or readers.numel() < rows * key_heads:
        raise ValueError(f"too few slots or counters for {rows} rows")
    launch(
        _gdn_decode,
        (heads, rows),
        qkvz=qkvz,
        ba=ba,
        **weights._asdict(),
        norm=norm.weight,
        history=state.conv,
        memory=state.memory,
        slots=slots,
        readers=readers,
        out=out,
        eps=norm.eps,
        memory_stride=state.memory.stride(0),
        slot_stride=slots.stride(0),
        **state.conv_strides(),
        KEY_HEADS=key_heads,
        HEADS=heads,
        SIZE=size,
        **settings,
        **overlap(),
    )
