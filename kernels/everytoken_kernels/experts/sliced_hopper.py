"""Both products of experts in FP8 by block, in one launch for Hopper cards, in Gluon.

A program takes a slice of one expert's width: those rows of the gated matrix, then those columns of
the other. So no program waits for another, and the copy engine never pauses between the two.

Weights go from shared memory to the tensor cores as they lie, so the inputs must be FP8 too. Each
is the sum of two terms, which hold a bf16's bits between them and take two columns of the product.

Places and groups are as in `grouped`. Each program finds its own among `score_row`'s keys.
"""

import torch
from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from everytoken_kernels.experts import choice, parts
from everytoken_kernels.gluon_names import barrier
from everytoken_kernels.primitives import await_previous, release_next, silu

GROUP = gl.constexpr(4)  # rows, whose terms fill the narrowest product
_HEIGHT = gl.constexpr(64)  # of a piece of weights
_RUN = gl.constexpr(128)  # its columns, which share a scale
_PIECES = gl.constexpr(4)  # in a buffer
_NOWHERE = gl.constexpr(1 << 30)  # after every place
_LOW = gl.constexpr(16.0)  # multiplies the second term, or much of it would be subnormal

_BYTES = gl.constexpr(gl.NVMMASharedLayout(128, 8, rank=2))
_LIST = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_TABLE = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 32]))
_BY_ROW = gl.constexpr(  # the same, once a row's terms are added
    gl.DistributedLinearLayout(
        [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4]
    )
)
# In these, each warp has rows of its own.
_KEYS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))
_INPUTS = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0]))
_INNER = gl.constexpr(gl.BlockedLayout([4, 1], [32, 1], [1, 4], [0, 1]))


def describe(values: torch.Tensor) -> TensorDescriptor:
    """The copy engine's view of a stack, in pieces."""
    rows = values.view(-1, values.shape[2])
    return TensorDescriptor.from_tensor(rows, [_HEIGHT.value, _RUN.value], _BYTES.value)


