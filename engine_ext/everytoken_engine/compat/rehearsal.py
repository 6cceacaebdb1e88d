"""Runs one loaded layer on a small cache of its own, before the server has any.

Steps are described to the layer by its own backend's builder, as the model runner would do it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from everytoken_engine.compat import layers, part
from everytoken_engine.compat.patches import Patches

_BLOCK = 1  # the request's only one. Block 0 is no request's


def rehearse(
    module: torch.nn.Module,
    run: Callable[[slice], torch.Tensor],
    *,
    steps: Sequence[int],
    page: int,
    config: Any,
) -> torch.Tensor:
    """Feed one request to the mixer in `module`, so many tokens a step. `run` makes each call."""
    device, outputs = config.device_config.device_type, []
    with Patches() as patches, set_current_vllm_config(config), part().rehearsing(config):
        [mixer] = [*layers.attention_layers(module), *layers.recurrent_layers(module)]
        spec = part().layer_spec(mixer, config)
        if layers.is_plain_attention(mixer):
            name, spec = mixer.layer_name, dataclasses.replace(spec, block_size=page)
            cache: Any = part().empty_cache(mixer, spec, blocks=_BLOCK + 2, device=device)
        else:
            name, cache = mixer.prefix, _empty_state(mixer, device)
        part().lend_cache(patches, mixer, cache)
        builder = mixer.get_attn_backend().get_builder_cls()(
            spec, [name], config, torch.device(device)
        )
        done = 0
        for new in steps:
            common = _one_row(done=done, new=new, page=page, device=device)
            metadata, slots = {name: builder.build(0, common)}, {name: common.slot_mapping}
            with set_forward_context(metadata, config, slot_mapping=slots):
                outputs.append(run(slice(done, done + new)))
            done += new
    return torch.cat(outputs)


def _empty_state(layer: Any, device: str) -> tuple[torch.Tensor, ...]:
    return tuple(
        torch.zeros((_BLOCK + 1, *shape), dtype=dtype, device=device)
        for shape, dtype in zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    )


def _one_row(*, done: int, new: int, page: int, device: str) -> CommonAttentionMetadata:
    starts = torch.tensor([0, new], dtype=torch.int32)
    lengths = torch.tensor([done + new], dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=lengths.to(device),
        num_reqs=1,
        num_actual_tokens=new,
        max_query_len=new,
        max_seq_len=done + new,
        # Wide enough for a slot for each draft.
        block_table_tensor=torch.full((1, 64), _BLOCK, dtype=torch.int32, device=device),
        slot_mapping=torch.arange(done, done + new, device=device) + _BLOCK * page,
        **part().lengths_on_host(lengths, starts.diff()),
    )
