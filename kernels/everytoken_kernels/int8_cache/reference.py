"""The INT8 cache's layout and rounding in plain PyTorch.

The cache is an int8 tensor of (blocks, 2, page, kv_heads, head + 4), but only its size follows
that shape. Each half block holds its (page, kv_heads, head) values, then (kv_heads, page) scales
in fp32. So the values stay aligned and a tile's scales lie side by side.
"""

import torch

SCALE_BYTES = 4
LEAST_PEAK = 1e-12  # keeps a scale's logarithm finite


def head_size(cache: torch.Tensor) -> int:
    """Of either kind of cache."""
    return cache.shape[4] - SCALE_BYTES * (cache.dtype == torch.int8)


def split(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the values, (blocks, 2, page, kv_heads, head), and the scales, (..., 1)."""
    page, kv_heads, head = *cache.shape[2:4], head_size(cache)
    values, scales = cache.flatten(2).tensor_split([page * kv_heads * head], dim=2)
    scales = scales.view(torch.float32).unflatten(2, (kv_heads, page, 1)).transpose(2, 3)
    return values.unflatten(2, (page, kv_heads, head)), scales


def quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = x.float().abs().amax(-1, keepdim=True).clamp_min(LEAST_PEAK) / 127
    return (x / scales).round().to(torch.int8), scales


def dequantise(cache: torch.Tensor) -> torch.Tensor:
    """Either kind of cache as fp32, (blocks, 2, page, kv_heads, head)."""
    if cache.dtype != torch.int8:
        return cache.float()
    values, scales = split(cache)
    return values * scales


def pack(plain: torch.Tensor) -> torch.Tensor:
    """A whole cache in INT8. A NaN becomes a NaN scale."""
    cache = plain.new_empty((*plain.shape[:4], plain.shape[4] + SCALE_BYTES), dtype=torch.int8)
    for part, content in zip(split(cache), quantise(plain), strict=True):
        part.copy_(content)
    return cache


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
