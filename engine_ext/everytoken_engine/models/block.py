"""A decoder layer as the fusions see it. Its parts are vLLM's own modules."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class GatedAttention:
    """Its projection gives each head's query and gate, then the keys, then the values."""

    attention: Any
    q_norm: Any
    k_norm: Any
    rotary: Any  # with interleaved axes


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """Its projection gives the queries, keys, values and gate; its side projection, b and a."""

    layer: Any


@dataclass(frozen=True, kw_only=True)
class Block:
    """x += project_out(mixer(project_in(norm(x)))), then x += down(gated(gate_up(norm(x))))."""

    layer: Any
    is_last: bool
    first_norm: Any  # both scale by 1 + weight
    project_in: Any
    project_side: Any | None
    mixer: GatedAttention | GatedDeltaNet
    project_out: Any
    second_norm: Any
    gate_up: Any
    down: Any

    def projections(self) -> list[Any]:
        layers = (self.project_in, self.project_side, self.project_out, self.gate_up, self.down)
        return [each for each in layers if each is not None]
