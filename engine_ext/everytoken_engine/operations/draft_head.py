"""`draft_head`: MTP's greedy drafts, from half of the head's bytes.

A mixture's step reads so little else that its drafts' heads are a sixth of it. A dense model
would gain half as much, and lose more of its cache to the copy, so it keeps the plain head.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from everytoken_engine.compat import layers, peers
from everytoken_engine.compat.layers import Layer
from everytoken_engine.compat.weights import known_weight
from everytoken_engine.models.loaded import Model
from everytoken_engine.models.shapes import Shapes
from everytoken_engine.operations.operation import Operation, Sample, row_limits, sample_input
from everytoken_engine.settings import first_unsupported
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Trial
from everytoken_kernels.card import Settings
from everytoken_kernels.draft_head.cases import DraftHeadCase, Inputs
from everytoken_kernels.draft_head.kernel import draft_head, rough_copy
from everytoken_kernels.linear.kernel import LIBRARY, ROW_LIMITS, linear

KERNEL = "draft_head"


def _plain_call(choice: Choice, case: DraftHeadCase, inputs: Inputs) -> peers.Call:
    """The head that would serve in its place, which is ours where `linear` has won."""
    tiles = choice.settings(Trial("linear", "the head", case.plain)) or LIBRARY
    return partial(linear, inputs.x, inputs.weight, tiles, arrivals=inputs.rough.arrivals)


def _trials(shapes: Shapes, choice: Choice) -> dict[int, Trial]:
    """By the most rows that each serves. A request has one."""
    if not (one := shapes.draft_head):
        return {}
    trials, peer = {}, partial(_plain_call, choice)
    for limit in row_limits(ROW_LIMITS, most=shapes.limits.requests):
        case = replace(one, rows=limit)
        trials[limit] = Trial(KERNEL, f"{case.n}x{case.k} {limit}", case, case, peer)
    return trials


class _Head:
    def __init__(self, layer: Layer, tiles: dict[int, Settings]) -> None:
        self._layer, self._tiles = layer, tiles
        self._rough = rough_copy(known_weight(layer).values)

    def __call__(self, x: torch.Tensor) -> list[torch.Tensor]:
        tiles = next((each for limit, each in self._tiles.items() if 0 < len(x) <= limit), None)
        if not tiles:
            return [layers.product_of(self._layer)(x)]
        return [draft_head(x.contiguous(), known_weight(self._layer).values, self._rough, tiles)]


class DraftHead(Operation):
    def obstacles(self, model: Model) -> dict[str, str | None]:
        if not self.shapes.draft_head:
            return {KERNEL: None}
        return {KERNEL: model.transposed() or first_unsupported(model.engine.draft_features())}

    def trials(self, choice: Choice) -> Iterator[Trial]:
        yield from _trials(self.shapes, choice).values()

    def _tiles(self, choice: Choice) -> dict[int, Settings]:
        trials = _trials(self.shapes, choice)
        return {limit: choice.settings(each) or LIBRARY for limit, each in trials.items()}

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
