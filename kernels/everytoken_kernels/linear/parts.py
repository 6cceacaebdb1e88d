"""What the products share: a tile's rows, 8-bit weights, and all that follows the sum.

A tile is BLOCK_N rows of the weight. In a gated weight's tile, each gate's row is followed by the
row that it multiplies.

Each of the first SPLIT_TILES tiles has SPLITS programs, which share out its columns. That fills the
card where a weight has few tiles, or a few more than a whole number of waves.

Two products can share the norm between them, which saves its launch. The first also stores its
output times the norm's gain, and each tile's sum of squares. The second divides its own result.
"""

import triton
import triton.language as tl

from everytoken_kernels.primitives import silu

# What `widen` leaves out of an FP8 value.
FP8_SHORTFALL = tl.constexpr(256.0)
# Until a norm has divided them, its values are stored this much smaller, so that they fit fp16.
HEADROOM = tl.constexpr(16.0)


@triton.jit
def weight_row(
    tile: tl.tensor, lane: tl.tensor, BLOCK_N: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """The weight's row for each lane of a tile. Lanes past the end repeat the last."""
    index = tile * BLOCK_N + lane
    if SHAPE.GATED:
        row = tl.minimum(index >> 1, SHAPE.N - 1) + (index & 1) * SHAPE.N
    else:
        row = tl.minimum(index, SHAPE.N - 1)
    return row


@triton.jit
def _program(SPLITS: tl.constexpr) -> tl.tensor:
    """Counted from the end, so that the short programs of split tiles are the last to run."""
    return tl.num_programs(0) - 1 - tl.program_id(0) if SPLITS > 1 else tl.program_id(0)


@triton.jit
def own_tile(SPLITS: tl.constexpr, SPLIT_TILES: tl.constexpr) -> tl.tensor:
    program = _program(SPLITS)
    whole = program - SPLIT_TILES * (SPLITS - 1)
    return tl.where(program < SPLIT_TILES * SPLITS, program // SPLITS, whole)


@triton.jit
def split_steps(
    STEPS: tl.constexpr, SPLITS: tl.constexpr, SPLIT_TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's first step along its tile's columns, and the one after its last."""
    split, shared = _program(SPLITS) % SPLITS, _program(SPLITS) < SPLIT_TILES * SPLITS
    first, end = split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS
    return tl.where(shared, first, 0), tl.where(shared, end, STEPS)


@triton.jit
def widen(w: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """8-bit weights in fp32, with no FP8 instruction: E4M3's bits fit inside fp16's."""
    if SHAPE.FP8:
        w = ((w.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True)
    return w.to(tl.float32)


@triton.jit
def block_scales(
    scales: tl.tensor, row: tl.tensor, column: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    block = tl.minimum(column, SHAPE.K - 1) // 128
    return tl.load(
        scales + row // SHAPE.SCALE_ROWS * SHAPE.SCALE_STRIDE + block * SHAPE.BLOCK_STRIDE
    )


@triton.jit
def row_scales(scales: tl.tensor, row: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """What multiplies a row's whole sum."""
    if scales is None or SHAPE.BLOCK_STRIDE:
        factor = SHAPE.WORTH
    else:
        factor = tl.load(scales + row * SHAPE.SCALE_STRIDE) * SHAPE.WORTH
    return factor


@triton.jit
def load_residual(
    residual: tl.tensor, row: tl.tensor, feature: tl.tensor, rows: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Asked for before the sum, so that the end need not wait for it."""
    if residual is None:
        values = 0.0
    else:
        values = tl.load(residual + row * SHAPE.N + feature, (row < rows) & (feature < SHAPE.N))
    return values


@triton.jit
def load_gains(next_norm: tl.tensor, feature: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return 0.0 if next_norm is None else tl.load(next_norm + feature, feature < SHAPE.N, 0.0)


@triton.jit
def load_squares(
    squares: tl.tensor, row: tl.tensor, lane: tl.tensor, rows: tl.tensor, SHARES: tl.constexpr
) -> tl.tuple:
    """Asked for before the sum too. They are (rows, SHARES), and of no shares without a norm."""
    shares: tl.tuple = ()
    for first in tl.static_range(0, SHARES, lane.shape[1]):
        real = (row < rows) & (first + lane < SHARES)
        loaded = tl.load(squares + row * SHARES + first + lane, real, 0.0)
        shares = shares + (loaded,)  # noqa: RUF005 (Triton 3.4 cannot unpack a tuple here)
    return shares


@triton.jit
def norm_factors(shares: tl.tuple, eps: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The second half of a shared norm: what multiplies each row's result."""
    factors = 1.0
    if len(shares) > 0:
        total = shares[0]
        for index in tl.static_range(1, len(shares)):
            total += shares[index]
        factors = HEADROOM * tl.rsqrt(tl.sum(total, 1) / SHAPE.K + eps)[:, None]
    return factors


@triton.jit
def _begin_norm(
    values: tl.tensor,
    gains: tl.tensor,
    gained: tl.tensor,
    squares: tl.tensor,
    row: tl.tensor,
    feature: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (SHAPE.N + values.shape[1] - 1) // values.shape[1]
    values = tl.where(feature < SHAPE.N, values.to(gained.dtype.element_ty).to(tl.float32), 0.0)
    store(gained, values * (1.0 + gains.to(tl.float32)) / HEADROOM, row, feature, rows, SHAPE)
    tl.store(squares + row * TILES + tile, tl.sum(values * values, 1)[:, None], row < rows)


@triton.jit
def store(
    out: tl.tensor,
    sums: tl.tensor,
    row: tl.tensor,
    feature: tl.tensor,
    rows: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    if SHAPE.GATED:
        PAIRS: tl.constexpr = (sums.shape[0], sums.shape[1] // 2, 2)
        gate, up = tl.split(tl.reshape(sums, PAIRS))
        sums = silu(gate) * up
        row, feature = tl.broadcast(row, feature >> 1)
        row, feature = tl.split(tl.reshape(row, PAIRS))[0], tl.split(tl.reshape(feature, PAIRS))[0]
    real = (row < rows) & (feature < SHAPE.N)
    tl.store(out + row * SHAPE.N + feature, sums.to(out.dtype.element_ty), real)


@triton.jit
def finish(
    sums: tl.tensor,  # (BLOCK_M, BLOCK_N), over this program's share of the columns
    added: tl.tensor,
    gains: tl.tensor,
    row: tl.tensor,  # (BLOCK_M, 1)
    lane: tl.tensor,  # (1, BLOCK_N)
    tile: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    gained: tl.tensor,
    out_squares: tl.tensor,
    partial: tl.tensor,
    arrivals: tl.tensor,
    SHAPE: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_TILES: tl.constexpr,
) -> None:
    """Store a tile. Of a split tile's programs the last does, adding the shares in one order."""
    feature = tile * sums.shape[1] + lane
    last = _program(SPLITS) >= SPLIT_TILES * SPLITS
    if SPLITS > 1:  # noqa: SIM102 (decided when compiling)
        if not last:
            SIZE: tl.constexpr = sums.shape[0] * sums.shape[1]
            group, split = _program(SPLITS) // SPLITS, _program(SPLITS) % SPLITS
            shares = partial + group * (SPLITS * SIZE) + row * sums.shape[1] + lane
            tl.store(shares + split * SIZE, sums, row < rows)
            tl.debug_barrier()
            last = tl.atomic_add(arrivals + group, 1, sem="acq_rel") == SPLITS - 1
            if last:
                tl.store(arrivals + group, 0)
                sums = tl.load(shares, row < rows, cache_modifier=".cg")
                for other in tl.static_range(1, SPLITS):
                    sums += tl.load(shares + other * SIZE, row < rows, cache_modifier=".cg")
    if last:
        store(out, sums + added, row, feature, rows, SHAPE)
        if gained is not None:
            _begin_norm(sums + added, gains, gained, out_squares, row, feature, tile, rows, SHAPE)
