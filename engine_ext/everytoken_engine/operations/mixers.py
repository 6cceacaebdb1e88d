"""What lies between a fused layer's projections, for each kind of layer."""

from typing import Any

import torch

from everytoken_engine.compat import layers, running
from everytoken_engine.compat.backend import Kernels
from everytoken_engine.compat.layers import Layer
from everytoken_engine.compat.steps import AttentionStep, GdnStep
from everytoken_engine.compat.weights import gdn_norm, gdn_weights, rotary_of
from everytoken_engine.models.block import GatedAttention
from everytoken_engine.operations.gdn import Prefill
from everytoken_kernels.card import Settings
from everytoken_kernels.gdn.decode import gdn_decode
from everytoken_kernels.gdn.prefill import gdn_prefill
from everytoken_kernels.gdn.verify import gdn_verify
from everytoken_kernels.norm.kernel import gated_norm_
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.rotary.kernel import rotate_and_cache
from everytoken_kernels.rotary.reference import Rotary
from everytoken_kernels.tape import taped


def _gate_of(qkv: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    _, heads, head = out.shape
    return torch.unflatten(qkv[:, : 2 * heads * head], 1, (heads, 2, head))[:, :, 1]


@taped
def _attend(
    qkv: torch.Tensor,
    positions: torch.Tensor,
    out: torch.Tensor,
    rotary: Rotary,
    cache: torch.Tensor,
    slots: torch.Tensor,
    kernels: Kernels,
    step: AttentionStep,
    scale: float,
) -> None:
    query = rotate_and_cache(qkv, positions, rotary, cache, slots)
    kernels(step, query=query, cache=cache, out=out, gate=_gate_of(qkv, out), scale=scale)


def mix_attention(
    mixer: GatedAttention, qkv: torch.Tensor, positions: torch.Tensor, out: torch.Tensor
) -> None:
    if (found := running.cache_and_slots(mixer.attention)) is None:
        out.zero_()
        return
    cache, slots = found
    rotary = rotary_of(mixer.rotary, q_norm=mixer.q_norm, k_norm=mixer.k_norm)
    if ours := running.our_attention(mixer.attention):
        _attend(qkv, positions, out, rotary, cache, slots, *ours)
    else:
        query = rotate_and_cache(qkv, positions, rotary, cache, slots)
        running.attend(mixer.attention, query=query, gate=_gate_of(qkv, out), out=out)


def _split(qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The convolution's input, the gate, b and a."""
    return *qkvz.tensor_split([-out.shape[1:].numel()], dim=1), *ba.chunk(2, dim=1)


@taped
def _read_prompts(
    qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor, norm: Norm, **prefill: Any
) -> None:
    qkv, gate, b, a = _split(qkvz, ba, out)
    gdn_prefill(qkv=qkv, b=b, a=a, out=out, **prefill)
    gated_norm_(out, gate, norm)


class GdnMixer:
    def __init__(
        self,
        layer: Layer,
        *,
        prefill: Prefill | None,  # or else steps with a prompt are stock's
        decode: dict[int, Settings],  # by the most rows that each serves
        verify: Settings | None,  # None without speculation
        most_rows: int,
    ) -> None:
        self._layer, self._prefill, self._decode, self._verify = layer, prefill, decode, verify
        shape, device = layers.gdn_shape(layer), gdn_weights(layer).a_log.device
        self._readers = torch.zeros((most_rows, shape.key_heads), dtype=torch.int32, device=device)

    def __call__(self, qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor) -> None:
        step = running.gdn_step(self._layer)
        if step is None:
            out.zero_()
        if self._prefill is None and (step is None or step.has_prefills):
            self._prompts(step, qkvz=qkvz, ba=ba, out=out)
            return
        if step is None:
            return
        for rows, advance in [
            (step.drafts, self._drafts),
            (step.plain, self._prompts if step.has_prefills else self._decodes),
        ]:
            if rows and rows.tokens is None:
                advance(step, qkvz=qkvz, ba=ba, out=out)
            elif rows and rows.tokens is not None:
                own = out.new_empty((len(rows.tokens), *out.shape[1:]))
                advance(step, qkvz=qkvz[rows.tokens], ba=ba[rows.tokens], out=own)
                out[rows.tokens] = own

    def _prompts(
        self, step: GdnStep | None, *, qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor
    ) -> None:
        norm = gdn_norm(self._layer)
        if step and self._prefill:
            _read_prompts(qkvz, ba, out, norm, **self._prefill.arguments(step))
            return
        qkv, gate, b, a = _split(qkvz, ba, out)
        running.gdn_core(
            self._layer, mixed_qkv=qkv, b=b.contiguous(), a=a.contiguous(), core_attn_out=out
        )
        gated_norm_(out, gate, norm)

    def _decodes(
        self, step: GdnStep, *, qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor
    ) -> None:
        assert step.plain is not None
        gdn_decode(
            qkvz=qkvz[: step.tokens],
            ba=ba[: step.tokens],
            weights=gdn_weights(self._layer),
            norm=gdn_norm(self._layer),
            state=step.state,
            slots=step.plain.slots,
            readers=self._readers,
            out=out[: step.tokens],
            settings=next(each for most, each in self._decode.items() if step.tokens <= most),
        )

    def _drafts(
        self, step: GdnStep, *, qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor
    ) -> None:
        drafts = step.drafts
        assert drafts is not None and self._verify is not None
        gdn_verify(
            qkvz=qkvz,
            ba=ba,
            weights=gdn_weights(self._layer),
            norm=gdn_norm(self._layer),
            state=step.state,
            slots=drafts.slots,
            starts=drafts.starts,
            accepted=drafts.accepted,
            readers=self._readers,
            out=out,
            settings=self._verify,
        )
