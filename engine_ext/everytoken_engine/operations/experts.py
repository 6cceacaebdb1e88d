"""`experts`: a fused layer's mixture of experts for small steps, and stock's for the rest."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from everytoken_engine.compat import experts as stock
from everytoken_engine.compat.layers import Layer
from everytoken_engine.compat.weights import norm_of
from everytoken_engine.models.block import Block, MixtureOfExperts
from everytoken_engine.models.loaded import Model
from everytoken_engine.models.shapes import Shapes
from everytoken_engine.operations.operation import (
    SAMPLE_STREAM,
    Operation,
    Sample,
    row_limits,
    sample_input,
)
from everytoken_engine.operations.projections import Product
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Trial
from everytoken_kernels.experts.cases import DRAWS, ExpertsCase, decided_rows
from everytoken_kernels.experts.kernel import experts
from everytoken_kernels.experts.tiles import (
    MAX_ROWS,
    ROW_LIMITS,
    Slices,
    Tiles,
    most_rows,
    tiles_of,
)
from everytoken_kernels.norm.kernel import rms_norm

KERNEL = "experts"


def _trials(case: ExpertsCase, shapes: Shapes) -> dict[int, Trial]:
    """By the most rows that each serves. None is tried for more rows than a step can decode."""
    title = "+".join(filter(None, [f"{case.experts}x{case.width}x{case.hidden}", case.weights]))
    trials, most = {}, min(shapes.limits.decode_tokens, most_rows(case.weights))
    for limit in row_limits(ROW_LIMITS, most=most):
        own = replace(case, rows=limit)
        trials[limit] = Trial(KERNEL, f"{title} {limit}", own, own, stock.peer)
    return trials


class Mixture:
    """Takes the residual stream, and returns it with one layer's mixture added."""

    def __init__(
        self, model: Model, block: Block, choice: Choice, *, following: Product | None = None
    ) -> None:
        assert isinstance(block.mlp, MixtureOfExperts)
        self._engine, self._block, self.layer = model.engine, block, block.mlp.layer
        self._following = following  # the product whose norm comes next
        case = model.mixtures.get(block)
        trials = _trials(case, model.shapes) if case else {}
        chosen = {limit: choice.settings(trial) for limit, trial in trials.items()}
        self.tiles = {limit: tiles_of(each) if each else None for limit, each in chosen.items()}
        # Steps with and without vLLM's marks must not compile apart.
        self._no_padding = torch.zeros(MAX_ROWS, dtype=torch.bool, device=model.engine.device)

    def tiles_for(self, rows: int) -> Tiles | Slices | None:
        return next((each for limit, each in self.tiles.items() if 0 < rows <= limit), None)

    def by_stock(self, x: torch.Tensor) -> torch.Tensor:
        block = self._block
        out, is_partial = stock.run_stock(block.layer, rms_norm(x, norm_of(block.second_norm)))
        return (self._engine.sum_over_ranks(out) if is_partial else out).add_(x)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows, block, following = len(x), self._block, self._following
        if not (tiles := self.tiles_for(rows)):
            return self.by_stock(x)
        next_norm = following.norm_to_begin(rows) if following and tiles.grouped else None
        padding = stock.padding(rows)
        outs = experts(
            x=x.contiguous(),
            norm=norm_of(block.second_norm),
            # Looked up at each call, since vLLM can load new weights into a running model.
            layer=stock.weights_of(self.layer),
            tiles=tiles,
            padding=self._no_padding if padding is None else padding,
            residual=self._engine.is_first_rank,  # the ranks' outputs are summed
            next_norm=next_norm,
        )
        if following and next_norm:
            following.hand(outs)
        return self._engine.sum_over_ranks(outs[0])


def warm_up_stock(model: Model, choice: Choice) -> None:
    """Run stock's experts at the sizes that are left to them."""
    blocks = [block for block in model.blocks if isinstance(block.mlp, MixtureOfExperts)]
    most = model.shapes.limits.chunk
    for block in dict.fromkeys(blocks[:1] + blocks[-1:]):  # a draft layer's format may differ
        mixture, x = Mixture(model, block, choice), sample_input(model, most, block.width)
        for rows in stock.rows_that_compile(most):
            if not mixture.tiles_for(rows):
                _run_alone(model, mixture.layer, mixture.by_stock, x[:rows])


def _run_alone(
    model: Model, layer: Layer, run: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor
) -> torch.Tensor:
    page = model.shapes.attention["page"]
    return model.engine.rehearse(layer, lambda _: run(x), steps=[len(x)], page=page)


class Experts(Operation):
    """The fusions put each layer's `Mixture` in place, and switch us off if they lose."""

    _is_attached = False

    def obstacles(self, model: Model) -> dict[str, str | None]:
        return {KERNEL: model.unfusable or model.mixture_obstacle}

    def trials(self, choice: Choice) -> Iterator[Trial]:
        for case in self.shapes.mixtures:
            yield from _trials(case, self.shapes).values()

    def samples(self, model: Model, choice: Choice) -> Iterator[Sample]:
        """Each variant runs here, so none is left to compile in a request."""
        for case, block in {case: block for block, case in model.mixtures.items()}.items():
            mixture = Mixture(model, block, choice)
            for rows in (limit for limit, tiles in mixture.tiles.items() if tiles):
                run = partial(self._run_sample, model, block, mixture, rows)
                yield Sample(
                    KERNEL, block.name, run, coarse=bool(case.weights or case.shared_weights)
                )

    def _run_sample(
        self, model: Model, block: Block, mixture: Mixture, rows: int, steps: tuple[int, ...]
    ) -> torch.Tensor:
        drawn = sample_input(model, DRAWS * (rows + 1), block.width, scale=SAMPLE_STREAM)
        x = decided_rows(drawn, norm_of(block.second_norm), stock.weights_of(mixture.layer), rows)
        run = mixture if self._is_attached else mixture.by_stock
        return _run_alone(model, mixture.layer, run, x)

    def attach(self, model: Model, choice: Choice) -> None:
        self._is_attached = True
