"""The expert layer in plain PyTorch, in fp32."""

import torch

from everytoken_kernels.experts.weights import Experts, Mlps
from everytoken_kernels.linear.reference import linear
from everytoken_kernels.norm.reference import Norm, rms_norm


def choose(normed: torch.Tensor, layer: Experts) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's experts and their shares. Of equal scores, the lower number wins, as in vLLM."""
    scores = (normed.double() @ layer.router.double().T).float()
    best, chosen = scores.sort(dim=1, descending=True, stable=True)
    return chosen[:, : layer.top], best[:, : layer.top].softmax(1)


def _mlp(x: torch.Tensor, mlps: Mlps, expert: int) -> torch.Tensor:
    for (values, scales), gated in zip(mlps, (True, False), strict=True):
        own = None if scales is None else scales[expert]
        x = linear(x, values[expert], gated=gated, scales=own)
    return x


def experts(x: torch.Tensor, norm: Norm, layer: Experts, *, residual: bool) -> torch.Tensor:
    normed = rms_norm(x, norm)
    chosen, shares = choose(normed, layer)
    out = _mlp(normed, layer.shared, 0) * torch.sigmoid(normed @ layer.shared_gate.float().T)
    for expert in chosen.unique().tolist():
        rows, slots = torch.where(chosen == expert)
        out[rows] += _mlp(normed[rows], layer.routed, expert) * shares[rows, slots, None]
    return out + x.float() if residual else out
