"""Products of 1 to 64 rows, which read each weight once and where it lies.

The settings name the kernel: BLOCK_M of 1 is `vector`, with `packed` sums if PACKED; BUFFERS is
`copied_hopper`; and the rest are `matrix`. A side weight's tiles are the first, so that they add no
wave at the end: they start first, or else they are split.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton

from everytoken_kernels.card import Settings, overlap
from everytoken_kernels.linear.matrix import matrix_product
from everytoken_kernels.linear.vector import vector_product
from everytoken_kernels.linear.weights import SCALE_BLOCK, Shape, shape_of
from everytoken_kernels.norm.kernel import rms_norm, silu_and_mul
from everytoken_kernels.norm.reference import Norm

ROW_LIMITS = (1, 4, 8, 16, 32, 64)  # each range of rows has its own settings
MAX_ROWS = ROW_LIMITS[-1]
LIBRARY: Settings = {}
_MOST_SPLIT_TILES = 1024


def new_arrivals(device: torch.device | str) -> torch.Tensor:
    """Counters by which a split tile's last program knows itself. Each launch leaves them at 0.

    Two products that run at once must not share them, and vLLM runs some on a second stream.
    """
    return torch.zeros(_MOST_SPLIT_TILES, dtype=torch.int32, device=device)


def _by_library(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    gated: bool,
    residual: torch.Tensor | None,
    library: Callable[..., torch.Tensor],
) -> tuple[torch.Tensor, ...]:
    if residual is not None and len(x) > 16 and weights[0].dtype == x.dtype:
        return (torch.addmm(residual, x, weights[0].T),)
    outs = tuple(library(x, each) for each in weights)
    if residual is not None:
        outs[0].add_(residual)
    return (silu_and_mul(outs[0]),) if gated else outs


def _as_bytes(weight: torch.Tensor | None) -> torch.Tensor | None:
    """Triton refuses an FP8 pointer on a card without FP8."""
    return weight.view(torch.int8) if weight is not None and weight.element_size() == 1 else weight


def _check_runs(arguments: dict[str, Any]) -> None:
    """Hopper's products load 16 bytes at a time, and would fault the card on a stray address."""
    weights = [each for each in (arguments["weight"], arguments["side_weight"]) if each is not None]
    for matrix in (arguments["x"], *weights):
        if matrix.shape[1] % SCALE_BLOCK or matrix.stride(0) % 16 or matrix.data_ptr() % 16:
            raise ValueError(f"{matrix.shape} by {matrix.stride()} has no aligned runs of 128")


def _tiles(shape: Shape | None, block_n: int) -> int:
    return triton.cdiv(shape.N * (1 + shape.GATED), block_n) if shape else 0


def _launch_vector(arguments: dict[str, Any]) -> None:
    block_n = side_n = arguments["BLOCK_N"]
    if "PACKED" in arguments:
        _check_runs(arguments)
        side_n //= 2  # a tile in 16 bits must not need more registers than those in 8
    side_tiles = _tiles(arguments["SIDE"], side_n)
    grid = (side_tiles + triton.cdiv(arguments["SHAPE"].N, block_n),)
    # Where warps take different rows, each loads x itself, or the weights would go to meet it in
    # shared memory.
    spread = arguments["num_warps"] * 32 * 8 > arguments["BLOCK_K"]
    vector_product[grid](
        **arguments, SIDE_TILES=side_tiles, SIDE_N=side_n, SPREAD=spread, **overlap()
    )


def _share_out(arguments: dict[str, Any]) -> tuple[int]:
    """Add the arguments that say which program does what, and return the grid."""
    x, shape, block_n = arguments["x"], arguments["SHAPE"], arguments["BLOCK_N"]
    side_tiles = _tiles(arguments["SIDE"], block_n)
    tiles = side_tiles + _tiles(shape, block_n)
    splits = min(arguments["SPLITS"], triton.cdiv(shape.K, arguments["BLOCK_K"]))
    shared = min(arguments.get("SPLIT_TILES", tiles), tiles, _MOST_SPLIT_TILES) if splits > 1 else 0
    room = shared * splits * arguments["BLOCK_M"] * block_n
    arguments.update(
        partial=x.new_empty(room, dtype=torch.float32) if shared else None,
        arrivals=arguments["arrivals"] if shared else None,
        SIDE_TILES=side_tiles,
        SPLITS=splits if shared else 1,
        SPLIT_TILES=shared,
    )
    return (tiles + shared * (splits - 1),)


