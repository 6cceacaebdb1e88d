"""Each GEMM kernel's grid and arguments.

A side weight's tiles are the first, so that they add no wave at the end: they start first, or else
they are split.
"""

import functools
from typing import NamedTuple

import torch
import triton

from everytoken_kernels.card import overlap
from everytoken_kernels.linear.forms import Copied, Matrix, Vector
from everytoken_kernels.linear.matrix import matrix_product
from everytoken_kernels.linear.vector import vector_product
from everytoken_kernels.linear.weights import SCALE_BLOCK, Shape
from everytoken_kernels.norm.reference import Norm


class Operands(NamedTuple):
    """By the names that all three kernels give them."""

    x: torch.Tensor
    weight: torch.Tensor
    scales: torch.Tensor | None
    out: torch.Tensor
    side_weight: torch.Tensor | None
    side_scales: torch.Tensor | None
    side_out: torch.Tensor | None
    residual: torch.Tensor | None
    SHAPE: Shape
    SIDE: Shape | None


class SharedNorms(NamedTuple):
    """The norm that a product of several rows ends, and the one that it begins."""

    squares: torch.Tensor | None
    SHARES: int
    eps: float
    next_norm: torch.Tensor | None
    gained: torch.Tensor | None
    out_squares: torch.Tensor | None


class _Shares(NamedTuple):
    """Which program does what."""

    partial: torch.Tensor | None
    arrivals: torch.Tensor | None
    SIDE_TILES: int
    SPLITS: int
    SPLIT_TILES: int


def count_tiles(shape: Shape | None, block_n: int) -> int:
    return triton.cdiv(shape.N * (1 + shape.GATED), block_n) if shape else 0


def launch_vector(given: Operands, tile: Vector, *, norm: Norm | None) -> None:
    side_n = tile.BLOCK_N
    if tile.PACKED:
        _check_runs(given)
        side_n //= 2  # a tile in 16 bits must not need more registers than those in 8
    side_tiles = count_tiles(given.SIDE, side_n)
    vector_product[(side_tiles + triton.cdiv(given.SHAPE.N, tile.BLOCK_N),)](
        **given._asdict(),
        **tile._asdict(),
        norm=norm.weight if norm else None,
        eps=norm.eps if norm else 0.0,
        SIDE_TILES=side_tiles,
        SIDE_N=side_n,
        # Where warps take different rows, each loads x itself, or the weights would go to meet it
        # in shared memory.
        SPREAD=tile.num_warps * 32 * 8 > tile.BLOCK_K,
        **overlap(),
    )


def launch_matrix(
    given: Operands, tile: Matrix, *, norms: SharedNorms, arrivals: torch.Tensor
) -> None:
    blocked = any(each and each.BLOCK_STRIDE for each in (given.SHAPE, given.SIDE))
    if blocked and SCALE_BLOCK % tile.BLOCK_K:
        raise ValueError(f"a step of {tile.BLOCK_K} columns would cross a block of scales")
    programs, shares = _share_out(given, tile, arrivals)
    matrix_product[(programs,)](
        **given._asdict(),
        **norms._asdict(),
        **shares._asdict(),
        rows=len(given.x),
        BLOCK_M=tile.BLOCK_M,
        BLOCK_N=tile.BLOCK_N,
        BLOCK_K=tile.BLOCK_K,
        STAGES=tile.STAGES,
        num_warps=tile.num_warps,
        **overlap(),
    )


def launch_copied(
    given: Operands, tile: Copied, *, norms: SharedNorms, arrivals: torch.Tensor
) -> None:
    # Hopper's kernel is imported late because it needs a newer Triton than the rest.
    from everytoken_kernels.linear.copied_hopper import copied_product, describe

    _check_runs(given)
    # A run is 128 bytes of the narrower weight. In 8 bits that is the width of a block of scales.
    run = 64 if given.scales is None and given.side_scales is None else SCALE_BLOCK
    fold, side, side_k = max(1, 64 // tile.BLOCK_N), given.side_weight, tile.BLOCK_K
    if tile.BLOCK_K % (fold * run):
        raise ValueError(f"a step of {side_k} columns is no whole number of {fold} runs of {run}")
    if side is not None and side.element_size() > given.weight.element_size():
        side_k = max(side_k // 2, fold * run)  # it must fit the same buffers
    view = functools.partial(describe, fold=fold, run=run)
    viewed = given._replace(
        x=view(given.x, rows=tile.BLOCK_M),
        weight=view(given.weight, rows=tile.BLOCK_N, gated=bool(given.SHAPE.GATED)),
        side_weight=None if side is None else view(side, rows=tile.BLOCK_N),
    )
    programs, shares = _share_out(given, tile, arrivals)
    copied_product[(programs,)](
        **viewed._asdict(),
        **norms._asdict(),
        **shares._asdict(),
        rows=len(given.x),
        BLOCK_M=tile.BLOCK_M,
        BLOCK_N=tile.BLOCK_N,
        BLOCK_K=tile.BLOCK_K,
        SIDE_K=side_k,
        BUFFERS=tile.BUFFERS,
        PACE=tile.PACE,
        num_warps=tile.num_warps,
        launch_pdl=True,
    )


def _check_runs(given: Operands) -> None:
    """Hopper's products load 16 bytes at a time, and would fault the card on a stray address."""
    for matrix in (each for each in (given.x, given.weight, given.side_weight) if each is not None):
        if matrix.shape[1] % SCALE_BLOCK or matrix.stride(0) % 16 or matrix.data_ptr() % 16:
            raise ValueError(f"{matrix.shape} by {matrix.stride()} has no aligned runs of 128")


def _share_out(
    given: Operands, tile: Matrix | Copied, arrivals: torch.Tensor
) -> tuple[int, _Shares]:
    side_tiles = count_tiles(given.SIDE, tile.BLOCK_N)
    tiles = side_tiles + count_tiles(given.SHAPE, tile.BLOCK_N)
    splits = min(tile.SPLITS, triton.cdiv(given.SHAPE.K, tile.BLOCK_K))
    shared = min(tile.SPLIT_TILES, tiles, len(arrivals)) if splits > 1 else 0
    room = shared * splits * tile.BLOCK_M * tile.BLOCK_N
    return tiles + shared * (splits - 1), _Shares(
        partial=given.x.new_empty(room, dtype=torch.float32) if shared else None,
        arrivals=arrivals if shared else None,
        SIDE_TILES=side_tiles,
        SPLITS=splits if shared else 1,
        SPLIT_TILES=shared,
    )
