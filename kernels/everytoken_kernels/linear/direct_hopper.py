"""The product of a few rows for Hopper cards, in Gluon, with no use of shared memory until the end.

Each warp takes 128 columns of the tile at a time, and loads weights and inputs straight into the
registers that the tensor cores read. So it streams as the one-row product does, and can fuse the
norm as that does.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from everytoken_kernels.linear import parts
from everytoken_kernels.linear.words import interleave, times_one_plus, values_of, widen_pair
from everytoken_kernels.primitives import await_previous, release_next

RUN = gl.constexpr(128)


@gluon.jit
def _axis(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0 .. SIZE along one of three axes."""
    if AXIS == 0:
        index = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    elif AXIS == 1:
        index = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    else:
        index = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    return index


@gluon.constexpr_function
def _streaming_load(hint: int) -> str:
    qualifiers = (
        ".L1::evict_first",
        ".nc.L1::no_allocate.L2::128B",
        ".nc.L1::no_allocate.L2::256B",
        ".L1::no_allocate.L2::cache_hint.L2::256B",
    )[hint - 1]
    policy = ", e" if hint == 4 else ""
    return (
        "{ .reg .pred p; .reg .b64 e; createpolicy.fractional.L2::evict_first.b64 e, 1.0;"
        " setp.ne.s32 p, $8, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
        f" @p ld.global{qualifiers}.v4.b32 {{$0, $1, $2, $3}}, [$4]{policy}; }}"
    )


@gluon.jit
def _load_runs(
    at: gl.tensor,
    run: gl.tensor,
    step: gl.tensor,
    WORDS: gl.constexpr,
    K: gl.constexpr,
    RAGGED: gl.constexpr,
    HINT: gl.constexpr,
) -> gl.tensor:
    RUNS: gl.constexpr = run.shape[0]
    at += step * (RUNS * WORDS)
    real = step * RUNS + run < K // RUN if RAGGED else run * 0 == 0
    if HINT > 0:
        words = gl.inline_asm_elementwise(
            _streaming_load(HINT),
            "=r,=r,=r,=r,l,l,l,l,r,r,r,r",
            [at, real.to(gl.int32)],
            gl.int32,
            False,
            4,
        )
    elif HINT == 0:
        words = gl.load(at, real, 0, eviction_policy="evict_first")
    else:
        words = gl.load(at, real, 0)
    return words


