"""Matrix-vector and skinny products, which read each weight once and where it lies."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from everytoken_kernels.card import Settings, overlap
from everytoken_kernels.norm.kernel import rms_norm, silu_and_mul
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.primitives import await_previous, release_next, silu

MAX_ROWS = 16
LIBRARY: Settings = {}


@triton.jit
def _load_columns(
    at: tl.tensor, columns: tl.tensor, K: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    if K // columns.shape[1] * columns.shape[1] == K:
        values = tl.load(at + columns, eviction_policy=POLICY)
    else:
        values = tl.load(at + columns, columns < K, 0.0, eviction_policy=POLICY)
    return values


@triton.jit
def _fold(products: tl.tensor) -> tl.tensor:
    """Sum each run of 8, which one thread holds, so that the accumulator stays small."""
    return tl.sum(tl.reshape(products, [products.shape[0], products.shape[1] // 8, 8]), 2)


@triton.jit
def _load_weights(
    weight_rows: tl.tensor, columns: tl.tensor, UP: tl.constexpr, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    w = _load_columns(weight_rows, columns, K, "evict_first")
    return w, _load_columns(weight_rows + UP, columns, K, "evict_first") if UP else w


@triton.jit
def _accumulate(
    sums: tl.tuple,
    weights: tl.tuple,
    x: tl.tensor,
    norm: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    acc, up, squares = sums
    values = _load_columns(x, columns, K, "").to(tl.float32)
    if norm is not None:
        squares += _fold(values * values)
        values *= 1.0 + _load_columns(norm, columns, K, "").to(tl.float32)
    acc += _fold(weights[0].to(tl.float32) * values)
    return acc, up + _fold(weights[1].to(tl.float32) * values), squares


@triton.jit
def _multiply_and_reduce(
    x: tl.tensor,
    weight_rows: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    UP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HELD: tl.constexpr,  # tiles of weights that are loaded while the kernel before is still running
    OVERLAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    columns = tl.arange(0, BLOCK_K)[None, :]
    held: tl.tuple = ()
    for tile in tl.static_range(HELD):
        ahead = _load_weights(weight_rows, tile * BLOCK_K + columns, UP, K)
        held = held + (ahead,)  # noqa: RUF005 (Triton 3.4 cannot unpack a tuple here)
    await_previous(OVERLAP)
    zeros = tl.zeros([weight_rows.shape[0], BLOCK_K // 8], tl.float32)
    sums = (zeros, zeros, tl.zeros([1, BLOCK_K // 8], tl.float32))
    for tile in tl.static_range(HELD):
        sums = _accumulate(sums, held[tile], x, norm, tile * BLOCK_K + columns, K)
    for start in tl.range(HELD * BLOCK_K, K, BLOCK_K, num_stages=1):
        weights = _load_weights(weight_rows, start + columns, UP, K)
        sums = _accumulate(sums, weights, x, norm, start + columns, K)
    acc, up, squares = sums
    # The norm's divisor is one number, so it can wait until after the product.
    factor = 1.0 if norm is None else tl.rsqrt(tl.sum(squares) / K + eps)
    return tl.sum(acc, 1)[:, None] * factor, tl.sum(up, 1)[:, None] * factor


@triton.jit
def _matrix_product(
    x: tl.tensor,
    weight_rows: tl.tensor,
    rows: tl.tensor,
    UP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    row = tl.arange(0, BLOCK_M)[:, None]
    for start in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        values = tl.trans(tl.load(x + row * K + columns, (row < rows) & (columns < K), 0.0))
        acc = tl.dot(_load_columns(weight_rows, columns, K, "evict_first"), values, acc)
        if UP:
            w_up = _load_columns(weight_rows + UP, columns, K, "evict_first")
            up = tl.dot(w_up, values, up)
    return acc, up


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    side_weight: tl.tensor,
    side_out: tl.tensor,
    norm: tl.tensor,
    residual: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    UP: tl.constexpr = N * K * GATED
    first = tl.program_id(0) * BLOCK_N
    width = N
    if SIDE > 0:
        # The side weight's programs come first, so that they add no wave at the end.
        SIDE_SPAN: tl.constexpr = (SIDE + BLOCK_N - 1) // BLOCK_N * BLOCK_N
        on_side = first < SIDE_SPAN
        first = tl.where(on_side, first, first - SIDE_SPAN)
        width = tl.where(on_side, SIDE, N)
        if on_side:
            weight = side_weight
    weight += first.to(tl.int64) * K
    release_next(OVERLAP)
    feature = tl.arange(0, BLOCK_N)[:, None]
    weight_rows = weight + tl.minimum(feature, width - first - 1) * K
    if BLOCK_M == 1:
        HELD: tl.constexpr = STAGES - 1 if STAGES <= K // BLOCK_K else K // BLOCK_K
        acc, up = _multiply_and_reduce(x, weight_rows, norm, eps, UP, K, BLOCK_K, HELD, OVERLAP)
    else:
        await_previous(OVERLAP)
        acc, up = _matrix_product(x, weight_rows, rows, UP, K, BLOCK_M, BLOCK_N, BLOCK_K, STAGES)
    if GATED:
        acc = silu(acc) * up
    row = tl.arange(0, BLOCK_M)[None, :]
    at = row * width + first + feature
    real = (row < rows) & (first + feature < width)
    if residual is not None:
        acc += tl.load(residual + at, real).to(tl.float32)
    if SIDE > 0:
        tl.store(side_out + at, acc.to(out.dtype.element_ty), real & on_side)
        real &= ~on_side
    tl.store(out + at, acc.to(out.dtype.element_ty), real)


def linear(
    x: torch.Tensor,  # (rows, k)
    weight: torch.Tensor,  # (n, k), which may be read before the previous kernel has ended
    settings: Settings,  # LIBRARY leaves the product itself to `library`
    *,
    norm: Norm | None = None,  # applied to x first
    side_weight: torch.Tensor | None = None,  # a second, small weight for the same input
    gated: bool = False,  # SiLU of the first half of the outputs, times the second half
    residual: torch.Tensor | None = None,  # added to the output
    library: Callable[..., torch.Tensor] = torch.nn.functional.linear,
) -> tuple[torch.Tensor, ...]:
    """Return the output, and the side weight's after it if there is one."""
    if (side_weight is not None) + gated + (residual is not None) > 1:
        raise ValueError("a side weight, a gate and a residual exclude one another")
    if norm is not None and (not settings or settings["BLOCK_M"] > 1):
        x, norm = rms_norm(x, norm), None
    weights = (weight,) if side_weight is None else (weight, side_weight)
    if not settings:
        if residual is not None and len(x) > MAX_ROWS:
            return (torch.addmm(residual, x, weight.T),)
        outs = tuple(library(x, each) for each in weights)
        if residual is not None:
            outs[0].add_(residual)
        return (silu_and_mul(outs[0]),) if gated else outs

    rows, k = x.shape
    if rows > settings["BLOCK_M"] or any(each.shape[1] != k for each in weights):
        raise ValueError(f"cannot multiply {x.shape} by {weight.shape} with {settings}")
    if not all(each is None or each.is_contiguous() for each in (x, residual, *weights)):
        raise ValueError("the input, the residual and the weights must be contiguous")
    n, side = len(weight) // (1 + gated), 0 if side_weight is None else len(side_weight)
    out = x.new_empty((rows, n))
    side_out = x.new_empty((rows, side)) if side else None
    scale, eps = norm or (None, 0.0)
    _linear[(triton.cdiv(n, settings["BLOCK_N"]) + triton.cdiv(side, settings["BLOCK_N"]),)](
        *(x, weight, out, side_weight, side_out, scale, residual, eps, rows),
        N=n,
        SIDE=side,
        K=k,
        GATED=int(gated),
        **settings,
        **overlap(),
    )
    return (out,) if side_out is None else (out, side_out)
ROW_LIMITS = (1, 8, 16)  # TEMPORARY
