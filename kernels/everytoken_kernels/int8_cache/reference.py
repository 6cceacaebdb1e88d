"""The INT8 cache's rounding in plain PyTorch. `cache_layout` describes its format."""

import torch

from everytoken_kernels.cache_layout import SCALE_BYTES, empty_in_order, layout_of

LEAST_PEAK = 1e-12  # keeps a scale's logarithm finite


def split(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the values, (blocks, 2, page, kv_heads, head), and the scales, (..., 1)."""
    layout = layout_of(cache)
    page, head = layout.PAGE, layout.HEAD
    slabs = cache.as_strided(
        (len(cache), 2, layout.KV_HEADS, page * (head + SCALE_BYTES)),
        (layout.BLOCK_STRIDE, layout.VALUE_STRIDE, layout.HEAD_STRIDE, 1),
    )
    values, scales = slabs.tensor_split([page * head], dim=3)
    scales = scales.view(torch.float32)[..., None]
    return values.unflatten(3, (page, head)).transpose(2, 3), scales.transpose(2, 3)


def quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = x.float().abs().amax(-1, keepdim=True).clamp_min(LEAST_PEAK) / 127
    return (x / scales).round().to(torch.int8), scales


def dequantise(cache: torch.Tensor) -> torch.Tensor:
    """Either kind of cache as fp32, (blocks, 2, page, kv_heads, head)."""
    if cache.dtype != torch.int8:
        return cache.float()
    values, scales = split(cache)
    return values * scales


def pack(plain: torch.Tensor, order: str | None = None) -> torch.Tensor:
    """A whole cache in INT8. A NaN becomes a NaN scale."""
    cache = plain.new_empty((*plain.shape[:4], plain.shape[4] + SCALE_BYTES), dtype=torch.int8)
    cache = empty_in_order(cache, order) if order else cache
    for part, content in zip(split(cache), quantise(plain), strict=True):
        part.copy_(content)
    return cache


def as_cache(plain: torch.Tensor, int8: bool, order: str | None) -> torch.Tensor:
    """These keys and values in either kind of cache: contiguous, or in one of vLLM's orders."""
    if int8:
        return pack(plain, order)
    return empty_in_order(plain, order).copy_(plain) if order else plain


def write_cache(
    key: torch.Tensor,  # (tokens, kv_heads, head)
    value: torch.Tensor,
    cache: torch.Tensor,  # of either kind
    slots: torch.Tensor,  # (tokens,): block * page + offset, or -1 for padding
) -> None:
    """Store each token's key and value in its slot."""
    live = slots >= 0
    blocks, offsets = slots[live] // cache.shape[2], slots[live] % cache.shape[2]
    new = torch.stack([key[: len(slots)][live], value[: len(slots)][live]], dim=1)
    if cache.dtype == torch.int8:
        for part, content in zip(split(cache), quantise(new), strict=True):
            part[blocks, :, offsets] = content
    else:
        cache[blocks, :, offsets] = new.to(cache.dtype)
