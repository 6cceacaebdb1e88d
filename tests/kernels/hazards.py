"""Finds, in a Hopper's machine code, writes to registers that a running product may yet read.

A warp group's product runs on after its instruction, and nothing guards an operand in registers.
"""

import re

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*([^;]*);")
_MOST_GROUPS = 16  # so that a loop with no wait has an end of states


def _registers(operand, count):
    found = re.fullmatch(r"R(\d+)(\.\w+)*", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def _written(name, operands):
    kind, *options = name.split(".")
    if kind == "LDSM":
        count = int(options[-1]) if options[-1] in ("2", "4") else 1
    else:
        count = 4 if "128" in options else 2 if {"64", "WIDE"} & {*options} or kind == "CS2R" else 1
    return _registers(operands[kind == "SHFL"], count)


def early_writes(sass):
    """Those instructions, on any way through the listing."""
    code = [
        (int(at, 16), bool(condition), name, re.split(r",\s*", operands.strip()))
        for at, condition, name, operands in _INSTRUCTION.findall(sass)
    ]
    assert code, "this is no listing"
    lines = {at: line for line, (at, *_) in enumerate(code)}
    found, seen, waiting = set(), set(), [(0, (frozenset(),))]  # the last group is still open
    while waiting:
        line, groups = state = waiting.pop()
        if state in seen or line == len(code):
            continue
        seen.add(state)
        at, is_conditional, name, operands = code[line]
        if "GMMA" in name:
            groups = (*groups[:-1], groups[-1] | _registers(operands[1], 4))
            if operands[-1] == "gsb0":
                groups = (*groups[-_MOST_GROUPS:], frozenset())
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif _written(name, operands) & frozenset().union(*groups):
            found.add(f"{at:04x} {name} {operands[0]}")
        if name.startswith("BRA"):
            waiting.append((lines[int(operands[-1], 16)], groups))
        if is_conditional or len(operands) > 1 or not name.startswith(("BRA", "EXIT")):
            waiting.append((line + 1, groups))
    return sorted(found)
