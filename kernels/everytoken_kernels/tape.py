"""Launches noted in one layer of a step, and played again for the others.

Outside a graph, checking arguments and finding the compiled kernel take the host longer than a
short step's kernels take the card. Yet layers of one kind launch the same kernels on the same
grids, and only some addresses differ.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")
_ALIGNMENT = 16  # Triton compiles apart for addresses that this divides


class _Launch(NamedTuple):
    start: Callable[..., object]
    values: list[Any]
    moved: list[tuple[int, int]]  # a value's place, and that of the operand which it stands for


@dataclass
class Tape:
    signature: list[object]
    operands: list[torch.Tensor]
    launches: list[_Launch] = field(default_factory=list)
    result: Any = None

    def note(self, start: Callable[..., object], values: list[Any]) -> None:
        addresses = [each.data_ptr() for each in self.operands]
        storages = {each.untyped_storage().data_ptr() for each in self.operands}
        moved = []
        for place, value in enumerate(values):
            if (tensor := _tensor_of(value)) is None:
                continue
            if tensor.data_ptr() in addresses:
                moved.append((place, addresses.index(tensor.data_ptr())))
            elif tensor.untyped_storage().data_ptr() in storages:
                raise ValueError("a taped function must be given the views that it launches on")
        self.launches.append(_Launch(start, values, moved))

    def play(self, operands: list[torch.Tensor]) -> Any:
        for start, values, moved in self.launches:
            for place, operand in moved:
                values[place] = _moved(values[place], operands[operand])
            start(*values)
        return self.result


Tapes = dict[object, Tape]  # by function
_tapes: ContextVar[Tapes | None] = ContextVar("tapes", default=None)
_noting: ContextVar[Tape | None] = ContextVar("noting", default=None)


@contextlib.contextmanager
def taping(tapes: Tapes | None) -> Iterator[None]:
    """They keep each function's scratch tensors alive, so drop them when the step ends."""
    token = _tapes.set(tapes)
    try:
        yield
    finally:
        _tapes.reset(token)


def taped(function: Callable[P, T]) -> Callable[P, T]:
    """For one that reads no tensor on the host, and writes to the card by `launch` alone.

    Within `taping`, a tensor that it returns is written over by its next call.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if (tapes := _tapes.get()) is None:
            return function(*args, **kwargs)
        signature: list[object] = []
        operands: list[torch.Tensor] = []
        _describe((args, *kwargs.items()), signature, operands)
        addresses = [each.data_ptr() for each in operands]
        signature += [(addresses.index(each), each % _ALIGNMENT) for each in addresses]
        if (tape := tapes.get(function)) and tape.signature == signature:
            played: T = tape.play(operands)
            return played
        token = _noting.set(tape := Tape(signature, operands))
        try:
            result = tape.result = function(*args, **kwargs)
        finally:
            _noting.reset(token)
        tapes[function] = tape
        return result

    return call


def launch(kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
    compiled = kernel[grid](**arguments)
    if tape := _noting.get():
        # Triton's interpreter compiles nothing.
        start = kernel[grid] if compiled is None else compiled[(*grid, 1, 1)[:3]]
        tape.note(start, [arguments[name] for name in kernel.arg_names])


def _describe(values: tuple[Any, ...], signature: list[object], found: list[torch.Tensor]) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
            signature.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, tuple):
            signature.append(len(value))
            _describe(value, signature, found)
        else:
            signature.append(value)


def _tensor_of(value: object) -> torch.Tensor | None:
    """The copy engine's view of a tensor has it as `base`."""
    tensor = getattr(value, "base", value)
    return tensor if isinstance(tensor, torch.Tensor) else None


def _moved(value: Any, operand: torch.Tensor) -> Any:
    if isinstance(value, torch.Tensor):
        return operand if operand.dtype == value.dtype else operand.view(value.dtype)
    view = copy.copy(value)
    view.base = operand
    return view