def _launch_copied(arguments: dict[str, Any]) -> None:
    # Hopper's kernel is imported late because it needs a newer Triton than the rest.
    from everytoken_kernels.linear.copied_hopper import copied_product, describe

    _check_runs(arguments)
    grid = _share_out(arguments)
    weight, side_weight = arguments["weight"], arguments["side_weight"]
    block_n, side_k = arguments["BLOCK_N"], arguments["BLOCK_K"]
    # A run is 128 bytes of the narrower weight. In 8 bits that is the width of a block of scales.
    run = 64 if arguments["scales"] is None and arguments["side_scales"] is None else SCALE_BLOCK
    fold = max(1, 64 // block_n)
    if side_k % (fold * run):
        raise ValueError(f"a step of {side_k} columns is no whole number of {fold} runs of {run}")
    view = functools.partial(describe, fold=fold, run=run)
    arguments["x"] = view(arguments["x"], rows=arguments["BLOCK_M"])
    arguments["weight"] = view(weight, rows=block_n, gated=arguments["SHAPE"].GATED)
    if side_weight is not None:
        arguments["side_weight"] = view(side_weight, rows=block_n)
        if side_weight.element_size() > weight.element_size():  # it must fit the same buffers
            side_k = max(side_k // 2, fold * run)
    copied_product[grid](**arguments, SIDE_K=side_k, launch_pdl=True)


def _launch_matrix(arguments: dict[str, Any]) -> None:
    blocked = any(each and each.BLOCK_STRIDE for each in (arguments["SHAPE"], arguments["SIDE"]))
    if blocked and SCALE_BLOCK % arguments["BLOCK_K"]:
        raise ValueError(f"a step of {arguments['BLOCK_K']} columns would cross a block of scales")
    grid = _share_out(arguments)
    matrix_product[grid](**arguments, **overlap())


def can_share_norm(settings: Settings) -> bool:
    """Whether it takes `squares` and `next_norm`. One row's product fuses the whole norm."""
    return settings.get("BLOCK_M", 1) > 1


def linear(
    x: torch.Tensor,  # (rows, k)
    weight: torch.Tensor,  # (n, k), which may be read before the previous kernel has ended
    settings: Settings,  # LIBRARY leaves the product itself to `library`
    *,
    arrivals: torch.Tensor,  # this weight's own, from `new_arrivals`
    scales: torch.Tensor | None = None,  # of an 8-bit weight: see `weights.shape_of`
    norm: Norm | None = None,  # applied to x first
    squares: torch.Tensor | None = None,  # if x and these come from a product with a `next_norm`
    side_weight: torch.Tensor | None = None,  # a second, small weight for the same input
    side_scales: torch.Tensor | None = None,
    gated: bool = False,  # SiLU of the first half of the outputs, times the second half
    residual: torch.Tensor | None = None,  # added to the output
    next_norm: Norm | None = None,  # the one that the next product applies to this output
    library: Callable[..., torch.Tensor] = torch.nn.functional.linear,  # takes x and one weight
) -> tuple[torch.Tensor, ...]:
    """Return the output, then the side weight's, or else the next product's x and squares."""
    if (squares is not None or next_norm) and not can_share_norm(settings):
        raise ValueError(f"a product with {settings} cannot share a norm")
    if (squares is not None and not norm) or (next_norm and (gated or side_weight is not None)):
        raise ValueError("squares need their norm, and the next norm needs one plain output")
    if (side_weight is not None) + gated + (residual is not None) > 1:
        raise ValueError("a side weight, a gate and a residual exclude one another")
    weights = [weight] if side_weight is None else [weight, side_weight]
    if not settings:
        normed = x if norm is None else rms_norm(x, norm)
        return _by_library(normed, weights, gated, residual, library)

    rows, k = x.shape
    if not 0 < rows <= settings["BLOCK_M"] or any(each.shape[1] != k for each in weights):
        raise ValueError(f"cannot multiply {x.shape} by {weight.shape} with {settings}")
    if not all(each is None or each.is_contiguous() for each in (x, residual, squares)):
        raise ValueError("the input, the residual and the squares must be contiguous")
    shape = shape_of(weight, scales, gated)
    side = None if side_weight is None else shape_of(side_weight, side_scales)
    out = x.new_empty((rows, shape.N))
    side_out = x.new_empty((rows, side.N)) if side else None
    arguments: dict[str, Any] = {
        "weight": _as_bytes(weight),
        "scales": scales,
        "out": out,
        "side_weight": _as_bytes(side_weight),
        "side_scales": side_scales,
        "side_out": side_out,
        "residual": residual,
        "SHAPE": shape,
        "SIDE": side,
        **settings,
    }
    gain, eps = norm or (None, 0.0)
    outs = (out,) if side_out is None else (out, side_out)
    if settings["BLOCK_M"] == 1:
        _launch_vector({**arguments, "x": x, "norm": gain, "eps": eps})
        return outs
    if norm and squares is None:  # every program would repeat it, which takes longer than a launch
        x = rms_norm(x, norm)
    begun: tuple[torch.Tensor, ...] = ()
    if next_norm:
        shares = (rows, _tiles(shape, settings["BLOCK_N"]))
        begun = torch.empty_like(out), out.new_empty(shares, dtype=torch.float32)
    gained, out_squares = begun or (None, None)
    arguments.update(
        x=x,
        rows=rows,
        arrivals=arrivals,
        squares=squares,
        eps=eps,
        SHARES=0 if squares is None else squares.shape[1],
        next_norm=next_norm.weight if next_norm else None,
        gained=gained,
        out_squares=out_squares,
    )
    launch = _launch_copied if "BUFFERS" in settings else _launch_matrix
    launch(arguments)
    return *outs, *begun
