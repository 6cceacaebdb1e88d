"""Q and K norms, rotary and the cache write in one launch."""

import torch
import triton
import triton.language as tl

from everytoken_kernels.cache_layout import layout_of
from everytoken_kernels.card import overlap
from everytoken_kernels.int8_cache.kernel import store_head
from everytoken_kernels.primitives import await_previous, release_next
from everytoken_kernels.rotary.reference import Rotary
from everytoken_kernels.tape import launch


@triton.jit
def _load_with_partners(
    at: tl.tensor, HEAD: tl.constexpr, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each head's values, and those that they turn with."""
    dims = tl.arange(0, HEAD)[None, :]
    partners = tl.where(dims < HALF, dims + HALF, dims - HALF)
    partners = tl.max_contiguous(tl.multiple_of(partners, [1, 8]), [1, 8])
    return tl.load(at + dims), tl.load(at + partners, dims < 2 * HALF, 0.0)


@triton.jit
def _norm_and_rotate(
    values: tl.tuple,
    weights: tl.tuple,
    eps: tl.tensor,
    cos: tl.tensor,  # (1, HEAD), 1 beyond the rotated dimensions
    signed_sin: tl.tensor,
) -> tl.tensor:
    x, other = values[0].to(tl.float32), values[1].to(tl.float32)
    factor = tl.rsqrt(tl.sum(x * x, 1) / x.shape[1] + eps)[:, None]
    x *= 1.0 + weights[0].to(tl.float32)
    other *= 1.0 + weights[1].to(tl.float32)
    return (x * cos + other * signed_sin) * factor


@triton.jit(
    do_not_specialize=["axis_stride", "live_tokens"],
    do_not_specialize_on_alignment=["positions", "slots"],
)
def _rotate_and_cache(
    qkv: tl.tensor,
    positions: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos_sin: tl.tensor,
    query: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    axis_stride: tl.tensor,
    live_tokens: tl.tensor,
    LAYOUT: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    KV_HEADS: tl.constexpr = LAYOUT.KV_HEADS
    HEAD: tl.constexpr = LAYOUT.HEAD
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    release_next(OVERLAP)
    # The positions and slots are set before the forward pass begins, so they need no wait.
    slot = tl.load(slots + token, token < live_tokens, -1).to(tl.int64)
    q_weights = _load_with_partners(q_weight, HEAD, HALF)
    k_weights = _load_with_partners(k_weight, HEAD, HALF)
    dims = tl.arange(0, HEAD)[None, :]
    frequency = dims % HALF
    cos = tl.full([1, HEAD], 1.0, tl.float32)
    sin = tl.zeros([1, HEAD], tl.float32)
    for axis in tl.static_range(3):
        angles = cos_sin + tl.load(positions + axis * axis_stride + token) * (2 * HALF) + frequency
        follows = dims < 2 * HALF
        if axis > 0:
            follows &= (frequency % 3 == axis) & (frequency < 3 * (HEIGHT if axis == 1 else WIDTH))
        cos = tl.where(follows, tl.load(angles).to(tl.float32), cos)
        sin = tl.where(follows, tl.load(angles + HALF).to(tl.float32), sin)
    sin = tl.where(dims < HALF, -sin, sin)

    qkv += token * (2 * KV_HEADS * (GROUP + 1) * HEAD)
    member = tl.arange(0, BLOCK)[:, None]
    head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
    key = qkv + (2 * KV_HEADS * GROUP + kv_head) * HEAD + tl.zeros([1, 1], tl.int32)
    await_previous(OVERLAP)
    q = _load_with_partners(qkv + 2 * head * HEAD, HEAD, HALF)
    k = _load_with_partners(key, HEAD, HALF)
    v = tl.load(key + KV_HEADS * HEAD + dims)
    q = _norm_and_rotate(q, q_weights, eps, cos, sin)
    k = _norm_and_rotate(k, k_weights, eps, cos, sin)
    at = query + (token * KV_HEADS * GROUP + head) * HEAD + dims
    tl.store(at, q.to(query.dtype.element_ty), member < GROUP)
    store_head(cache, slot, kv_head, k, 0, LAYOUT)
    store_head(cache, slot, kv_head, v, 1, LAYOUT)


def rotate_and_cache(
    qkv: torch.Tensor,  # (tokens, width): each head's query and gate, then the keys, the values
    positions: torch.Tensor,  # (3, tokens), or (tokens,) for all three axes
    rotary: Rotary,
    cache: torch.Tensor,  # (blocks, 2, page, kv_heads, head)
    slots: torch.Tensor,  # block * page + offset. Tokens of -1, or past its end, are not stored
) -> torch.Tensor:
    """Write the keys and values to the cache, and return the queries."""
    layout = layout_of(cache)
    kv_heads, head = layout.KV_HEADS, layout.HEAD
    group = qkv.shape[1] // (2 * kv_heads * head) - 1
    half = rotary.cos_sin.shape[1] // 2
    if not (qkv.is_contiguous() and positions.stride(-1) == 1):
        raise ValueError("the projection and the positions must be contiguous")
    if half % 8 or rotary.q_norm.eps != rotary.k_norm.eps:
        raise ValueError("rotary needs a multiple of 16 dimensions, and one epsilon for Q and K")
    query = qkv.new_empty((len(qkv), kv_heads * group, head))
    launch(
        _rotate_and_cache,
        (len(qkv), kv_heads),
        qkv=qkv,
        positions=positions,
        q_weight=rotary.q_norm.weight,
        k_weight=rotary.k_norm.weight,
        cos_sin=rotary.cos_sin,
        query=query,
        cache=cache,
        slots=slots,
        eps=rotary.q_norm.eps,
        axis_stride=positions.stride(0) if positions.dim() == 2 else 0,
        live_tokens=len(slots),
        LAYOUT=layout,
        GROUP=group,
        HALF=half,
        HEIGHT=rotary.sections[1],
        WIDTH=rotary.sections[2],
        BLOCK=triton.next_power_of_2(group),
        num_warps=2,
        **overlap(),
    )
    return query
