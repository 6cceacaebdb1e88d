"""The product of a few rows for Hopper cards, in Gluon, with no use of shared memory until the end.

Each warp takes 128 columns of the tile at a time, and loads weights and inputs straight into the
registers that the tensor cores read. So it streams as the one-row product does, and can fuse the
norm as that does.

The tensor cores take 8 rows of input. Fewer are folded: each row fills 2 or 4 lanes with as many
runs of its columns, each row of weights does too, and only products of like lanes are kept.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from everytoken_kernels.linear import parts
from everytoken_kernels.linear.words import RUN, interleave, times_one_plus, values_of, widen_pair
from everytoken_kernels.primitives import await_previous, release_next

# Triton has no words for this: past L1, first out of L2, and 256 bytes at a time from memory.
_STREAM = gl.constexpr(
    """{ .reg .pred p; .reg .b64 policy;
    createpolicy.fractional.L2::evict_first.b64 policy, 1.0; setp.ne.s32 p, $8, 0;
    mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
    @p ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4], policy; }"""
)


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


@gluon.jit
def _runs(
    RUNS: gl.constexpr, LANES: gl.constexpr, FOLD: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Which of a step's runs each lane of each warp takes."""
    return _axis(RUNS // FOLD, 0, LAYOUT) * FOLD + _axis(LANES, 1, LAYOUT) % FOLD


@gluon.jit
def _load_runs(
    at: gl.tensor,
    run: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    RAGGED: gl.constexpr,
    STREAM: gl.constexpr = False,
) -> gl.tensor:
    """A step's runs from `first`, with zeros from `end` on."""
    at += first * at.shape[2]
    real = first + run < end if RAGGED else run * 0 == 0
    if STREAM:
        OPERANDS: gl.constexpr = "=r,=r,=r,=r,l,l,l,l,r,r,r,r"
        words = gl.inline_asm_elementwise(
            _STREAM, OPERANDS, [at, real.to(gl.int32)], gl.int32, False, 4
        )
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
def _add_up(acc: gl.tensor, FOLD: gl.constexpr, OUTPUT: gl.constexpr) -> gl.tensor:
    """From each warp's sums by lane to (rows, features), in one pass through shared memory."""
    SUMS: gl.constexpr = acc.type.layout
    RUNS: gl.constexpr = acc.shape[0] * FOLD
    FEATURES: gl.constexpr = acc.shape[1] // FOLD
    ROWS: gl.constexpr = acc.shape[2] // FOLD
    alike = _axis(acc.shape[1], 1, SUMS) % FOLD == _axis(acc.shape[2], 2, SUMS) % FOLD
    by_run = gl.sum(
        gl.where(alike, acc, 0.0).reshape([acc.shape[0], FEATURES, FOLD, ROWS, FOLD]), 4
    )
    by_run = by_run.permute((0, 2, 3, 1)).reshape([RUNS, ROWS, FEATURES])
    GATHERED: gl.constexpr = gl.BlockedLayout(
        [RUNS, 1, 2], [1, 4, 8], [1, gl.num_warps(), 1], [2, 1, 0]
    )
    return gl.convert_layout(gl.sum(gl.convert_layout(by_run, GATHERED), 0), OUTPUT)


@gluon.jit
def _tile(
    x: gl.tensor,
    weight: gl.tensor,
    scales: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    norm: gl.tensor,
    eps: gl.tensor,
    rows: gl.tensor,
    tile: gl.tensor,
    SHAPE: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    STAGES: gl.constexpr,
    ROLLED: gl.constexpr,
) -> None:
    K: gl.constexpr = SHAPE.K
    DTYPE: gl.constexpr = x.dtype.element_ty
    WARPS: gl.constexpr = gl.num_warps()
    RUNS: gl.constexpr = BLOCK_K // RUN
    FOLD: gl.constexpr = max(8 // BLOCK_M, 1)
    X_LANES: gl.constexpr = BLOCK_M * FOLD
    W_LANES: gl.constexpr = BLOCK_N * FOLD
    PACKED: gl.constexpr = 2 if scales is None else 4  # weights in a word
    WIDTH: gl.constexpr = 4 * PACKED  # columns that a thread holds side by side
    WEIGHTS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    INPUTS: gl.constexpr = gl.BlockedLayout([1, 1, WIDTH // 2], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    OUTPUT: gl.constexpr = gl.BlockedLayout([1, 2], [4, 8], [WARPS, 1], [1, 0])
    STEPS: gl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    SPAN: gl.constexpr = STAGES if ROLLED else STEPS  # steps in one pass of the loop
    PASSES: gl.constexpr = (STEPS + SPAN - 1) // SPAN
    RAGGED: gl.constexpr = PASSES * SPAN * BLOCK_K > K or STAGES > STEPS
    END: gl.constexpr = K // RUN

    w_run = _runs(RUNS, W_LANES, FOLD, WEIGHTS)
    own = parts.weight_row(tile, _axis(W_LANES, 1, WEIGHTS) // FOLD, BLOCK_N, SHAPE).to(gl.int64)
    w_at = weight.to(gl.pointer_type(gl.int32)) + own * (SHAPE.STRIDE // PACKED)
    w_at += w_run * (RUN // PACKED) + _axis(RUN // PACKED, 2, WEIGHTS)
    release_next(True)
    loaded: gl.tuple = ()
    for stage in gl.static_range(STAGES):
        early = _load_runs(w_at, w_run, stage * RUNS, END, RAGGED, STREAM=True)
        loaded = loaded + (early,)  # noqa: RUF005 (Triton cannot unpack a tuple here)
    row = gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUTPUT))[:, None]
    lane = gl.arange(0, BLOCK_N, gl.SliceLayout(0, OUTPUT))[None, :]
    factor = parts.row_scales(scales, parts.weight_row(tile, lane, BLOCK_N, SHAPE), SHAPE)
    summed_row = parts.weight_row(tile, _axis(W_LANES, 1, SUMS) // FOLD, BLOCK_N, SHAPE)
    x_run = _runs(RUNS, X_LANES, FOLD, INPUTS)
    words = x_run * (RUN // 2) + _axis(RUN // 2, 2, INPUTS)
    x_at = x.to(gl.pointer_type(gl.int32)) + words
    x_at += gl.minimum(_axis(X_LANES, 1, INPUTS) // FOLD, rows - 1) * (K // 2)
    await_previous(True)
    added = parts.load_residual(residual, row, tile * BLOCK_N + lane, rows, SHAPE)

    acc = gl.zeros([RUNS // FOLD, W_LANES, X_LANES], gl.float32, SUMS)
    squares = gl.zeros([RUNS // FOLD, X_LANES, X_LANES], gl.float32, SUMS)
    for passed in range(PASSES):
        queue = loaded
        for place in gl.static_range(SPAN):
            step = passed * SPAN + place
            pairs = _load_runs(x_at, x_run, step * RUNS, END, RAGGED)
            if SHAPE.BLOCK_STRIDE:
                column = step * BLOCK_K + _runs(RUNS, W_LANES, FOLD, SUMS) * RUN
                scale = parts.block_scales(scales, summed_row, column, SHAPE)
            if norm is not None:
                gains = _load_runs(
                    norm.to(gl.pointer_type(gl.int32)) + words, x_run, step * RUNS, END, RAGGED
                )
                plain = values_of(pairs, DTYPE)
                squares = mma_v2(
                    _operand(plain, 0, SUMS, WIDTH), _operand(plain, 1, SUMS, WIDTH), squares
                )
                pairs = times_one_plus(pairs, gains, DTYPE)
            w = queue[place]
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
            if PASSES > 1:
                if step + STAGES < PASSES * SPAN:
                    w = _load_runs(w_at, w_run, (step + STAGES) * RUNS, END, RAGGED, STREAM=True)
            elif place + STAGES < SPAN:
                w = _load_runs(w_at, w_run, (step + STAGES) * RUNS, END, RAGGED, STREAM=True)
            queue = queue + (w,)  # noqa: RUF005
        loaded = queue[SPAN:]

    sums = _add_up(acc, FOLD, OUTPUT) * factor
    if norm is not None:
        # The norm's divisor is one number a row, so it can wait until after the product.
        diagonal = _axis(X_LANES, 1, SUMS) == _axis(X_LANES, 2, SUMS)
        total = gl.sum(_add_up(gl.where(diagonal, squares, 0.0), FOLD, OUTPUT), 1)
        sums *= gl.rsqrt(total / K + eps)[:, None]
    parts.store(out, sums + added, row, tile * BLOCK_N + lane, rows, SHAPE)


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
    rows: gl.tensor,
    SHAPE: gl.constexpr,
    SIDE: gl.constexpr,
    SIDE_TILES: gl.constexpr,
    SIDE_N: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    STAGES: gl.constexpr,
    ROLLED: gl.constexpr,
) -> None:
    tile = gl.program_id(0)
    if tile >= SIDE_TILES:
        _tile(
            x, weight, scales, residual, out, norm, eps, rows, tile - SIDE_TILES,
            SHAPE, BLOCK_M, BLOCK_N, BLOCK_K, STAGES, ROLLED,
        )  # fmt: skip
    elif SIDE_TILES:
        _tile(
            x, side_weight, side_scales, None, side_out, norm, eps, rows, tile,
            SIDE, BLOCK_M, SIDE_N, BLOCK_K, STAGES, ROLLED,
        )  # fmt: skip
