"""Weights as 32-bit words, for the Hopper products. Triton would give each byte a register."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

RUN = gl.constexpr(128)  # columns that are multiplied at a time: those of a block of scales


@gluon.constexpr_function
def _widening(fp8: bool, bf16: bool) -> str:
    """PTX from two bytes of $1, which `prmt` has spread over t with their signs, to the pair $0."""
    if fp8 and bf16:  # the bits fit inside bf16's, 2^120 too small
        return (
            "shl.b32 t, t, 4; and.b32 t, t, 0x87F087F0; mov.b32 u, 0x7B807B80; mul.bf16x2 $0, t, u;"
        )
    if fp8:
        return (
            "shl.b32 t, t, 7; and.b32 t, t, 0xBF80BF80; mov.b32 u, 0x5C005C00; mul.f16x2 $0, t, u;"
        )
    # Under the exponent where a step is 1, the low seven bits less the sign bit.
    base, kind = ("0x43004300", "bf16x2") if bf16 else ("0x64006400", "f16x2")
    return (
        f"lop3.b32 u, t, 0x00800080, {base}, 0xEA; lop3.b32 t, t, 0x007F007F, {base}, 0xEA;"
        f" sub.{kind} $0, t, u;"
    )


@gluon.constexpr_function
def _program(high: bool, fp8: bool, dtype: gl.dtype) -> str:
    spread = f"prmt.b32 t, $1, 0, {'0xB3A2' if high else '0x9180'};"
    return f"{{ .reg .b32 t, u; {spread} {_widening(fp8, dtype == gl.bfloat16)} }}"


@gluon.jit
def widen_pair(
    words: gl.tensor, HIGH: gl.constexpr, FP8: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    """The low or the high two bytes of each word, as a word of two exact values of `dtype`."""
    return gl.inline_asm_elementwise(_program(HIGH, FP8, dtype), "=r,r", [words], gl.int32, True, 1)


@gluon.constexpr_function
def _doubled(shape: list[int]) -> list[int]:
    return [*shape[:-1], 2 * shape[-1]]


@gluon.jit
def interleave(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    return gl.join(low, high).reshape(_doubled(low.shape))


@gluon.jit
def values_of(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Each word's two 16-bit values. It costs no instruction."""
    return interleave(words.to(gl.int16), (words >> 16).to(gl.int16)).to(dtype, bitcast=True)


@gluon.jit
def times_one_plus(words: gl.tensor, gains: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Each value times one plus its gain, rounded once."""
    KIND: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    program: gl.constexpr = "fma.rn." + KIND + " $0, $1, $2, $1;"
    return gl.inline_asm_elementwise(program, "=r,r,r", [words, gains], gl.int32, True, 1)
