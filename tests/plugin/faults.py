"""Faults that no trial and no check of one layer can see. The variable PLANTED_FAULT names one.

As a worker's extension, it plants that fault when the kernels have been attached and checked.
"""

import functools
import os

import torch

from everytoken_engine import attach
from everytoken_engine.operations import fusions, mixers, projections
from everytoken_kernels.linear.kernel import new_arrivals
from tests.kernels.interpreter import adjust_the_interpreter

BATCH_SIZE = 24  # which has a graph of its own


def _skip_an_mlp(model, *, when):
    """In a layer near the end."""
    finish = model.blocks[-2].layer.finish
    sound, project_out = finish.function, finish.function.args[1]
    assert sound.func is fusions._finish

    def faulty(x, mixed):
        return project_out(mixed.flatten(1), x.contiguous()) if when() else sound(x, mixed)

    finish.function = faulty


def _lose_a_row_at_one_batch_size():
    sound = mixers.GdnMixer._decodes

    def faulty(mixer, step, *, out, **tensors):
        sound(mixer, step, out=out, **tensors)
        if step.tokens == BATCH_SIZE:
            out[BATCH_SIZE - 1] = 0

    mixers.GdnMixer._decodes = faulty


_AFTER_CHECKS = {
    "late-layer": lambda model: _skip_an_mlp(model, when=lambda: True),
    "one-batch-size": lambda model: _lose_a_row_at_one_batch_size(),
    "in-a-graph": lambda model: _skip_an_mlp(model, when=torch.cuda.is_current_stream_capturing),
}


class Extension:
    pass


def _plant(fault):
    if fault == "shared-counters":  # the router and the shared expert then race on two streams
        projections.new_arrivals = functools.cache(new_arrivals)
        return
    start = attach.start

    def start_and_plant(*args, **kwargs):
        attached = start(*args, **kwargs)
        _AFTER_CHECKS[fault](attached.model)
        return attached

    attach.start = start_and_plant


if os.environ.get("TRITON_INTERPRET") == "1":
    adjust_the_interpreter()
_plant(os.environ["PLANTED_FAULT"])
