"""What every operation offers. Each has one or two of the kernels that a user can name."""

import abc
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from everytoken_engine.models.loaded import Model
from everytoken_engine.models.shapes import Shapes
from everytoken_engine.settings import Request
from everytoken_engine.tuning.choice import Choice
from everytoken_engine.tuning.trial import Trial

# A sample's one request. Stock takes it a token at a time, since its prefill kernels can take
# minutes to tune. Ours takes a prompt, a second chunk and two decodes. It fits the least page.
SAMPLE_STEPS = (7, 7, 1, 1)
SAMPLE_TOKENS = sum(SAMPLE_STEPS)
SAMPLE_STREAM = 0.02  # so small that a layer's own work is most of its output


class Sample(NamedTuple):
    """A real layer on fixed inputs, which must give the same before and after we attach."""

    kernel: str
    layer: str  # for the log
    run: Callable[[tuple[int, ...]], torch.Tensor]  # takes the tokens in each step
    coarse: bool = False  # whether a side may round to 8 bits, or choose another expert

    @property
    def tolerance(self) -> float:
        """Several times what rounding gives. A misread weight gives over 1."""
        return 0.3 if self.coarse else 0.05


def row_limits(limits: tuple[int, ...], *, most: int) -> list[int]:
    """The ranges of rows that a step of up to `most` can fall in."""
    return [limit for below, limit in zip((0, *limits), limits, strict=False) if below < most]


def sample_input(model: Model, *shape: int, scale: float = 1.0) -> torch.Tensor:
    """The same on every rank."""
    values = scale * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(model.engine.device, getattr(torch, model.shapes.limits.dtype))


class Operation(abc.ABC):
    def __init__(self, shapes: Shapes, request: Request) -> None:
        self.shapes, self.request = shapes, request

    @abc.abstractmethod
    def obstacles(self, model: Model) -> dict[str, str | None]:
        """For each of its kernels, what rules it out on this model."""

    @abc.abstractmethod
    def trials(self, choice: Choice) -> Iterable[Trial]:
        """What its kernels must pass, given the choice among the operations before it."""

    def settle(self, choice: Choice) -> None:  # noqa: B027
        """Switch off the winners that cannot serve without a loser."""

    @abc.abstractmethod
    def samples(self, model: Model, choice: Choice) -> Iterable[Sample]: ...

    @abc.abstractmethod
    def attach(self, model: Model, choice: Choice) -> None:
        """Bind the chosen settings to the model's layers."""
