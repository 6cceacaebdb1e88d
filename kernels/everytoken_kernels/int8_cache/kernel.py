"""Where a token lies in either kind of cache, and the INT8 cache's way in and out."""

import torch
import triton
import triton.language as tl

from everytoken_kernels.int8_cache.reference import LEAST_PEAK, SCALE_BYTES, head_size
from everytoken_kernels.primitives import round_to_int8

_SCALE_BYTES = tl.constexpr(SCALE_BYTES)
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)
_EXPAND_KEYS = 16  # divides every page


@triton.jit
def head_at(
    cache: tl.tensor, half: tl.tensor, offset: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """A token's key or value. `half` is a KV offset, and SHAPE is (page, kv_heads, head)."""
    ROOM: tl.constexpr = SHAPE[2] + _SCALE_BYTES * (cache.dtype.element_ty == tl.int8)
    within = (offset * SHAPE[1] + kv_head) * SHAPE[2]
    return cache + (half.to(tl.int64) * (SHAPE[0] * SHAPE[1] * ROOM) + within)


@triton.jit
def scale_at(
    cache: tl.tensor, half: tl.tensor, offset: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    VALUES: tl.constexpr = SHAPE[0] * SHAPE[1] * SHAPE[2] // _SCALE_BYTES
    within = VALUES + kv_head * SHAPE[0] + offset
    words = cache.to(tl.pointer_type(tl.float32))
    return words + (half.to(tl.int64) * (VALUES + SHAPE[0] * SHAPE[1]) + within)


@triton.jit
def store_head(
    cache: tl.tensor,
    slot: tl.tensor,
    kv_head: tl.tensor,
    x: tl.tensor,  # (1, head)
    VALUES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    half, offset = slot // SHAPE[0] * 2 + VALUES, slot % SHAPE[0]
    if cache.dtype.element_ty == tl.int8:
        peak = tl.maximum(tl.max(tl.abs(x.to(tl.float32))), _LEAST_PEAK)
        tl.store(scale_at(cache, half, offset, kv_head, SHAPE), peak / 127, slot >= 0)
        stored = round_to_int8(x * (127 / peak))
    else:
        stored = x.to(cache.dtype.element_ty)
    at = head_at(cache, half, offset, kv_head, SHAPE) + tl.arange(0, SHAPE[2])[None, :]
    tl.store(at, stored, slot >= 0)


@triton.jit
def _write_cache(
    key: tl.tensor,
    value: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
) -> None:
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = kv_head * HEAD + tl.arange(0, HEAD)[None, :]
    slot = tl.load(slots + token)
    k, v = tl.load(key + token * key_stride + dims), tl.load(value + token * value_stride + dims)
    store_head(cache, slot, kv_head, k, 0, (PAGE, KV_HEADS, HEAD))
    store_head(cache, slot, kv_head, v, 1, (PAGE, KV_HEADS, HEAD))


def shape_of(cache: torch.Tensor) -> dict[str, int]:
    return {"PAGE": cache.shape[2], "KV_HEADS": cache.shape[3], "HEAD": head_size(cache)}


def write_cache(
    key: torch.Tensor,  # (tokens, kv_heads, head)
    value: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,  # block * page + offset. Tokens of -1, or past its end, are not stored
) -> None:
    strides = (head_size(cache), 1)
    if key.stride()[1:] != strides or value.stride()[1:] != strides or not cache.is_contiguous():
        raise ValueError("each token's heads, and the cache, must be contiguous")
    _write_cache[min(len(slots), len(key)), cache.shape[3]](
        key, value, cache, slots, key.stride(0), value.stride(0), **shape_of(cache), num_warps=1
    )


@triton.jit(do_not_specialize=["first_row", "pages", "offset_stride"])
def _expand_cache(
    cache: tl.tensor,
    plain: tl.tensor,
    kv_offsets: tl.tensor,
    plain_offsets: tl.tensor,
    lengths: tl.tensor,
    first_row: tl.tensor,
    pages: tl.tensor,
    offset_stride: tl.tensor,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    start, row = tl.program_id(0) * KEYS, first_row + tl.program_id(2)
    kv_head, values = tl.program_id(1) // 2, tl.program_id(1) % 2
    if start < tl.load(lengths + row):
        entry = row * offset_stride + start // PAGE
        source = tl.load(kv_offsets + entry) + values
        target = 2 * (tl.program_id(2) * pages + start // PAGE)
        tl.store(plain_offsets + entry, target)
        offset = start % PAGE + tl.arange(0, KEYS)[:, None]
        dims = tl.arange(0, HEAD)[None, :]
        x = tl.load(head_at(cache, source, offset, kv_head, (PAGE, KV_HEADS, HEAD)) + dims)
        scale = tl.load(scale_at(cache, source, offset, kv_head, (PAGE, KV_HEADS, HEAD)))
        at = head_at(plain, target + values, offset, kv_head, (PAGE, KV_HEADS, HEAD)) + dims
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
    _expand_cache[pages * page // _EXPAND_KEYS, 2 * kv_heads, rows](
        *(cache, plain, kv_offsets, plain_offsets, lengths, first_row, pages, kv_offsets.stride(0)),
        **shape_of(cache),
        KEYS=_EXPAND_KEYS,
    )
    return plain_offsets