@gluon.jit
def _operand(
    values: gl.tensor, SIDE: gl.constexpr, SUMS: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tensor:
    if SIDE == 1:
        values = values.permute((0, 2, 1))
    return gl.convert_layout(values, gl.DotOperandLayout(SIDE, SUMS, WIDTH), assert_trivial=True)


@gluon.jit
def _tile(
    x: gl.tensor,
    weight: gl.tensor,
    scales: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    norm: gl.tensor,
    eps: gl.tensor,
    partial: gl.tensor,
    arrivals: gl.tensor,
    rows: gl.tensor,
    tile: gl.tensor,
    SHAPE: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    SPLITS: gl.constexpr,
    STAGES: gl.constexpr,
    HINT: gl.constexpr,
) -> None:
    K: gl.constexpr = SHAPE.K
    DTYPE: gl.constexpr = x.dtype.element_ty
    WARPS: gl.constexpr = gl.num_warps()
    RUNS: gl.constexpr = BLOCK_K // RUN
    PACKED: gl.constexpr = 2 if scales is None else 4  # weights in a word
    WIDTH: gl.constexpr = 4 * PACKED  # columns that a thread holds side by side
    WEIGHTS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    INPUTS: gl.constexpr = gl.BlockedLayout([1, 1, WIDTH // 2], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    OUTPUT: gl.constexpr = gl.BlockedLayout([1, 2], [4, 8], [WARPS, 1], [1, 0])
    STEPS: gl.constexpr = (K + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K)
    RAGGED: gl.constexpr = STEPS * SPLITS * BLOCK_K > K
    first = gl.program_id(0) % SPLITS * STEPS

    w_run = _axis(RUNS, 0, WEIGHTS)
    own = parts.weight_row(tile, _axis(BLOCK_N, 1, WEIGHTS), BLOCK_N, SHAPE).to(gl.int64)
    w_at = weight.to(gl.pointer_type(gl.int32)) + own * (SHAPE.STRIDE // PACKED)
    w_at += w_run * (RUN // PACKED) + _axis(RUN // PACKED, 2, WEIGHTS)
    release_next(True)
    loaded: gl.tuple = ()
    for step in gl.static_range(STAGES if STAGES < STEPS else STEPS):
        w = _load_runs(w_at, w_run, first + step, RUN // PACKED, K, RAGGED, HINT)
        loaded = loaded + (w,)  # noqa: RUF005 (Triton cannot unpack a tuple here)
    row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUTPUT))[:, None]
    lane = gl.arange(0, BLOCK_N, gl.SliceLayout(0, OUTPUT))[None, :]
    factor = parts.row_scales(scales, parts.weight_row(tile, lane, BLOCK_N, SHAPE), SHAPE)
    summed_row = parts.weight_row(tile, _axis(BLOCK_N, 1, SUMS), BLOCK_N, SHAPE)
    x_run = _axis(RUNS, 0, INPUTS)
    words = x_run * (RUN // 2) + _axis(RUN // 2, 2, INPUTS)
    x_at = x.to(gl.pointer_type(gl.int32)) + words
    x_at += gl.minimum(_axis(BLOCK_M, 1, INPUTS), rows - 1) * (K // 2)
    await_previous(True)
    added = parts.load_residual(residual, row, tile * BLOCK_N + lane, rows, SHAPE)

    acc = gl.zeros([RUNS, BLOCK_N, BLOCK_M], gl.float32, SUMS)
    squares = gl.zeros([RUNS, BLOCK_M, BLOCK_M], gl.float32, SUMS)
    for step in gl.static_range(STEPS):
        w = loaded[step]
        pairs = _load_runs(x_at, x_run, first + step, RUN // 2, K, RAGGED, -1)
        if SHAPE.BLOCK_STRIDE:
            column = (first + step) * BLOCK_K + _axis(RUNS, 0, SUMS) * RUN
            scale = parts.block_scales(scales, summed_row, column, SHAPE)
        if norm is not None:
            gain = _load_runs(
                norm.to(gl.pointer_type(gl.int32)) + words, x_run, step, RUN // 2, K, RAGGED, -1
            )
            plain = values_of(pairs, DTYPE)
            squares = mma_v2(
                _operand(plain, 0, SUMS, WIDTH), _operand(plain, 1, SUMS, WIDTH), squares
            )
            pairs = times_one_plus(pairs, gain, DTYPE)
        if scales is None:
            wide = w
        else:
            wide = interleave(
                widen_pair(w, False, SHAPE.FP8, DTYPE), widen_pair(w, True, SHAPE.FP8, DTYPE)
            )
        left = _operand(values_of(wide, DTYPE), 0, SUMS, WIDTH)
        right = _operand(values_of(pairs, DTYPE), 1, SUMS, WIDTH)
        if SHAPE.BLOCK_STRIDE:
            acc += mma_v2(left, right, gl.zeros_like(acc)) * scale
        else:
            acc = mma_v2(left, right, acc)
        if step + STAGES < STEPS:
            w = _load_runs(w_at, w_run, first + step + STAGES, RUN // PACKED, K, RAGGED, HINT)
            loaded = loaded + (w,)  # noqa: RUF005

    # One pass through shared memory brings the warps' sums together.
    GATHERED: gl.constexpr = gl.BlockedLayout([RUNS, 1, 2], [1, 4, 8], [1, WARPS, 1], [2, 1, 0])
    sums = gl.sum(gl.convert_layout(acc.permute((0, 2, 1)), GATHERED), 0)
    sums = gl.convert_layout(sums, OUTPUT, assert_trivial=True) * factor
    if norm is not None:
        # The norm's divisor is one number a row, so it can wait until after the product.
        diagonal = _axis(BLOCK_M, 1, SUMS) == _axis(BLOCK_M, 2, SUMS)
        by_run = gl.sum(gl.where(diagonal, squares, 0.0), 2)[:, :, None]
        total = gl.convert_layout(gl.sum(gl.convert_layout(by_run, GATHERED), 0), OUTPUT)
        sums *= gl.rsqrt(total / K + eps)
    parts.finish(sums, added, row, lane, tile, rows, out, partial, arrivals, SHAPE, SPLITS)


@gluon.jit(do_not_specialize=["rows"])
def direct_product(
    x: gl.tensor,
    weight: gl.tensor,
    scales: gl.tensor,
    out: gl.tensor,
    side_weight: gl.tensor,
    side_scales: gl.tensor,
    side_out: gl.tensor,
    residual: gl.tensor,
    norm: gl.tensor,
    eps: gl.tensor,
    partial: gl.tensor,
    arrivals: gl.tensor,
    rows: gl.tensor,
    SHAPE: gl.constexpr,
    SIDE: gl.constexpr,
    SIDE_TILES: gl.constexpr,
    SIDE_N: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    SPLITS: gl.constexpr,
    STAGES: gl.constexpr,
    HINT: gl.constexpr,
) -> None:
    tile = gl.program_id(0) // SPLITS
    if tile >= SIDE_TILES:
        _tile(
            x, weight, scales, residual, out, norm, eps, partial, arrivals, rows, tile - SIDE_TILES,
            SHAPE, BLOCK_M, BLOCK_N, BLOCK_K, SPLITS, STAGES, HINT,
        )  # fmt: skip
    elif SIDE_TILES:
        _tile(
            x, side_weight, side_scales, None, side_out, norm, eps, partial, arrivals, rows, tile,
            SIDE, BLOCK_M, SIDE_N, BLOCK_K, SPLITS, STAGES, HINT,
        )  # fmt: skip
