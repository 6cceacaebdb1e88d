"""Launches the expert layer. All its scratch belongs to one call, and none outlives that."""

import math

import torch
import triton

from everytoken_kernels.card import family, overlap
from everytoken_kernels.experts.grouped import (
    SCORED_ROWS,
    choose_for_rows,
    grouped_product,
    score_rows,
    sum_places,
)
from everytoken_kernels.experts.tiles import MAX_ROWS, Slices, Tile, Tiles, row_limit
from everytoken_kernels.experts.vector import down_by_row, score_row, up_by_row
from everytoken_kernels.experts.weights import Experts, Sizes, Stack, as_read, layout_of, sizes_of
from everytoken_kernels.linear.weights import SCALE_BLOCK
from everytoken_kernels.norm.reference import Norm

_WARPS = 4
_RUN = 512  # columns to a program, in the small kernels


def _router_rows(on_card: int) -> int:
    return 256 if family() == "interpreter" else on_card


def _stacks(routed: Stack, shared: Stack, *, gated: bool) -> dict[str, object]:
    """The launch arguments that describe one product's weights."""
    (weight, scales), (shared_weight, shared_scales) = as_read(routed), as_read(shared)
    return {
        "weight": weight,
        "scales": scales,
        "shared_weight": shared_weight,
        "shared_scales": shared_scales,
        "ROUTED": layout_of(routed, gated=gated),
        "SHARED": layout_of(shared, gated=gated),
    }


