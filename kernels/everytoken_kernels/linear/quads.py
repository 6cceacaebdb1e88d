"""Sums of products of one row in bf16, on NVIDIA's tensor cores, with no value widened.

Where its weights came during the kernel before, a product waits only for its instructions. These
sums need fewer, and are in fp32 too.

In `mma`, each four threads hold one row of the left matrix and one column of the right. With its
inputs as the row and its weights as the column, such a quad finds its own sum on the diagonal.
So a quad's threads must hold different runs of the same row, and no two of a warp the same run.
"""

import triton
import triton.language as tl

LEAST_RUNS = tl.constexpr(32)  # to a row of a tile, for a whole warp to lie along it
_SUM = tl.constexpr(
    """{ .reg .f32 a, b, c, d, z; .reg .b32 o, lane, row, odd; .reg .pred p, q;
    mov.f32 z, 0f00000000; mov.b32 o, 0;
    mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {a, b, c, d}, {$5, o, $6, o}, {$1, $2}, {z, z, z, z};
    mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {a, b, c, d}, {$7, o, $8, o}, {$3, $4}, {a, b, c, d};
    mov.u32 lane, %laneid; and.b32 odd, lane, 4; shr.u32 row, lane, 3; and.b32 lane, lane, 3;
    setp.ne.u32 p, odd, 0; setp.eq.u32 q, row, lane; selp.f32 a, b, a, p; selp.f32 $0, a, z, q; }"""
)


@triton.jit
def _words_of_runs(values: tl.tensor) -> tuple[tl.tensor, ...]:
    A: tl.constexpr = values.shape[0]
    B: tl.constexpr = values.shape[1]
    if values.dtype != tl.int32:
        halves = values.to(tl.uint16, bitcast=True).to(tl.int32)
        low, high = tl.split(tl.reshape(halves, [A, B, values.shape[2] // 2, 2]))
        values = low | high << 16
    even, odd = tl.split(tl.reshape(values, [A, B, values.shape[2] // 4, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def sum_runs(weights: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """Of each four runs of 8 along the third axis, one gets the sum of all, and the others 0.

    Both are in bf16, or in words of two.
    """
    w0, w1, w2, w3 = _words_of_runs(weights)
    x0, x1, x2, x3 = _words_of_runs(inputs)
    operands = [w0, w1, w2, w3, x0, x1, x2, x3]
    return tl.inline_asm_elementwise(_SUM, "=r,r,r,r,r,r,r,r,r", operands, tl.float32, True, 1)
