"""Products of 1 to 64 rows, which read each weight once and where it lies.

The settings name the kernel: BLOCK_M of 1 is `vector`, DIRECT is `direct_hopper`, BUFFERS is
`copied_hopper`, and the rest are `matrix`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton

from everytoken_kernels.card import Settings, overlap
from everytoken_kernels.linear.matrix import matrix_product
from everytoken_kernels.linear.vector import vector_product
from everytoken_kernels.linear.weights import SCALE_BLOCK, shape_of
from everytoken_kernels.norm.kernel import rms_norm, silu_and_mul
from everytoken_kernels.norm.reference import Norm

ROW_LIMITS = (1, 8, 16, 32, 64)  # each range of rows has its own settings, and one compiled kernel
MAX_ROWS = ROW_LIMITS[-1]
LIBRARY: Settings = {}
_MOST_SPLIT_TILES = 8192
_DIRECT_SIDE_N = 16


@functools.cache
def _arrivals(device: torch.device) -> torch.Tensor:
    """Counters that each launch leaves at 0. So split products must not run on two streams."""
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


def _launch(arguments: dict[str, Any], norm: Norm | None, settings: Settings) -> None:
    x, shape, side = arguments["x"], arguments["SHAPE"], arguments["SIDE"]
    options = dict(settings)
    block_m, block_n, block_k = options["BLOCK_M"], options["BLOCK_N"], options["BLOCK_K"]
    direct = options.pop("DIRECT", 0)
    splits = min(options.pop("SPLITS", 1), triton.cdiv(shape.K, block_k))
    if norm is not None and block_m > 1 and (direct != 1 or splits > 1):
        arguments["x"], norm = rms_norm(x, norm), None
    gain, eps = norm or (None, 0.0)
    # The side weight's programs come first, so that they add no wave at the end.
    side_n = min(block_n, _DIRECT_SIDE_N) if direct and splits == 1 else block_n
    side_tiles = triton.cdiv(side.N, side_n) if side else 0
    tiles = side_tiles + triton.cdiv(shape.N * (1 + shape.GATED * (block_m > 1)), block_n)
    if block_m == 1:
        vector_product[(tiles,)](
            **arguments, norm=gain, eps=eps, SIDE_TILES=side_tiles, **options, **overlap()
        )
        return

    if splits > 1 and tiles > _MOST_SPLIT_TILES:
        raise ValueError(f"{tiles} tiles are too many to split")
    if (
        not direct
        and SCALE_BLOCK % block_k
        and (shape.BLOCK_STRIDE or (side and side.BLOCK_STRIDE))
    ):
        raise ValueError(f"a step of {block_k} columns would cross a block of scales")
    grid, room = (tiles * splits,), tiles * splits * block_m * block_n
    arguments |= {
        "partial": x.new_empty(room, dtype=torch.float32) if splits > 1 else None,
        "arrivals": _arrivals(x.device) if splits > 1 else None,
        "rows": len(x),
        "SIDE_TILES": side_tiles,
        "SPLITS": splits,
    }
    # Hopper's kernels are imported here because they need a newer Triton than the rest.
    if direct:
        from everytoken_kernels.linear.direct_hopper import RUN, direct_product

        if shape.K % RUN.value:
            raise ValueError(f"{settings} need a multiple of {RUN.value} columns, not {shape.K}")
        direct_product[grid](
            **arguments, norm=gain, eps=eps, SIDE_N=side_n, **options, launch_pdl=True
        )
    elif "BUFFERS" in options:
        from everytoken_kernels.linear.copied_hopper import copied_product, describe

        del options["BLOCK_M"], options["BLOCK_K"]
        weight, side_weight, buffers = (
            arguments["weight"],
            arguments["side_weight"],
            options["BUFFERS"],
        )
        options.setdefault("AHEAD", 0)
        arguments["address"] = weight
        arguments["x"] = describe(arguments["x"], block_m, block_k)
        arguments["weight"] = describe(weight, block_n, block_k, shape.GATED)
        if side:
            arguments["side_weight"] = describe(side_weight, block_n, block_k)
            buffers = max(2, buffers * weight.element_size() // side_weight.element_size())
        copied_product[grid](
            **arguments, SIDE_BUFFERS=min(buffers, options["BUFFERS"]), **options, launch_pdl=True
        )
    else:
        options.setdefault("AHEAD", 0)
        matrix_product[grid](**arguments, **options, **overlap())


def linear(
    x: torch.Tensor,  # (rows, k)
    weight: torch.Tensor,  # (n, k), which may be read before the previous kernel has ended
    settings: Settings,  # LIBRARY leaves the product itself to `library`
    *,
    scales: torch.Tensor | None = None,  # of an 8-bit weight: see `weights.shape_of`
    norm: Norm | None = None,  # applied to x first
    side_weight: torch.Tensor | None = None,  # a second, small weight for the same input
    side_scales: torch.Tensor | None = None,
    gated: bool = False,  # SiLU of the first half of the outputs, times the second half
    residual: torch.Tensor | None = None,  # added to the output
    library: Callable[..., torch.Tensor] = torch.nn.functional.linear,  # takes x and one weight
) -> tuple[torch.Tensor, ...]:
    """Return the output, and the side weight's after it if there is one."""
    if (side_weight is not None) + gated + (residual is not None) > 1:
        raise ValueError("a side weight, a gate and a residual exclude one another")
    weights = [weight] if side_weight is None else [weight, side_weight]
    if not settings:
        normed = x if norm is None else rms_norm(x, norm)
        return _by_library(normed, weights, gated, residual, library)

    rows, k = x.shape
    if not 0 < rows <= settings["BLOCK_M"] or any(each.shape[1] != k for each in weights):
        raise ValueError(f"cannot multiply {x.shape} by {weight.shape} with {settings}")
    if not all(each is None or each.is_contiguous() for each in (x, residual)):
        raise ValueError("the input and the residual must be contiguous")
    shape = shape_of(weight, scales, gated)
    side = None if side_weight is None else shape_of(side_weight, side_scales)
    out = x.new_empty((rows, shape.N))
    side_out = x.new_empty((rows, side.N)) if side else None
    arguments = {
        "x": x,
        "weight": _as_bytes(weight),
        "scales": scales,
        "out": out,
        "side_weight": _as_bytes(side_weight),
        "side_scales": side_scales,
        "side_out": side_out,
        "residual": residual,
        "SHAPE": shape,
        "SIDE": side,
    }
    _launch(arguments, norm, settings)
    return (out,) if side_out is None else (out, side_out)
