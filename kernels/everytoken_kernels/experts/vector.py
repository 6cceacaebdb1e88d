"""The expert layer in three launches, a row at a time: multiply and reduce, for any card.

`score_row` leaves the router's keys, and every later program finds its experts among them itself,
which is quicker than one more launch. `up_by_row` lets `down_by_row` start only once the keys are
whole. So that kernel knows its experts early, and reads their weights while the other still runs.
"""

import triton
import triton.language as tl

from everytoken_kernels.experts import choice, parts
from everytoken_kernels.linear import packed, quads
from everytoken_kernels.linear.parts import FP8_SHORTFALL, widen
from everytoken_kernels.linear.quads import LEAST_RUNS
from everytoken_kernels.primitives import await_previous, release_next, sigmoid, silu


@triton.jit
def score_row(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    router: tl.tensor,
    shared_gate: tl.tensor,
    keys: tl.tensor,  # (rows, EXPERTS)
    opening: tl.tensor,  # (rows,): the shared expert's share
    normed: tl.tensor,
    SIZES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,  # holds a whole row
    OVERLAP: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = SIZES.HIDDEN
    tile, row = tl.program_id(0) - 1, tl.program_id(1)
    column = tl.arange(0, BLOCK_K)[None, :]
    release_next(OVERLAP)
    gains = parts.load_gains(norm, column, HIDDEN)
    if tile < 0:
        gate = tl.load(shared_gate + column, column < HIDDEN, 0.0)
        await_previous(OVERLAP)
        values, factor = parts.load_normed(x + row * HIDDEN, gains, eps, column, HIDDEN)
        values *= factor
        tl.store(normed + row * HIDDEN + column, values.to(gate.dtype), column < HIDDEN)
        tl.store(opening + row, sigmoid(tl.sum(values * gate.to(tl.float32))))
    else:
        expert = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        real = expert < SIZES.EXPERTS
        w = tl.load(
            router + expert[:, None] * HIDDEN + column, real[:, None] & (column < HIDDEN), 0
        )
        await_previous(OVERLAP)
        values, factor = parts.load_normed(x + row * HIDDEN, gains, eps, column, HIDDEN)
        key = choice.key_of(tl.sum(w.to(tl.float32) * values, 1) * factor, expert, SIZES)
        tl.store(keys + row * SIZES.EXPERTS + expert, key.to(tl.int32, bitcast=True), real)


@triton.jit
def _load_weights(
    weight: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    first: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    """(slots, rows, columns), in words where they can be: else each weight takes a register."""
    BYTES: tl.constexpr = weight.dtype.element_ty == tl.int8
    EACH: tl.constexpr = (4 if PACKED else 1) if BYTES else 2
    if EACH > 1:
        weight = weight.to(tl.pointer_type(tl.int32))
    column = first // EACH + tl.arange(0, BLOCK_K // EACH)[None, None, :]
    at = weight + expert.to(tl.int64) * (LAYOUT.EXPERT_STRIDE // EACH)
    at += row * (LAYOUT.STRIDE // EACH) + column
    # Eight to a thread, as the inputs are. The 2 only ranks the axes, below a longer run: warps
    # then share out the slots, as for the inputs, where Triton 3.8 would take the rows.
    at = tl.max_contiguous(at, [2 if expert.numel > 1 and EACH < 4 else 1, 1, 8 // EACH])
    return tl.load(at, eviction_policy="evict_first")


@triton.jit
def _load_factors(
    scales: tl.tensor,
    expert: tl.tensor,
    top_row: tl.tensor,
    first: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """What multiplies each run of 8. A tile's rows lie within one block of scales."""
    if scales is None:
        factors = 1.0
    elif LAYOUT.BLOCK_STRIDE:
        column = first + 8 * tl.arange(0, BLOCK_K // 8)[None, None, :]
        factors = parts.load_scales(scales, expert, top_row, column, LAYOUT)
    else:
        row = top_row + tl.arange(0, BLOCK_N)[None, :, None]
        factors = parts.load_scales(scales, expert, row, 0, LAYOUT)
    return factors


@triton.jit
def _sum_runs(
    w: tl.tensor, values: tl.tensor, factors: tl.tensor, LAYOUT: tl.constexpr, PACKED: tl.constexpr
) -> tl.tensor:
    """A thread's share of a row's sum, for each run of 8 products."""
    SLOTS: tl.constexpr = w.shape[0]
    N: tl.constexpr = w.shape[1]
    RUNS: tl.constexpr = values.shape[2] // 8
    HALVES: tl.constexpr = w.shape[2] == RUNS * 4
    if PACKED and HALVES and values.dtype == tl.bfloat16 and RUNS >= LEAST_RUNS:
        sums = quads.sum_runs(w, values)
    elif w.dtype == tl.int32 and not HALVES:
        narrowed = packed.narrow(tl.reshape(values.to(tl.float32), [SLOTS, RUNS * 8]), LAYOUT.FP8)
        inputs: tl.tuple = ()
        for index in tl.static_range(4):
            word = tl.broadcast_to(tl.reshape(narrowed[index], [SLOTS, 1, RUNS]), [SLOTS, N, RUNS])
            inputs = inputs + (tl.reshape(word, [SLOTS * N, RUNS]),)  # noqa: RUF005
        sums = packed.sum_runs(tl.reshape(w, [SLOTS * N, RUNS * 2]), inputs, LAYOUT.FP8)
        sums = tl.reshape(sums, [SLOTS, N, RUNS])
        factors *= tl.reshape(narrowed[4], [SLOTS, 1, RUNS])
    else:
        if HALVES:
            w = tl.interleave(w.to(tl.int16), (w >> 16).to(tl.int16)).to(values.dtype, bitcast=True)
        sums = tl.sum(tl.reshape(widen(w, LAYOUT) * values.to(tl.float32), [SLOTS, N, RUNS, 8]), 3)
        if LAYOUT.FP8:
            factors *= FP8_SHORTFALL
    return sums * factors


@triton.jit
def _up_tile(
    normed: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    expert: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PACKED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    K: tl.constexpr = LAYOUT.K
    top_row = tl.program_id(0) * BLOCK_N
    lane = tl.arange(0, BLOCK_N)[None, :, None]
    gate_row, up_row = parts.gated_row(top_row, 0, LAYOUT), parts.gated_row(top_row, 1, LAYOUT)
    held: tl.tuple = ()
    for first in tl.static_range(0, K, BLOCK_K):
        step = (
            _load_weights(weight, expert, gate_row + lane, first, LAYOUT, BLOCK_K, PACKED),
            _load_weights(weight, expert, up_row + lane, first, LAYOUT, BLOCK_K, PACKED),
            _load_factors(scales, expert, gate_row, first, LAYOUT, BLOCK_N, BLOCK_K),
            _load_factors(scales, expert, up_row, first, LAYOUT, BLOCK_N, BLOCK_K),
        )
        held = held + (step,)  # noqa: RUF005 (Triton 3.4 cannot unpack a tuple here)
    await_previous(OVERLAP)  # if for the second time, it still keeps all loads before the sums
    release_next(OVERLAP)
    gate = tl.zeros([1, BLOCK_N, BLOCK_K // 8], tl.float32)
    up = gate
    for index in tl.static_range(K // BLOCK_K):
        values = tl.load(normed + index * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :])
        gate += _sum_runs(held[index][0], values, held[index][2], LAYOUT, PACKED)
        up += _sum_runs(held[index][1], values, held[index][3], LAYOUT, PACKED)
    gate, up = tl.split(tl.sum(tl.join(gate, up), 2))
    at = out + top_row + tl.arange(0, BLOCK_N)[None, :]
    tl.store(at, (silu(gate) * up).to(out.dtype.element_ty))


@triton.jit
def up_by_row(
    normed: tl.tensor,
    keys: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    shared_weight: tl.tensor,
    shared_scales: tl.tensor,
    inner: tl.tensor,  # (rows, TOP + 1, WIDTH), with the shared expert's last
    SIZES: tl.constexpr,
    ROUTED: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PACKED: tl.constexpr,
    WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, slot = tl.program_id(1), tl.program_id(2) - 1
    normed += row * SIZES.HIDDEN
    inner += row * (SIZES.TOP + 1) * SIZES.WIDTH
    if slot < 0:  # the first to start, since its weights need no router
        _up_tile(
            normed, shared_weight, shared_scales, inner + SIZES.TOP * SIZES.WIDTH, slot * 0,
            SHARED, BLOCK_N, BLOCK_K, PACKED, OVERLAP,
        )  # fmt: skip
    else:
        await_previous(OVERLAP)
        release_next(OVERLAP)
        pieces = choice.load_keys(keys + row * SIZES.EXPERTS, SIZES, WARPS, "")
        expert = choice.expert_in(slot, pieces, SIZES)
        _up_tile(
            normed, weight, scales, inner + slot * SIZES.WIDTH, expert,
            ROUTED, BLOCK_N, BLOCK_K, PACKED, OVERLAP,
        )  # fmt: skip


@triton.jit
def down_by_row(
    inner: tl.tensor,
    keys: tl.tensor,
    opening: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    shared_weight: tl.tensor,
    shared_scales: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    SIZES: tl.constexpr,
    ROUTED: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PACKED: tl.constexpr,
    WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = SIZES.WIDTH
    LANES: tl.constexpr = SIZES.TOP_LANES
    top_row, row = tl.program_id(0) * BLOCK_N, tl.program_id(1)
    feature = top_row + tl.arange(0, BLOCK_N)
    lane, only = feature[None, :, None], row * 0
    release_next(OVERLAP)
    pieces = choice.load_keys(keys + row * SIZES.EXPERTS, SIZES, WARPS, ".cg")
    shared_share = tl.load(opening + row, cache_modifier=".cg")
    experts, shares = choice.choose(pieces, SIZES)
    experts, shares = experts[:, None, None], shares[:, None, None]
    held: tl.tuple = ()
    for first in tl.static_range(0, WIDTH, BLOCK_K):
        step = (
            _load_weights(weight, experts, lane, first, ROUTED, BLOCK_K, PACKED),
            _load_weights(shared_weight, only, lane, first, SHARED, BLOCK_K, False),
            _load_factors(scales, experts, top_row, first, ROUTED, BLOCK_N, BLOCK_K) * shares,
            _load_factors(shared_scales, only, top_row, first, SHARED, BLOCK_N, BLOCK_K),
        )
        held = held + (step,)  # noqa: RUF005 (Triton 3.4 cannot unpack a tuple here)
    await_previous(OVERLAP)
    added = 0.0 if residual is None else tl.load(residual + row * SIZES.HIDDEN + feature)
    inner += row * (SIZES.TOP + 1) * SIZES.WIDTH + tl.arange(0, BLOCK_K)[None, None, :]
    slot = tl.minimum(tl.arange(0, LANES), SIZES.TOP - 1)[:, None, None]
    routed = tl.zeros([LANES, BLOCK_N, BLOCK_K // 8], tl.float32)
    shared = tl.zeros([1, BLOCK_N, BLOCK_K // 8], tl.float32)
    for index in tl.static_range(WIDTH // BLOCK_K):
        values = tl.load(inner + slot * SIZES.WIDTH + index * BLOCK_K)
        # Each row of weights has its own copy, or the weights would go to meet it in shared memory.
        own = tl.load(inner + SIZES.TOP * SIZES.WIDTH + index * BLOCK_K + lane * 0)
        routed += _sum_runs(held[index][0], values, held[index][2], ROUTED, PACKED)
        shared += _sum_runs(held[index][1], own, held[index][3], SHARED, PACKED)
    total = tl.sum(tl.reshape(tl.permute(routed, (1, 0, 2)), [BLOCK_N, LANES * BLOCK_K // 8]), 1)
    total += tl.sum(tl.reshape(shared, [BLOCK_N, BLOCK_K // 8]), 1) * shared_share
    tl.store(out + row * SIZES.HIDDEN + feature, (total + added).to(out.dtype.element_ty))
