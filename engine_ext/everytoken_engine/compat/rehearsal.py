"""Runs loaded layers on a small cache of their own, apart from the server's.

Steps are described to each layer by its own backend's builder, as the model runner would do it.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from everytoken_engine.compat import layers, part
from everytoken_engine.compat.patches import Patches

LEAST_PAGE = 16  # which every stock backend takes
_SPARE_COLUMNS = 64  # a recurrent layer's table has a slot for each draft


@contextlib.contextmanager
def rehearsal(module: Any, *, lengths: Sequence[int], page: int, config: Any) -> Iterator["Stage"]:
    """With room for requests of these lengths.

    Layers of one kind share a cache. So a module of several layers must take each request whole,
    in one step: every layer then reads only what it has just written.
    """
    with Patches() as patches, set_current_vllm_config(config), part().rehearsing(config):
        yield Stage(module, patches, lengths=lengths, page=page, config=config)


class Stage:
    def __init__(
        self, module: Any, patches: Patches, *, lengths: Sequence[int], page: int, config: Any
    ) -> None:
        self._config, self._page = config, page
        self._device = device = config.device_config.device_type
        # Each request has a run of pages, and one state. Those numbered 0 are no request's.
        *self._first_pages, pages = itertools.accumulate(
            (-(-length // page) for length in lengths), initial=1
        )
        columns = torch.arange(-(-max(lengths) // page) + _SPARE_COLUMNS)
        paged = (torch.tensor(self._first_pages)[:, None] + columns).clamp_max(pages)
        recurrent = torch.arange(1, len(lengths) + 1)[:, None].expand_as(paged)
        self._kinds: list[tuple[Any, list[str], torch.Tensor]] = []  # builder, layers and table
        for spec, alike in _by_kind(module, config):
            if layers.is_plain_attention(first := alike[0]):
                spec, table = dataclasses.replace(spec, block_size=page), paged
                cache: Any = part().empty_cache(first, spec, blocks=pages + 1, device=device)
            else:
                cache, table = _empty_states(first, len(lengths) + 1, device), recurrent
            for layer in alike:
                part().lend_cache(patches, layer, cache)
            names = [*map(layers.name_of, alike)]
            builder = first.get_attn_backend().get_builder_cls()
            table = table.to(device, torch.int32).contiguous()
            self._kinds.append((builder(spec, names, config, torch.device(device)), names, table))

    def step(self, new: Sequence[slice]) -> contextlib.AbstractContextManager[object]:
        """Within it, layers take these tokens of each request."""
        counts = torch.tensor([each.stop - each.start for each in new], dtype=torch.int32)
        lengths = torch.tensor([each.stop for each in new], dtype=torch.int32)
        starts = torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)])
        slots = torch.cat(
            [
                torch.arange(each.start, each.stop) + first * self._page
                for each, first in zip(new, self._first_pages, strict=True)
            ]
        ).to(self._device)
        metadata: dict[str, Any] = {}
        for builder, names, table in self._kinds:
            common = CommonAttentionMetadata(
                query_start_loc=starts.to(self._device),
                query_start_loc_cpu=starts,
                seq_lens=lengths.to(self._device),
                num_reqs=len(new),
                num_actual_tokens=len(slots),
                max_query_len=int(counts.max()),
                max_seq_len=int(lengths.max()),
                block_table_tensor=table,
                slot_mapping=slots,
                **part().lengths_on_host(lengths, counts),
            )
            metadata |= dict.fromkeys(names, builder.build(0, common))
        context: contextlib.AbstractContextManager[object] = set_forward_context(
            metadata, self._config, slot_mapping=dict.fromkeys(metadata, slots), skip_compiled=True
        )
        return context


def _by_kind(module: Any, config: Any) -> list[tuple[Any, list[Any]]]:
    """Each spec of a cache, with the layers that can share one builder for it."""
    kinds: dict[tuple[object, ...], tuple[Any, list[Any]]] = {}
    for layer in (*layers.attention_layers(module), *layers.recurrent_layers(module)):
        spec = part().layer_spec(layer, config)
        kind = repr(spec), layer.get_attn_backend(), getattr(layer, "num_heads", None)
        kinds.setdefault(kind, (spec, []))[1].append(layer)
    return list(kinds.values())


def _empty_states(layer: Any, count: int, device: str) -> tuple[torch.Tensor, ...]:
    return tuple(
        torch.zeros((count, *shape), dtype=dtype, device=device)
        for shape, dtype in zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    )
