"""The projection's cases and candidate settings."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from everytoken_kernels.card import Settings
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.linear import reference, tiles
from everytoken_kernels.linear.kernel import linear, new_arrivals
from everytoken_kernels.linear.weights import SCALE_BLOCK
from everytoken_kernels.norm.reference import Norm


class Inputs(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    side_weight: torch.Tensor | None
    norm: Norm | None
    residual: torch.Tensor | None
    arrivals: torch.Tensor
    scales: torch.Tensor | None = None
    side_scales: torch.Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class LinearCase(Case):
    rows: int
    n: int
    k: int
    side: int = 0
    normed: bool = False
    gated: bool = False
    residual: bool = False
    weights: str | None = None  # one of `weights.FORMATS`, or else of `dtype`
    side_weights: str | None = None

    @property
    def product(self) -> tiles.Product:
        return tiles.Product(
            rows=self.rows,
            n=self.n,
            k=self.k,
            normed=self.normed,
            gated=self.gated,
            eight_bit=bool(self.weights),
            blocked=self.weights == "fp8-block",
        )

    def candidates(self) -> list[Settings]:
        return tiles.candidates(self.product)

    def _weight(
        self, device: str, n: int, kind: str | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        size = self.k**-0.5
        if kind is None:
            return self.random(device, n, self.k, scale=size), None
        weight = torch.randint(-128, 128, (n, self.k), dtype=torch.int8, device=device)
        if kind != "int8":  # every value but the two NaNs
            weight = weight.masked_fill_(weight & 127 == 127, 0).view(torch.float8_e4m3fn)
        blocks = (-(-n // SCALE_BLOCK), -(-self.k // SCALE_BLOCK))
        shape = {"fp8-block": blocks, "fp8-tensor": (1,), "fp8-channel": (n, 1), "int8": (n, 1)}
        return weight, (
            0.5 + torch.rand(shape[kind], dtype=torch.float32, device=device)
        ) * size / 100

    def inputs(self, device: str) -> Inputs:
        weight, scales = self._weight(device, self.n, self.weights)
        side, side_scales = (
            self._weight(device, self.side, self.side_weights) if self.side else (None, None)
        )
        return Inputs(
            x=self.random(device, self.rows, self.k, scale=3.0 if self.normed else 1.0),
            weight=weight,
            side_weight=side,
            norm=Norm(self.random(device, self.k, scale=0.3), 1e-6) if self.normed else None,
            residual=self.random(device, self.rows, self.n) if self.residual else None,
            arrivals=new_arrivals(device),
            scales=scales,
            side_scales=side_scales,
        )

    def fresh(self, inputs: Inputs) -> Inputs:
        return inputs  # nothing changes them, and an output head is gigabytes

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        return linear(**inputs._asdict(), settings=settings, gated=self.gated)

    def expect(self, inputs: Inputs) -> Outputs:
        x, weight, side, norm, residual, _, scales, side_scales = inputs
        out = reference.linear(x, weight, norm, self.gated, residual, scales)
        return (
            (out,) if side is None else (out, reference.linear(x, side, norm, scales=side_scales))
        )

    def bytes_read(self) -> int:
        return (
            self.n * (1 if self.weights else 2) + self.side * (1 if self.side_weights else 2)
        ) * self.k


@dataclass(frozen=True, kw_only=True)
class SharedNormCase(Case):
    """Two products and the norm between them. Each has its own settings, already chosen."""

    first: LinearCase
    second: LinearCase
    tiles: tuple[Settings, Settings] = field(hash=False)

    def candidates(self) -> list[Settings]:
        return [{}]

    def inputs(self, device: str) -> tuple[Inputs, Inputs]:
        """The rows differ in size, so that none can do with another's divisor."""
        first = self.first.inputs(device)
        for rows in (first.x, first.residual):
            if rows is not None:
                rows *= torch.logspace(-1, 1, len(rows), device=device)[:, None]
        return first, self.second.inputs(device)

    def fresh(self, inputs: tuple[Inputs, Inputs]) -> tuple[Inputs, Inputs]:
        return inputs

    def run(self, inputs: tuple[Inputs, Inputs], settings: Settings) -> Outputs:
        first, second = inputs
        out, x, *begun = linear(**first._asdict(), settings=self.tiles[0], next_norm=second.norm)
        given = second._replace(x=x)._asdict() | (
            {"squares": begun[0]} if begun else {"norm": None}
        )
        return out, *linear(**given, settings=self.tiles[1], gated=self.second.gated)

    def expect(self, inputs: tuple[Inputs, Inputs]) -> Outputs:
        (out,) = self.first.expect(inputs[0])
        return out, *self.second.expect(inputs[1]._replace(x=out))

    def bytes_read(self) -> int:
        return self.first.bytes_read() + self.second.bytes_read()
