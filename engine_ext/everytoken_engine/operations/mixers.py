"""What lies between a fused layer's projections, for each kind of layer."""

import torch

from everytoken_engine.compat import layers, running
from everytoken_engine.compat.layers import Layer
from everytoken_engine.compat.steps import GdnStep
from everytoken_engine.compat.weights import gdn_norm, gdn_weights, rotary_of
from everytoken_engine.models.block import GatedAttention
from everytoken_engine.operations.gdn import Prefill
from everytoken_kernels.card import Settings
from everytoken_kernels.gdn.decode import gdn_decode
from everytoken_kernels.gdn.verify import gdn_verify
from everytoken_kernels.norm.kernel import gated_norm_
from everytoken_kernels.rotary.kernel import rotate_and_cache


def mix_attention(
    mixer: GatedAttention, qkv: torch.Tensor, positions: torch.Tensor, out: torch.Tensor
) -> None:
    if (found := running.cache_and_slots(mixer.attention)) is None:
        out.zero_()
        return
    rotary = rotary_of(mixer.rotary, q_norm=mixer.q_norm, k_norm=mixer.k_norm)
    query = rotate_and_cache(qkv, positions, rotary, cache=found[0], slots=found[1])
    _, heads, head = out.shape
    gate = qkv[:, : 2 * heads * head].unflatten(1, (heads, 2, head))[:, :, 1]
    running.attend(mixer.attention, query=query, gate=gate, out=out)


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
        self._channels = shape.channels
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
        qkv, gate = qkvz.tensor_split([self._channels], dim=1)
        b, a = ba.chunk(2, dim=1)
        if step and self._prefill:
            self._prefill(step, qkv=qkv, b=b, a=a, out=out)
        else:
            running.gdn_core(
                self._layer, mixed_qkv=qkv, b=b.contiguous(), a=a.contiguous(), core_attn_out=out
            )
        gated_norm_(out, gate, gdn_norm(self._layer))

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
