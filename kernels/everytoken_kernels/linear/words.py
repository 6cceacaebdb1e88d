"""8-bit weights widened two at a time, on a Hopper. Triton would give each byte a register."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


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
def _program(fp8: bool, dtype: gl.dtype) -> str:
    widening = _widening(fp8, dtype == gl.bfloat16)
    return f"{{ .reg .b32 t, u; prmt.b32 t, $1, 0, 0x9180; {widening} }}"


@gluon.jit
def widen(pairs: gl.tensor, FP8: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """From a matrix of pairs of bytes, one of twice the columns with their exact values."""
    words = pairs.to(gl.uint16, bitcast=True).to(gl.int32)
    words = gl.inline_asm_elementwise(_program(FP8, dtype), "=r,r", [words], gl.int32, True, 1)
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16))  # this costs no instruction
    return halves.reshape([pairs.shape[0], 2 * pairs.shape[1]]).to(dtype, bitcast=True)
