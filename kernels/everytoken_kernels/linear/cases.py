"""The projection's cases and candidate settings."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from everytoken_kernels.card import Settings, family
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.linear import reference
from everytoken_kernels.linear.kernel import LIBRARY, MAX_ROWS, linear
from everytoken_kernels.norm.reference import Norm


class Inputs(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    side_weight: torch.Tensor | None
    norm: Norm | None
    residual: torch.Tensor | None


@dataclass(frozen=True, kw_only=True)
class LinearCase(Case):
    rows: int
    n: int
    k: int
    side: int = 0
    normed: bool = False
    gated: bool = False
    residual: bool = False

    def candidates(self) -> list[Settings]:
        def tile(n: int, k: int, warps: int, stages: int) -> Settings:
            shape = {"BLOCK_M": 1 if self.rows == 1 else MAX_ROWS, "BLOCK_N": n, "BLOCK_K": k}
            return {**shape, "STAGES": stages, "num_warps": warps}

        if self.rows > MAX_ROWS:
            return [LIBRARY]
        if family() != "hopper":
            if self.rows > 1:
                return [tile(32, 128, 2, 2), tile(64, 128, 4, 2)]
            narrow = [tile(4, 1024, 2, 1), tile(8, 512, 1, 2), tile(2, 2048, 4, 1)]
            # The fastest known on a DCU: 16 warps, and a thread for each 8 weights of a short row.
            wide = [tile(4, 2048, 16, 1), tile(8, 2048, 16, 1)]
            if 4096 < self.k <= 8192:
                wide = [tile(2, 8192, 16, 1), tile(4, 8192, 16, 1), wide[0]]
            return narrow if family() == "cuda" else [*wide, *narrow]
        if self.rows > 1:
            thin, thick = tile(16, 256, 1, 4 if self.gated else 5), tile(32, 128, 2, 5)
            return [thick, thin] if self.normed and not self.gated else [thin, thick]
        # Kernels overlap here, so the first was tuned inside a whole layer and not alone.
        if self.k > 8192:
            first = tile(2, 1024, 4, 7)
        elif self.normed:
            first = tile(4, 1024, 4, 3 if self.gated else 4)
        else:
            first = tile(8, 1024, 4, 2)
        return [first, tile(2, 1024, 4, 3)]

    def inputs(self, device: str) -> Inputs:
        scale = self.k**-0.5
        return Inputs(
            self.random(device, self.rows, self.k, scale=3.0 if self.normed else 1.0),
            self.random(device, self.n, self.k, scale=scale),
            self.random(device, self.side, self.k, scale=scale) if self.side else None,
            Norm(self.random(device, self.k, scale=0.3), 1e-6) if self.normed else None,
            self.random(device, self.rows, self.n) if self.residual else None,
        )

    def fresh(self, inputs: Inputs) -> Inputs:
        return inputs  # nothing changes them, and an output head is gigabytes

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        x, weight, side, norm, residual = inputs
        return linear(
            x, weight, settings, norm=norm, side_weight=side, gated=self.gated, residual=residual
        )

    def expect(self, inputs: Inputs) -> Outputs:
        x, weight, side, norm, residual = inputs
        out = reference.linear(x, weight, norm, self.gated, residual)
        return (out,) if side is None else (out, reference.linear(x, side, norm))

    def bytes_read(self) -> int:
        return 2 * (self.n + self.side) * self.k
