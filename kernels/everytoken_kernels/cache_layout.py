"""Where a token lies in the KV cache.

Every kernel takes the cache as one view of (blocks, 2, page, kv_heads, head), keys before values,
with any strides that keep a head's elements together.

An INT8 cache is (blocks, 2, page, kv_heads, head + 4), but only its room follows that shape. The
keys of one block and head are a slab: (page, head) values, then `page` scales in fp32. So are its
values. That keeps the values aligned and a tile's scales side by side.
"""

from typing import NamedTuple

import torch

SCALE_BYTES = 4
# vLLM 0.35's orders in memory, outermost first: layer, block, head, token, and the key and value.
ORDERS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")


class Layout(NamedTuple):
    """Strides count elements."""

    PAGE: int
    KV_HEADS: int
    HEAD: int
    BLOCK_STRIDE: int
    VALUE_STRIDE: int  # from a key to its value
    TOKEN_STRIDE: int
    HEAD_STRIDE: int


def from_heads_first(cache: torch.Tensor) -> torch.Tensor:
    """Our view of vLLM 0.35's (blocks, kv_heads, page, 2 * head)."""
    return torch.unflatten(cache, 3, (2, -1)).permute(0, 3, 2, 1, 4)


def empty_in_order(like: torch.Tensor, order: str) -> torch.Tensor:
    """Room for the cache `like`, as the last layer of a pool in one of ORDERS."""
    blocks, _, page, kv_heads, room = like.shape
    sizes = {"L": 1 if order[0] == "L" else 2, "B": blocks, "H": kv_heads, "N": page, "C": 2 * room}
    pool = like.new_empty([sizes[axis] for axis in order])
    return from_heads_first(pool.permute([order.index(axis) for axis in "LBHNC"])[-1])


def head_size(cache: torch.Tensor) -> int:
    """Of either kind of cache."""
    return cache.shape[4] - SCALE_BYTES * (cache.dtype == torch.int8)


def layout_of(cache: torch.Tensor) -> Layout:
    if cache.dim() == 5 and cache.shape[1] == 2 and cache.stride(4) == 1:
        _, _, page, kv_heads, room = cache.shape
        block, value, token, head = cache.stride()[:4]
        sizes = (page, kv_heads, head_size(cache))
        if cache.dtype != torch.int8:
            return Layout(*sizes, block, value, token, head)
        slab = page * room
        if (value, token) == (room, 2 * room):  # each head's page is one run
            return Layout(*sizes, block, slab, head_size(cache), head)
        if value + (page - 1) * token + (kv_heads - 1) * head + room == 2 * kv_heads * slab:
            return Layout(*sizes, block, kv_heads * slab, head_size(cache), slab)
    raise ValueError(f"unsupported KV cache: shape {cache.shape}, strides {cache.stride()}")


def is_a_matrix(layout: Layout) -> bool:
    """Whether the copy engine can see the cache as rows one token apart, each head inside a row."""
    width = layout.TOKEN_STRIDE
    last = layout.VALUE_STRIDE % width + (layout.KV_HEADS - 1) * (layout.HEAD_STRIDE % width)
    return layout.BLOCK_STRIDE % width == 0 and last + layout.HEAD <= width
