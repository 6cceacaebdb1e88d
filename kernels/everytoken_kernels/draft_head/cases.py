"""The draft head's case. Its reference is the plain product."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from everytoken_kernels.card import Settings
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.draft_head.kernel import Rough, draft_head, rough_copy
from everytoken_kernels.linear import reference
from everytoken_kernels.linear.cases import LinearCase


class Inputs(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    rough: Rough


@dataclass(frozen=True, kw_only=True)
class DraftHeadCase(Case):
    rows: int
    n: int
    k: int

    @property
    def plain(self) -> LinearCase:
        return LinearCase(dtype=self.dtype, rows=self.rows, n=self.n, k=self.k)

    def candidates(self) -> list[Settings]:
        return replace(self.plain, weights="int8").candidates()

    def inputs(self, device: str) -> Inputs:
        """Each row has a clear leader. Every other one's is all but lost in the copy."""
        x = self.random(device, self.rows, self.k)
        weight = self.random(device, self.n, self.k, scale=self.k**-0.5)
        x[:, 0] = 0
        leaders = torch.randperm(self.n, device=device)[: self.rows]
        weight[leaders] = x * (10 / self.k)
        weight[leaders[::2], 0] = 100
        return Inputs(x, weight, rough_copy(weight))

    def fresh(self, inputs: Inputs) -> Inputs:
        return inputs  # a run rounds some rows again, to what they were

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        return (draft_head(*inputs, settings).amax(1, keepdim=True),)

    def expect(self, inputs: Inputs) -> Outputs:
        return (reference.linear(inputs.x, inputs.weight).amax(1, keepdim=True),)

    def bytes_read(self) -> int:
        return self.n * self.k
