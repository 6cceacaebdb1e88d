"""What a layer needs of the step that is running, from vLLM's forward context."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context

from everytoken_engine.compat import backend, part
from everytoken_engine.compat.steps import AttentionStep, GdnDrafts, GdnRows, GdnStep

# Stock backends that attend to a cache which another kernel has written.
READ_ONLY_BACKENDS = ("TRITON_ATTN", "FLASH_ATTN")


def cache_and_slots(layer: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """An attention layer's cache, and where each new token goes. None in a profiling run."""
    step, _, cache, slots = get_attention_context(layer.layer_name)
    if step is None:
        return None
    return part().cache_view(cache, layer.attn_backend.get_name()), slots


def our_attention(layer: Any) -> tuple[backend.Kernels, AttentionStep, float] | None:
    """The kernels, the step and the scale, if none of this step's attention is left to stock."""
    if isinstance(impl := layer.impl, backend.Attention):
        step = get_attention_context(layer.layer_name)[0].ours
        if impl.kernels.serves(step):
            return impl.kernels, step, impl.scale
    return None


def attend(layer: Any, *, query: torch.Tensor, gate: torch.Tensor, out: torch.Tensor) -> None:
    """To a cache that has the new tokens. The output is multiplied by the gate's sigmoid."""
    step, _, cache, _ = get_attention_context(layer.layer_name)
    if isinstance(layer.impl, backend.Attention):
        layer.impl.forward(layer, query, None, None, cache, step, out, gate=gate)
    else:
        layer.impl.forward(layer, query, None, None, cache, step, out)
        out.mul_(gate.sigmoid())


def gdn_step(layer: Any) -> GdnStep | None:
    """None in a profiling run, which has no state."""
    steps = get_forward_context().attn_metadata
    step = steps.get(layer.prefix) if steps else None
    if step is None:
        return None
    has_drafts, has_plain = step.num_spec_decodes > 0, step.num_prefills + step.num_decodes > 0
    plain = drafts = None
    if has_plain:
        plain = GdnRows(
            slots=step.non_spec_state_indices_tensor,
            starts=step.non_spec_query_start_loc,
            resumes=step.has_initial_state if step.num_prefills else None,
            checkpoints=part().gdn_checkpoints(step),
            tokens=step.non_spec_token_indx if has_drafts else None,
        )
    if has_drafts:
        drafts = GdnDrafts(
            slots=step.spec_state_indices_tensor,
            starts=step.spec_query_start_loc,
            accepted=step.num_accepted_tokens,
            tokens=step.spec_token_indx if has_plain else None,
        )
    return GdnStep(
        state=part().gdn_state(layer), tokens=step.num_actual_tokens, plain=plain, drafts=drafts
    )


def gdn_core(layer: Any, **tensors: torch.Tensor) -> None:
    """The convolution and the recurrence, by whichever kernels the layer has now."""
    layer._forward_core(**tensors)


def stock_gdn_core(layer: Any, **tensors: torch.Tensor) -> None:
    type(layer)._forward_core(layer, **tensors)
