"""Sums of 8 products with 8-bit weights that are never widened one by one. It needs a Hopper.

Each run of 8 inputs is scaled into 16 bits by a power of two of its own: integers for INT8, and
fp16 for FP8. Then one instruction makes two products. The error is under 2^-10 of a run's size,
which is less than rounding the result to bf16.
"""

import triton
import triton.language as tl

_PAIR_OF_HALVES = tl.constexpr("cvt.rn.f16x2.f32 $0, $2, $1;")
_PAIR_OF_INTEGERS = tl.constexpr("prmt.b32 $0, $1, $2, 0x5410;")
_FP8_SUM = tl.constexpr(
    """{ .reg .b16 a, b, c, d; .reg .b32 w, s; mov.b32 {a, b}, $1; mov.b32 {c, d}, $2;
    cvt.rn.f16x2.e4m3x2 w, a; mul.f16x2 s, w, $3;
    cvt.rn.f16x2.e4m3x2 w, b; fma.rn.f16x2 s, w, $4, s;
    cvt.rn.f16x2.e4m3x2 w, c; fma.rn.f16x2 s, w, $5, s;
    cvt.rn.f16x2.e4m3x2 w, d; fma.rn.f16x2 s, w, $6, s;
    mov.b32 {a, b}, s; add.f16 a, a, b; cvt.f32.f16 $0, a; }"""
)
_INT8_SUM = tl.constexpr(
    """{ .reg .s32 s; dp2a.lo.s32.s32 s, $3, $1, 0; dp2a.hi.s32.s32 s, $4, $1, s;
    dp2a.lo.s32.s32 s, $5, $2, s; dp2a.hi.s32.s32 s, $6, $2, s; cvt.rn.f32.s32 $0, s; }"""
)


@triton.jit
def narrow(values: tl.tensor, FP8: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each run of 8: its four words, then what they are multiples of."""
    ROWS: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = values.shape[1] // 8
    # A run's magnitudes sum to under 2^(BITS + 1): 448 times that fits fp16, or each fits int16.
    BITS: tl.constexpr = 6 if FP8 else 13
    runs = tl.reshape(values, [ROWS, RUNS, 8])
    size = tl.sum(tl.abs(runs), 2) + 1e-30
    unit = (size.to(tl.int32, bitcast=True) & 0x7F800000) - (BITS << 23)
    runs *= (0x7F000000 - unit).to(tl.float32, bitcast=True)[:, :, None]
    if not FP8:
        runs += 12582912.0  # leaves the nearest integer in the low bits
    even, odd = tl.split(tl.reshape(runs, [ROWS, RUNS, 2, 2, 2]))
    PAIR: tl.constexpr = _PAIR_OF_HALVES if FP8 else _PAIR_OF_INTEGERS
    even, odd = tl.split(tl.inline_asm_elementwise(PAIR, "=r,r,r", [even, odd], tl.int32, True, 1))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    # Times 0, a size that is no number keeps the result from being one.
    return first, second, third, fourth, unit.to(tl.float32, bitcast=True) + size * 0.0


@triton.jit
def sum_runs(words: tl.tensor, inputs: tl.tuple, FP8: tl.constexpr) -> tl.tensor:
    """From words of 4 weights, each run's sum in the units of `narrow`."""
    low, high = tl.split(tl.reshape(words, [words.shape[0], words.shape[1] // 2, 2]))
    SUM: tl.constexpr = _FP8_SUM if FP8 else _INT8_SUM
    operands = [low, high, inputs[0], inputs[1], inputs[2], inputs[3]]
    return tl.inline_asm_elementwise(SUM, "=r,r,r,r,r,r,r", operands, tl.float32, True, 1)
