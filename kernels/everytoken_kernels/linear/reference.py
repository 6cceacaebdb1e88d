"""The fused projection in plain PyTorch, in fp32."""

import torch

from everytoken_kernels.norm.reference import Norm, rms_norm, silu_and_mul

_WEIGHT_ROWS = 8192  # bounds the fp32 copy


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    norm: Norm | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    x = x.float() if norm is None else rms_norm(x, norm)
    out = torch.cat([x @ part.float().T for part in weight.split(_WEIGHT_ROWS)], dim=1)
    if gated:
        out = silu_and_mul(out)
    return out if residual is None else out + residual.float()
