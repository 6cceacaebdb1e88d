"""`fusions`: a decoder layer as three calls, which are a projection, the mixer, and all the rest.

The layer's input and output are the residual stream itself: each output projection adds it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch

from everytoken_engine.compat import layers, peers, running
from everytoken_engine.compat.engine import Engine
from everytoken_engine.compat.experts import found_by_name
from everytoken_engine.compat.opaque import RowsCall, StepCall
from everytoken_engine.compat.weights import weight_of
from everytoken_engine.models.block import Block, GatedAttention, GatedMlp
from everytoken_engine.models.loaded import Model, sites_of
from everytoken_engine.operations import experts
from everytoken_engine.operations.attention import cache_obstacle
from everytoken_engine.operations.gdn import GdnPrefill, gdn_obstacle
from everytoken_engine.operations.mixers import GdnMixer, mix_attention
from everytoken_engine.operations.operation import (
    SAMPLE_STREAM,
    SAMPLE_TOKENS,
    Operation,
    Sample,
    sample_input,
)
from everytoken_engine.operations.projections import Product
from everytoken_engine.settings import ATTENTION
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Trial
from everytoken_kernels.gdn.cases import GdnDecodeCase, GdnVerifyCase
from everytoken_kernels.gdn.decode import ROW_LIMITS as GDN_ROW_LIMITS
from everytoken_kernels.linear.kernel import MAX_ROWS
from everytoken_kernels.norm.cases import GatedNormCase
from everytoken_kernels.rotary.cases import RotaryCase

KERNEL = "fusions"
_TIMED_ROWS = 16
Mlp = Callable[[torch.Tensor], torch.Tensor]  # from the residual stream to the next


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


def _add(engine: Engine, product: Product, given: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The ranks' products are summed, so only the first adds the stream."""
    (out,) = product(given, x.contiguous() if engine.is_first_rank else None)
    return engine.sum_over_ranks(out)


def _gated_mlp(engine: Engine, gate_up: Product, down: Product, x: torch.Tensor) -> torch.Tensor:
    return _add(engine, down, gate_up(x)[0], x)


def _finish(
    engine: Engine, project_out: Product, mlp: Mlp, x: torch.Tensor, mixed: torch.Tensor
) -> list[torch.Tensor]:
    return [mlp(_add(engine, project_out, mixed.flatten(1), x))]


