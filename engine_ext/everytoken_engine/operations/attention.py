"""Paged attention: `prefill_attention` and `decode_attention`, on a 16-bit or an INT8 cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from everytoken_engine.compat import layers, peers
from everytoken_engine.compat.steps import AttentionStep
from everytoken_engine.models.loaded import Model
from everytoken_engine.operations.operation import SAMPLE_TOKENS, Operation, Sample, sample_input
from everytoken_engine.settings import ATTENTION, REPLAYS, REPLAYS_NEED, first_unsupported
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Trial
from everytoken_kernels.attention.batch import HEAD_SIZES
from everytoken_kernels.attention.cases import AttentionCase, DecodeCase, PrefillCase
from everytoken_kernels.attention.decode import decode_attention
from everytoken_kernels.attention.prefill import prefill_attention
from everytoken_kernels.card import Settings
from everytoken_kernels.int8_cache.cases import WriteCase

PREFILL, DECODE = ATTENTION
# What is timed: the long tier's mean prompt, one chunk of it, and the gate's concurrency.
_CONTEXT = 21562
_CACHED = 16384
TIMED_CHUNK = 4096
_CONCURRENCY = 10
# Replays need our decode. They save a host-bound step over a millisecond, and this costs 16 layers
# under a tenth of that.
_SLACK_FOR_REPLAYS_US = 5.0


class _Decodes(NamedTuple):
    one_row: bool
    most_new: int


@dataclass(frozen=True, kw_only=True)
class _Kernels:
    prefill: Settings | None
    decode: dict[_Decodes, Settings | None]
    most_new: int  # tokens in a row that decodes: one, and its drafts

    def _decode_for(self, step: AttentionStep) -> tuple[Settings | None, int]:
        most_new = 1 if step.most_new == 1 else self.most_new
        kind = _Decodes(one_row=len(step.batch.lengths) == 1, most_new=most_new)
        return self.decode[kind], most_new

    def serves(self, step: AttentionStep) -> bool:
        return bool(self.prefill if step.has_prefills else self._decode_for(step)[0])

    def __call__(
        self,
        step: AttentionStep,
        *,
        query: torch.Tensor,
        cache: torch.Tensor,
        out: torch.Tensor,
        gate: torch.Tensor | None,
        scale: float,
    ) -> None:
        decode, most_new = self._decode_for(step)
        given: dict[str, Any] = {"query": query, "cache": cache, "out": out, "gate": gate}
        given |= {"batch": step.batch, "scale": scale}
        if step.has_prefills:
            assert self.prefill
            prefill_attention(**given, settings=self.prefill, skip_decodes=most_new * bool(decode))
        if decode and step.has_decodes:
            decode_attention(**given, settings=decode, mixed=step.has_prefills, most_new=most_new)


def cache_obstacle(model: Model) -> str | None:
    """What keeps any kernel of ours from reading or writing the KV cache."""
    if not model.attention:
        return "the model has no attention"
    first, *others = {*map(layers.attention_shape, model.attention)}
    features = {
        "a mix of head shapes": others or first.value_head != first.head,
        f"head size {first.head}": first.head not in HEAD_SIZES,
    }
    return first_unsupported(features | layers.cache_features(model.attention))


def attention_obstacle(model: Model) -> str | None:
    return cache_obstacle(model) or first_unsupported(
        model.engine.attention_features(model.attention)
    )


class Attention(Operation):
    def obstacles(self, model: Model) -> dict[str, str | None]:
        return dict.fromkeys(ATTENTION, attention_obstacle(model))

    def _shape(self) -> dict[str, Any]:
        shapes = self.shapes
        return {**shapes.attention, "dtype": shapes.limits.dtype, "int8": self.request.int8_cache}

    def _trial(
        self, kernel: str, name: str, timed: AttentionCase, *, rows: tuple[tuple[int, int], ...]
    ) -> Trial:
        """It is checked on `rows`. Both sides have the gate that the fusions would give them."""
        gated = bool(self.shapes.sections) and "fusions" in self.request.kernels
        peer = partial(peers.attention, backend=self.shapes.stock_attention)
        return Trial(
            kernel,
            name,
            checked=replace(timed, rows=rows, gated=gated),
            timed=replace(timed, gated=gated),
            peer=None if self.request.int8_cache else peer,
            warm=kernel == DECODE and self.shapes.limits.drafts > 0,
        )

    def _prefill(self) -> Trial:
        shape, limits = self._shape(), self.shapes.limits
        page, context = shape["page"], min(limits.context, _CONTEXT)
        new = min(limits.chunk, TIMED_CHUNK, context)
        timed = PrefillCase(**shape, rows=((new, min(context, _CACHED + new)),))
        rows = ((1, page + 1), (new // 4 + 3, context), (min(new, 150),) * 2, (2, page))
        return self._trial(PREFILL, "prefill", timed, rows=rows)

    def _decodes(self) -> dict[_Decodes, Trial]:
        shape, limits, trials = self._shape(), self.shapes.limits, {}
        page, context = shape["page"], min(limits.context, _CONTEXT)
        for new in sorted({1, 1 + limits.drafts}):
            verb = "decode" if new == 1 else "verify"
            one = DecodeCase(**shape, rows=((new, context),), most_new=new)
            many = replace(one, rows=one.rows * _CONCURRENCY)
            edges = ((new, context), (1, 1), (new, page), (new, page + 1), (1, 0))
            trials[_Decodes(True, new)] = self._trial(DECODE, f"{verb} 1", one, rows=one.rows)
            trials[_Decodes(False, new)] = self._trial(DECODE, f"{verb} many", many, rows=edges)
        return trials

    def trials(self, choice: Choice) -> Iterator[Trial]:
        if not self.shapes.attention:
            return
        prefill = self._prefill()
        yield prefill
        shape = {key: value for key, value in self.shapes.attention.items() if key != "heads"}
        int8, dtype = self.request.int8_cache, self.shapes.limits.dtype
        assert isinstance(prefill.checked, PrefillCase)
        context = min(self.shapes.limits.context, _CONTEXT)
        deep = replace(prefill.checked, rows=((min(context, 9), context),))  # its keys are split
        yield Trial(PREFILL, "deep prefill", deep, warm=True)
        if int8:  # few rows take another path
            short = replace(prefill.checked, rows=prefill.checked.rows[1:3])
            yield Trial(PREFILL, "short prefill", short)
        yield from self._decodes().values()
        # Our backend also writes the cache, whichever of the two it serves.
        kernel = PREFILL if choice.uses(PREFILL) else DECODE
        if choice.uses(kernel):
            yield Trial(kernel, "cache write", WriteCase(**shape, dtype=dtype, int8=int8, tokens=9))

    def settle(self, choice: Choice) -> None:
        stock = self.shapes.stock_attention
        choice.win_as_one(PREFILL)
        if stock == "TRITON_ATTN":
            return  # it serves any batch size of decode that we lose, on the same cache
        may_replay = all(
            kernel in self.request.kernels and not choice.first_loss(kernel)
            for kernel in {REPLAYS, *REPLAYS_NEED} - {DECODE}
        )
        choice.win_on_balance(DECODE, slack_us=_SLACK_FOR_REPLAYS_US if may_replay else 0.0)
        if self.request.timed and not choice.uses(DECODE):
            choice.switch_off(PREFILL, f"decode needs {stock}'s backend")

    def samples(self, model: Model, choice: Choice) -> Iterator[Sample]:
        if not (used := [kernel for kernel in ATTENTION if choice.uses(kernel)]):
            return
        layer = model.attention[0]
        shape = layers.attention_shape(layer)
        widths = [each * shape.head for each in (shape.heads, shape.kv_heads, shape.kv_heads)]
        q, k, v = sample_input(model, SAMPLE_TOKENS, sum(widths)).split(widths, dim=1)

        def run(steps: tuple[int, ...]) -> torch.Tensor:
            page = self.shapes.attention["page"]
            return model.engine.rehearse(
                layer, lambda new: layer(q[new], k[new], v[new]), steps=steps, page=page
            )

        yield Sample(used[0], layers.name_of(layer), run)

    def attach(self, model: Model, choice: Choice) -> None:
        if not any(map(choice.uses, ATTENTION)):
            return
        kernels = _Kernels(
            prefill=choice.settings(self._prefill()),
            decode={key: choice.settings(trial) for key, trial in self._decodes().items()},
            most_new=1 + self.shapes.limits.drafts,
        )
        for layer in model.attention:
            model.engine.use_attention(layer, kernels)
            if self.request.int8_cache:
                model.engine.use_int8_cache(layer)
