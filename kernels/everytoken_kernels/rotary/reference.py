"""Qwen3.5's Q and K norms and interleaved M-RoPE in plain PyTorch, in fp32."""

from typing import NamedTuple

import torch

from everytoken_kernels.cache_layout import head_size
from everytoken_kernels.int8_cache.reference import write_cache
from everytoken_kernels.norm.reference import Norm, rms_norm


class Rotary(NamedTuple):
    q_norm: Norm
    k_norm: Norm
    cos_sin: torch.Tensor  # (positions, rotated dimensions): the cosines, then the sines
    sections: tuple[int, ...]  # how many frequencies follow time, height and width


def rotate_and_cache(
    qkv: torch.Tensor,  # (tokens, width): each head's query and gate, then the keys, the values
    positions: torch.Tensor,  # (3, tokens)
    rotary: Rotary,
    cache: torch.Tensor,  # (blocks, 2, page, kv_heads, head)
    slots: torch.Tensor,
) -> torch.Tensor:
    """Write the keys and values to the cache, and return the queries."""
    kv_heads, head = cache.shape[3], head_size(cache)
    parts = qkv.unflatten(1, (-1, head))
    query, key, value = (
        parts[:, : -2 * kv_heads : 2],
        parts[:, -2 * kv_heads : -kv_heads],
        parts[:, -kv_heads:],
    )
    half = rotary.cos_sin.shape[1] // 2
    axes = [f % 3 if f < 3 * rotary.sections[f % 3] else 0 for f in range(half)] * 2
    angles = rotary.cos_sin.float().gather(0, positions[axes].T)
    cos, sin = angles[:, None].chunk(2, dim=-1)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        low, high, rest = x.split([half, half, head - 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

    write_cache(rotate(rms_norm(key, rotary.k_norm)), value, cache, slots)
    return rotate(rms_norm(query, rotary.q_norm))
