"""One tile of keys: where it lies in the cache, and its step of the running softmax."""

import triton
import triton.language as tl

from everytoken_kernels.int8_cache.kernel import key_at, scale_at


def _widening(first: str, second: str) -> tl.constexpr:
    """PTX for four bytes b to fp16: under the exponent of 1024, b + 128 reads as 1152 + b.

    NVIDIA's own conversion is slower than its memory.
    """
    return tl.constexpr(
        f"""{{ .reg .b32 u, k;
        xor.b32 u, $2, 0x80808080; mov.b32 k, 0x64806480;
        prmt.b32 $0, u, 0x64646464, {first}; prmt.b32 $1, u, 0x64646464, {second};
        sub.f16x2 $0, $0, k; sub.f16x2 $1, $1, k; }}"""
    )


_IN_ORDER = _widening("0x4140", "0x4342")
_EVEN_AND_ODD = _widening("0x4240", "0x4341")


@triton.jit
def _find_keys(
    cache: tl.tensor,
    kv_head: tl.tensor,
    k_offsets: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to keys start .. start + BLOCK_N, and to their scales if they have any."""
    PAGE: tl.constexpr = LAYOUT.PAGE
    steps = tl.arange(0, BLOCK_N)
    if PAGE < BLOCK_N:
        pages = tl.load(k_offsets + (start + steps) // PAGE, start + steps < end, 0)
        keys = key_at(cache, pages, (start + steps) % PAGE, kv_head, LAYOUT)
        scales = scale_at(cache, pages, (start + steps) % PAGE, kv_head, LAYOUT)
    else:
        # The tile touches two pages at most, so two scalar loads find it.
        here = tl.load(k_offsets + start // PAGE)
        there = tl.load(k_offsets + tl.minimum(start // PAGE + 1, (end - 1) // PAGE))
        offset = start % PAGE
        keys = key_at(cache, here, offset, kv_head, LAYOUT) + steps * LAYOUT.TOKEN_STRIDE
        scales = scale_at(cache, here, offset, kv_head, LAYOUT) + steps
        crossed, blocks = steps >= PAGE - offset, ((there - here) >> 1).to(tl.int64)
        # After a `where`, Triton 3.8 would forget the alignment and load one value at a time.
        keys += crossed.to(tl.int64) * (blocks * LAYOUT.BLOCK_STRIDE - PAGE * LAYOUT.TOKEN_STRIDE)
        scales += tl.where(crossed, blocks * (LAYOUT.BLOCK_STRIDE // 4) - PAGE, 0)
    return keys, scales


@triton.jit
def _load_tile(at: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    at = at[:, None] + tl.arange(0, WIDTH)[None, :]
    # Unused cache may hold NaN, which a weight of 0 would not cancel.
    return tl.load(at) if real is None else tl.load(at, real[:, None], 0)


@triton.jit
def attend_keys(
    q: tl.tensor,  # (rows, HEAD)
    acc: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    cache: tl.tensor,
    kv_head: tl.tensor,
    k_offsets: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    positions: tl.tensor,  # (rows,): each query's last key. None where all keys are whole and seen
    scale: tl.tensor,  # in base 2
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold keys first .. end into the running output, maximum score and sum of weights."""
    HEAD: tl.constexpr = LAYOUT.HEAD
    INT8: tl.constexpr = cache.dtype.element_ty == tl.int8
    TO_VALUE: tl.constexpr = LAYOUT.VALUE_STRIDE
    # Taller tiles use Hopper's wide products, where ptxas 12.8 can miscompile the paired form.
    PAIRED: tl.constexpr = INT8 and PTX and q.shape[0] < 64
    if INT8:
        q = q.to(tl.float16)
    if PAIRED:
        even, odd = tl.split(tl.reshape(acc, [acc.shape[0], HEAD // 2, 2]))
    for start in range(first, end, BLOCK_N):
        k_at, scales = _find_keys(cache, kv_head, k_offsets, start, end, LAYOUT, BLOCK_N)
        steps = tl.arange(0, BLOCK_N)
        real = None if positions is None else steps < end - start
        k = _load_tile(k_at, real, HEAD)
        if INT8 and PTX:
            k = tl.inline_asm_elementwise(_IN_ORDER, "=r,=r,r", [k], tl.float16, True, 4)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)))
        if INT8:
            scores *= tl.load(scales, steps < end - start, 0.0)
            v_scale = tl.load(scales + TO_VALUE // 4, steps < end - start, 0.0)
        if positions is not None:
            scores = tl.where(steps[None, :] <= (positions - start)[:, None], scores, float("-inf"))
        if INT8:
            # The peak takes in the values' scales, so that weight times scale fills fp16's range.
            # A float's bits are nearly its logarithm.
            logs = v_scale.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 127
            new_peak = tl.maximum(peak, tl.max(scores * scale + logs, 1))
        else:
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak
        if INT8:
            weights *= v_scale
        if PAIRED:
            # Shared memory transposes 16-bit values only, so the bytes travel in pairs.
            pairs = _load_tile((k_at + TO_VALUE).to(tl.pointer_type(tl.int16)), real, HEAD // 2)
            low, high = tl.inline_asm_elementwise(
                _EVEN_AND_ODD, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2
            )
            even = tl.dot(weights.to(q.dtype), low, even * fade[:, None])
            odd = tl.dot(weights.to(q.dtype), high, odd * fade[:, None])
        else:
            v = _load_tile(k_at + TO_VALUE, real, HEAD)
            if INT8 and PTX:
                v = tl.inline_asm_elementwise(_IN_ORDER, "=r,=r,r", [v], tl.float16, True, 4)
            acc = tl.dot(weights.to(q.dtype), v.to(q.dtype), acc * fade[:, None])
    if PAIRED:
        acc = tl.interleave(even, odd)
    return acc, peak, total
