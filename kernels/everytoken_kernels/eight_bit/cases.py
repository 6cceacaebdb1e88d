"""The 8-bit product's case and candidate settings."""

from dataclasses import dataclass

from everytoken_kernels.card import Settings, family
from everytoken_kernels.case import Outputs
from everytoken_kernels.eight_bit import reference
from everytoken_kernels.eight_bit.kernel import linear_8bit
from everytoken_kernels.linear.cases import Inputs, LinearCase
from everytoken_kernels.norm.reference import silu_and_mul


@dataclass(frozen=True, kw_only=True)
class EightBitCase(LinearCase):
    kind: str
    graphed = False

    @property
    def tolerance(self) -> float:
        return 2e-2  # in fp16 too: a value on the edge of a step may round either way

    def candidates(self) -> list[Settings]:
        def tile(m: int, n: int, k: int, warps: int, stages: int, hopper: int = 0) -> Settings:
            shape = {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "BAND": 16}
            quantisers = 2 if hopper and self.kind == "int8" else 4
            shape |= {"DESCRIBED": hopper, "PERSISTENT": 0, "quantise_warps": quantisers}
            return {**shape, "num_warps": warps, "num_stages": stages}

        if family() == "hopper":
            # Triton waits for each INT8 product to end, so two programs share a processor there.
            small = tile(128, 128, 128, 4, 3, hopper=1)
            large = {**tile(128, 256, 128, 8, 3, hopper=1), "PERSISTENT": 1}
            return [small, large] if self.kind == "int8" else [large, small]
        if family() == "hip":
            return [tile(128, 128, 128, 4, 2), tile(256, 128, 64, 8, 2)]
        return [tile(128, 128, 64, 4, 3)]

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        x, weight, _, norm, residual = inputs[:5]
        fused = {"norm": norm, "gated": self.gated, "residual": residual}
        return (linear_8bit(x, weight, self.kind, settings, **fused),)  # type: ignore[arg-type]

    def expect(self, inputs: Inputs) -> Outputs:
        x, weight, _, norm, residual = inputs[:5]
        if norm is None:
            out = reference.linear(x, weight, self.kind)
        else:
            # The kernel rounds before it divides, which moves some values to another step.
            out = reference.linear((x * (1 + norm.weight.float())).to(x.dtype), weight, self.kind)
            out *= (x.float().square().mean(1, keepdim=True) + norm.eps).rsqrt()
        if self.gated:
            out = silu_and_mul(out)
        return (out if residual is None else out + residual,)
