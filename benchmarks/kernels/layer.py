"""A decode step of one Gated DeltaNet layer of Qwen3.5-27B: its four products and its recurrence.

Kernels overlap one another's ends, so tiles are tuned here, in a row, and not alone.

Usage: python -m benchmarks.kernels.layer
"""

import sys
from dataclasses import replace
from functools import partial

import torch

from everytoken_engine.models.shapes import qwen_27b
from everytoken_kernels.case import microseconds
from everytoken_kernels.gdn.cases import GdnDecodeCase
from everytoken_kernels.linear.kernel import LIBRARY

QWEN = qwen_27b(stock_attention="TRITON_ATTN")
FIRST, _, *REST, HEAD = (projection.case for projection in QWEN.fused)
ROWS = (1, 4, 16, 32, 64)
COPIES = 3  # of the inputs, so that none stays in the card's cache


def first_tiles(case):
    """Those that `EVERYTOKEN_KERNELS=all` takes, checked."""
    settings = case.candidates()[0]
    error = case.checker("cuda")(settings)
    assert error < case.tolerance, f"{case} is wrong: {error}"
    return settings


def in_a_row(cases, choose=first_tiles):
    chosen = [(case, choose(case)) for case in cases] * COPIES
    calls = [partial(case.run, case.inputs("cuda"), settings) for case, settings in chosen]
    return microseconds(calls, graphed=True) * len(cases)


def main():
    rate = HEAD.bytes_read() / in_a_row([HEAD])
    print(f"{torch.cuda.get_device_name()} reads the output head at {rate / 1e6:.2f} TB/s")
    print(f"| us | floor at 1 row | {' | '.join(f'{rows} rows' for rows in ROWS)} |")

    def line(label, make_cases, choose=first_tiles):
        floor = sum(case.bytes_read() for case in make_cases(1)) / rate
        cells = [floor, *(in_a_row(make_cases(rows), choose) for rows in ROWS)]
        print(f"| {label} | {' | '.join(f'{us:.1f}' for us in cells)} |", flush=True)

    def products(rows, weights=None):
        return [replace(case, rows=rows, weights=weights) for case in (FIRST, *REST)]

    def whole(rows):
        first, *rest = products(rows)
        return [first, GdnDecodeCase(**QWEN.gdn, rows=((1, True),) * rows), *rest]

    line("bf16 products, the library's", products, lambda _: LIBRARY)
    line("bf16 products", products)
    line("The same with the recurrence", whole)
    for kind in ("fp8-block", "int8"):
        line(f"{kind} products", partial(products, weights=kind))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"{__doc__}\nIt needs a card.")
    with torch.inference_mode():
        main()
