"""Tiles for Qwen3.5-35B-A3B: each is checked, then timed beside the time to read its bytes.

Kernels overlap one another's ends, so experts and projections are timed inside Gated DeltaNet
layers, with the first candidate for the rest. It needs no vLLM.

Usage: python -m benchmarks.kernels.experts [experts] [linear] [attention]
"""

import multiprocessing
import os
import statistics
import sys
import time
from dataclasses import replace
from functools import cache, partial
from itertools import groupby

import torch

from benchmarks.kernels import expert_tiles
from everytoken_kernels.attention.cases import DecodeCase
from everytoken_kernels.experts import reference
from everytoken_kernels.experts.cases import ExpertsCase
from everytoken_kernels.experts.weights import Mlps, Stack
from everytoken_kernels.norm.reference import rms_norm

LAYERS = 8
CHECKING_S = 65  # what is not compiled and checked by then is left out
BATCH = 6
PROCESSES = min(os.cpu_count(), 16)


def check(deadline, batch):
    """In a process of its own, where a fault of the card costs only the rest of the batch."""
    found, checker = [], cache(lambda case: case.checker("cuda"))
    for case, settings in batch:
        try:
            error = checker(case)(settings) if time.time() < deadline else None
            fault = "no time" if error is None else error >= case.tolerance and f"error {error:.1e}"
        except Exception as failure:
            fault = repr(failure)[-200:]
        found.append(fault)
    return found


def checked(variants):
    """Every variant's fault, or False. They are left in Triton's cache."""
    batches = [variants[first : first + BATCH] for first in range(0, len(variants), BATCH)]
    work = partial(check, time.time() + CHECKING_S)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([expert_tiles.__name__])
    with context.Pool(PROCESSES, maxtasksperchild=1) as pool:
        return [fault for found in pool.map(work, batches, chunksize=1) for fault in found]


@cache
def layers_of(case):
    """Inputs that no two layers share, but for routed experts, of which each chooses its own."""
    if not isinstance(case, ExpertsCase):
        return [case.inputs("cuda") for _ in range(2 if case.bytes_read() > 3e8 else LAYERS)]
    found = case.inputs("cuda")
    layers = [
        found.layer._replace(
            router=found.layer.router.roll(index * 37, 0),
            shared=Mlps(*(Stack(each.values.clone(), each.scales) for each in found.layer.shared)),
        )
        for index in range(LAYERS)
    ]
    return [found._replace(x=case.stream(found.norm, layer), layer=layer) for layer in layers]


def bytes_read(case):
    if not isinstance(case, ExpertsCase):
        return case.bytes_read()
    chosen = (
        reference.choose(rms_norm(x, norm), layer)[0] for x, norm, layer, _ in layers_of(case)
    )
    return case.bytes_for(statistics.mean(len(each.unique()) for each in chosen))


def layer_us(steps):
    """Of one turn through these cases and their settings."""
    layers = [*zip(*(layers_of(case) for case, _ in steps), strict=False)]

    def run(layer):
        for (case, settings), inputs in zip(steps, layer, strict=True):
            case.run(inputs, settings)

    run(layers[0])
    graph, marks = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    graph.capture_begin()
    for layer in layers * 2:
        run(layer)
    graph.capture_end()
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    spans = (marks[index].elapsed_time(marks[index + 1]) for index in range(len(marks) - 1))
    return 1000 * statistics.median(spans) / (2 * len(layers))


def around(case, settings):
    """The steps of the layer in which a variant is timed."""
    if isinstance(case, DecodeCase) or case == replace(expert_tiles.HEAD, rows=case.rows):
        return [(case, settings)]
    layer = expert_tiles.layer(case.rows, case.weights)
    if case.rows > 4:  # the experts would drown a projection's difference
        layer = [case] if isinstance(case, ExpertsCase) else layer[:-1]
    return [(each, settings if each == case else each.candidates()[0]) for each in layer]


def report(case, tried, rate):
    steps = around(case, case.candidates()[0])
    floor = sum(bytes_read(each) for each, _ in steps) / rate
    print(f"\n{case}\n{len(steps)} operations, whose bytes take {floor:.1f} us")
    if len(steps) > 1:
        alone = layer_us([(case, case.candidates()[0])])
        print(f"alone, the first takes {alone:.1f} us for {bytes_read(case) / rate:.1f}")
    for (_, settings), fault in tried:
        us = fault or f"{layer_us(around(case, settings)):.2f}"
        print(us, *settings.values(), flush=True)


def main(groups):
    began = time.time()
    variants = [each for group in groups for each in expert_tiles.GROUPS[group]()]
    faults = checked(variants)
    print(f"{len(variants)} variants checked in {time.time() - began:.0f} s")
    torch.cuda.set_stream(torch.cuda.Stream())
    head = expert_tiles.HEAD
    rate = head.bytes_read() / layer_us([(head, head.candidates()[0])])
    print(f"{torch.cuda.get_device_name()} reads the output head at {rate / 1e6:.2f} TB/s")
    for case, tried in groupby(zip(variants, faults, strict=True), key=lambda each: each[0][0]):
        try:
            report(case, tried, rate)
        except Exception as failure:
            print(f"failed: {failure!r}")
    print(f"done in {time.time() - began:.0f} s")


if __name__ == "__main__":
    if not {*sys.argv[1:]} <= {*expert_tiles.GROUPS} or not torch.cuda.device_count():
        sys.exit(f"{__doc__}\nIt needs a card.")
    with torch.inference_mode():
        main(sys.argv[1:] or expert_tiles.GROUPS)
