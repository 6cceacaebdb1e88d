"""Gated DeltaNet's fused step over a few tokens a row, keeping what a rejection rolls back to.

A row has a slot for each token, which gets the memory as it is after that token. The first slot
also holds the convolution's inputs: two from before the step, then the step's own. If n tokens
are accepted, the next step starts from the n-th memory, and from the n-th of those inputs.
"""

import torch
import triton
import triton.language as tl

from everytoken_kernels.card import Settings, overlap
from everytoken_kernels.gdn.draft_rows import locate_row
from everytoken_kernels.gdn.gates import (
    cells_in_runs,
    columns_in_runs,
    load_taps,
    log_decay,
    unit_length,
)
from everytoken_kernels.gdn.reference import TAPS, State, Weights
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.primitives import await_previous, release_next, sigmoid, silu
from everytoken_kernels.tape import launch, taped


@triton.jit
def _token(
    scratch: tl.tensor,
    step: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    PART: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The query, key, value, decay and strength of one token."""
    at = scratch + step * SIZE
    q, k, v = tl.load(at + across), tl.load(at + PART + across), tl.load(at + 2 * PART + down)
    return q, k, v, tl.load(at + 4 * PART), tl.load(at + 4 * PART + 1)


@triton.jit
def _by_value(products: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(products, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit(
    do_not_specialize=["slot_stride", "accepted_stride"],
    do_not_specialize_on_alignment=["slots", "starts", "accepted"],
)
def _gdn_verify(
    qkvz: tl.tensor,
    ba: tl.tensor,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,
    history: tl.tensor,
    memory: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    accepted: tl.tensor,
    readers: tl.tensor,
    scratch: tl.tensor,  # (rows, HEADS, 6, TOKENS, SIZE): q, k, v, gate, two scalars, result
    out: tl.tensor,
    eps: tl.tensor,
    history_stride: tl.tensor,
    memory_stride: tl.tensor,
    slot_stride: tl.tensor,
    accepted_stride: tl.tensor,
    AGE_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    WIDTH: tl.constexpr = 2 * (KEY_HEADS + HEADS) * SIZE
    PART: tl.constexpr = TOKENS * SIZE
    head, row = tl.program_id(0), tl.program_id(1)
    release_next(OVERLAP)
    # The indices and states are set before the forward pass begins, so they need no wait.
    first, count, kept, slots, home, source = locate_row(
        row, starts, accepted, accepted_stride, slots, slot_stride
    )
    live = (home > 0) & (source > 0) & (count > 0)
    memory += head * SIZE * SIZE
    down, across = tl.arange(0, SIZE)[:, None, None], columns_in_runs(SIZE, 32)
    cells = cells_in_runs(SIZE, SIZE, 32)
    start = tl.load(memory + tl.maximum(source, 0) * memory_stride + cells)
    # Each token's query, key, value and gate are the rows of one tile.
    line, dims = tl.arange(0, 4 * TOKENS)[:, None], tl.arange(0, SIZE)[None, :]
    part, step = line // TOKENS, line % TOKENS
    key_part = part * KEY_HEADS + head // GROUP
    channels = tl.where(part < 2, key_part, 2 * KEY_HEADS + (part - 2) * HEADS + head) * SIZE + dims
    taps = load_taps(conv, tl.where(part < 3, channels, dims))
    scale, rate, bias = tl.load(norm + dims), tl.load(a_log + head), tl.load(dt_bias + head)
    history += home * history_stride + channels * CHANNEL_STRIDE
    steps = tl.arange(0, TOKENS)[:, None]
    out += ((first + steps) * HEADS + head) * SIZE + dims
    await_previous(OVERLAP)
    if live:
        state = start.to(tl.float32)
        window: tl.tuple = ()
        for tap in tl.static_range(4):
            at = step + tap - 3
            new = tl.load(qkvz + (first + at) * WIDTH + channels, (at >= 0) & (step < count), 0.0)
            if tap < 3:
                old = tl.load(history + (kept + at + 3) * AGE_STRIDE, (at < 0) & (part < 3), 0.0)
                new = tl.where(at < 0, old.to(new.dtype), new)
            window = window + (new,)  # noqa: RUF005 (Triton 3.4 cannot unpack a tuple here)
        gates = ba + (first + steps) * (2 * HEADS) + head
        b, a = tl.load(gates, steps < count, 0.0), tl.load(gates + HEADS, steps < count, 0.0)
        mixed = (
            taps[0] * window[0] + taps[1] * window[1] + taps[2] * window[2] + taps[3] * window[3]
        )
        mixed = silu(tl.where(part < 3, mixed, window[3]))
        scratch += (row * HEADS + head) * (6 * PART)
        tl.store(scratch + line * SIZE + dims, tl.where(part < 2, unit_length(mixed), mixed))
        tl.store(scratch + 4 * PART + steps * SIZE, tl.exp(log_decay(a, rate, bias)))
        tl.store(scratch + 4 * PART + steps * SIZE + 1, sigmoid(b))
        tl.debug_barrier()

        coming = _token(scratch, 0, down, across, PART, SIZE)
        # Several programs read one key head's history. The last to have read it replaces it.
        readers += row * KEY_HEADS + head // GROUP
        last = tl.atomic_add(readers, 1, sem="relaxed") == GROUP - 1
        tl.store(readers, 0, last)
        ours = (part == 2) | ((part < 2) & last)
        tl.store(history, window[1].to(history.dtype.element_ty), ours & (step == 0))
        tl.store(history + AGE_STRIDE, window[2].to(history.dtype.element_ty), ours & (step == 0))
        latest = window[3].to(history.dtype.element_ty)
        tl.store(history + (step + 2) * AGE_STRIDE, latest, ours & (step < count))

        for token in range(count):
            q, k, v, decay, strength = coming
            coming = _token(scratch, tl.minimum(token + 1, count - 1), down, across, PART, SIZE)
            slot = tl.load(slots + token).to(tl.int64)
            state *= decay
            state += strength * (v - _by_value(state * k)) * k
            to = memory + slot * memory_stride + cells
            tl.store(to, state.to(memory.dtype.element_ty), slot > 0)
            tl.store(scratch + 5 * PART + token * SIZE + down, _by_value(state * q))
        tl.debug_barrier()
        result = tl.load(scratch + 5 * PART + steps * SIZE + dims, steps < count, 0.0) * SIZE**-0.5
        result *= tl.rsqrt(tl.sum(result * result, 1) / SIZE + eps)[:, None]
        result *= tl.load(scratch + 3 * PART + steps * SIZE + dims) * scale
        tl.store(out, result.to(out.dtype.element_ty), steps < count)
    else:
        tl.store(out, tl.zeros([TOKENS, SIZE], out.dtype.element_ty), steps < count)


@taped
def gdn_verify(
    qkvz: torch.Tensor,  # (tokens, channels + heads * size): the convolution's input, then the gate
    ba: torch.Tensor,  # (tokens, 2 * heads)
    weights: Weights,
    norm: Norm,
    state: State,
    slots: torch.Tensor,  # (rows, drafts + 1), 0 or -1 for padding
    starts: torch.Tensor,  # (rows + 1,): no row has more tokens than slots
    accepted: torch.Tensor,  # (rows,): how many of the row's last tokens were, from 1
    readers: torch.Tensor,  # (rows, key heads) or more of int32 zeros, which it leaves as zeros
    out: torch.Tensor,  # (tokens, heads, size)
    settings: Settings,
) -> None:
    """Padding rows' tokens get zeros, and tokens of no row are left as they are."""
    key_heads, heads, size = state.heads()
    rows, most = slots.shape
    if qkvz.shape[1] != 2 * (key_heads + heads) * size or ba.shape != (len(qkvz), 2 * heads):
        raise ValueError(f"projections of {qkvz.shape} and {ba.shape} do not fit the state")
    if state.conv.shape[1] < TAPS - 2 + most:
        raise ValueError(f"a convolution state of {state.conv.shape} has no room for {most} tokens")
    if not all(each.is_contiguous() for each in (qkvz, ba, out, starts, accepted, slots[0])):
        raise ValueError("the projections, the output and each row's indices must be contiguous")
    if len(starts) <= rows or len(accepted) < rows or readers.numel() < rows * key_heads:
        raise ValueError(f"too few starts, accepted counts or counters for {rows} rows")
    tokens = triton.next_power_of_2(most)
    arguments = {
        "qkvz": qkvz,
        "ba": ba,
        **weights._asdict(),
        "norm": norm.weight,
        "history": state.conv,
        "memory": state.memory,
        "slots": slots,
        "starts": starts,
        # vLLM 0.18.1 counts in 64 bits outside its graphs. Their low halves need no second kernel.
        "accepted": accepted.view(torch.int32),
        "accepted_stride": accepted.itemsize // 4,
        "readers": readers,
        "out": out,
        "eps": norm.eps,
        "memory_stride": state.memory.stride(0),
        "slot_stride": slots.stride(0),
        **state.conv_strides(),
        "KEY_HEADS": key_heads,
        "HEADS": heads,
        "SIZE": size,
        "TOKENS": tokens,
        **settings,
    }
    if "LANES" in settings:  # imported late, because it needs a newer Triton than the rest
        from everytoken_kernels.gdn.verify_hopper import hopper_gdn_verify

        launch(hopper_gdn_verify, (heads, rows), **arguments, launch_pdl=True)
    else:
        scratch = qkvz.new_empty((rows, heads, 6, tokens, size), dtype=torch.float32)
        launch(_gdn_verify, (heads, rows), **arguments, scratch=scratch, **overlap())
