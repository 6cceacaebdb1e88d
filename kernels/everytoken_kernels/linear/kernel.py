"""GEMMs of 1 to 64 rows, which read each weight once and where it lies."""

from collections.abc import Callable

import torch

from everytoken_kernels.card import Settings
from everytoken_kernels.linear import launches
from everytoken_kernels.linear.forms import MOST_SPLIT_TILES, Copied, Vector, tile_of
from everytoken_kernels.linear.weights import shape_of
from everytoken_kernels.norm.kernel import rms_norm, silu_and_mul
from everytoken_kernels.norm.reference import Norm

ROW_LIMITS = (1, 4, 8, 16, 32, 64)  # each range of rows has its own settings
MAX_ROWS = ROW_LIMITS[-1]
LIBRARY: Settings = {}


def new_arrivals(device: torch.device | str) -> torch.Tensor:
    """Counters by which a split tile's last program knows itself. Each launch leaves them at 0.

    Two products that run at once must not share them, and vLLM runs some on a second stream.
    """
    return torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)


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


def _as_bytes(weight: torch.Tensor) -> torch.Tensor:
    """Triton refuses an FP8 pointer on a card without FP8."""
    return weight.view(torch.int8) if weight.element_size() == 1 else weight


def can_share_norm(settings: Settings) -> bool:
    """Whether it takes `squares` and `next_norm`. One row's product fuses the whole norm."""
    return bool(settings) and not isinstance(tile_of(settings), Vector)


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
    """Return the output, then the side weight's, or else the next product's x and squares.

    With LIBRARY there are no squares, and that x has had its whole norm.
    """
    if (squares is not None or (next_norm and settings)) and not can_share_norm(settings):
        raise ValueError(f"a product with {settings} cannot share a norm")
    if (squares is not None and not norm) or (next_norm and (gated or side_weight is not None)):
        raise ValueError("squares need their norm, and the next norm needs one plain output")
    if (side_weight is not None) + gated + (residual is not None) > 1:
        raise ValueError("a side weight, a gate and a residual exclude one another")
    weights = [weight] if side_weight is None else [weight, side_weight]
    if not settings:
        normed = x if norm is None else rms_norm(x, norm)
        if next_norm:  # which adds the residual, where the library would copy it first
            out = library(normed, weight)
            return out, rms_norm(out, next_norm, added=residual)
        return _by_library(normed, weights, gated, residual, library)

    tile, (rows, k) = tile_of(settings), x.shape
    most = 1 if isinstance(tile, Vector) else tile.BLOCK_M
    if not 0 < rows <= most or any(each.shape[1] != k for each in weights):
        raise ValueError(f"cannot multiply {x.shape} by {weight.shape} with {tile}")
    if not all(each is None or each.is_contiguous() for each in (x, residual, squares)):
        raise ValueError("the input, the residual and the squares must be contiguous")
    shape = shape_of(weight, scales, gated)
    side = None if side_weight is None else shape_of(side_weight, side_scales)
    out = x.new_empty((rows, shape.N))
    side_out = x.new_empty((rows, side.N)) if side else None
    given = launches.Operands(
        x=x,
        weight=_as_bytes(weight),
        scales=scales,
        out=out,
        side_weight=None if side_weight is None else _as_bytes(side_weight),
        side_scales=side_scales,
        side_out=side_out,
        residual=residual,
        SHAPE=shape,
        SIDE=side,
    )
    outs = (out,) if side_out is None else (out, side_out)
    if isinstance(tile, Vector):
        launches.launch_vector(given, tile, norm=norm)
        return outs
    if norm and squares is None:  # every program would repeat it, which takes longer than a launch
        given = given._replace(x=rms_norm(x, norm))
    begun: tuple[torch.Tensor, ...] = ()
    if next_norm:
        shares = (rows, launches.count_tiles(shape, tile.BLOCK_N))
        begun = torch.empty_like(out), out.new_empty(shares, dtype=torch.float32)
    gained, out_squares = begun or (None, None)
    norms = launches.SharedNorms(
        squares=squares,
        SHARES=0 if squares is None else squares.shape[1],
        eps=norm.eps if norm else 0.0,
        next_norm=next_norm.weight if next_norm else None,
        gained=gained,
        out_squares=out_squares,
    )
    if isinstance(tile, Copied):
        launches.launch_copied(given, tile, norms=norms, arrivals=arrivals)
    else:
        launches.launch_matrix(given, tile, norms=norms, arrivals=arrivals)
    return *outs, *begun
