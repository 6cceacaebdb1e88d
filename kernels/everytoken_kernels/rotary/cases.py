"""The rotary kernel's case."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from everytoken_kernels.card import Settings
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.int8_cache.reference import as_cache
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.rotary import kernel, reference

_POSITIONS = 500


class Inputs(NamedTuple):
    qkv: torch.Tensor
    positions: torch.Tensor
    rotary: reference.Rotary
    cache: torch.Tensor
    slots: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class RotaryCase(Case):
    tokens: int
    heads: int
    kv_heads: int
    head: int
    page: int
    sections: tuple[int, ...]
    int8: bool = False
    order: str | None = None  # of `cache_layout.ORDERS`, or else contiguous

    @property
    def tolerance(self) -> float:
        # A value on the edge of a step may round either way.
        return 2e-2 if self.int8 else super().tolerance

    def candidates(self) -> list[Settings]:
        return [{}]

    def inputs(self, device: str) -> Inputs:
        """The three axes differ, as in an image. One token has slot -1, and the last has none."""
        qkv = self.random(device, self.tokens, 2 * (self.heads + self.kv_heads) * self.head)
        angles = self.random(device, _POSITIONS, sum(self.sections), scale=3.0)
        q_norm, k_norm = (Norm(self.random(device, self.head, scale=0.3), 1e-6) for _ in range(2))
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        blocks = self.tokens // self.page + 2
        slots = torch.randperm(blocks * self.page)[: self.tokens - 1]
        slots[0] = -1
        cache = self.random(device, blocks, 2, self.page, self.kv_heads, self.head)
        return Inputs(
            qkv,
            torch.randint(_POSITIONS, (3, self.tokens + 1)).to(device)[:, : self.tokens],
            reference.Rotary(q_norm, k_norm, cos_sin, self.sections),
            as_cache(cache, self.int8, self.order),
            slots.to(device),
        )

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        return kernel.rotate_and_cache(*inputs), inputs.cache

    def expect(self, inputs: Inputs) -> Outputs:
        return reference.rotate_and_cache(*inputs), inputs.cache

    def bytes_read(self) -> int:
        return 4 * self.tokens * (self.heads + self.kv_heads) * self.head
