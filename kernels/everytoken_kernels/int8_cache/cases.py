"""The INT8 cache write's case."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from everytoken_kernels.card import Settings
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.int8_cache import kernel, reference


class Inputs(NamedTuple):
    key: torch.Tensor
    value: torch.Tensor
    cache: torch.Tensor
    slots: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class WriteCase(Case):
    tokens: int
    kv_heads: int
    head: int
    page: int
    int8: bool = True
    order: str | None = None  # of `cache_layout.ORDERS`, or else contiguous

    @property
    def tolerance(self) -> float:
        return 1e-2  # a value on the edge of a step may round either way

    def candidates(self) -> list[Settings]:
        return [{}]

    def inputs(self, device: str) -> Inputs:
        """One token has slot -1, and the last has none."""
        key, value = self.random(device, self.tokens, 2, self.kv_heads, self.head).unbind(1)
        blocks = self.tokens // self.page + 2
        slots = torch.randperm(blocks * self.page)[: self.tokens - 1]
        slots[0] = -1
        plain = self.random(device, blocks, 2, self.page, self.kv_heads, self.head)
        cache = reference.as_cache(plain, self.int8, self.order)
        return Inputs(key, value, cache, slots.to(device))

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        kernel.write_cache(*inputs)
        return (inputs.cache,)

    def expect(self, inputs: Inputs) -> Outputs:
        reference.write_cache(*inputs)
        return (inputs.cache,)

    def bytes_read(self) -> int:
        return 4 * self.tokens * self.kv_heads * self.head
