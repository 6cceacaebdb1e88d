"""The attention backend. Here vLLM chooses the cache's shape: (blocks, heads, page, 2 * head)."""

import torch
from vllm.v1.kv_cache_layout import KVCacheLayout

from everytoken_engine.compat.cpu.attention import TorchAttention, TorchAttentionBackend


class Attention(TorchAttention):
    def pages(self, kv_cache: torch.Tensor) -> torch.Tensor:
        blocks, heads, page, _ = kv_cache.shape
        if kv_cache.dtype == torch.int8:  # our INT8 cache lays out each block's bytes itself
            return kv_cache.view(blocks, 2, page, heads, -1)
        return torch.unflatten(kv_cache, 3, (2, -1)).permute(0, 3, 2, 1, 4)


class Backend(TorchAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)