@gluon.jit
def _find_group(
    keys: gl.tensor,
    padding: gl.tensor,
    shares: gl.tensor,
    pair: gl.tensor,
    rows: gl.tensor,
    SIZES: gl.constexpr,
    ROWS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """That choice's expert, whether it is the first of a group, and the group's places or -1.

    It also stores the choice's share.
    """
    TOP: gl.constexpr = SIZES.TOP
    own_row, own_slot = pair // TOP, pair % TOP
    each = gl.arange(0, next_power_of_2(SIZES.EXPERTS), gl.SliceLayout(0, _KEYS))
    row = gl.arange(0, ROWS, gl.SliceLayout(1, _KEYS))
    keys = keys.to(gl.pointer_type(gl.uint32))
    is_idle, is_own_idle = gl.load(padding + row, row < rows, True), gl.load(padding + own_row)
    await_previous(True)
    own = gl.load(keys + own_row * SIZES.EXPERTS + each, each < SIZES.EXPERTS, 0)
    real = (row < rows)[:, None] & (each < SIZES.EXPERTS)[None, :]
    every = gl.load(keys + row[:, None] * SIZES.EXPERTS + each[None, :], real, 0)
    barrier()  # or the second load would wait for the search
    key = gl.max(own, 0)
    own_key, best, total = key, choice.score_of(key, SIZES), 1.0
    for slot in gl.static_range(1, TOP):
        key += gl.max(own - key, 0)  # those below it wrap around to be the largest
        own_key = gl.where(slot == own_slot, key, own_key)
        total += gl.exp(choice.score_of(key, SIZES) - best)
    expert, place = choice.expert_of(own_key, SIZES), own_row * (TOP + 1) + own_slot
    theirs = gl.load(keys + row * SIZES.EXPERTS + expert, row < rows, 0)
    slots = gl.sum((every > theirs[:, None]).to(gl.int32), 1)
    places = gl.where((slots < TOP) & ~is_idle, row * (TOP + 1) + slots, _NOWHERE)
    places = gl.convert_layout(places, gl.SliceLayout(0, _KEYS))
    member = gl.arange(0, GROUP, gl.SliceLayout(1, _INPUTS))
    group, last = gl.full_like(member, 0) + place, place
    for index in gl.static_range(1, GROUP):
        last = gl.min(gl.where(places > last, places, _NOWHERE), 0)
        group = gl.where(member == index, last, group)
    share = gl.exp(choice.score_of(own_key, SIZES) - best) / total
    gl.store(shares + place, gl.where(is_own_idle, 0.0, share), gl.program_id(0) == 0)
    leads = (gl.sum((places < place).to(gl.int32), 0) % GROUP == 0) & ~is_own_idle
    return expert, leads, gl.where(group < _NOWHERE, group, -1)


@gluon.jit
def _up_corner(
    piece: gl.tensor, UP: gl.constexpr, SLICE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A piece's first row and column. They run along a band of the gate, then of the other half."""
    band = piece // (UP.K // _RUN)
    feature = gl.program_id(0) * SLICE + band // 2 * _HEIGHT
    return parts.gated_row(feature, band % 2, UP), piece % (UP.K // _RUN) * _RUN


@gluon.jit
def _down_corner(piece: gl.tensor, SLICE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    RUNS: gl.constexpr = SLICE // _RUN
    return piece // RUNS * _HEIGHT, gl.program_id(0) * SLICE + piece % RUNS * _RUN


@gluon.jit
def _load_scales(
    scales: gl.tuple, expert: gl.tensor, UP: gl.constexpr, DOWN: gl.constexpr, SLICE: gl.constexpr
) -> gl.tensor:
    """Each piece's. Two thirds of the pieces are the gated product's."""
    THIRD: gl.constexpr = SLICE * UP.K // (_HEIGHT * _RUN)
    piece = gl.arange(0, next_power_of_2(3 * THIRD), gl.BlockedLayout([1], [32], [4], [0]))
    row, column = _up_corner(piece % (2 * THIRD), UP, SLICE)
    up = parts.load_scales(scales[0], expert, row, column, UP)
    row, column = _down_corner(piece % THIRD, SLICE)
    down = parts.load_scales(scales[1], expert, row, column, DOWN)
    return gl.where(piece < 2 * THIRD, up, down)


@gluon.jit
def _fill(feed: gl.tuple, step: gl.tensor, UP: gl.constexpr, SLICE: gl.constexpr) -> None:
    """Ask for a step's pieces, if there is such a step."""
    THIRD: gl.constexpr = SLICE * UP.K // (_HEIGHT * _RUN * _PIECES)
    up, down, expert, ring, filled = feed
    slot = step % filled.shape[0]
    mbarrier.expect(filled.index(slot), _PIECES * _HEIGHT * _RUN, pred=step < 3 * THIRD)
    if step < 2 * THIRD:
        row, column = _up_corner(step * _PIECES, UP, SLICE)
        for piece in gl.static_range(_PIECES):
            at = [expert * 2 * UP.N + row, column + piece * _RUN]
            buffer = ring.index(slot * _PIECES + piece)
            tma.async_copy_global_to_shared(up, at, filled.index(slot), buffer)
    elif step < 3 * THIRD:
        for piece in gl.static_range(_PIECES):
            row, column = _down_corner((step - 2 * THIRD) * _PIECES + piece, SLICE)
            at, buffer = [expert * UP.K + row, column], ring.index(slot * _PIECES + piece)
            tma.async_copy_global_to_shared(down, at, filled.index(slot), buffer)


@gluon.jit
def _split(values: gl.tensor) -> tuple[gl.shared_memory_descriptor, gl.tensor]:
    """Each row's two terms, a run at a time, and what must multiply their products."""
    RUNS: gl.constexpr = values.shape[1] // _RUN
    FLAT: gl.constexpr = [RUNS * 2 * GROUP, _RUN]
    largest = gl.maximum(gl.max(gl.abs(values), 1), 2.0**-100)
    factor = (largest.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True) / 128
    values *= (1 / factor)[:, None]  # a power of two, which leaves them under 256
    # Rounded by its bits: the assembler of Triton 3.6 loses an FP8 value that is widened again.
    high = (values.to(gl.int32, bitcast=True) + 0x80000 & -0x100000).to(gl.float32, bitcast=True)
    both = gl.join(high.to(gl.float8e4nv), ((values - high) * _LOW).to(gl.float8e4nv))
    both = both.reshape([GROUP, RUNS, _RUN, 2]).permute((1, 0, 3, 2))
    terms = gl.allocate_shared_memory(gl.float8e4nv, [RUNS, 2 * GROUP, _RUN], _BYTES)
    terms._reinterpret(terms.dtype, FLAT, _BYTES).store(both.reshape(FLAT))
    hopper.fence_async_shared()
    barrier()
    return terms, gl.convert_layout(factor, gl.SliceLayout(0, _BY_ROW))[None, :]


@gluon.jit
def _by_row(sums: gl.tensor) -> gl.tensor:
    high, low = gl.split(sums.reshape([_HEIGHT, GROUP, 2]))
    return gl.convert_layout(high + low * (1 / _LOW), _BY_ROW, assert_trivial=True)


@gluon.jit
def _multiply(
    feed: gl.tuple,
    terms: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    step: gl.tensor,
    RUNS: gl.constexpr,  # of the input
    UP: gl.constexpr,
    SLICE: gl.constexpr,
) -> gl.tuple:
    """The product of each piece of a step, whose buffer then goes to a later one."""
    ring, filled = feed[3], feed[4]
    BUFFERS: gl.constexpr = filled.shape[0]
    slot = step % BUFFERS
    mbarrier.wait(filled.index(slot), step // BUFFERS & 1)
    pending: gl.tuple = ()
    for piece in gl.static_range(_PIECES):
        left = ring.index(slot * _PIECES + piece)
        right = terms.index((step * _PIECES + piece) % RUNS).permute((1, 0))
        sums = gl.zeros([_HEIGHT, 2 * GROUP], gl.float32, _SUMS)
        sums = hopper.warpgroup_mma(left, right, sums, use_acc=False, is_async=True)
        pending = pending + (sums,)  # noqa: RUF005 (Triton cannot unpack a tuple here)
    done = hopper.warpgroup_mma_wait(0, deps=pending)
    barrier()
    _fill(feed, step + BUFFERS, UP, SLICE)
    products: gl.tuple = ()
    for piece in gl.static_range(_PIECES):
        scale = scales.index(step * _PIECES + piece).load(gl.SliceLayout(0, _SUMS))
        products = products + (done[piece] * scale[None, :],)  # noqa: RUF005
    return products


@gluon.jit
def _serve(
    feed: gl.tuple,
    by_piece: gl.tensor,
    normed: gl.tensor,
    sums: gl.tensor,
    places: gl.tensor,
    SIZES: gl.constexpr,
    UP: gl.constexpr,
    SLICE: gl.constexpr,
) -> None:
    """One group's slice, whose first buffers have been asked for."""
    HIDDEN: gl.constexpr = SIZES.HIDDEN
    STEPS: gl.constexpr = HIDDEN // (_RUN * _PIECES)  # along a band
    BANDS: gl.constexpr = SLICE // _HEIGHT
    RUNS: gl.constexpr = SLICE // _RUN
    column = gl.arange(0, next_power_of_2(HIDDEN), gl.SliceLayout(0, _INPUTS))[None, :]
    at = normed + places[:, None] // (SIZES.TOP + 1) * HIDDEN + column
    values = gl.load(at, (places[:, None] >= 0) & (column < HIDDEN), 0.0).to(gl.float32)
    terms, factor = _split(values)
    scales = gl.allocate_shared_memory(gl.float32, [by_piece.shape[0], 1], _LIST)
    scales._reinterpret(gl.float32, by_piece.shape, _LIST).store(by_piece)
    inner = gl.allocate_shared_memory(gl.float32, [BANDS, _HEIGHT, GROUP], _TABLE)
    for band in range(BANDS):
        halves: gl.tuple = ()
        for half in gl.static_range(2):
            acc = gl.zeros([_HEIGHT, 2 * GROUP], gl.float32, _SUMS)
            for step in range((2 * band + half) * STEPS, (2 * band + half + 1) * STEPS):
                products = _multiply(feed, terms, scales, step, HIDDEN // _RUN, UP, SLICE)
                for piece in gl.static_range(_PIECES):
                    acc += products[piece]
            halves = halves + (_by_row(acc) * factor,)  # noqa: RUF005
        inner.index(band).store(silu(halves[0]) * halves[1])
    barrier()
    values = inner._reinterpret(gl.float32, [SLICE, GROUP], _TABLE).load(_INNER).permute((1, 0))
    terms, factor = _split(values)
    own = gl.convert_layout(places, gl.SliceLayout(0, _BY_ROW))[None, :]
    out = sums + (own * gl.num_programs(0) + gl.program_id(0)) * HIDDEN
    out += gl.arange(0, _HEIGHT, gl.SliceLayout(1, _BY_ROW))[:, None]
    for step in range(2 * BANDS * STEPS, 3 * BANDS * STEPS):
        products = _multiply(feed, terms, scales, step, RUNS, UP, SLICE)
        for first in gl.static_range(0, _PIECES, RUNS):
            acc = products[first]
            for piece in gl.static_range(first + 1, first + RUNS):
                acc += products[piece]
            gl.store(out, _by_row(acc) * factor, own >= 0)
            out += _HEIGHT


@gluon.jit(do_not_specialize=["rows"])
def sliced_experts(
    normed: gl.tensor,
    keys: gl.tensor,
    opening: gl.tensor,
    padding: gl.tensor,
    up: gl.tensor,
    down: gl.tensor,
    scales: gl.tuple,
    shared_up: gl.tensor,
    shared_down: gl.tensor,
    shared_scales: gl.tuple,
    sums: gl.tensor,  # (places, slices, HIDDEN)
    shares: gl.tensor,  # by place
    rows: gl.tensor,
    SIZES: gl.constexpr,
    UP: gl.constexpr,
    DOWN: gl.constexpr,
    SHARED_UP: gl.constexpr,
    SHARED_DOWN: gl.constexpr,
    ROWS: gl.constexpr,
    SLICE: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> None:
    ring = gl.allocate_shared_memory(up.dtype, [BUFFERS * _PIECES, _HEIGHT, _RUN], _BYTES)
    filled = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(BUFFERS):
        mbarrier.init(filled.index(slot), count=1)
    hopper.fence_async_shared()
    barrier()
    pair = gl.program_id(1) - gl.cdiv(rows, GROUP)
    if pair < 0:  # the first to start, since its weights need no router
        row = gl.program_id(1) * GROUP + gl.arange(0, GROUP, gl.SliceLayout(1, _INPUTS))
        own = (row + 1) * (SIZES.TOP + 1) - 1
        places = gl.where(gl.load(padding + row, row < rows, True), -1, own)
        up, down, expert, leads = shared_up, shared_down, pair * 0, gl.max(places, 0) >= 0
        for step in range(gl.where(leads, BUFFERS, 0)):
            _fill((up, down, expert, ring, filled), step, UP, SLICE)
        by_piece = _load_scales(shared_scales, expert, SHARED_UP, SHARED_DOWN, SLICE)
        await_previous(True)
        gl.store(shares + own, gl.load(opening + row, places >= 0, 0.0), row < rows)
    else:
        expert, leads, places = _find_group(keys, padding, shares, pair, rows, SIZES, ROWS)
        for step in range(gl.where(leads, BUFFERS, 0)):
            _fill((up, down, expert, ring, filled), step, UP, SLICE)
        by_piece = _load_scales(scales, expert, UP, DOWN, SLICE)
    release_next(True)
    if leads:
        _serve((up, down, expert, ring, filled), by_piece, normed, sums, places, SIZES, UP, SLICE)
