"""A decode step of four layers of Qwen3.5-27B: three of Gated DeltaNet, and one of attention.

Tiles are tuned here and not alone. Kernels overlap one another's ends, and share a processor's L1
and shared memory.

Usage: python -m benchmarks.kernels.layer
"""

import sys
from dataclasses import replace
from functools import cache, partial

import torch

from everytoken_engine.models.shapes import qwen_27b
from everytoken_kernels.attention.cases import DecodeCase
from everytoken_kernels.case import microseconds
from everytoken_kernels.gdn.cases import GdnDecodeCase, GdnVerifyCase
from everytoken_kernels.linear.cases import SharedNormCase
from everytoken_kernels.linear.kernel import can_share_norm
from everytoken_kernels.rotary.cases import RotaryCase

QWEN = qwen_27b(stock_attention="TRITON_ATTN")
IN, QKV, OUT, GATE_UP, DOWN, HEAD = (projection.case for projection in QWEN.fused)
# Requests, the drafts of each, and its length.
STEPS = [(1, 0, 21562), (1, 3, 21562), *((requests, 0, 512) for requests in (4, 16, 32, 64))]
WEIGHTS = (None, "fp8-block", "int8")


@cache
def first_tiles(case):
    """Those that `EVERYTOKEN_KERNELS=all` takes, checked."""
    settings = case.candidates()[0]
    error = case.checker("cuda")(settings)
    assert error < case.tolerance, f"{case} is wrong: {error}"
    return settings


def around_a_norm(first, second, **fields):
    """Two products as a step runs them: sharing the norm between them, where their tiles can."""
    first, second = replace(first, **fields), replace(second, **fields)
    tiles = first.candidates()[0], second.candidates()[0]
    if all(map(can_share_norm, tiles)):
        return [SharedNormCase(first=first, second=second, tiles=tiles)]
    return [first, second]


def four_layers(requests, drafts, length, *, weights):
    new = 1 + drafts
    pair = partial(around_a_norm, rows=requests * new, weights=weights)
    recurrence = GdnVerifyCase if drafts else GdnDecodeCase
    gdn = [recurrence(**QWEN.gdn, drafts=drafts, rows=((new, True),) * requests)]
    attention = [
        RotaryCase(**QWEN.attention, tokens=max(requests * new, 2), sections=QWEN.sections),
        DecodeCase(**QWEN.attention, gated=True, most_new=new, rows=((new, length),) * requests),
    ]
    layers = [(IN, gdn)] * 3 + [(QKV, attention)]
    return [
        case
        for project_in, mixer in layers
        for case in (*pair(DOWN, project_in), *mixer, *pair(OUT, GATE_UP))
    ]


def in_a_row(cases):
    calls = [partial(case.run, case.inputs("cuda"), first_tiles(case)) for case in cases]
    return microseconds(calls, graphed=True) * len(cases)


def main():
    rate = HEAD.bytes_read() / in_a_row([HEAD])
    print(f"{torch.cuda.get_device_name()} reads the output head at {rate / 1e6:.2f} TB/s")
    print("| weights | requests | drafts | length | us | us to read its bytes at that rate |")
    for weights in WEIGHTS:
        for step in STEPS:
            cases = four_layers(*step, weights=weights)
            floor = sum(case.bytes_read() for case in cases) / rate
            cells = [weights or "bf16", *step, f"{in_a_row(cases):.1f}", f"{floor:.1f}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"{__doc__}\nIt needs a card.")
    with torch.inference_mode():
        main()
