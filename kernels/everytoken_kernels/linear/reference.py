"""The fused projection in plain PyTorch, in fp32."""

import torch

from everytoken_kernels.linear.weights import dequantise
from everytoken_kernels.norm.reference import Norm, rms_norm, silu_and_mul

_WEIGHT_ROWS = 8192  # bounds the fp32 copy


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    norm: Norm | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
    scales: torch.Tensor | None = None,
) -> torch.Tensor:
    x = x.float() if norm is None else rms_norm(x, norm)
    parts = (slice(first, first + _WEIGHT_ROWS) for first in range(0, len(weight), _WEIGHT_ROWS))
    out = torch.cat([x @ dequantise(weight, scales, rows).T for rows in parts], dim=1)
    if gated:
        out = silu_and_mul(out)
    return out if residual is None else out + residual.float()
