"""Norms and gates, one pass over the data each."""

import torch
import triton
import triton.language as tl

from everytoken_kernels.card import overlap
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.primitives import await_previous, release_next, silu

_GATE_BLOCK = 2048
_HEADS = 16


@triton.jit
def _rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    summed: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    release_next(OVERLAP)
    scale = 1.0 + tl.load(weight + columns, columns < WIDTH).to(tl.float32)
    await_previous(OVERLAP)
    values = tl.load(x + at, columns < WIDTH, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + at, columns < WIDTH, 0.0).to(tl.float32)
        tl.store(summed + at, values.to(summed.dtype.element_ty), columns < WIDTH)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * scale
    tl.store(out + at, values.to(out.dtype.element_ty), columns < WIDTH)


def _launch_norm(
    x: torch.Tensor, residual: torch.Tensor | None, summed: torch.Tensor | None, norm: Norm
) -> torch.Tensor:
    out = x.new_empty(x.shape)
    _rms_norm[(len(x),)](
        x=x.contiguous(),
        residual=residual,
        weight=norm.weight,
        out=out,
        summed=summed,
        eps=norm.eps,
        WIDTH=x.shape[1],
        BLOCK=triton.next_power_of_2(x.shape[1]),
        num_warps=8,
        **overlap(),
    )
    return out


def rms_norm(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    """x is (rows, width)."""
    return _launch_norm(x, residual=None, summed=None, norm=norm)


def add_and_norm(
    x: torch.Tensor, residual: torch.Tensor, norm: Norm
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of their sum, and the sum."""
    summed = x.new_empty(x.shape)
    return _launch_norm(x, residual=residual.contiguous(), summed=summed, norm=norm), summed


@triton.jit
def _silu_and_mul(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + 2 * row * WIDTH + columns, columns < WIDTH)
    up = tl.load(x + (2 * row + 1) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, (silu(gate) * up).to(up.dtype), columns < WIDTH)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    """x is (rows, 2 * width): the gate, then what it multiplies."""
    rows, width = len(x), x.shape[1] // 2
    out = x.new_empty((rows, width))
    grid = (rows * triton.cdiv(width, _GATE_BLOCK),)
    _silu_and_mul[grid](x.contiguous(), out, WIDTH=width, BLOCK=_GATE_BLOCK)
    return out


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    gate_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, HEAD)[None, :]
    at = x + (token * HEADS + head) * HEAD + dims
    values = tl.load(at, head < HEADS, 0.0).to(tl.float32)
    opening = silu(tl.load(gate + token * gate_stride + head * HEAD + dims, head < HEADS, 0.0))
    values *= tl.rsqrt(tl.sum(values * values, 1) / HEAD + eps)[:, None]
    values *= tl.load(weight + dims).to(tl.float32) * opening
    tl.store(at, values.to(x.dtype.element_ty), head < HEADS)


def gated_norm_(x: torch.Tensor, gate: torch.Tensor, norm: Norm) -> None:
    """In place. x is (tokens, heads, head), and the gate (tokens, heads * head)."""
    tokens, heads, head = x.shape
    if not x.is_contiguous() or gate.stride(1) != 1:
        raise ValueError("x and the gate's rows must be contiguous")
    _gated_norm[tokens, triton.cdiv(heads, _HEADS)](
        x, gate, norm.weight, norm.eps, gate.stride(0), HEADS=heads, HEAD=head, BLOCK=_HEADS
    )
