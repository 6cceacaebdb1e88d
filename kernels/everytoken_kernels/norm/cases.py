"""The cases of the norms that run alone. The others run in the projection's cases."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from everytoken_kernels.card import Settings
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.norm.kernel import add_and_norm, gated_norm_
from everytoken_kernels.norm.reference import Norm, gated_norm, rms_norm


class Inputs(NamedTuple):
    x: torch.Tensor
    gate: torch.Tensor
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class GatedNormCase(Case):
    tokens: int
    heads: int
    size: int

    def candidates(self) -> list[Settings]:
        return [{}]

    def inputs(self, device: str) -> Inputs:
        return Inputs(
            self.random(device, self.tokens, self.heads, self.size, scale=0.1),
            self.random(device, self.tokens, 2, self.heads * self.size)[:, 1],
            Norm(self.random(device, self.size), 1e-6),
        )

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        gated_norm_(*inputs)
        return (inputs.x,)

    def expect(self, inputs: Inputs) -> Outputs:
        return (gated_norm(inputs.x, inputs.gate.view(inputs.x.shape), inputs.norm),)

    def bytes_read(self) -> int:
        return 4 * self.tokens * self.heads * self.size


class SumInputs(NamedTuple):
    x: torch.Tensor
    residual: torch.Tensor
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class SumNormCase(Case):
    tokens: int
    width: int

    def candidates(self) -> list[Settings]:
        return [{}]

    def inputs(self, device: str) -> SumInputs:
        """Each row's parts lie side by side, as a pipeline's rank gets them."""
        x, residual = self.random(device, self.tokens, 2, self.width).unbind(1)
        return SumInputs(x, residual, Norm(self.random(device, self.width, scale=0.3), 1e-6))

    def run(self, inputs: SumInputs, settings: Settings) -> Outputs:
        return add_and_norm(*inputs)

    def expect(self, inputs: SumInputs) -> Outputs:
        summed = inputs.x.float() + inputs.residual.float()
        return rms_norm(summed, inputs.norm), summed

    def bytes_read(self) -> int:
        return 4 * self.tokens * self.width
