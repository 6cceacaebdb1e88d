"""A host function's work on the card, captured once as CUDA graphs and then played without it.

Unlike one graph, a recording can hold other graphs and calls on the host: it is cut around each.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_capturing: ContextVar["Recording | None"] = ContextVar("capturing", default=None)


class Unrecordable(Exception):
    pass


def between_launches(call: Callable[[], object]) -> None:
    """Make that call now. In a recording, make it at this point of every play instead."""
    if recording := _capturing.get():
        recording.cut(call)
    else:
        call()


@dataclass
class Studio:
    """What recordings share, of which only one is played at a time."""

    pool: Any = field(default_factory=torch.cuda.graph_pool_handle)
    capturing: torch.cuda.Stream = field(default_factory=torch.cuda.Stream)
    copying: torch.cuda.Stream = field(default_factory=torch.cuda.Stream)


class Recording:
    """Host values are taken as constants. It must outlive its last play on the card."""

    def __init__(self, studio: Studio) -> None:
        self._studio, self._constants = studio, _HostConstants(studio.copying)
        self._calls: list[Callable[[], object]] = []
        self._open: torch.cuda.CUDAGraph | None = None
        self._replay = torch.cuda.CUDAGraph.replay

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Nothing runs on the card within it."""

        def replay_later(graph: torch.cuda.CUDAGraph) -> None:
            self.cut(functools.partial(self._replay, graph))

        with contextlib.ExitStack() as stack:
            stack.callback(_capturing.reset, _capturing.set(self))
            stack.callback(setattr, torch.cuda.CUDAGraph, "replay", self._replay)
            torch.cuda.CUDAGraph.replay = replay_later  # type: ignore[assignment,method-assign]
            stack.enter_context(torch.cuda.stream(self._studio.capturing))
            self._begin()
            stack.callback(self._end)
            stack.enter_context(self._constants)
            yield

    def cut(self, call: Callable[[], object]) -> None:
        self._end()
        self._calls.append(call)
        self._begin()

    def play(self) -> None:
        for call in self._calls:
            call()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._studio.pool, capture_error_mode="relaxed")
        self._open = graph

    def _end(self) -> None:
        graph, self._open = self._open, None
        if graph:
            graph.capture_end()
            self._calls.append(functools.partial(self._replay, graph))


class _HostConstants(TorchDispatchMode):
    """A graph would read host tensors again after they are freed. So they go to the card once."""

    def __init__(self, side_stream: torch.cuda.Stream) -> None:
        super().__init__()
        self._side_stream, self._kept = side_stream, list[torch.Tensor]()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("pin_memory"):  # a capture would keep those pages for good
            kwargs["pin_memory"] = False
        given = [
            leaf
            for each in (*args, *kwargs.values())  # an operator's arguments nest only once
            for leaf in (each if isinstance(each, list | tuple) else (each,))
        ]
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        targets = {each.type for each in given if isinstance(each, torch.device)}
        if "cuda" not in targets and not any(each.is_cuda for each in tensors):
            return func(*args, **kwargs)
        writes_to_host = func._schema.is_mutable and not kwargs.get("out", args[0]).is_cuda
        if writes_to_host or "cpu" in targets or func.overloadpacket.__name__ in _READS:
            raise Unrecordable(f"{func} reads the card")
        if all(each.is_cuda for each in tensors):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, self._on_card, (args, kwargs))
        result = func(*args, **kwargs)
        # Whoever asked for a copy may write to it.
        return result.clone() if result is self._kept[-1] else result

    def _on_card(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda:
            return tensor
        with torch.cuda.stream(self._side_stream):
            self._kept.append(tensor.cuda())
        return self._kept[-1]


_READS = ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal")
