"""Reads from Triton's IR how a warp lies over the sums of `quads`, which are right in one way only.

Triton takes their PTX for elementwise, so it is free to lay them out in any.
"""

import ast
import re

_SUM = re.compile(r'elementwise_inline_asm "[^"]*mma\.sync.*-> tensor<([\dx]+)xf32, (#\w+)>')


def _field(layout, name):
    return ast.literal_eval(re.search(rf"\b{name} = (\[\[.*?\]\]|\[.*?\])", layout)[1])


def _is_along_a_row(layout, runs):
    if "threadsPerWarp" in layout:
        lanes, each = _field(layout, "threadsPerWarp")[-1], _field(layout, "sizePerThread")[-1]
        return lanes == 32 and lanes * each <= runs
    return all(step[-1] and not any(step[:-1]) for step in _field(layout, "lane"))


def along_rows(ttgir):
    """For each sum, whether a warp's 32 threads hold different runs of one row."""
    layouts = dict(re.findall(r"^(#\w+) = (#ttg\..*)", ttgir, re.MULTILINE))
    return [
        _is_along_a_row(layouts[name], runs=int(shape.split("x")[-1]))
        for shape, name in _SUM.findall(ttgir)
    ]
