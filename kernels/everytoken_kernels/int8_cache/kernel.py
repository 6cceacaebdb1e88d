"""Where a token lies in either kind of cache, and the INT8 cache's way in and out."""

import torch
import triton
import triton.language as tl

from everytoken_kernels.cache_layout import layout_of
from everytoken_kernels.int8_cache.reference import LEAST_PEAK
from everytoken_kernels.primitives import round_to_int8
from everytoken_kernels.tape import launch

_LEAST_PEAK = tl.constexpr(LEAST_PEAK)
_EXPAND_KEYS = 16  # divides every page


@triton.jit
def _slab_at(
    cache: tl.tensor, k_offset: tl.tensor, kv_head: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    block = (k_offset >> 1).to(tl.int64)
    return cache + (block * LAYOUT.BLOCK_STRIDE + kv_head.to(tl.int64) * LAYOUT.HEAD_STRIDE)


@triton.jit
def key_at(
    cache: tl.tensor,
    k_offset: tl.tensor,  # twice the block's id
    offset: tl.tensor,  # within the page
    kv_head: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    return _slab_at(cache, k_offset, kv_head, LAYOUT) + offset * LAYOUT.TOKEN_STRIDE


@triton.jit
def scale_at(
    cache: tl.tensor,
    k_offset: tl.tensor,
    offset: tl.tensor,
    kv_head: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    scales = _slab_at(cache, k_offset, kv_head, LAYOUT) + LAYOUT.PAGE * LAYOUT.HEAD
    return scales.to(tl.pointer_type(tl.float32)) + offset


@triton.jit
def store_head(
    cache: tl.tensor,
    slot: tl.tensor,
    kv_head: tl.tensor,
    x: tl.tensor,  # (1, head)
    VALUES: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    k_offset, offset = slot // LAYOUT.PAGE * 2, slot % LAYOUT.PAGE
    cache += VALUES * LAYOUT.VALUE_STRIDE
    if cache.dtype.element_ty == tl.int8:
        peak = tl.maximum(tl.max(tl.abs(x.to(tl.float32))), _LEAST_PEAK)
        tl.store(scale_at(cache, k_offset, offset, kv_head, LAYOUT), peak / 127, slot >= 0)
        stored = round_to_int8(x * (127 / peak))
    else:
        stored = x.to(cache.dtype.element_ty)
    at = key_at(cache, k_offset, offset, kv_head, LAYOUT) + tl.arange(0, LAYOUT.HEAD)[None, :]
    tl.store(at, stored, slot >= 0)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _write_cache(
    key: tl.tensor,
    value: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = kv_head * LAYOUT.HEAD + tl.arange(0, LAYOUT.HEAD)[None, :]
    slot = tl.load(slots + token)
    k, v = tl.load(key + token * key_stride + dims), tl.load(value + token * value_stride + dims)
    store_head(cache, slot, kv_head, k, 0, LAYOUT)
    store_head(cache, slot, kv_head, v, 1, LAYOUT)


def write_cache(
    key: torch.Tensor,  # (tokens, kv_heads, head)
    value: torch.Tensor,
    cache: torch.Tensor,  # of either kind
    slots: torch.Tensor,  # block * page + offset. Tokens of -1, or past its end, are not stored
) -> None:
    layout = layout_of(cache)
    if key.stride()[1:] != (layout.HEAD, 1) or value.stride()[1:] != (layout.HEAD, 1):
        raise ValueError("each token's heads must be contiguous")
    _write_cache[min(len(slots), len(key)), layout.KV_HEADS](
        key=key,
        value=value,
        cache=cache,
        slots=slots,
        key_stride=key.stride(0),
        value_stride=value.stride(0),
        LAYOUT=layout,
        num_warps=1,
    )


@triton.jit(
    do_not_specialize=["first_row", "pages", "offset_stride"],
    do_not_specialize_on_alignment=["lengths"],
)
def _expand_cache(
    cache: tl.tensor,
    plain: tl.tensor,
    kv_offsets: tl.tensor,
    plain_offsets: tl.tensor,
    lengths: tl.tensor,
    first_row: tl.tensor,
    pages: tl.tensor,
    offset_stride: tl.tensor,
    LAYOUT: tl.constexpr,
    PLAIN: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    start, row = tl.program_id(0) * KEYS, first_row + tl.program_id(2)
    kv_head, values = tl.program_id(1) // 2, (tl.program_id(1) % 2).to(tl.int64)
    if start < tl.load(lengths + row):
        entry = row * offset_stride + start // LAYOUT.PAGE
        source = tl.load(kv_offsets + entry)
        target = 2 * (tl.program_id(2) * pages + start // LAYOUT.PAGE)
        tl.store(plain_offsets + entry, target)
        offset = start % LAYOUT.PAGE + tl.arange(0, KEYS)[:, None]
        dims = tl.arange(0, LAYOUT.HEAD)[None, :]
        cache += values * LAYOUT.VALUE_STRIDE
        x = tl.load(key_at(cache, source, offset, kv_head, LAYOUT) + dims)
        scale = tl.load(scale_at(cache, source, offset, kv_head, LAYOUT))
        at = key_at(plain + values * PLAIN.VALUE_STRIDE, target, offset, kv_head, PLAIN) + dims
        tl.store(at, (x * scale).to(plain.dtype.element_ty))


def expand_cache(
    cache: torch.Tensor,
    plain: torch.Tensor,  # (rows from `first_row`, pages, 2, page, kv_heads, head)
    kv_offsets: torch.Tensor,
    lengths: torch.Tensor,
    first_row: int,
) -> torch.Tensor:
    """Dequantise those rows' tokens into `plain`, and return the K offsets that find them there."""
    rows, pages, _, page, kv_heads, _ = plain.shape
    plain_offsets = torch.empty_like(kv_offsets)
    launch(
        _expand_cache,
        (pages * page // _EXPAND_KEYS, 2 * kv_heads, rows),
        cache=cache,
        plain=plain,
        kv_offsets=kv_offsets,
        plain_offsets=plain_offsets,
        lengths=lengths,
        first_row=first_row,
        pages=pages,
        offset_stride=kv_offsets.stride(0),
        LAYOUT=layout_of(cache),
        PLAIN=layout_of(plain.flatten(0, 1)),
        KEYS=_EXPAND_KEYS,
    )
    return plain_offsets
