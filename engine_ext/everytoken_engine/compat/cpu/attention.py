"""Paged attention for the CPU engine, in PyTorch."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from everytoken_kernels.int8_cache.reference import dequantise, write_cache


@dataclass(frozen=True)
class Row:
    """One request's share of a step."""

    tokens: slice  # its new tokens in the batch
    pages: torch.Tensor  # the cache blocks that it reads
    keys: slice  # the tokens of those blocks that it reads
    visible: torch.Tensor | None  # (new tokens, keys); None when every key is visible


def plan_row(
    tokens: slice, length: int, block_ids: torch.Tensor, page: int, window: int | None
) -> Row:
    """Plan the causal attention of the last tokens of a sequence of `length`."""
    first_query = length - (tokens.stop - tokens.start)
    # Blocks behind a sliding window have been freed, so they must not be read at all.
    first_key = max(0, first_query - window + 1) if window else 0
    visible = None
    if length - first_query > 1:
        distance = torch.arange(first_query, length)[:, None] - torch.arange(first_key, length)
        visible = (distance >= 0) & (distance < (window or length))
    skipped = first_key // page
    pages = block_ids[skipped : -(-length // page)].long()
    return Row(tokens, pages, slice(first_key % page, length - skipped * page), visible)


def attend(
    query: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, row: Row, scale: float
) -> torch.Tensor:
    """The kernels' reference arithmetic through PyTorch's fused operator, which is faster."""
    keys, values = (
        cache.index_select(0, row.pages).flatten(0, 1)[None, row.keys].transpose(1, 2)
        for cache in (k_cache, v_cache)
    )
    queries = query[None, row.tokens].transpose(1, 2)
    mixed = scaled_dot_product_attention(
        queries, keys, values, attn_mask=row.visible, scale=scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)


class Step:
    """One step's requests. Layers with the same window share one plan."""

    def __init__(self, common: CommonAttentionMetadata, page: int) -> None:
        self.slots: torch.Tensor = common.slot_mapping[: common.num_actual_tokens]
        self._common = common
        self._page = page
        self._plans: dict[int | None, list[Row]] = {}

    def rows(self, window: int | None) -> list[Row]:
        if window not in self._plans:
            starts = self._common.query_start_loc.tolist()
            table = self._common.block_table_tensor
            self._plans[window] = [
                plan_row(slice(starts[i], starts[i + 1]), length, table[i], self._page, window)
                for i, length in enumerate(self._common.seq_lens.tolist())
                if starts[i] < starts[i + 1]
            ]
        return self._plans[window]


class StepBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(kv_cache_spec, *args, **kwargs)
        self._page: int = kv_cache_spec.block_size

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        return Step(common_attn_metadata, self._page)


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        needs = {
            "ALiBi": alibi_slopes is not None,
            "soft-capped attention": bool(logits_soft_cap),
            "attention sinks": sinks is not None,
            "encoder attention": attn_type != AttentionType.DECODER,
        }
        for feature, needed in needs.items():
            if needed:
                raise NotImplementedError(f"The CPU engine cannot run a model with {feature}")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self._window = sliding_window
        self._owns_cache = kv_sharing_target_layer_name is None

    def pages(self, kv_cache: torch.Tensor) -> torch.Tensor:
        """A view of vLLM's cache as (blocks, 2, page, kv_heads, head)."""
        return kv_cache

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,  # (tokens, heads, head)
        key: torch.Tensor,  # (tokens, kv_heads, head)
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # the warm-up pass, which has no cache
            return output.zero_()
        kv_cache = self.pages(kv_cache)
        if self._owns_cache:
            write_cache(key, value, kv_cache, attn_metadata.slots)
        for row in attn_metadata.rows(self._window):
            cache = kv_cache
            if cache.dtype == torch.int8:
                cache = dequantise(cache[row.pages]).to(query.dtype)
                row = replace(row, pages=torch.arange(len(cache)))
            output[row.tokens] = attend(query, cache[:, 0], cache[:, 1], row, self.scale)
        return output


class TorchAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"  # vLLM looks the name up in an enum of its own

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder
