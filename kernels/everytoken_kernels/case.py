"""A case is one kernel at one shape, with random inputs: what a test, trial or benchmark runs."""

import abc
import copy
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from everytoken_kernels.card import Settings
from everytoken_kernels.int8_cache.reference import dequantise

Outputs = tuple[torch.Tensor, ...]

# Of `error`. Rounding to the type alone gives about a tenth of this.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3}
DTYPES = tuple(_TOLERANCES)
_BEYOND_CACHE_BYTES = 400 << 20
_MOST_COPIES = 48
_BUDGET_MS = 30


class _Poisoned(TorchFunctionMode):
    """New tensors hold NaN or -1. The allocator would hand out the last candidate's answer."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        made = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, torch.Tensor.new_empty):
            made.fill_(float("nan") if made.is_floating_point() else -1)
        return made


@dataclass(frozen=True, kw_only=True)
class Case(abc.ABC):
    dtype: str = "bfloat16"
    graphed: ClassVar[bool] = True  # whether vLLM replays it from a graph

    @abc.abstractmethod
    def candidates(self) -> list[Settings]:
        """Settings worth trying on this card, the likeliest first."""

    @abc.abstractmethod
    def inputs(self, device: str) -> Any: ...

    @abc.abstractmethod
    def run(self, inputs: Any, settings: Settings) -> Outputs:
        """The kernel's results, with whatever state it changed."""

    @abc.abstractmethod
    def expect(self, inputs: Any) -> Outputs:
        """The reference's. Like `run`, it may change the inputs."""

    @abc.abstractmethod
    def bytes_read(self) -> int: ...

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.dtype]

    def random(self, device: str, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, self.dtype), device=device).normal_(0, scale)

    def fresh(self, inputs: Any) -> Any:
        """A copy that a run may change."""
        return copy.deepcopy(inputs)

    def checker(self, device: str) -> Callable[[Settings], float]:
        """Run the reference once, and return a function that gives the error of any settings."""
        inputs = self.inputs(device)
        expected = self.expect(self.fresh(inputs))

        def check(settings: Settings) -> float:
            given = self.fresh(inputs)
            with _Poisoned():
                results = self.run(given, settings)
            return max(error(*pair) for pair in zip(results, expected, strict=True))

        return check

    def timing_inputs(self) -> list[Any]:
        """Enough sets of inputs that none is still in the card's cache at its next turn."""
        copies = min(_BEYOND_CACHE_BYTES // self.bytes_read() + 1, _MOST_COPIES)
        return [self.inputs("cuda") for _ in range(copies)]

    def time(self, inputs: list[Any], settings: Settings) -> float:
        return microseconds([partial(self.run, each, settings) for each in inputs], self.graphed)


def error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative error of any row, in the Euclidean norm. NaN counts as infinite."""
    if result.shape != expected.shape:
        return float("inf")
    if expected.dim() == 5:  # a KV cache, whose rows are its tokens
        result, expected = (dequantise(each).flatten(0, 2) for each in (result, expected))
    wanted = expected.flatten(1).float()
    distances = (result.flatten(1).float() - wanted).norm(dim=1)
    worst = (distances / wanted.norm(dim=1).clamp_min(1e-20)).max()
    return float("inf") if worst.isnan() else worst.item()


def _elapsed_ms(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def microseconds(calls: Sequence[Callable[[], object]], graphed: bool) -> float:
    """The median time of one call on the card."""
    rounds = 1

    def run_all() -> None:
        for call in list(calls) * rounds:
            call()

    run_all()  # compiles
    rounds = max(2, min(int(4 / _elapsed_ms(run_all)), 16))
    work: Callable[[], object] = run_all
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all()
        work = graph.replay
    repeats = max(3, min(int(_BUDGET_MS / _elapsed_ms(work)), 25))
    median_ms = statistics.median(_elapsed_ms(work) for _ in range(repeats))
    return 1000 * median_ms / (rounds * len(calls))
