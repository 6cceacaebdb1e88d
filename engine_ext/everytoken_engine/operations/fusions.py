"""`fusions`: a decoder layer as three calls, which are a projection, the mixer, and all the rest.

The layer's input and output are the residual stream itself: each output projection adds it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from everytoken_engine.compat import layers, peers, running
from everytoken_engine.compat.engine import Engine
from everytoken_engine.compat.opaque import RowsCall, StepCall
from everytoken_engine.models.block import Block, GatedAttention
from everytoken_engine.models.loaded import Model, is_readable, sites_of
from everytoken_engine.operations.attention import cache_obstacle
from everytoken_engine.operations.gdn import gdn_obstacle, weights_of
from everytoken_engine.operations.operation import SAMPLE_TOKENS, Operation, Sample, sample_input
from everytoken_engine.operations.projections import Product, norm_of
from everytoken_engine.settings import ATTENTION
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Trial
from everytoken_kernels.card import Settings
from everytoken_kernels.gdn.cases import GdnDecodeCase
from everytoken_kernels.gdn.decode import gdn_decode
from everytoken_kernels.linear.kernel import MAX_ROWS
from everytoken_kernels.norm.cases import GatedNormCase
from everytoken_kernels.norm.kernel import gated_norm_
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.rotary.cases import RotaryCase
from everytoken_kernels.rotary.kernel import rotate_and_cache
from everytoken_kernels.rotary.reference import Rotary

KERNEL = "fusions"
_SAMPLE_STREAM = 0.02  # so small that the layer's own work is most of its output


class FusedLayer(torch.nn.Module):
    """A decoder layer takes this class, and keeps its modules."""

    begin: RowsCall
    mix: StepCall
    finish: RowsCall
    mixed_shape: tuple[int, int]
    is_last: bool

    def forward(
        self,
        hidden_states: torch.Tensor,
        residual: torch.Tensor | None,
        positions: torch.Tensor,
        **kwargs: object,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        x = hidden_states if residual is None else hidden_states + residual
        projected = self.begin(x)
        mixed = x.new_empty((x.shape[0], *self.mixed_shape))
        self.mix(projected[0], projected[1] if len(projected) > 1 else positions, mixed)
        x = self.finish(x, mixed)[0]
        # What follows the last layer adds two parts, and may first sum the former over the ranks.
        return (torch.zeros_like(x), x) if self.is_last else (x, None)


def _mix_attention(
    mixer: GatedAttention, qkv: torch.Tensor, positions: torch.Tensor, out: torch.Tensor
) -> None:
    if (found := running.cache_and_slots(mixer.attention)) is None:
        out.zero_()
        return
    rotary = Rotary(
        q_norm=norm_of(mixer.q_norm),
        k_norm=norm_of(mixer.k_norm),
        cos_sin=mixer.rotary.cos_sin_cache,
        sections=mixer.rotary.mrope_section,
    )
    query = rotate_and_cache(qkv, positions, rotary, cache=found[0], slots=found[1])
    _, heads, head = out.shape
    gate = qkv[:, : 2 * heads * head].unflatten(1, (heads, 2, head))[:, :, 1]
    running.attend(mixer.attention, query=query, gate=gate, out=out)


class _GdnMixer:
    """Everything between the layer's projections."""

    def __init__(self, layer: Any, *, decode: Settings, most_rows: int, our_prefill: bool) -> None:
        self._layer, self._decode, self._our_prefill = layer, decode, our_prefill
        self._readers = layer.A_log.new_zeros((most_rows, layer.num_k_heads), dtype=torch.int32)

    def __call__(self, qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor) -> None:
        layer = self._layer
        step, norm = running.gdn_step(layer), Norm(weight=layer.norm.weight, eps=layer.norm.eps)
        if step and step.plain and step.plain.resumes is None:
            gdn_decode(
                qkvz=qkvz[: step.tokens],
                ba=ba[: step.tokens],
                weights=weights_of(layer),
                norm=norm,
                state=step.state,
                slots=step.plain.slots,
                readers=self._readers,
                out=out[: step.tokens],
                settings=self._decode,
            )
            return
        qkv, gate = qkvz.tensor_split([len(layer.conv1d.weight)], dim=1)
        b, a = ba.chunk(2, dim=1)
        if not self._our_prefill:
            b, a = b.contiguous(), a.contiguous()
        if not step:
            out.zero_()
        layer._forward_core(qkv, b, a, out)
        gated_norm_(out, gate, norm)