def _score(
    x: torch.Tensor, norm: Norm, layer: Experts, sizes: Sizes, block_n: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The normed rows, their keys, and the shared expert's share in each."""
    keys = x.new_empty((len(x), sizes.EXPERTS), dtype=torch.int32)
    normed, opening = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
    score_row[1 + triton.cdiv(sizes.EXPERTS, block_n), len(x)](
        x=x,
        norm=norm.weight,
        eps=norm.eps,
        router=layer.router,
        shared_gate=layer.shared_gate,
        keys=keys,
        opening=opening,
        normed=normed,
        SIZES=sizes,
        BLOCK_N=block_n,
        BLOCK_K=triton.next_power_of_2(sizes.HIDDEN),
        num_warps=_WARPS,
        **overlap(),
    )
    return normed, keys, opening


def _by_row(
    x: torch.Tensor, norm: Norm, layer: Experts, tiles: Tiles, sizes: Sizes, residual: bool
) -> tuple[torch.Tensor, ...]:
    rows, up, down = len(x), tiles.up, tiles.down
    normed, keys, opening = _score(x, norm, layer, sizes, _router_rows(2))
    inner, out = x.new_empty((rows, sizes.TOP + 1, sizes.WIDTH)), torch.empty_like(x)
    block_n = math.gcd(up.n // 2, sizes.WIDTH, SCALE_BLOCK, layer.routed.gate_up.order.run)
    up_by_row[sizes.WIDTH // block_n, rows, 1 + sizes.TOP](
        normed=normed,
        keys=keys,
        inner=inner,
        **_stacks(layer.routed.gate_up, layer.shared.gate_up, gated=True),
        SIZES=sizes,
        BLOCK_N=block_n,
        BLOCK_K=math.gcd(up.k, sizes.HIDDEN),
        PACKED=family() == "hopper",
        WARPS=up.warps,
        num_warps=up.warps,
        **overlap(),
    )
    block_n = math.gcd(down.n, sizes.HIDDEN, SCALE_BLOCK)
    down_by_row[sizes.HIDDEN // block_n, rows](
        inner=inner,
        keys=keys,
        opening=opening,
        residual=x if residual else None,
        out=out,
        **_stacks(layer.routed.down, layer.shared.down, gated=False),
        SIZES=sizes,
        BLOCK_N=block_n,
        BLOCK_K=math.gcd(down.k, sizes.WIDTH),
        PACKED=family() == "hopper",
        WARPS=down.warps,
        num_warps=down.warps,
        **overlap(),
    )
    return (out,)


def _route(
    x: torch.Tensor, norm: Norm, layer: Experts, sizes: Sizes, padding: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The normed rows, their experts, and each place's share."""
    rows, block_n, block_k = len(x), _router_rows(16), math.gcd(_RUN // 2, sizes.HIDDEN)
    splits = sizes.HIDDEN // block_k
    scores = x.new_empty((rows, splits, sizes.EXPERTS), dtype=torch.float32)
    chosen = x.new_empty((rows, sizes.TOP), dtype=torch.int16)
    shares = x.new_empty((rows, sizes.TOP + 1), dtype=torch.float32)
    normed = torch.empty_like(x)
    score_rows[triton.cdiv(sizes.EXPERTS, block_n), splits, triton.cdiv(rows, SCORED_ROWS.value)](
        x=x,
        norm=norm.weight,
        router=layer.router,
        scores=scores,
        rows=rows,
        SIZES=sizes,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=_WARPS,
        **overlap(),
    )
    choose_for_rows[(rows,)](
        x=x,
        norm=norm.weight,
        eps=norm.eps,
        shared_gate=layer.shared_gate,
        scores=scores,
        padding=padding,
        chosen=chosen,
        shares=shares,
        normed=normed,
        SIZES=sizes,
        SPLITS=splits,
        BLOCK_K=triton.next_power_of_2(sizes.HIDDEN),
        WARPS=_WARPS,
        num_warps=_WARPS,
        **overlap(),
    )
    return normed, chosen, shares


def _multiply(
    x: torch.Tensor, chosen: torch.Tensor, routed: Stack, shared: Stack, tile: Tile, sizes: Sizes
) -> torch.Tensor:
    """Rows take the gated product, and places the other."""
    rows, gated, (_, n, k) = len(chosen), x.dim() == 2, routed.values.shape
    out = x.new_empty(
        (rows, sizes.TOP + 1, n // 2 if gated else n), dtype=x.dtype if gated else torch.float32
    )
    by_block = any(layout_of(each, gated=gated).BLOCK_STRIDE for each in (routed, shared))
    block_n = math.gcd(tile.n, n, 2 * routed.order.run)
    block_k = math.gcd(tile.k, SCALE_BLOCK if by_block else k)
    grouped_product[n // block_n, triton.cdiv(rows, tile.group) + rows * sizes.TOP](
        x=x,
        chosen=chosen,
        out=out,
        rows=rows,
        **_stacks(routed, shared, gated=gated),
        SIZES=sizes,
        ROWS=max(tile.group, row_limit(rows)),
        GROUP=tile.group,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        SPLITS=math.gcd(tile.splits, k // block_k),
        STAGES=tile.stages,
        # Four warps' product of 64 rows may run on while the next step's PTX writes its weights.
        PTX=family() == "hopper" and (block_n < 64 or tile.warps < 4),
        num_warps=tile.warps,
        **overlap(),
    )
    return out


def _grouped(
    x: torch.Tensor, norm: Norm, layer: Experts, tiles: Tiles, sizes: Sizes, padding: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    normed, chosen, shares = _route(x, norm, layer, sizes, padding)
    inner = _multiply(normed, chosen, layer.routed.gate_up, layer.shared.gate_up, tiles.up, sizes)
    sums = _multiply(inner, chosen, layer.routed.down, layer.shared.down, tiles.down, sizes)
    return sums[:, :, None], shares


def _sliced(
    x: torch.Tensor, norm: Norm, layer: Experts, tiles: Slices, sizes: Sizes, padding: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    from everytoken_kernels.experts.sliced_hopper import GROUP, describe, sliced_experts

    rows, slices, routed, shared = len(x), sizes.WIDTH // tiles.width, layer.routed, layer.shared
    normed, keys, opening = _score(x, norm, layer, sizes, tiles.scored)
    shares = x.new_empty((rows, sizes.TOP + 1), dtype=torch.float32)
    sums = shares.new_empty((*shares.shape, slices, sizes.HIDDEN))
    sliced_experts[slices, triton.cdiv(rows, GROUP.value) + rows * sizes.TOP](
        normed=normed,
        keys=keys,
        opening=opening,
        padding=padding,
        up=describe(routed.gate_up.values),
        down=describe(routed.down.values),
        scales=(routed.gate_up.scales, routed.down.scales),
        shared_up=describe(shared.gate_up.values),
        shared_down=describe(shared.down.values),
        shared_scales=(shared.gate_up.scales, shared.down.scales),
        sums=sums,
        shares=shares,
        rows=rows,
        SIZES=sizes,
        UP=layout_of(routed.gate_up, gated=True),
        DOWN=layout_of(routed.down, gated=False),
        SHARED_UP=layout_of(shared.gate_up, gated=True),
        SHARED_DOWN=layout_of(shared.down, gated=False),
        ROWS=max(GROUP.value, row_limit(rows)),
        SLICE=tiles.width,
        BUFFERS=tiles.buffers,
        launch_pdl=True,
    )
    return sums, shares


def _sum(
    x: torch.Tensor,
    sums: torch.Tensor,  # (rows, slots, slices, hidden)
    shares: torch.Tensor,
    sizes: Sizes,
    residual: bool,
    next_norm: Norm | None,
) -> tuple[torch.Tensor, ...]:
    block_n = math.gcd(_RUN if sums.shape[2] == 1 else _RUN // 4, sizes.HIDDEN)
    grid = (sizes.HIDDEN // block_n, len(x))
    out = torch.empty_like(x)
    begun = (torch.empty_like(x), x.new_empty(grid[::-1], dtype=torch.float32)) if next_norm else ()
    gained, squares = begun or (None, None)
    sum_places[grid](
        sums=sums,
        shares=shares,
        residual=x if residual else None,
        out=out,
        next_norm=next_norm.weight if next_norm else None,
        gained=gained,
        squares=squares,
        SIZES=sizes,
        SLICES=sums.shape[2],
        BLOCK_N=block_n,
        num_warps=_WARPS,
        **overlap(),
    )
    return out, *begun


def experts(
    x: torch.Tensor,  # (rows, hidden): the residual stream
    norm: Norm,
    layer: Experts,  # which may be read before the previous kernel has ended
    padding: torch.Tensor,  # bool: the rows whose output is of no use, and which need no expert
    tiles: Tiles | Slices,
    *,
    residual: bool = True,  # whether x is added to the output
    next_norm: Norm | None = None,  # the one that the next product applies to this output
) -> tuple[torch.Tensor, ...]:
    """Return the output, and with a `next_norm` the x and squares that `linear` takes."""
    sizes = sizes_of(layer)
    if not 0 < len(x) <= MAX_ROWS or x.shape[1:] != (sizes.HIDDEN,) or not x.is_contiguous():
        raise ValueError(f"{x.shape} is not 1 to {MAX_ROWS} contiguous rows of {sizes.HIDDEN}")
    if len(padding) < len(x) or padding.dtype != torch.bool or not padding.is_contiguous():
        raise ValueError(f"{padding.shape} of {padding.dtype} does not mark {len(x)} rows")
    if isinstance(tiles, Slices):
        return _sum(x, *_sliced(x, norm, layer, tiles, sizes, padding), sizes, residual, next_norm)
    if tiles.grouped:
        return _sum(x, *_grouped(x, norm, layer, tiles, sizes, padding), sizes, residual, next_norm)
    if next_norm:
        raise ValueError(f"experts with {tiles} cannot share a norm")
    return _by_row(x, norm, layer, tiles, sizes, residual)
