"""An expert layer's weights, where vLLM loaded them, and the shapes that kernels compile for."""

from typing import NamedTuple

import torch

from everytoken_kernels.linear.weights import SCALE_BLOCK, shape_of

UNIT = 32  # both widths are multiples of it, so that no tile has a ragged edge


class Order(NamedTuple):
    """Of a gated matrix's rows: runs of the gate's take turns with those that they multiply."""

    gate_last: bool = False
    run: int = 0  # or else all the gate's rows are one run


class Stack(NamedTuple):
    """One matrix of each expert."""

    values: torch.Tensor  # (experts, n, k)
    scales: torch.Tensor | None = None  # each expert's are as `linear` takes them
    order: Order = Order()


class Mlps(NamedTuple):
    gate_up: Stack
    down: Stack


class Experts(NamedTuple):
    router: torch.Tensor  # (experts, hidden)
    routed: Mlps
    shared_gate: torch.Tensor  # (1, hidden)
    shared: Mlps  # of one expert, as wide as the others
    top: int  # how many experts a row chooses


class Sizes(NamedTuple):
    HIDDEN: int
    WIDTH: int  # of an expert, on this rank
    EXPERTS: int
    TOP: int
    TOP_LANES: int  # the power of two that holds TOP
    INDEX_BITS: int  # that hold an expert's number


class Layout(NamedTuple):
    """Of a stack. Strides count elements."""

    N: int  # outputs. A gated matrix has twice as many rows
    K: int
    GATED: int
    GATE_LAST: int
    RUN: int
    STRIDE: int
    EXPERT_STRIDE: int
    FP8: bool
    WORTH: float  # multiplies every scale
    SCALE_ROWS: int  # that share a scale
    SCALE_STRIDE: int
    BLOCK_STRIDE: int  # from a scale to that of the next 128 columns; 0 if it is the same
    EXPERT_SCALE_STRIDE: int


def layout_of(stack: Stack, *, gated: bool) -> Layout:
    values, scales, order = stack
    shape = shape_of(values[0], None if scales is None else scales[0], gated)
    unit = SCALE_BLOCK if shape.BLOCK_STRIDE else UNIT
    if shape.N % unit or shape.K % unit or shape.STRIDE % 16 or values.stride(0) % 16:
        raise ValueError(f"experts of {values.shape} by {values.stride()} have no runs of {unit}")
    if order.run and (scales is not None or order.run % UNIT or shape.N % order.run):
        raise ValueError(f"experts of {values.shape} in {values.dtype} cannot lie in {order}")
    return Layout(
        N=shape.N,
        K=shape.K,
        GATED=shape.GATED,
        GATE_LAST=int(order.gate_last),
        RUN=order.run or shape.N,
        STRIDE=shape.STRIDE,
        EXPERT_STRIDE=values.stride(0),
        FP8=shape.FP8,
        WORTH=shape.WORTH,
        SCALE_ROWS=shape.SCALE_ROWS,
        SCALE_STRIDE=shape.SCALE_STRIDE,
        BLOCK_STRIDE=shape.BLOCK_STRIDE,
        EXPERT_SCALE_STRIDE=0 if scales is None else scales.stride(0),
    )


def sizes_of(layer: Experts) -> Sizes:
    count, hidden, width = layer.routed.down.values.shape
    stacks = (stack.values for stack in (*layer.routed, *layer.shared))
    found = [tuple(each.shape) for each in (layer.router, layer.shared_gate, *stacks)]
    matrices = [(2 * width, hidden), (hidden, width)]
    expected = [
        (count, hidden),
        (1, hidden),
        *((n, *each) for n in (count, 1) for each in matrices),
    ]
    if found != expected or not layer.router.is_contiguous() or not 0 < layer.top <= count:
        raise ValueError(f"weights of {found} are no mixture of {layer.top} in {count} experts")
    return Sizes(
        HIDDEN=hidden,
        WIDTH=width,
        EXPERTS=count,
        TOP=layer.top,
        TOP_LANES=1 << (layer.top - 1).bit_length(),
        INDEX_BITS=(count - 1).bit_length(),
    )


def as_read(stack: Stack) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Triton refuses an FP8 pointer on a card without FP8."""
    values, scales, _ = stack
    return values.view(torch.int8) if values.element_size() == 1 else values, scales
