"""Projections: `linear` for few rows, 8 bits for many if asked, and stock's product in between."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from everytoken_engine.compat import layers, peers
from everytoken_engine.compat.layers import Layer
from everytoken_engine.compat.weights import known_weight, norm_of
from everytoken_engine.models.loaded import Model, Site
from everytoken_engine.models.shapes import Projection, Shapes
from everytoken_engine.operations.attention import TIMED_CHUNK
from everytoken_engine.operations.operation import Operation, Sample, row_limits, sample_input
from everytoken_engine.settings import EIGHT_BIT, Request
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Trial
from everytoken_kernels.card import Settings
from everytoken_kernels.eight_bit import reference
from everytoken_kernels.eight_bit.cases import EightBitCase
from everytoken_kernels.eight_bit.kernel import linear_8bit
from everytoken_kernels.linear.cases import LinearCase, SharedNormCase
from everytoken_kernels.linear.kernel import (
    LIBRARY,
    MAX_ROWS,
    ROW_LIMITS,
    can_share_norm,
    linear,
    new_arrivals,
)
from everytoken_kernels.norm.kernel import rms_norm
from everytoken_kernels.norm.reference import Norm

KERNEL = "linear"
_MOST_WARMED_ROWS, _WARMED_EVERY = 1536, 8
_NO_LIMIT = 0  # stands for rows that no tiles serve


def title(case: LinearCase) -> str:
    neighbours = {
        "norm": case.normed,
        str(case.side): case.side,
        "silu": case.gated,
        "residual": case.residual,
        str(case.weights): case.weights,
    }
    return "+".join([f"{case.n}x{case.k}", *(name for name, used in neighbours.items() if used)])


def stock_call(case: LinearCase, inputs: Any) -> peers.Call:
    """The library's product, with one launch for each neighbour, as torch.compile leaves it."""

    def library(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        scales = inputs.scales if weight is inputs.weight else inputs.side_scales
        return peers.product(x, weight, scales)

    return partial(linear, **inputs._asdict(), settings=LIBRARY, gated=case.gated, library=library)


def _few_rows(projection: Projection, shapes: Shapes) -> dict[int, Trial]:
    """By the most rows that each serves. None is tried for more rows than a step can decode."""
    trials = {}
    for limit in row_limits(ROW_LIMITS, most=shapes.limits.decode_tokens):
        case = replace(projection.case, rows=limit)
        trials[limit] = Trial(KERNEL, f"{title(case)} {limit}", case, case, stock_call)
    return trials


def _shared_norms(
    first: Projection, second: Projection, shapes: Shapes, choice: Choice
) -> dict[int, Trial]:
    """By the most rows, where the tiles that both have won can share the norm between them."""
    trials, following = {}, _few_rows(second, shapes)
    for limit, trial in _few_rows(first, shapes).items():
        tiles = choice.settings(trial), choice.settings(following[limit])
        if tiles[0] and tiles[1] and can_share_norm(tiles[0]) and can_share_norm(tiles[1]):
            case = SharedNormCase(
                dtype=shapes.limits.dtype,
                first=replace(first.case, rows=limit),
                second=replace(second.case, rows=limit),
                tiles=(tiles[0], tiles[1]),
            )
            trials[limit] = Trial(
                KERNEL, f"norm into {second.case.n}x{second.case.k} {limit}", case
            )
    return trials


def _many_rows(projection: Projection, shapes: Shapes, request: Request) -> Trial | None:
    if not request.prefill or request.prefill not in projection.eight_bit:
        return None
    case = projection.case
    # A side weight stays in 16 bits, and so needs the normed input written out.
    main = replace(case, side=0, normed=False) if case.side else case
    checked = EightBitCase(**vars(replace(main, rows=131)), kind=request.prefill)
    timed = replace(checked, rows=min(shapes.limits.chunk, TIMED_CHUNK))
    return Trial(EIGHT_BIT, f"{title(case)} large", checked, timed, stock_call)


class Product:
    """One projection of the model, with its tiles for each number of rows."""

    def __init__(self, site: Site, *, shapes: Shapes, request: Request, choice: Choice) -> None:
        projection = site.projection(shapes.limits.dtype)
        large = _many_rows(projection, shapes, request)
        self._site, self._kind, self._large_from = site, request.prefill, shapes.eight_bit_tokens
        self._large = large and choice.settings(large)
        self._tiles = [
            (limit, choice.settings(trial) or LIBRARY)
            for limit, trial in _few_rows(projection, shapes).items()
        ]
        self._stock = [
            layers.product_of(each) for each in (site.layer, site.side) if each is not None
        ]
        self._arrivals = new_arrivals(known_weight(site.layer).values.device)
        self._following: dict[int, Product] = {}  # by the limits at which it shares a norm
        self._handed: tuple[torch.Tensor, ...] = ()  # the last product's output, x and squares

    def share_norm(self, following: "Product", *, shapes: Shapes, choice: Choice) -> None:
        first, second = (each._site.projection(shapes.limits.dtype) for each in (self, following))
        trials = _shared_norms(first, second, shapes, choice).items()
        passed = (limit for limit, trial in trials if choice.settings(trial) is not None)
        self._following = dict.fromkeys((*passed, _NO_LIMIT), following)

    def _norm(self) -> Norm | None:
        return None if self._site.norm is None else norm_of(self._site.norm)

    def _tiles_for(self, rows: int) -> tuple[int, Settings]:
        return next((each for each in self._tiles if 0 < rows <= each[0]), (_NO_LIMIT, LIBRARY))

    def norm_to_begin(self, rows: int) -> Norm | None:
        """Our norm, if whatever makes so many rows of our input may do its first half."""
        return self._norm() if can_share_norm(self._tiles_for(rows)[1]) else None

    def hand(self, outs: tuple[torch.Tensor, ...]) -> None:
        """Our next input, with the x and squares of a norm that has begun, or x if it is whole."""
        self._handed = outs

    def _take_over(self, x: torch.Tensor) -> tuple[torch.Tensor, Norm | None, torch.Tensor | None]:
        """The input, the norm that it lacks, and its squares if the last product has begun that."""
        handed, self._handed = self._handed, ()
        if not handed or (handed[0].data_ptr(), handed[0].shape) != (x.data_ptr(), x.shape):
            return x, self._norm(), None
        return (handed[1], self._norm(), handed[2]) if handed[2:] else (handed[1], None, None)

    def _is_large(self, rows: int) -> bool:
        return bool(self._large) and rows >= self._large_from

    def sizes(self) -> dict[int, str]:
        """A number of rows for each of our variants, and its kernel."""
        found = {limit: KERNEL for limit, tiles in self._tiles if tiles}
        return found | ({self._large_from: EIGHT_BIT} if self._large else {})

    def __call__(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        """The output, and the side projection's after it if there is one."""
        site, rows = self._site, len(x)
        x, norm, squares = self._take_over(x.contiguous())
        # Looked up at each call, since vLLM can load new weights into a running model.
        main = known_weight(site.layer)
        side = None if site.side is None else known_weight(site.side)

        def library(given: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return self._stock[0 if weight is main.values else 1](given)

        if self._large and self._kind and self._is_large(rows):
            beside = []
            if side:
                x, norm = x if norm is None else rms_norm(x, norm), None
                beside = [library(x, side.values)]
            out = linear_8bit(
                x=x,
                weight=main.values,
                kind=self._kind,
                settings=self._large,
                norm=norm,
                gated=site.gated,
                residual=residual,
            )
            return out, *beside
        limit, tiles = self._tiles_for(rows)
        following = self._following.get(limit)
        if following and following._is_large(rows):  # its norm also rounds to 8 bits
            following = None
        outs = linear(
            x=x,
            weight=main.values,
            settings=tiles,
            arrivals=self._arrivals,
            scales=main.scales,
            norm=norm,
            squares=squares,
            side_weight=side.values if side else None,
            side_scales=side.scales if side else None,
            gated=site.gated,
            residual=residual,
            next_norm=following._norm() if following else None,
            library=library,
        )
        if following:
            following.hand(outs)
        return outs[:1] if following else outs


def eight_bit_obstacle(shapes: Shapes) -> str | None:
    chunk, least = shapes.limits.chunk, shapes.eight_bit_tokens
    # The prefix cache keeps recurrent states at the edges of pages, so a chunk ends at one.
    unit = shapes.attention.get("page", 1) if shapes.gdn and shapes.limits.prefix_caching else 1
    needed = math.ceil(least / unit) * unit
    if chunk >= needed:
        return None
    reason = f"it takes steps of {least} tokens or more, and --max-num-batched-tokens is {chunk}"
    return reason + (f". In whole pages, for the prefix cache, it needs {needed}" * (unit > 1))


def warm_up_library(model: Model) -> None:
    """Run the library's products at the sizes that a paced step or a turn has beyond the graphs.

    It picks a kernel by the number of rows. On an H200, half of the steps of a size that had not
    run before took 70 to 160 ms to launch, and the others 30 to 50.
    """
    shapes = model.shapes
    most = min(shapes.limits.chunk, _MOST_WARMED_ROWS)
    adding = {(each.case.n, each.case.k) for each in shapes.fused if each.case.residual}
    for layer in model.plain_layers():
        weight = known_weight(layer).values
        x = weight.new_zeros((most, weight.shape[1]))
        for rows in range(most, max(shapes.limits.graph_tokens, MAX_ROWS), -_WARMED_EVERY):
            out = layers.product_of(layer)(x[:rows])
            if weight.shape in adding:
                torch.addmm(out, x[:rows], weight.T)


def attach_references(model: Model, kind: str) -> int:
    """8-bit prefill without a card, through the kernel's reference. Returns how many take it."""

    def product(layer: Layer, stock: Any, x: torch.Tensor) -> list[torch.Tensor]:
        if len(x) < model.shapes.eight_bit_tokens:
            return [stock(x)]
        return [reference.linear(x, known_weight(layer).values, kind).to(x.dtype)]

    sites, dtype = model.lone_sites(fused=False), model.shapes.limits.dtype
    chosen = [site.layer for site in sites if kind in site.projection(dtype).eight_bit]
    for layer in chosen:
        model.engine.use_product(layer, partial(product, layer, layers.product_of(layer)))
    return len(chosen)


class Projections(Operation):
    def obstacles(self, model: Model) -> dict[str, str | None]:
        unreadable = model.transposed() or model.unknown_format()
        return {KERNEL: unreadable, EIGHT_BIT: unreadable or eight_bit_obstacle(self.shapes)}

    def trials(self, choice: Choice) -> Iterator[Trial]:
        found: list[Trial | None] = []
        for projection in self.shapes.fused if choice.uses("fusions") else self.shapes.plain:
            found += _few_rows(projection, self.shapes).values()
            found.append(_many_rows(projection, self.shapes, self.request))
        yield from {trial.checked: trial for trial in found if trial}.values()
        for first, second in self.shapes.chained if choice.uses("fusions") else ():
            yield from _shared_norms(first, second, self.shapes, choice).values()

    def _products(self, model: Model, choice: Choice) -> Iterator[tuple[Site, Product]]:
        for site in model.lone_sites(fused=choice.uses("fusions")):
            product = Product(site, shapes=self.shapes, request=self.request, choice=choice)
            if product.sizes():
                yield site, product

    def samples(self, model: Model, choice: Choice) -> Iterator[Sample]:
        """Each variant runs here, so none is left to compile in a request."""
        seen = set()
        for site, product in self._products(model, choice):
            if (projection := site.projection(self.shapes.limits.dtype)) in seen:
                continue
            seen.add(projection)
            for rows, kernel in product.sizes().items():
                run = partial(_apply, model, site.layer, rows)
                in_8_bits = kernel == EIGHT_BIT or projection.case.weights is not None
                yield Sample(kernel, layers.name_of(site.layer), run, in_8_bits)

    def attach(self, model: Model, choice: Choice) -> None:
        for site, product in self._products(model, choice):
            model.engine.use_product(site.layer, product)


def _apply(model: Model, layer: Layer, rows: int, steps: tuple[int, ...]) -> torch.Tensor:
    x = sample_input(model, rows, layers.features(layer)[1])
    return layers.product_of(layer)(x)
