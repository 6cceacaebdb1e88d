"""Gated DeltaNet's convolution and recurrence over a prompt: `gdn_prefill`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from everytoken_engine.compat import layers, peers, running
from everytoken_engine.compat.layers import Layer
from everytoken_engine.compat.steps import GdnStep
from everytoken_engine.compat.weights import gdn_weights
from everytoken_engine.models.loaded import Model
from everytoken_engine.models.shapes import Shapes
from everytoken_engine.operations.attention import TIMED_CHUNK
from everytoken_engine.operations.operation import SAMPLE_TOKENS, Operation, Sample, sample_input
from everytoken_engine.settings import first_unsupported
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Trial
from everytoken_kernels.card import Settings
from everytoken_kernels.gdn.cases import GdnPrefillCase
from everytoken_kernels.gdn.prefill import gdn_prefill
from everytoken_kernels.gdn.reference import TAPS

KERNEL = "gdn_prefill"


def gdn_obstacle(model: Model) -> str | None:
    if not model.gdn:
        return "the model has no Gated DeltaNet"
    first = model.gdn[0]
    shape = layers.gdn_shape(first)
    sizes = shape.size == shape.value_size and shape.size in (32, 64, 128)
    features = {"this shape of Gated DeltaNet": not sizes or shape.taps != TAPS}
    return first_unsupported(features | layers.gdn_features(first)) or model.transposed()


class Prefill:
    """What the kernel takes from one layer, for a step's rows without drafts."""

    def __init__(self, layer: Layer, *, settings: Settings, shapes: Shapes) -> None:
        self._layer, self._settings, self._no_checkpoints = layer, settings, None
        if shapes.checkpoints:  # so that one variant serves steps with and without any
            rows = shapes.limits.decode_tokens
            zeros = gdn_weights(layer).a_log.new_zeros(rows, dtype=torch.int32)
            self._no_checkpoints = zeros, zeros

    def arguments(self, step: GdnStep) -> dict[str, Any]:
        """All but the projections and the output."""
        rows = step.plain
        assert rows is not None and rows.resumes is not None
        return {
            "weights": gdn_weights(self._layer),
            "state": step.state,
            "slots": rows.slots,
            "starts": rows.starts,
            "resumes": rows.resumes,
            "settings": self._settings,
            "checkpoints": rows.checkpoints or self._no_checkpoints,
        }


class _Core:
    """Stands in for the layer's own. Steps with a prefill and no drafts are ours."""

    def __init__(self, layer: Layer, *, prefill: Prefill, has_drafts: bool) -> None:
        self._layer, self._prefill, self._has_drafts = layer, prefill, has_drafts

    def __call__(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        step = running.gdn_step(self._layer)
        if step and step.has_prefills and not step.drafts:
            gdn_prefill(qkv=mixed_qkv, b=b, a=a, out=core_attn_out, **self._prefill.arguments(step))
        elif step or self._has_drafts:  # in a profiling run, stock tunes its prefill kernels
            running.stock_gdn_core(
                self._layer, mixed_qkv=mixed_qkv, b=b, a=a, core_attn_out=core_attn_out
            )


class GdnPrefill(Operation):
    def obstacles(self, model: Model) -> dict[str, str | None]:
        return {KERNEL: gdn_obstacle(model)}

    def _trial(self) -> Trial:
        shapes = self.shapes
        shape = {**shapes.gdn, "dtype": shapes.limits.dtype}
        rows = ((1, True), (131, True), (2, False), (64, False))
        checked = GdnPrefillCase(**shape, rows=rows, checkpoints=shapes.checkpoints)
        timed = GdnPrefillCase(**shape, rows=((min(shapes.limits.chunk, TIMED_CHUNK), True),))
        peer = partial(peers.gdn, backend=shapes.stock_gdn)
        return Trial(KERNEL, "gdn prefill", checked, timed, peer)

    def trials(self, choice: Choice) -> list[Trial]:
        return [self._trial()] if self.shapes.gdn else []

    def samples(self, model: Model, choice: Choice) -> Iterator[Sample]:
        if not choice.uses(KERNEL):
            return
        layer, shape = model.gdn[0], self.shapes.gdn
        heads, size = shape["heads"], shape["size"]
        channels = layers.gdn_shape(layer).channels
        qkvz = sample_input(model, SAMPLE_TOKENS, channels + heads * size)
        b, a = sample_input(model, 2, SAMPLE_TOKENS, heads)

        def step(new: slice) -> torch.Tensor:
            qkv = qkvz[new].clone()[:, :channels]  # stock convolves in place
            out = qkv.new_zeros((len(qkv), heads, size))
            running.gdn_core(
                layer, mixed_qkv=qkv, b=b[new].clone(), a=a[new].clone(), core_attn_out=out
            )
            return out

        def run(steps: tuple[int, ...]) -> torch.Tensor:
            return model.engine.rehearse(layer, step, steps=steps, page=SAMPLE_TOKENS)

        yield Sample(KERNEL, layers.name_of(layer), run)

    def bind(self, layer: Layer, choice: Choice) -> Prefill | None:
        settings = choice.settings(self._trial())
        return None if settings is None else Prefill(layer, settings=settings, shapes=self.shapes)

    def attach(self, model: Model, choice: Choice) -> None:
        for layer in model.gdn:
            if prefill := self.bind(layer, choice):
                core = _Core(layer, prefill=prefill, has_drafts=self.shapes.limits.drafts > 0)
                model.engine.use_gdn_core(layer, core)
        if choice.uses(KERNEL) and (choice.uses("fusions") or not self.shapes.limits.drafts):
            model.engine.skip_stock_gdn_plans()  # no prompt is left to stock
