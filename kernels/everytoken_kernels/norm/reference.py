"""Norms and gates in plain PyTorch, in fp32."""

from typing import NamedTuple

import torch
from torch.nn.functional import silu


class Norm(NamedTuple):
    weight: torch.Tensor
    eps: float


def _unit_rms(x: torch.Tensor, eps: float) -> torch.Tensor:
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def rms_norm(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    """Qwen3.5's layer norm, which multiplies by 1 + weight."""
    return _unit_rms(x, norm.eps) * (1 + norm.weight.float())


def gated_norm(x: torch.Tensor, gate: torch.Tensor, norm: Norm) -> torch.Tensor:
    """The norm of each Gated DeltaNet head, which multiplies by the weight itself."""
    return _unit_rms(x, norm.eps) * norm.weight.float() * silu(gate.float())


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return silu(gate) * up
