"""The gated norm's case. The other norms and gates run in the projection's cases."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from everytoken_kernels.card import Settings
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.norm.kernel import gated_norm_
from everytoken_kernels.norm.reference import Norm, gated_norm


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
