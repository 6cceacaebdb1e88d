"""`draft_head`: MTP's greedy drafts, from half of the head's bytes.

A mixture's step reads so little else that its drafts' heads are a fifth of it. In a dense model they
are a tenth, and the copy would take more from the cache, so that keeps the plain head.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from everytoken_engine.compat import layers, peers
from everytoken_engine.compat.layers import Layer
from everytoken_engine.models.loaded import Model
from everytoken_engine.models.shapes import Shapes
from everytoken_engine.operations.operation import Operation, Sample, row_limits, sample_input
from everytoken_engine.settings import first_unsupported
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Trial
from everytoken_kernels.card import Settings
from everytoken_kernels.draft_head.cases import DraftHeadCase, Inputs
from everytoken_kernels.draft_head.kernel import draft_head, rough_copy
from everytoken_kernels.linear.kernel import ROW_LIMITS

KERNEL = "draft_head"


def _stock_call(case: DraftHeadCase, inputs: Inputs) -> peers.Call:
    return partial(torch.nn.functional.linear, inputs.x, inputs.weight)


def _trials(shapes: Shapes) -> dict[int, Trial]:
    """By the most rows that each serves. A request has one."""
    trials = {}
    for limit in row_limits(ROW_LIMITS, most=shapes.limits.requests):
        if shapes.draft_head:
            case = replace(shapes.draft_head, rows=limit)
            trials[limit] = Trial(KERNEL, f"{case.n}x{case.k} {limit}", case, case, _stock_call)
    return trials


class _Head:
    def __init__(self, layer: Layer, tiles: dict[int, Settings]) -> None:
        self._layer, self._tiles, self._rough = layer, tiles, rough_copy(layer.weight)

    def __call__(self, x: torch.Tensor) -> list[torch.Tensor]:
        tiles = next((each for limit, each in self._tiles.items() if 0 < len(x) <= limit), None)
        if not tiles:
            return [layers.product_of(self._layer)(x)]
        return [draft_head(x.contiguous(), self._layer.weight, self._rough, tiles)]


class DraftHead(Operation):
    def obstacles(self, model: Model) -> dict[str, str | None]:
        if not self.shapes.draft_head:
            return {KERNEL: None}
        return {KERNEL: model.transposed() or first_unsupported(model.engine.draft_features())}

    def trials(self, choice: Choice) -> Iterator[Trial]:
        yield from _trials(self.shapes).values()

    def _tiles(self, choice: Choice) -> dict[int, Settings]:
        return {limit: choice.settings(each) or {} for limit, each in _trials(self.shapes).items()}

    def samples(self, model: Model, choice: Choice) -> Iterator[Sample]:
        """Each variant runs here, so none is left to compile in a request."""
        for rows in (limit for limit, tiles in self._tiles(choice).items() if tiles):
            yield Sample(KERNEL, "the drafts' head", partial(self._logits, model, rows))

    def _logits(self, model: Model, rows: int, steps: tuple[int, ...]) -> torch.Tensor:
        assert self.shapes.draft_head
        return model.engine.draft_logits(sample_input(model, rows, self.shapes.draft_head.k))

    def attach(self, model: Model, choice: Choice) -> None:
        assert model.draft_head is not None
        model.engine.use_draft_head(_Head(model.draft_head, self._tiles(choice)))
