"""A worker's whole model: the logits that it serves, and those that stock gives."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton

from everytoken_engine.compat import layers, running, weights
from everytoken_engine.compat.patches import Patch, Patches
from everytoken_engine.compat.rehearsal import LEAST_PAGE, rehearsal
from everytoken_kernels.recording import between_launches

_ROUND_LENGTH = 4096  # stock's recurrence compiles for each width of its table


class WholeModel:
    def __init__(self, worker: Any, *, ours: Patches) -> None:
        self._model, self._config, self._ours = worker.get_model(), worker.vllm_config, ours

    def noting_logits(self, note: Callable[[torch.Tensor], None]) -> Patches:
        """Until that is closed, `note` sees what the sampler is given, on the ranks that sample."""
        compute, patches = self._model.compute_logits, Patches()

        def noting(*args: Any, **kwargs: Any) -> Any:
            if (logits := compute(*args, **kwargs)) is not None:
                between_launches(functools.partial(note, logits))
            return logits

        patches.set(Patch.LOGITS, self._model, compute_logits=noting)
        return patches

    @contextlib.contextmanager
    def as_stock(self, *, gdn_by_token: bool) -> Iterator[None]:
        """Nothing of ours is attached within it, and vLLM does not warn of what compiles."""
        with self._ours.lifted(), Patches() as patches, triton.knobs.runtime.scope():
            triton.knobs.runtime.jit_post_compile_hook = None
            for layer in layers.gdn_layers(self._model) if gdn_by_token else ():
                patches.set(Patch.GDN_BY_TOKEN, layer, _forward_core=_by_token(layer))
            yield

    def last_states(
        self,
        texts: Sequence[Sequence[int]],
        *,
        alter: Callable[[torch.Tensor], torch.Tensor],  # takes the embeddings
    ) -> torch.Tensor:
        """What the head is given after each token of the texts, in one step and with no graph."""
        device, lengths = self._config.device_config.device_type, [*map(len, texts)]
        tokens = torch.tensor([token for text in texts for token in text], device=device)
        positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        if self._config.model_config.uses_mrope:
            positions = positions.repeat(3, 1)
        language = layers.language_model(self._model)
        with (
            rehearsal(language, lengths=lengths, page=LEAST_PAGE, config=self._config) as stage,
            stage.step([slice(0, length) for length in lengths]),
        ):
            embedded = alter(self._model.embed_input_ids(tokens))
            out = self._model(input_ids=tokens, positions=positions, inputs_embeds=embedded)
        return out if isinstance(out, torch.Tensor) else out[0]  # the rest is for a drafter

    def logits(self, states: torch.Tensor) -> torch.Tensor | None:
        """None on a rank that is given none."""
        logits: torch.Tensor | None = self._model.compute_logits(states)
        return logits


def _by_token(layer: Any) -> Callable[..., None]:
    """Whole prompts through the recurrence that stock decodes with.

    Its kernels for prompts, which ours replace, would first tune themselves for minutes.
    """
    module = inspect.getmodule(type(layer)._forward_core)
    return functools.partial(_recur, layer, vars(module)["fused_sigmoid_gating_delta_rule_update"])


def _recur(
    layer: Any,
    rule: Callable[..., tuple[torch.Tensor, object]],
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
) -> None:
    step, shape, own = running.gdn_step(layer), layers.gdn_shape(layer), weights.gdn_weights(layer)
    assert step and step.plain
    starts, tokens = step.plain.starts, torch.arange(len(mixed_qkv), device=mixed_qkv.device)
    positions = tokens - starts[torch.bucketize(tokens, starts, right=True) - 1]
    convolved = torch.zeros_like(mixed_qkv, dtype=torch.float32)
    for back in range(shape.taps):
        earlier = mixed_qkv.roll(back, 0).masked_fill_((positions < back)[:, None], 0)
        convolved.addcmul_(earlier, own.conv[:, -1 - back].float())
    heads = torch.nn.functional.silu(convolved).to(mixed_qkv.dtype).unflatten(1, (-1, shape.size))
    q, k, v = heads[None].split([shape.key_heads, shape.key_heads, shape.heads], dim=2)
    # The first column says where a state is read. The rest would say where to keep each token's.
    slots = starts.new_full((len(starts) - 1, -(-len(tokens) // _ROUND_LENGTH) * _ROUND_LENGTH), -1)
    slots[:, 0] = step.plain.slots
    out, _ = rule(
        A_log=own.a_log,
        a=a,
        b=b,
        dt_bias=own.dt_bias,
        q=q,
        k=k,
        v=v,
        initial_state=step.state.memory.zero_(),
        cu_seqlens=starts,
        ssm_state_indices=slots,
        use_qk_l2norm_in_kernel=True,
    )
    core_attn_out.copy_(out[0])