class Fusions(Operation):
    def obstacles(self, model: Model) -> dict[str, str | None]:
        obstacle = model.unfusable or cache_obstacle(model) or gdn_obstacle(model)
        projections = (layer for block in model.blocks for layer in block.projections())
        if not obstacle and not all(map(weight_of, projections)):
            obstacle = model.unknown_format() or "this layout of weights is not supported"
        return {KERNEL: obstacle}

    def _gdn_decodes(self) -> dict[int, Trial]:
        """By the most rows that each serves. One row races stock, and more race among our tiles."""
        shapes, most = self.shapes, self.shapes.limits.decode_tokens
        one = GdnDecodeCase(**shapes.gdn, dtype=shapes.limits.dtype, rows=((1, True),))
        peer = partial(peers.gdn, backend=shapes.stock_gdn)
        warm = shapes.limits.drafts > 0  # then no graph holds a plain decode
        trials = {1: Trial(KERNEL, "gdn decode", one, one, peer, warm=warm)}
        for below, limit in pairwise((*GDN_ROW_LIMITS, most)):
            if below < most:
                checked = replace(one, rows=(*one.rows, (1, None), *one.rows * below))
                timed = replace(one, rows=one.rows * min(limit, _TIMED_ROWS))
                trials[limit] = Trial(KERNEL, f"gdn decode {limit}", checked, timed, warm=warm)
        return trials

    def _gdn_verify(self) -> Trial:
        drafts, dtype = self.shapes.limits.drafts, self.shapes.limits.dtype
        rows = (*((1 + count, True) for count in range(drafts + 1)), (1 + drafts, None))
        case = GdnVerifyCase(**self.shapes.gdn, dtype=dtype, rows=rows)
        return Trial(KERNEL, "gdn verify", case, timed=replace(case, rows=rows[-2:-1]), warm=True)

    def trials(self, choice: Choice) -> Iterator[Trial]:
        shapes, dtype = self.shapes, self.shapes.limits.dtype
        if not (shapes.sections and shapes.gdn):
            return
        yield from self._gdn_decodes().values()
        if shapes.limits.drafts:
            yield self._gdn_verify()
        # The rest replace several stock launches with one, so they are checked and not timed.
        heads, size = shapes.gdn["heads"], shapes.gdn["size"]
        yield Trial(
            KERNEL, "gated norm", GatedNormCase(dtype=dtype, tokens=5, heads=heads, size=size)
        )
        cache = {**shapes.attention, "dtype": dtype, "int8": self.request.int8_cache}
        yield Trial(KERNEL, "rotary", RotaryCase(**cache, tokens=9, sections=shapes.sections))
        normed = [each.case for each in shapes.fused if each.case.normed]
        large = replace(max(normed, key=lambda case: case.gated), rows=MAX_ROWS + 1)
        yield Trial(KERNEL, "norm and silu", replace(large, weights=None, side_weights=None))

    def settle(self, choice: Choice) -> None:
        choice.win_as_one(KERNEL)
        stock = self.shapes.stock_attention
        if not any(map(choice.uses, ATTENTION)) and stock not in running.READ_ONLY_BACKENDS:
            choice.switch_off(KERNEL, f"the backend {stock} is not supported")
        if not choice.uses(KERNEL):
            choice.switch_off(experts.KERNEL, f"it needs {KERNEL}")

    def samples(self, model: Model, choice: Choice) -> Iterator[Sample]:
        if not choice.uses(KERNEL):
            return
        last_of_kind = {type(block.mixer): block for block in model.blocks}  # a draft layer, if any
        for block in last_of_kind.values():
            coarse = model.is_quantised or not isinstance(block.mlp, GatedMlp)
            yield Sample(KERNEL, block.name, partial(self._run_sample, model, block), coarse)

    def _run_sample(self, model: Model, block: Block, steps: tuple[int, ...]) -> torch.Tensor:
        width = block.width
        x = sample_input(model, SAMPLE_TOKENS, width, scale=SAMPLE_STREAM)
        # The axes differ, as they do in an image.
        places = torch.arange(SAMPLE_TOKENS, device=x.device)
        positions = torch.stack([places, places // 3, places % 3]).clamp_max(
            self.shapes.limits.context - 1
        )

        def run(new: slice) -> torch.Tensor:
            with found_by_name():
                return model.engine.run_layer(block.layer, x[new], positions[:, new].clone())

        page = self.shapes.attention["page"]
        return model.engine.rehearse(block.layer, run, steps=steps, page=page)

    def attach(self, model: Model, choice: Choice) -> None:
        if not choice.uses(KERNEL):
            return
        products = {
            site: Product(site, shapes=self.shapes, request=self.request, choice=choice)
            for block in model.blocks
            for site in sites_of(block)
        }
        for before, after in model.chained_sites():
            products[before].share_norm(products[after], shapes=self.shapes, choice=choice)
        for block in model.blocks:
            begin, project_out, *rest = (products[site] for site in sites_of(block))
            mlp: Mlp
            if isinstance(block.mlp, GatedMlp):
                mlp = partial(_gated_mlp, model.engine, rest[0], rest[1])
            else:
                site = model.site_after(block)
                mlp = experts.Mixture(
                    model, block, choice, following=products[site] if site else None
                )
            for layer in block.projections():
                model.engine.call_outside_compile(layer)
            first = [each for each in (block.project_in, block.project_side) if each is not None]
            mix, mixed_shape = self._mixer(block, choice)
            model.engine.use_layer_class(
                block.layer,
                FusedLayer,
                begin=RowsCall(begin, widths=[layers.features(each)[0] for each in first]),
                mix=StepCall(mix),
                finish=RowsCall(
                    partial(_finish, model.engine, project_out, mlp), widths=[block.width]
                ),
                mixed_shape=mixed_shape,
                is_last=block.is_last,
            )

    def _mixer(self, block: Block, choice: Choice) -> tuple[Callable[..., None], tuple[int, int]]:
        if isinstance(block.mixer, GatedAttention):
            shape = self.shapes.attention
            return partial(mix_attention, block.mixer), (shape["heads"], shape["head"])
        shape, decode = self.shapes.gdn, {}
        for limit, trial in self._gdn_decodes().items():
            settings = choice.settings(trial)
            assert settings is not None
            decode[limit] = settings
        mixer = GdnMixer(
            block.mixer.layer,
            prefill=GdnPrefill(self.shapes, self.request).bind(block.mixer.layer, choice),
            decode=decode,
            verify=choice.settings(self._gdn_verify()),
            most_rows=self.shapes.limits.decode_tokens,
        )
        return mixer, (shape["heads"], shape["size"])
