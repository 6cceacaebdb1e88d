"""The expert layer's case."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from everytoken_kernels.card import Settings
from everytoken_kernels.case import Case, Outputs
from everytoken_kernels.experts import reference, tiles
from everytoken_kernels.experts.kernel import experts
from everytoken_kernels.experts.weights import Experts, Mlps, Order, Stack, layout_of, sizes_of
from everytoken_kernels.linear.weights import SCALE_BLOCK
from everytoken_kernels.norm.reference import Norm, rms_norm

DRAWS = 8  # for each decided row


def decided_rows(drawn: torch.Tensor, norm: Norm, layer: Experts, rows: int) -> torch.Tensor:
    """Those whose choice of experts is the farthest from a tie, so that no rounding changes it."""
    scores = (rms_norm(drawn, norm) @ layer.router.float().T).sort(descending=True).values
    margins = scores[:, layer.top - 1] - scores[:, min(layer.top, len(layer.router) - 1)]
    return drawn[margins.topk(rows).indices]


def _format(mlps: Mlps) -> str | None:
    layout_of(mlps.down, gated=False)
    layout = layout_of(mlps.gate_up, gated=True)
    if mlps.gate_up.scales is None:
        return None
    by = "block" if layout.BLOCK_STRIDE else "channel" if layout.SCALE_STRIDE else "tensor"
    if not layout.FP8 and by != "channel":
        raise ValueError(f"INT8 has a scale for each channel, not for each {by}")
    return f"fp8-{by}" if layout.FP8 else "int8"


class Inputs(NamedTuple):
    x: torch.Tensor
    norm: Norm
    layer: Experts
    padding: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class ExpertsCase(Case):
    rows: int
    hidden: int
    width: int
    experts: int
    top: int
    residual: bool = True
    weights: str | None = None  # one of `linear.weights.FORMATS`, or else of `dtype`
    shared_weights: str | None = None
    order: Order = Order()  # noqa: RUF009 (a tuple)

    @classmethod
    def like(cls, layer: Experts) -> "ExpertsCase":
        """Of one row. A ValueError says why the kernels cannot read the layer."""
        sizes = sizes_of(layer)
        return cls(
            dtype=str(layer.router.dtype).removeprefix("torch."),
            rows=1,
            hidden=sizes.HIDDEN,
            width=sizes.WIDTH,
            experts=sizes.EXPERTS,
            top=sizes.TOP,
            weights=_format(layer.routed),
            shared_weights=_format(layer.shared),
            order=layer.routed.gate_up.order,
        )

    def candidates(self) -> list[Settings]:
        found: list[tiles.Tiles | tiles.Slices] = []
        formats = self.dtype, self.weights, self.shared_weights, self.order
        if formats == ("bfloat16", "fp8-block", "fp8-block", Order()):
            found += tiles.slices(self.rows, hidden=self.hidden, width=self.width)
        found += tiles.candidates(self.rows, width=self.width, weights=self.weights)
        return [each.settings() for each in found]

    def _stack(self, device: str, count: int, n: int, k: int, kind: str | None) -> Stack:
        if kind is None:
            return Stack(self.random(device, count, n, k, scale=k**-0.5))
        values = torch.randint(-128, 128, (count, n, k), dtype=torch.int8, device=device)
        if kind != "int8":  # every value but the two NaNs
            values = values.clamp_max_(126).masked_fill_(values == -1, 0).view(torch.float8_e4m3fn)
        shape = {"fp8-block": (n // SCALE_BLOCK, k // SCALE_BLOCK), "fp8-tensor": (1,)}
        scales = torch.rand((count, *shape.get(kind, (n, 1))), dtype=torch.float32, device=device)
        return Stack(values, (0.5 + scales) * k**-0.5 / 100)

    def _mlps(self, device: str, count: int, kind: str | None, order: Order) -> Mlps:
        return Mlps(
            gate_up=self._stack(device, count, 2 * self.width, self.hidden, kind)._replace(
                order=order
            ),
            down=self._stack(device, count, self.hidden, self.width, kind),
        )

    def stream(self, norm: Norm, layer: Experts) -> torch.Tensor:
        """Its rows differ in size, and are too small to hide the experts' sum."""
        device = layer.router.device.type
        drawn = self.random(device, DRAWS * (self.rows + 1), self.hidden, scale=0.05)
        sizes = torch.logspace(-1, 0, self.rows, device=device)[:, None]
        return decided_rows(drawn, norm, layer, self.rows).mul_(sizes)

    def inputs(self, device: str) -> Inputs:
        norm = Norm(self.random(device, self.hidden, scale=0.3), 1e-6)
        layer = Experts(
            router=self.random(device, self.experts, self.hidden, scale=self.hidden**-0.5),
            routed=self._mlps(device, self.experts, self.weights, self.order),
            shared_gate=self.random(device, 1, self.hidden, scale=self.hidden**-0.5),
            shared=self._mlps(device, 1, self.shared_weights, Order()),
            top=self.top,
        )
        padding = torch.zeros(self.rows, dtype=torch.bool, device=device)
        return Inputs(self.stream(norm, layer), norm, layer, padding)

    def fresh(self, inputs: Inputs) -> Inputs:
        return inputs  # nothing changes them, and they are gigabytes

    def timing_inputs(self) -> list[Inputs]:
        """One layer is far larger than the card's cache, so other rows find other experts."""
        first = self.inputs("cuda")
        turns = range(max(2, self.experts // (self.rows * self.top)))
        return [first._replace(x=self.stream(first.norm, first.layer)) for _ in turns]

    def run(self, inputs: Inputs, settings: Settings) -> Outputs:
        return experts(*inputs, tiles.tiles_of(settings), residual=self.residual)

    def expect(self, inputs: Inputs) -> Outputs:
        return (reference.experts(inputs.x, inputs.norm, inputs.layer, residual=self.residual),)

    def bytes_for(self, distinct: float) -> int:
        """Of a step whose rows choose so many experts between them."""
        sizes = [1 if kind else 2 for kind in (self.weights, self.shared_weights)]
        matrices = 3 * self.width * (distinct * sizes[0] + sizes[1])
        return int(self.hidden * (matrices + 2 * self.experts))

    def bytes_read(self) -> int:
        """If rows choose evenly."""
        return self.bytes_for(self.experts * (1 - (1 - self.top / self.experts) ** self.rows))
