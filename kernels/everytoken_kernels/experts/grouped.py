"""The expert layer on tensor cores, with the rows that chose an expert taken together.

A place is a row and one of its TOP + 1 slots, of which the shared expert has the last. Nothing is
sorted: each place has programs, which look for the other places with the same expert. The first of
every GROUP of those does the work of all, and the rest end at once.

Sums are stored by place and added in one order, so there is no counter and no atomic sum.

Weights pass through shared memory. On an H200, 8-bit weights loaded straight into the tensor cores'
registers were 3% quicker alone at 10 rows, and 9% slower between a layer's other kernels.
"""

import triton
import triton.language as tl

from everytoken_kernels.experts import choice, parts
from everytoken_kernels.experts.choice import PIECE
from everytoken_kernels.linear.parts import FP8_SHORTFALL, HEADROOM, widen
from everytoken_kernels.primitives import await_previous, release_next, sigmoid, silu

SCORED_ROWS = tl.constexpr(16)  # by one program


def _widening(pair: str) -> tl.constexpr:
    """PTX for four bytes. `pair` turns two, spread over t with their signs, into OUT."""
    halves = (
        f"prmt.b32 t, $2, 0, {spread}; {pair.replace('OUT', out)}"
        for spread, out in (("0x9180", "$0"), ("0xB3A2", "$1"))
    )
    return tl.constexpr(f"{{ .reg .b32 t, u; {' '.join(halves)} }}")


