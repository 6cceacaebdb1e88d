"""A decoder layer as the fusions see it. Its parts are vLLM's own modules."""

from dataclasses import dataclass

from everytoken_engine.compat.layers import Layer, features, name_of


@dataclass(frozen=True, kw_only=True)
class GatedAttention:
    """Its projection gives each head's query and gate, then the keys, then the values."""

    attention: Layer
    q_norm: Layer
    k_norm: Layer
    rotary: Layer  # with interleaved axes


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """Its projection gives the queries, keys, values and gate; its side projection, b and a."""

    layer: Layer


@dataclass(frozen=True, kw_only=True)
class GatedMlp:
    """down(gated(gate_up(x)))."""

    gate_up: Layer
    down: Layer


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts:
    """A router's best few gated MLPs by their softmax, and a shared one by a gate's sigmoid."""

    layer: Layer


@dataclass(frozen=True, kw_only=True)
class Block:
    """x += project_out(mixer(project_in(norm(x)))), then x += mlp(norm(x))."""

    layer: Layer
    is_last: bool
    first_norm: Layer  # both scale by 1 + weight
    project_in: Layer
    project_side: Layer | None
    mixer: GatedAttention | GatedDeltaNet
    project_out: Layer
    second_norm: Layer
    mlp: GatedMlp | MixtureOfExperts

    @property
    def name(self) -> str:
        return name_of(self.project_out).rsplit(".", 2)[0]

    @property
    def width(self) -> int:
        """Of the residual stream."""
        return features(self.project_out)[0]

    def projections(self) -> list[Layer]:
        """Those that become our products."""
        layers = [self.project_in, self.project_side, self.project_out]
        if isinstance(self.mlp, GatedMlp):
            layers += [self.mlp.gate_up, self.mlp.down]
        return [each for each in layers if each is not None]
