"""A weight matrix as the products read it: in 16 bits, or in 8 with fp32 scales.

vLLM leaves the (n, k) matrix of each 8-bit format below as the checkpoint has it. It may name its
transpose, and on ROCm it may pad the rows.
"""

from typing import NamedTuple

import torch

SCALE_BLOCK = 128
FORMATS = ("fp8-block", "fp8-tensor", "fp8-channel", "int8")
# AMD's FP8 has the same bits, and each is worth half.
_FP8_WORTH = {torch.float8_e4m3fn: 1.0, torch.float8_e4m3fnuz: 0.5}


class Shape(NamedTuple):
    """What a kernel is compiled for. Strides count elements."""

    N: int  # outputs. A gated weight has twice as many rows
    K: int
    STRIDE: int
    GATED: int
    FP8: bool = False
    WORTH: float = 1.0  # multiplies every scale
    SCALE_ROWS: int = 1  # that share a scale
    SCALE_STRIDE: int = 0
    BLOCK_STRIDE: int = 0  # from a scale to that of the next 128 columns; 0 if it is the same


def shape_of(weight: torch.Tensor, scales: torch.Tensor | None, gated: bool = False) -> Shape:
    """`scales` has one value, one for each row, or one for each block of 128 by 128."""
    n, k = weight.shape
    if weight.stride(1) != 1 or n % (1 + gated):
        raise ValueError(f"unsupported weight: shape {weight.shape}, strides {weight.stride()}")
    shape = Shape(N=n // (1 + gated), K=k, STRIDE=weight.stride(0), GATED=int(gated))
    if scales is None and weight.element_size() == 2:
        return shape
    known = weight.dtype == torch.int8 or weight.dtype in _FP8_WORTH
    if scales is None or scales.dtype != torch.float32 or not known:
        raise ValueError(f"only INT8 and E4M3 weights have scales, in fp32: this is {weight.dtype}")
    if weight.dtype == torch.float8_e4m3fnuz and weight.is_cuda and not torch.version.hip:
        raise ValueError("an NVIDIA card would read the largest values of AMD's FP8 as NaN")
    shape = shape._replace(FP8=weight.dtype != torch.int8, WORTH=_FP8_WORTH.get(weight.dtype, 1.0))
    if scales.numel() == 1:
        return shape
    if scales.shape in ((n,), (n, 1)):
        return shape._replace(SCALE_STRIDE=scales.stride(0))
    if scales.shape == (-(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)):
        down, across = scales.stride()
        return shape._replace(SCALE_ROWS=SCALE_BLOCK, SCALE_STRIDE=down, BLOCK_STRIDE=across)
    raise ValueError(f"scales of {scales.shape} do not fit a weight of {weight.shape}")


def dequantise(weight: torch.Tensor, scales: torch.Tensor | None, rows: slice) -> torch.Tensor:
    """Those rows in fp32."""
    values = weight[rows].float()
    if scales is None:
        return values
    n, k = weight.shape
    if scales.numel() == 1 or scales.shape in ((n,), (n, 1)):
        return values * scales.reshape(-1, 1).expand(n, 1)[rows]
    by_row = scales.repeat_interleave(SCALE_BLOCK, 0)[:n][rows]
    return values * by_row.repeat_interleave(SCALE_BLOCK, 1)[:, :k]
