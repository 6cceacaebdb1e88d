"""Two launches quantise the input and the weight into temporaries, and a third multiplies them."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from everytoken_kernels.card import Settings, family, processors
from everytoken_kernels.eight_bit.reference import FORMATS, LEAST_PEAK, SPREAD, rotation
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.primitives import round_to_int8, silu

_SPREAD = tl.constexpr(SPREAD)
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)


@triton.jit
def _turn(
    x: tl.tensor,
    norm: tl.tensor,
    matrix: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """SIZE columns from FIRST: where they are, what they turn into, and their sum of squares."""
    at = FIRST + tl.arange(0, SIZE // _SPREAD)[:, None] * _SPREAD + tl.arange(0, _SPREAD)[None, :]
    values = tl.load(x + at, at < K, 0.0)
    wide = values.to(tl.float32)
    if norm is not None:
        values = (wide * (1.0 + tl.load(norm + at, at < K, 0.0).to(tl.float32))).to(values.dtype)
    if matrix is None:
        turned = values.to(tl.float32)
    else:
        side = tl.arange(0, _SPREAD)
        turned = tl.dot(values, tl.load(matrix + side[:, None] * _SPREAD + side[None, :]))
    return at, turned, tl.sum(wide * wide)


@triton.jit
def _store_steps(at: tl.tensor, steps: tl.tensor, real: tl.tensor) -> None:
    if at.dtype.element_ty == tl.int8:
        tl.store(at, round_to_int8(steps), real)
    else:
        tl.store(at, steps.to(at.dtype.element_ty), real)


@triton.jit
def _quantise_rows(
    x: tl.tensor,
    norm: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    MAIN: tl.constexpr,  # a row is held whole, as two powers of two
    REST: tl.constexpr,
    LARGEST: tl.constexpr,
    PAIRED: tl.constexpr,  # row i of each half goes to rows 2i and 2i + 1
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x += (row // 2 + row % 2 * (tl.num_programs(0) // 2) if PAIRED else row) * K
    main_at, main, squares = _turn(x, norm, matrix, 0, MAIN, K)
    peak = tl.maximum(tl.max(tl.abs(main)), _LEAST_PEAK)
    if REST:
        rest_at, rest, more = _turn(x, norm, matrix, MAIN, REST, K)
        peak = tl.maximum(peak, tl.max(tl.abs(rest)))
        squares += more
    gain = tl.div_rn(tl.full([], LARGEST, tl.float32), peak)  # to the last bit, as the reference
    if REST:
        _store_steps(out + row * K + rest_at, rest * gain, rest_at < K)
    _store_steps(out + row * K + main_at, main * gain, main_at < K)
    if norm is not None:
        peak *= tl.rsqrt(squares / K + eps)
    tl.store(scales + row, peak / LARGEST)


def quantise(
    x: torch.Tensor, kind: str, warps: int, norm: Norm | None = None, paired: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, k = x.shape
    dtype, largest = FORMATS[kind]
    out, scales = x.new_empty(x.shape, dtype=dtype), x.new_empty(rows, dtype=torch.float32)
    least = 16 * SPREAD  # a product has at least 16 rows
    main = max(triton.next_power_of_2(k + 1) // 2, least)
    weight, eps = norm or (None, 0.0)
    _quantise_rows[(rows,)](
        x=x,
        norm=weight,
        matrix=rotation(kind, x.device, x.dtype),
        out=out,
        scales=scales,
        eps=eps,
        K=k,
        MAIN=main,
        REST=max(triton.next_power_of_2(k - main), least) if k > main else 0,
        LARGEST=largest,
        PAIRED=paired,
        num_warps=warps * (2 if k > 8192 else 1),
    )
    return out, scales


@triton.jit
def _operand(
    source: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> tl.tensor:
    if DESCRIBED:
        tile = source.load([first, start])
    else:
        row = tl.minimum(tl.arange(0, ROWS), count - first - 1)[:, None]
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        at = source + first.to(tl.int64) * K + (row * K + columns)
        tile = tl.load(at) if K % BLOCK_K == 0 else tl.load(at, columns < K, 0.0)
    return tile


@triton.jit(do_not_specialize=["rows"])
def _multiply_8bit(
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    INTEGER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
    DESCRIBED: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    WIDTH: tl.constexpr = N // (1 + GATED)
    down = tl.cdiv(rows, BLOCK_M)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=PERSISTENT):
        # Tiles go down a band of rows before they move across, so both operands stay in cache.
        band, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
        height = tl.minimum(down - band, BAND)
        top, left = (band + within % height) * BLOCK_M, within // height * BLOCK_N
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.int32 if INTEGER else tl.float32)
        for start in range(0, K, BLOCK_K):
            a = _operand(x, top, rows, start, K, BLOCK_M, BLOCK_K, DESCRIBED)
            b = _operand(weight, left, N, start, K, BLOCK_N, BLOCK_K, DESCRIBED)
            acc = tl.dot(a, tl.trans(b), acc, out_dtype=acc.dtype)
        row = top + tl.arange(0, BLOCK_M)[:, None]
        column = left + tl.arange(0, BLOCK_N)[None, :]
        result = acc.to(tl.float32) * tl.load(x_scales + row, row < rows)
        result *= tl.load(weight_scales + column, column < N)
        if GATED:
            gate, up = tl.split(tl.reshape(result, [BLOCK_M, BLOCK_N // 2, 2]))
            gated = silu(gate) * up
        feature = left // (1 + GATED) + tl.arange(0, BLOCK_N // (1 + GATED))[None, :]
        at, real = row.to(tl.int64) * WIDTH + feature, (row < rows) & (feature < WIDTH)
        narrow = (gated if GATED else result).to(out.dtype.element_ty)
        if residual is not None:
            narrow += tl.load(residual + at, real)
        tl.store(out + at, narrow, real)


def linear_8bit(
    x: torch.Tensor,  # (rows, k), where 64 divides k
    weight: torch.Tensor,  # (n, k)
    kind: str,
    settings: Settings,
    *,
    norm: Norm | None = None,  # applied to x first
    gated: bool = False,  # SiLU of the first half of the outputs, times the second half
    residual: torch.Tensor | None = None,  # added to the output
) -> torch.Tensor:
    (rows, k), n = x.shape, len(weight)
    if k % SPREAD or weight.shape[1] != k:
        raise ValueError(f"cannot multiply {x.shape} by {weight.shape} in 8 bits")
    if not all(each is None or each.is_contiguous() for each in (x, weight, residual)):
        raise ValueError("the input, the weight and the residual must be contiguous")
    options = dict(settings)
    warps = options.pop("quantise_warps")
    out = x.new_empty((rows, n // (1 + gated)))
    b, weight_scales = quantise(weight, kind, warps, paired=gated)
    a, x_scales = quantise(x, kind, warps, norm)
    block_m, block_n, block_k = (settings[f"BLOCK_{axis}"] for axis in "MNK")
    operands = [a, b]
    if family() == "hopper" and settings["DESCRIBED"]:
        operands = [
            TensorDescriptor.from_tensor(a, [block_m, block_k]),
            TensorDescriptor.from_tensor(b, [block_n, block_k]),
        ]
    tiles = triton.cdiv(rows, block_m) * triton.cdiv(n, block_n)
    _multiply_8bit[(min(tiles, processors()) if settings["PERSISTENT"] else tiles,)](
        x=operands[0],
        weight=operands[1],
        x_scales=x_scales,
        weight_scales=weight_scales,
        residual=residual,
        out=out,
        rows=rows,
        N=n,
        K=k,
        GATED=int(gated),
        INTEGER=kind == "int8",
        **options,
    )
    return out
