"""Gated DeltaNet over many tokens, in three launches.

1. The convolution, with the queries and keys scaled to unit length.
2. For each chunk of 64 tokens alone: how its tokens' writes correct one another, and how its
   queries read them.
3. The recurrence, a chunk at a time. The state stays in registers from first chunk to last.
"""

import torch
import triton
import triton.language as tl

from everytoken_kernels.card import Settings, overlap
from everytoken_kernels.gdn.gates import load_taps, log_decay, unit_length
from everytoken_kernels.gdn.reference import Checkpoints, State, Weights
from everytoken_kernels.primitives import (
    await_previous,
    find_tile,
    release_next,
    sigmoid,
    silu,
    tile_count,
)
from everytoken_kernels.tape import launch

_LEVELS = tl.constexpr(6)
_CHUNK = tl.constexpr(2**_LEVELS.value)
_CONVOLVED = 16  # tokens to a program
_INDICES = ["slots", "starts", "resumes", "checkpoint_offsets", "checkpoint_slots"]  # may be slices


@triton.jit
def _checkpoint(
    offsets: tl.tensor, slots: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """After how many tokens the row's state is saved, with 0 for never, and in which slot."""
    slot = tl.load(slots + row).to(tl.int64)
    return tl.where(slot > 0, tl.maximum(tl.load(offsets + row), 0), 0).to(tl.int32), slot


@triton.jit
def _inputs_at(
    x: tl.tensor,
    history: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    resumes: tl.tensor,
    x_stride: tl.tensor,
    AGE_STRIDE: tl.constexpr,
) -> tl.tensor:
    """The row's inputs at `token`, where -3 .. -1 are the history."""
    new = tl.load(x + token * x_stride, (token >= 0) & (token < count), 0.0)
    old = tl.load(history + (token + 3) * AGE_STRIDE, (token < 0) & resumes, 0.0)
    return tl.where(token < 0, old.to(new.dtype), new)


@triton.jit(do_not_specialize=["rows", "slot_stride"], do_not_specialize_on_alignment=_INDICES)
def _gdn_convolve(
    x: tl.tensor,
    conv: tl.tensor,
    history: tl.tensor,
    mixed: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    resumes: tl.tensor,
    checkpoint_offsets: tl.tensor,
    checkpoint_slots: tl.tensor,
    rows: tl.tensor,
    slot_stride: tl.tensor,
    x_stride: tl.tensor,
    history_stride: tl.tensor,
    AGE_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 2 * KEY_HEADS + HEADS
    CHANNELS: tl.constexpr = PARTS * SIZE
    part = tl.program_id(0) % PARTS
    release_next(OVERLAP)
    # The indices and states are set before the forward pass begins, so they need no wait.
    row, tile = find_tile(starts, rows, tl.program_id(0) // PARTS, 1, TILE)
    first = tl.load(starts + row).to(tl.int64)
    count = tl.load(starts + row + 1) - tl.load(starts + row)
    slot = tl.load(slots + row * slot_stride).to(tl.int64)
    channels = part * SIZE + tl.arange(0, SIZE)[None, :]
    taps, resumed = load_taps(conv, channels), tl.load(resumes + row) != 0
    await_previous(OVERLAP)
    if (tile * TILE < count) & (slot > 0):
        new = x + first * x_stride + channels
        old = history + slot * history_stride + channels * CHANNEL_STRIDE
        token = (tile * TILE + tl.arange(0, TILE)[:, None]).to(tl.int64)
        acc = tl.zeros([TILE, SIZE], tl.float32)
        if tile == 0:
            for tap in tl.static_range(4):
                at = token + tap - 3
                acc += taps[tap] * _inputs_at(new, old, at, count, resumed, x_stride, AGE_STRIDE)
        else:
            for tap in tl.static_range(4):
                acc += taps[tap] * tl.load(new + (token + tap - 3) * x_stride, token < count, 0.0)
        acc = silu(acc)
        if part < 2 * KEY_HEADS:
            acc = unit_length(acc)
        to = mixed + (first + token) * CHANNELS + channels
        tl.store(to, acc.to(mixed.dtype.element_ty), token < count)
        # Only the first tile reads the history, so it alone may replace it.
        if tile == 0:
            age = tl.arange(0, 4)[:, None]
            last = (count - 3 + age).to(tl.int64)
            latest = _inputs_at(new, old, last, count, resumed, x_stride, AGE_STRIDE)
            tl.debug_barrier()
            tl.store(old + age * AGE_STRIDE, latest.to(history.dtype.element_ty), age < 3)
            if checkpoint_slots is not None:
                offset, saved = _checkpoint(checkpoint_offsets, checkpoint_slots, row)
                window = tl.load(
                    new + (offset - 3 + age).to(tl.int64) * x_stride, (age < 3) & (offset > 0)
                )
                copy = old + (saved - slot) * history_stride + age * AGE_STRIDE
                tl.store(copy, window.to(history.dtype.element_ty), (age < 3) & (offset > 0))


@triton.jit
def _invert_unit_lower(below: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """(I + below)^-1, by doubling the size of the inverted diagonal blocks.

    Every entry lies within [-1, 1], so fp16 operands keep three bits more than bf16 would.
    """
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -below, 0.0))
    negated = (-below).to(tl.float16)
    for level in tl.static_range(1, _LEVELS):
        corner = tl.where((i ^ j) >> level == 1, negated, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, corner).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit(
    do_not_specialize=["rows", "b_stride", "a_stride"],
    do_not_specialize_on_alignment=["starts", "b", "a"],
)
def _gdn_chunks(
    mixed: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    writes: tl.tensor,  # (chunks, HEADS, _CHUNK, _CHUNK)
    reads: tl.tensor,
    decays: tl.tensor,  # (chunks, HEADS, _CHUNK): the log of the decay since the chunk began
    starts: tl.tensor,
    rows: tl.tensor,
    b_stride: tl.tensor,
    a_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    head = tl.program_id(0) % HEADS
    release_next(OVERLAP)
    row, tile = find_tile(starts, rows, tl.program_id(0) // HEADS, 1, _CHUNK)
    first, end = tl.load(starts + row) + tile * _CHUNK, tl.load(starts + row + 1)
    rate, bias = tl.load(a_log + head), tl.load(dt_bias + head)
    await_previous(OVERLAP)
    if first < end:
        steps = tl.arange(0, _CHUNK)
        token = (first + steps).to(tl.int64)
        real = token < end
        at = mixed + token[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * SIZE
        at += tl.arange(0, SIZE)[None, :]
        q = tl.load(at, real[:, None], 0.0)
        k = tl.load(at + KEY_HEADS * SIZE, real[:, None], 0.0)
        strength = tl.where(real, sigmoid(tl.load(b + token * b_stride + head, real, 0.0)), 0.0)
        forget = tl.load(a + token * a_stride + head, real, 0.0)
        logs = log_decay(forget, rate, bias)
        logs = tl.cumsum(tl.where(real, logs, 0.0), 0)
        chunk = tl.program_id(0).to(tl.int64) * _CHUNK
        tl.store(decays + chunk + steps, logs)

        i, j = steps[:, None], steps[None, :]
        between = tl.exp(tl.where(i >= j, logs[:, None] - logs[None, :], float("-inf")))
        square = (chunk + i) * _CHUNK + j
        tl.store(reads + square, (tl.dot(q, tl.trans(k)) * between).to(k.dtype))
        below = tl.where(i > j, tl.dot(k, tl.trans(k)) * between * strength[:, None], 0.0)
        tl.store(writes + square, (_invert_unit_lower(below, i, j) * strength[None, :]).to(k.dtype))


@triton.jit(do_not_specialize=["slot_stride"], do_not_specialize_on_alignment=_INDICES)
def _gdn_recur(
    mixed: tl.tensor,
    writes: tl.tensor,
    reads: tl.tensor,
    decays: tl.tensor,
    memory: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    resumes: tl.tensor,
    checkpoint_offsets: tl.tensor,
    checkpoint_slots: tl.tensor,
    slot_stride: tl.tensor,
    memory_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    head, row = tl.program_id(1), tl.program_id(2)
    release_next(OVERLAP)
    first, end = tl.load(starts + row), tl.load(starts + row + 1)
    slot = tl.load(slots + row * slot_stride).to(tl.int64)
    if (first < end) & (slot > 0):
        # Tokens run across the columns here, so that the state is always the left operand.
        values = head * SIZE + tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
        dims = tl.arange(0, SIZE)[None, :]
        steps = tl.arange(0, _CHUNK)
        memory += slot * memory_stride
        resumed = tl.load(resumes + row) != 0
        state = tl.load(memory + values * SIZE + dims, resumed, 0.0).to(tl.float32)
        q_at = steps[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * SIZE + dims
        v_at = steps[None, :] * CHANNELS + 2 * KEY_HEADS * SIZE + values
        square = steps[:, None] * _CHUNK + steps[None, :]
        tiles = tl.cdiv(end - first, _CHUNK)
        pause, saved = tiles * 0, slot
        if checkpoint_slots is not None:
            pause, saved = _checkpoint(checkpoint_offsets, checkpoint_slots, row)
            pause //= _CHUNK
        await_previous(OVERLAP)
        # Up to the checkpoint, then to the end. A store inside the inner loop would stall it.
        for leg in range(1 if checkpoint_slots is None else 0, 2):
            stop = tl.where(leg == 0, pause, tiles)
            for tile in range(leg * pause, stop):
                token = (first + tile * _CHUNK).to(tl.int64)
                real = steps < end - first - tile * _CHUNK
                chunk = ((first // _CHUNK + row + tile).to(tl.int64) * HEADS + head) * _CHUNK
                inputs = mixed + token * CHANNELS
                k = tl.load(inputs + KEY_HEADS * SIZE + q_at, real[:, None], 0.0)
                v = tl.load(inputs + v_at, real[None, :], 0.0)
                logs = tl.load(decays + chunk + steps)[None, :]
                whole = tl.min(logs)  # they only fall
                known = state.to(k.dtype)
                surprise = v - tl.dot(known, tl.trans(k)) * tl.exp(logs)
                write = tl.load(writes + chunk * _CHUNK + square)
                written = tl.dot(surprise.to(k.dtype), tl.trans(write))
                q = tl.load(inputs + q_at, real[:, None], 0.0)
                result = tl.dot(known, tl.trans(q)) * tl.exp(logs)
                read = tl.load(reads + chunk * _CHUNK + square)
                result = tl.dot(written.to(k.dtype), tl.trans(read), result) * SIZE**-0.5
                to = out + token * HEADS * SIZE + (steps[None, :] * HEADS * SIZE + values)
                tl.store(to, result.to(k.dtype), real[None, :])
                lasting = (written * tl.exp(whole - logs)).to(k.dtype)
                state = tl.dot(lasting, k, state * tl.exp(whole))
            to_slot = memory + tl.where(leg == 0, saved - slot, 0) * memory_stride
            tl.store(to_slot + values * SIZE + dims, state.to(memory.dtype.element_ty), stop > 0)
    else:
        await_previous(OVERLAP)


def gdn_prefill(
    qkv: torch.Tensor,  # (tokens, channels)
    b: torch.Tensor,  # (tokens, heads)
    a: torch.Tensor,
    weights: Weights,
    state: State,
    slots: torch.Tensor,  # (rows,), 0 or -1 for padding
    starts: torch.Tensor,  # (rows + 1,)
    resumes: torch.Tensor,  # (rows,): whether the slot holds this request's state
    out: torch.Tensor,  # (tokens, heads, size); padding is left as it is
    settings: Settings,
    checkpoints: Checkpoints | None = None,
) -> None:
    """Advance `state` over each row's tokens."""
    key_heads, heads, size = state.heads()
    tokens, rows, chunk = len(qkv), len(slots), _CHUNK.value
    if qkv.shape[1] != state.conv.shape[2] or out.shape != (tokens, heads, size):
        raise ValueError(f"an input of {qkv.shape} and output of {out.shape} do not fit the state")
    if any(x.stride(-1) != 1 for x in (qkv, b, a, starts, resumes)) or not out.is_contiguous():
        raise ValueError("the inputs' rows and the output must be contiguous")
    offsets, saved = checkpoints or (None, None)
    if any(len(each) < rows or each.stride(0) != 1 for each in checkpoints or ()):
        raise ValueError(f"checkpoints need a contiguous offset and slot for each of {rows} rows")
    chunks = tile_count(tokens, rows, chunk)
    mixed = qkv.new_empty(qkv.shape)
    writes, reads = qkv.new_empty((2, chunks, heads, chunk, chunk))
    decays = qkv.new_empty((chunks, heads, chunk), dtype=torch.float32)
    shape = {"KEY_HEADS": key_heads, "HEADS": heads, "SIZE": size, **overlap()}
    places = {
        "slots": slots,
        "slot_stride": slots.stride(0),
        "starts": starts,
        "resumes": resumes,
        "checkpoint_offsets": offsets,
        "checkpoint_slots": saved,
    }
    by_chunk = {"mixed": mixed, "writes": writes, "reads": reads, "decays": decays}
    launch(
        _gdn_convolve,
        (tile_count(tokens, rows, _CONVOLVED) * (2 * key_heads + heads),),
        x=qkv,
        conv=weights.conv,
        history=state.conv,
        mixed=mixed,
        rows=rows,
        x_stride=qkv.stride(0),
        **state.conv_strides(),
        **places,
        **shape,
        TILE=_CONVOLVED,
    )
    launch(
        _gdn_chunks,
        (chunks * heads,),
        b=b,
        a=a,
        a_log=weights.a_log,
        dt_bias=weights.dt_bias,
        starts=starts,
        rows=rows,
        b_stride=b.stride(0),
        a_stride=a.stride(0),
        **by_chunk,
        **shape,
    )
    launch(
        _gdn_recur,
        (size // settings["BLOCK_V"], heads, rows),
        memory=state.memory,
        out=out,
        memory_stride=state.memory.stride(0),
        **by_chunk,
        **places,
        **shape,
        **settings,
    )
