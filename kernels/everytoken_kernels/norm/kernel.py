"""Norms and gates, one pass over the data each."""

import torch
import triton
import triton.language as tl

from everytoken_kernels.card import overlap
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.primitives import await_previous, release_next, silu
from everytoken_kernels.tape import launch

_GATE_BLOCK = 2048
_HEADS = 16


@triton.jit
def _rms_norm(
    x: tl.tensor,
    added: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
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
    if added is not None:
        total = (values + tl.load(added + at, columns < WIDTH, 0.0)).to(x.dtype.element_ty)
        tl.store(x + at, total, columns < WIDTH)
        values = total.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * scale
    tl.store(out + at, values.to(out.dtype.element_ty), columns < WIDTH)


def rms_norm(x: torch.Tensor, norm: Norm, *, added: torch.Tensor | None = None) -> torch.Tensor:
    """x is (rows, width). `added` first goes into it, in place."""
    if added is not None and not (x.is_contiguous() and added.is_contiguous()):
        raise ValueError("both terms of a sum must be contiguous")
    x = x.contiguous()
    out = torch.empty_like(x)
    block = triton.next_power_of_2(x.shape[1])
    _rms_norm[(len(x),)](
        x,
        added,
        norm.weight,
        out,
        norm.eps,
        WIDTH=x.shape[1],
        BLOCK=block,
        num_warps=8,
        **overlap(),
    )
    return out


@triton.jit
def _silu_and_mul(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    release_next(OVERLAP)
    await_previous(OVERLAP)
    gate = tl.load(x + 2 * row * WIDTH + columns, columns < WIDTH)
    up = tl.load(x + (2 * row + 1) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, (silu(gate) * up).to(up.dtype), columns < WIDTH)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    """x is (rows, 2 * width): the gate, then what it multiplies."""
    rows, width = len(x), x.shape[1] // 2
    out = x.new_empty((rows, width))
    grid = (rows * triton.cdiv(width, _GATE_BLOCK),)
    _silu_and_mul[grid](x.contiguous(), out, WIDTH=width, BLOCK=_GATE_BLOCK, **overlap())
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
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, HEAD)[None, :]
    at = x + (token * HEADS + head) * HEAD + dims
    release_next(OVERLAP)
    scale = tl.load(weight + dims).to(tl.float32)
    await_previous(OVERLAP)
    values = tl.load(at, head < HEADS, 0.0).to(tl.float32)
    opening = silu(tl.load(gate + token * gate_stride + head * HEAD + dims, head < HEADS, 0.0))
    values *= tl.rsqrt(tl.sum(values * values, 1) / HEAD + eps)[:, None]
    values *= scale * opening
    tl.store(at, values.to(x.dtype.element_ty), head < HEADS)


def gated_norm_(x: torch.Tensor, gate: torch.Tensor, norm: Norm) -> None:
    """In place. x is (tokens, heads, head), and the gate (tokens, heads * head)."""
    tokens, heads, head = x.shape
    if not x.is_contiguous() or gate.stride(1) != 1:
        raise ValueError("x and the gate's rows must be contiguous")
    launch(
        _gated_norm,
        (tokens, triton.cdiv(heads, _HEADS)),
        x=x,
        gate=gate,
        weight=norm.weight,
        eps=norm.eps,
        gate_stride=gate.stride(0),
        HEADS=heads,
        HEAD=head,
        BLOCK=_HEADS,
        **overlap(),
    )