def _finish(
    engine: Engine, products: list[Product], x: torch.Tensor, mixed: torch.Tensor
) -> list[torch.Tensor]:
    def add(product: Product, given: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        """The ranks' products are summed, so only the first adds the stream."""
        (out,) = product(given, stream.contiguous() if engine.is_first_rank else None)
        return engine.sum_over_ranks(out)

    project_out, gate_up, down = products
    x = add(project_out, mixed.flatten(1), x)
    return [add(down, gate_up(x)[0], x)]


class Fusions(Operation):
    def obstacles(self, model: Model) -> dict[str, str | None]:
        obstacle = model.unfusable or cache_obstacle(model) or gdn_obstacle(model)
        projections = (layer for block in model.blocks for layer in block.projections())
        if not obstacle and not all(map(is_readable, projections)):
            obstacle = "this format of weights is not supported"
        return {KERNEL: obstacle}

    def _gdn_decode(self) -> Trial:
        shapes = self.shapes
        rows = ((1, True), (1, None), (1, True))
        checked = GdnDecodeCase(**shapes.gdn, dtype=shapes.limits.dtype, rows=rows)
        peer = partial(peers.gdn, backend=shapes.stock_gdn)
        return Trial(KERNEL, "gdn decode", checked, replace(checked, rows=rows[:1]), peer)

    def trials(self, choice: Choice) -> Iterator[Trial]:
        shapes, dtype = self.shapes, self.shapes.limits.dtype
        if not (shapes.sections and shapes.gdn):
            return
        yield self._gdn_decode()
        # The rest replace several stock launches with one, so they are checked and not timed.
        heads, size = shapes.gdn["heads"], shapes.gdn["size"]
        yield Trial(
            KERNEL, "gated norm", GatedNormCase(dtype=dtype, tokens=5, heads=heads, size=size)
        )
        cache = {**shapes.attention, "dtype": dtype, "int8": self.request.int8_cache}
        yield Trial(KERNEL, "rotary", RotaryCase(**cache, tokens=9, sections=shapes.sections))
        mlp = next(each.case for each in shapes.fused if each.case.gated)
        yield Trial(KERNEL, "norm and silu", replace(mlp, rows=MAX_ROWS + 1))

    def settle(self, choice: Choice) -> None:
        choice.win_as_one(KERNEL)
        stock = self.shapes.stock_attention
        if not any(map(choice.uses, ATTENTION)) and stock not in running.READ_ONLY_BACKENDS:
            choice.switch_off(KERNEL, f"the backend {stock} is not supported")

    def samples(self, model: Model, choice: Choice) -> Iterator[Sample]:
        if not choice.uses(KERNEL):
            return
        first_of_kind = {type(block.mixer): block for block in reversed(model.blocks)}
        for block in first_of_kind.values():
            name = block.down.prefix.rsplit(".", 2)[0]
            yield Sample(KERNEL, name, partial(self._run_sample, model, block))

    def _run_sample(self, model: Model, block: Block, steps: tuple[int, ...]) -> torch.Tensor:
        width = layers.features(block.down)[0]
        x = sample_input(model, SAMPLE_TOKENS, width, scale=_SAMPLE_STREAM)
        # The axes differ, as they do in an image.
        places = torch.arange(SAMPLE_TOKENS, device=x.device)
        positions = torch.stack([places, places // 3, places % 3]).clamp_max(
            self.shapes.limits.context - 1
        )
        return model.engine.rehearse(
            block.layer,
            lambda new: model.engine.run_layer(block.layer, x[new], positions[:, new].clone()),
            steps=steps,
            page=self.shapes.attention["page"],
        )

    def attach(self, model: Model, choice: Choice) -> None:
        if not choice.uses(KERNEL):
            return
        for block in model.blocks:
            begin, *rest = (
                Product(site, shapes=self.shapes, request=self.request, choice=choice)
                for site in sites_of(block)
            )
            first = [each for each in (block.project_in, block.project_side) if each is not None]
            mix, mixed_shape = self._mixer(block, choice)
            model.engine.use_layer_class(
                block.layer,
                FusedLayer,
                begin=RowsCall(begin, widths=[layers.features(each)[0] for each in first]),
                mix=StepCall(mix),
                finish=RowsCall(
                    partial(_finish, model.engine, rest), widths=layers.features(block.down)[:1]
                ),
                mixed_shape=mixed_shape,
                is_last=block.is_last,
            )

    def _mixer(self, block: Block, choice: Choice) -> tuple[Callable[..., None], tuple[int, int]]:
        if isinstance(block.mixer, GatedAttention):
            shape = self.shapes.attention
            return partial(_mix_attention, block.mixer), (shape["heads"], shape["head"])
        decode, shape = choice.settings(self._gdn_decode()), self.shapes.gdn
        assert decode is not None
        mixer = _GdnMixer(
            block.mixer.layer,
            decode=decode,
            most_rows=self.shapes.limits.decode_tokens,
            our_prefill=choice.uses("gdn_prefill"),
        )
        return mixer, (shape["heads"], shape["size"])
