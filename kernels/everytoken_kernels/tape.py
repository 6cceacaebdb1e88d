"""Launches noted in one layer of a step, and played again for the others.

Outside a graph, making views, checking arguments and finding the compiled kernel take the host
longer than a short step's kernels take the card. Yet layers of one kind launch the same kernels on
the same grids, and only some addresses differ.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec

import torch
import triton

P = ParamSpec("P")
_ALIGNMENT = 16  # Triton compiles apart for addresses that this divides


class _Move(NamedTuple):
    """A launch's value that lies within an operand."""

    place: int
    operand: int
    offset: int  # in bytes
    noted: Any  # a tensor, or the copy engine's view of one. None where an address will do


@dataclass
class Tape:
    signature: list[object]
    operands: list[torch.Tensor]
    launches: list[tuple[Callable[..., object], list[Any], list[_Move]]] = field(
        default_factory=list
    )
    kept: list[torch.Tensor] = field(default_factory=list)  # since addresses keep nothing alive

    def note(self, start: Callable[..., object], values: list[Any], *, by_address: bool) -> None:
        within: dict[int, list[tuple[int, int]]] = {}
        for operand, each in enumerate(self.operands):
            within.setdefault(_storage_of(each), []).append((each.data_ptr(), operand))
        moves = []
        for place, value in enumerate(values):
            tensor = getattr(value, "base", value)
            if not isinstance(tensor, torch.Tensor):
                continue
            self.kept.append(tensor)
            address, is_plain = tensor.data_ptr(), by_address and tensor is value
            values[place] = address if is_plain else value
            if below := [
                each for each in within.get(_storage_of(tensor), ()) if each[0] <= address
            ]:
                base, operand = max(below)
                moves.append(_Move(place, operand, address - base, None if is_plain else value))
        self.launches.append((start, values, moves))

    def play(self, operands: list[torch.Tensor], addresses: list[int]) -> None:
        for start, values, moves in self.launches:
            for place, operand, offset, noted in moves:
                if noted is None:
                    values[place] = addresses[operand] + offset
                else:
                    values[place] = _moved(noted, operands[operand], offset)
            start(*values)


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


def taped(function: Callable[P, None]) -> Callable[P, None]:
    """For one that reads no tensor on the host, and writes to the card by `launch` alone.

    Its operands are the tensors among its arguments, and within tuples there. A view is taken to
    be of the operand that begins last before it.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        if (tapes := _tapes.get()) is None or _noting.get():
            return function(*args, **kwargs)
        signature: list[object] = [*kwargs]
        operands: list[torch.Tensor] = []
        _describe((*args, *kwargs.values()), signature, operands)
        addresses = [*map(torch.Tensor.data_ptr, operands)]
        signature += map(addresses.index, addresses)
        signature += map(_ALIGNMENT.__rmod__, addresses)
        if (tape := tapes.get(function)) and tape.signature == signature:
            return tape.play(operands, addresses)
        token = _noting.set(tape := Tape(signature, operands))
        try:
            function(*args, **kwargs)
        finally:
            _noting.reset(token)
        tapes[function] = tape

    return call


def launch(kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
    compiled = kernel[grid](**arguments)
    if not (tape := _noting.get()):
        return
    values = [arguments[name] for name in kernel.arg_names]
    if compiled is None:  # Triton's interpreter compiles nothing, and reads tensors
        tape.note(kernel[grid], values, by_address=False)
    else:
        driver = triton.runtime.driver.active
        stream = driver.get_current_stream(driver.get_current_device())
        start = functools.partial(compiled[(*grid, 1, 1)[:3]], stream=stream)
        tape.note(start, values, by_address=True)


def _describe(values: tuple[Any, ...], signature: list[object], found: list[torch.Tensor]) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
            signature += value.shape, value.stride(), value.dtype
        elif isinstance(value, tuple):
            signature.append(len(value))
            _describe(value, signature, found)
        else:
            signature.append(value)


def _storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _moved(noted: Any, operand: torch.Tensor, offset: int) -> Any:
    if not isinstance(noted, torch.Tensor):
        view = copy.copy(noted)
        view.base = _moved(noted.base, operand, offset)
        return view
    first = (operand.storage_offset() * operand.itemsize + offset) // noted.itemsize
    return noted.new_empty(0).set_(operand.untyped_storage(), first, noted.shape, noted.stride())