# E4M3's bits fit inside bf16's, 2^120 too small.
_FP8_TO_BF16 = _widening(
    "shl.b32 t, t, 4; and.b32 t, t, 0x87F087F0; mov.b32 u, 0x7B807B80; mul.bf16x2 OUT, t, u;"
)
# Under the exponent where a step is 1, the low seven bits less the sign bit.
_INT8_TO_BF16 = _widening(
    "lop3.b32 u, t, 0x00800080, 0x43004300, 0xEA; lop3.b32 t, t, 0x007F007F, 0x43004300, 0xEA;"
    " sub.bf16x2 OUT, t, u;"
)
_PREFETCH = tl.constexpr(
    "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;"
    " @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit(do_not_specialize=["rows"])
def score_rows(
    x: tl.tensor,
    norm: tl.tensor,
    router: tl.tensor,
    scores: tl.tensor,  # (rows, HIDDEN / BLOCK_K, EXPERTS): shares of the sum, yet to be normed
    rows: tl.tensor,
    SIZES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = SIZES.HIDDEN
    expert, split = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    row = tl.program_id(2) * SCORED_ROWS + tl.arange(0, SCORED_ROWS)[:, None]
    column = split * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    release_next(OVERLAP)
    gains = parts.load_gains(norm, column, HIDDEN) / HEADROOM
    w = tl.load(router + expert[:, None] * HIDDEN + column, expert[:, None] < SIZES.EXPERTS, 0.0)
    await_previous(OVERLAP)
    values = tl.load(x + row * HIDDEN + column, row < rows, 0.0).to(tl.float32) * gains
    sums = tl.dot(values.to(w.dtype), tl.trans(w)) * HEADROOM
    at = scores + (row * (HIDDEN // BLOCK_K) + split) * SIZES.EXPERTS + expert[None, :]
    tl.store(at, sums, (row < rows) & (expert[None, :] < SIZES.EXPERTS))


@triton.jit
def choose_for_rows(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    shared_gate: tl.tensor,
    scores: tl.tensor,
    padding: tl.tensor,
    chosen: tl.tensor,  # (rows, TOP), and -1 in a row of padding
    shares: tl.tensor,  # by place
    normed: tl.tensor,
    SIZES: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_K: tl.constexpr,  # holds a whole row
    WARPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = SIZES.HIDDEN
    EXPERTS: tl.constexpr = SIZES.EXPERTS
    row, column = tl.program_id(0), tl.arange(0, BLOCK_K)
    release_next(OVERLAP)
    gains = parts.load_gains(norm, column, HIDDEN)
    gate = tl.load(shared_gate + column, column < HIDDEN, 0.0)
    await_previous(OVERLAP)
    is_padding = tl.load(padding + row)
    sums: tl.tuple = ()
    for first in tl.static_range(0, EXPERTS, PIECE):
        expert = choice.piece_of_experts(first, WARPS)
        total = tl.zeros(expert.shape, tl.float32)
        for split in tl.static_range(SPLITS):
            at = scores + (row * SPLITS + split) * SIZES.EXPERTS + expert
            total += tl.load(at, expert < SIZES.EXPERTS, 0.0)
        sums = sums + (total,)  # noqa: RUF005 (Triton 3.4 cannot unpack a tuple here)
    values, factor = parts.load_normed(x + row * HIDDEN, gains, eps, column, HIDDEN)
    values *= factor
    tl.store(normed + row * HIDDEN + column, values.to(gate.dtype), column < HIDDEN)
    pieces: tl.tuple = ()
    for index in tl.static_range(len(sums)):
        expert = choice.piece_of_experts(index * PIECE, WARPS)
        pieces = pieces + (choice.key_of(sums[index] * factor, expert, SIZES),)  # noqa: RUF005
    experts, own = choice.choose(pieces, SIZES)
    slot = tl.arange(0, SIZES.TOP_LANES)
    tl.store(chosen + row * SIZES.TOP + slot, tl.where(is_padding, -1, experts), slot < SIZES.TOP)
    shares += row * (SIZES.TOP + 1)
    tl.store(shares + slot, tl.where(is_padding, 0.0, own), slot < SIZES.TOP)
    tl.store(shares + SIZES.TOP, sigmoid(tl.sum(values * gate.to(tl.float32))))


@triton.jit
def _find_group(
    chosen: tl.tensor,
    pair: tl.tensor,
    rows: tl.tensor,
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    CACHE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """That choice's expert, whether it is the first of a group, and the group's places or -1."""
    row, slot = tl.arange(0, ROWS), tl.arange(0, SIZES.TOP_LANES)[None, :]
    real = (row[:, None] < rows) & (slot < SIZES.TOP)
    others = tl.load(chosen + row[:, None] * SIZES.TOP + slot, real, -1, cache_modifier=CACHE)
    expert = tl.load(chosen + pair, cache_modifier=CACHE).to(tl.int32)
    places = tl.max(tl.where(others == expert, row[:, None] * (SIZES.TOP + 1) + slot, -1), 1)
    alike = (places >= 0).to(tl.int32)
    before = tl.sum(tl.where(row < pair // SIZES.TOP, alike, 0), 0)
    if ROWS > GROUP:
        rank = tl.cumsum(alike, 0) - 1 - before
        places = tl.max(tl.where(rank[None, :] == tl.arange(0, GROUP)[:, None], places, -1), 1)
    return expert, (expert >= 0) & (before % GROUP == 0), places


@triton.jit
def _prefetch(weight: tl.tensor, LAYOUT: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    """Ask for this program's gated tile to be in the L2. It pays only while the memory is idle."""
    ROWS: tl.constexpr = BLOCK_N // 2
    BYTES: tl.constexpr = weight.dtype.element_ty.primitive_bitwidth // 8
    size = tl.full([], ((ROWS - 1) * LAYOUT.STRIDE + LAYOUT.K) * BYTES, tl.int32)
    for half in tl.static_range(2):
        at = weight + parts.gated_row(tl.program_id(0) * ROWS, half, LAYOUT) * LAYOUT.STRIDE
        tl.inline_asm_elementwise(_PREFETCH, "=&r,l,r", [at, size], tl.int32, False, 1)


@triton.jit
def _load_step(
    weights: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights, and their scales if those go by blocks."""
    w = tl.load(weights, eviction_policy="evict_first")
    return w, parts.load_scales(scales, expert, row, column, LAYOUT) if LAYOUT.BLOCK_STRIDE else 1.0


@triton.jit
def _accumulate(
    acc: tl.tensor, step: tl.tuple, values: tl.tensor, LAYOUT: tl.constexpr, IN_PAIRS: tl.constexpr
) -> tl.tensor:
    w, scale = step
    if w.dtype == tl.int8:
        if IN_PAIRS:
            WIDENING: tl.constexpr = _FP8_TO_BF16 if LAYOUT.FP8 else _INT8_TO_BF16
            w = tl.inline_asm_elementwise(WIDENING, "=r,=r,r", [w], tl.bfloat16, True, 4)
        else:
            w = widen(w, LAYOUT).to(values.dtype, fp_downcast_rounding="rtz")  # exact
    right = tl.permute(values, (0, 2, 1)) if len(values.shape) == 3 else tl.trans(values)
    return acc + tl.dot(w, right) * scale if LAYOUT.BLOCK_STRIDE else tl.dot(w, right, acc)


@triton.jit
def _tile(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    expert: tl.tensor,
    places: tl.tensor,
    SIZES: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """In a gated tile, each gate's row is followed by the row that it multiplies."""
    K: tl.constexpr = LAYOUT.K
    STEP: tl.constexpr = SPLITS * BLOCK_K
    GROUP: tl.constexpr = places.shape[0]
    IN_PAIRS: tl.constexpr = PTX and x.dtype.element_ty == tl.bfloat16
    own = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    source = places
    if LAYOUT.GATED:
        own = parts.gated_row(own >> 1, own & 1, LAYOUT)
        source = places // (SIZES.TOP + 1)
    if SPLITS > 1:  # each has its own warps
        start = tl.arange(0, SPLITS)[:, None, None] * BLOCK_K
        acc = tl.zeros([SPLITS, BLOCK_N, GROUP], tl.float32)
    else:
        start = 0
        acc = tl.zeros([BLOCK_N, GROUP], tl.float32)
    column, real = start + tl.arange(0, BLOCK_K)[None, :], places[:, None] >= 0
    weights = weight + expert.to(tl.int64) * LAYOUT.EXPERT_STRIDE + own * LAYOUT.STRIDE + column
    inputs = x + source[:, None] * K + column
    factor = 1.0
    if scales is not None and not LAYOUT.BLOCK_STRIDE:
        factor = parts.load_scales(scales, expert, own, 0, LAYOUT)
    if STAGES:
        await_previous(OVERLAP)
        for first in tl.range(0, K, STEP, num_stages=STAGES):
            step = _load_step(weights + first, scales, expert, own, first + start, LAYOUT)
            acc = _accumulate(acc, step, tl.load(inputs + first, real, 0.0), LAYOUT, IN_PAIRS)
    else:
        held: tl.tuple = ()
        for first in tl.static_range(0, K, STEP):
            step = _load_step(weights + first, scales, expert, own, first + start, LAYOUT)
            held = held + (step,)  # noqa: RUF005 (Triton 3.4 cannot unpack a tuple here)
        await_previous(OVERLAP)
        for index in tl.static_range(K // STEP):
            values = tl.load(inputs + index * STEP, real, 0.0)
            acc = _accumulate(acc, held[index], values, LAYOUT, IN_PAIRS)
    if SPLITS > 1:
        acc = tl.sum(acc, 0)
    if LAYOUT.FP8 and not IN_PAIRS:
        factor *= FP8_SHORTFALL
    sums = tl.trans(acc * factor)
    if LAYOUT.GATED:
        gate, up = tl.split(tl.reshape(sums, [GROUP, BLOCK_N // 2, 2]))
        sums = silu(gate) * up
    feature = tl.program_id(0) * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    tl.store(out + places[:, None] * LAYOUT.N + feature, sums.to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["rows"])
def grouped_product(
    x: tl.tensor,  # by row for the gated product, and by place for the other
    chosen: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    shared_weight: tl.tensor,
    shared_scales: tl.tensor,
    out: tl.tensor,  # by place
    rows: tl.tensor,
    SIZES: tl.constexpr,
    ROUTED: tl.constexpr,
    SHARED: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The gated product lets the other start only once `chosen` is whole, which reads it early.

    That early read must pass the L1 by. The gated product's does not, or thousands of warps would
    queue for a few lines of the L2.
    """
    CACHE: tl.constexpr = "" if ROUTED.GATED else ".cg"
    pair = tl.program_id(1) - tl.cdiv(rows, GROUP)
    if OVERLAP and ROUTED.GATED:
        if tl.program_id(1) == 0:
            _prefetch(shared_weight, SHARED, BLOCK_N)
        await_previous(OVERLAP)
    release_next(OVERLAP)
    if pair < 0:
        row = tl.program_id(1) * GROUP + tl.arange(0, GROUP)
        own = tl.where(row < rows, row * (SIZES.TOP + 1) + SIZES.TOP, -1)
        _tile(
            x, shared_weight, shared_scales, out, pair * 0, own,
            SIZES, SHARED, BLOCK_N, BLOCK_K, SPLITS, STAGES, PTX, OVERLAP,
        )  # fmt: skip
    if pair >= 0:  # with an else, Triton 3.8 gives each branch its own shared memory
        expert, leads, places = _find_group(chosen, pair, rows, SIZES, ROWS, GROUP, CACHE)
        if leads:
            _tile(
                x, weight, scales, out, expert, places,
                SIZES, ROUTED, BLOCK_N, BLOCK_K, SPLITS, STAGES, PTX, OVERLAP,
            )  # fmt: skip


@triton.jit
def sum_places(
    sums: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    next_norm: tl.tensor,
    gained: tl.tensor,
    squares: tl.tensor,
    SIZES: tl.constexpr,
    SLICES: tl.constexpr,  # sums of each place
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With a `next_norm` it also does that norm's first half, as `linear` would."""
    SLOTS: tl.constexpr = SIZES.TOP + 1
    tile, row = tl.program_id(0), tl.program_id(1)
    feature = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    at = row * SIZES.HIDDEN + feature
    release_next(OVERLAP)
    if next_norm is not None:
        gains = parts.load_gains(next_norm, feature, SIZES.HIDDEN) / HEADROOM
    await_previous(OVERLAP)
    total = tl.zeros([BLOCK_N], tl.float32)
    for slot in tl.static_range(SLOTS):
        place = row * SLOTS + slot
        share, own = tl.load(shares + place), tl.zeros([BLOCK_N], tl.float32)
        for part in tl.static_range(SLICES):
            own += tl.load(sums + (place * SLICES + part) * SIZES.HIDDEN + feature)
        total += tl.where(share == 0, 0.0, own * share)  # nothing has stored a padding row's
    if residual is not None:
        total += tl.load(residual + at)
    rounded = total.to(out.dtype.element_ty)
    tl.store(out + at, rounded)
    if next_norm is not None:
        total = rounded.to(tl.float32)
        tl.store(gained + at, (total * gains).to(rounded.dtype))
        tl.store(squares + row * (SIZES.HIDDEN // BLOCK_N) + tile, tl.sum(total * total))
