"""Calls that torch.compile must not look into.

vLLM drops Dynamo's guards, so a branch on the number of rows must be inside an operator. The
operator finds its call by a handle. That is a tensor and not a constant, so that layers of one
shape still compile to one graph. It comes last, since Inductor takes an operator's device from its
first tensor.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op

from everytoken_engine.compat import part
from everytoken_kernels.tape import taping

STEP_OPERATOR = "vllm::everytoken_step"
_MOST_TAPED_TOKENS = 1024  # the card is then the slower, and scratch tensors grow large
_CALLS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_handles = itertools.count()


def _handle(call: object) -> torch.Tensor:
    number = next(_handles)
    _CALLS[number] = call
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


class RowsCall:
    """A function of matrices with one row a token, which returns such matrices of `widths`."""

    def __init__(
        self, function: Callable[..., Sequence[torch.Tensor]], widths: Sequence[int]
    ) -> None:
        self.function, self.widths, self.handle = function, list(widths), _handle(self)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        if not torch.compiler.is_compiling():
            return self.function(*inputs)
        return list(torch.ops.vllm.everytoken_rows(list(inputs), self.widths, self.handle))


class StepCall:
    """A function that reads the step's metadata, and writes into its last argument."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self.handle = part().outside_graphs(_on_tape(function)), _handle(self)

    def __call__(self, first: torch.Tensor, second: torch.Tensor, out: torch.Tensor) -> None:
        if torch.compiler.is_compiling():
            torch.ops.vllm.everytoken_step(first, second, out, self.handle)
        else:
            self.function(first, second, out)


def _on_tape(function: Callable[..., None]) -> Callable[..., None]:
    """The layers of one forward pass share their tapes, which end with it."""

    def call(first: torch.Tensor, second: torch.Tensor, out: torch.Tensor) -> None:
        in_graph = out.is_cuda and torch.cuda.is_current_stream_capturing()
        wanted = len(out) <= _MOST_TAPED_TOKENS and not in_graph
        with taping(vars(get_forward_context()).setdefault(__name__, {}) if wanted else None):
            function(first, second, out)

    return call


def _rows(
    inputs: list[torch.Tensor], widths: list[int], handle: torch.Tensor
) -> list[torch.Tensor]:
    return list(_CALLS[int(handle)].function(*inputs))


def _fake_rows(
    inputs: list[torch.Tensor], widths: list[int], handle: torch.Tensor
) -> list[torch.Tensor]:
    return [inputs[0].new_empty((inputs[0].shape[0], width)) for width in widths]


def _step(
    first: torch.Tensor, second: torch.Tensor, out: torch.Tensor, handle: torch.Tensor
) -> None:
    _CALLS[int(handle)].function(first, second, out)


direct_register_custom_op("everytoken_rows", _rows, fake_impl=_fake_rows)
direct_register_custom_op("everytoken_step", _step, ["out"], lambda *_, **__: None)
