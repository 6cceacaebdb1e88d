"""The expert layer in plain PyTorch, in fp32."""

import torch

from everytoken_kernels.experts.weights import Experts, Mlps, Stack
from everytoken_kernels.linear.weights import dequantise
from everytoken_kernels.norm.reference import Norm, rms_norm, silu_and_mul


def choose(normed: torch.Tensor, layer: Experts) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's experts and their shares. Of equal scores, the lower number wins, as in vLLM."""
    scores = (normed.double() @ layer.router.double().T).float()
    best, chosen = scores.sort(dim=1, descending=True, stable=True)
    return chosen[:, : layer.top], best[:, : layer.top].softmax(1)


def _gate_first(stack: Stack, matrix: torch.Tensor) -> torch.Tensor:
    """From a gated matrix in the stack's order."""
    runs = matrix.unflatten(0, (-1, 2, stack.order.run or len(matrix) // 2))
    return torch.cat(tuple(runs.flip(1) if stack.order.gate_last else runs), 1).flatten(0, 1)


def _mlp(x: torch.Tensor, mlps: Mlps, expert: int) -> torch.Tensor:
    gate_up, down = (
        dequantise(values[expert], None if scales is None else scales[expert], slice(None))
        for values, scales, _ in mlps
    )
    return torch.mm(silu_and_mul(x @ _gate_first(mlps.gate_up, gate_up).T), down.T)


def experts(x: torch.Tensor, norm: Norm, layer: Experts, *, residual: bool) -> torch.Tensor:
    normed = rms_norm(x, norm)
    chosen, shares = choose(normed, layer)
    out = _mlp(normed, layer.shared, 0) * torch.sigmoid(normed @ layer.shared_gate.float().T)
    for expert in chosen.unique().tolist():
        rows, slots = torch.where(chosen == expert)
        out[rows] += _mlp(normed[rows], layer.routed, expert) * shares[rows, slots, None]
    return out + x.float() if residual else out
