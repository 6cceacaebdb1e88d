"""Compile the real launches for a card that is not there, and print what each kernel needs.

Usage: python -m tests.kernels.offline gfx90a|sm90

It takes every candidate: for gfx90a of every case, and for sm90 of what only a Hopper runs.
"""

import json
import os
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from everytoken_kernels.attention import cases, prefill
from everytoken_kernels.linear import tiles
from tests.kernels import hazards, lanes, shapes

TARGETS = {"gfx90a": GPUTarget("hip", "gfx90a", 64), "sm90": GPUTarget("cuda", 90, 32)}
PROCESSORS = {"gfx90a": 80, "sm90": 132}


class AbsentCard:
    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(target):
    """From now on a launch compiles and does not run. Returns the list that gets the kernels."""
    compiled = []
    launch = JITFunction.run

    def run(self, *args, warmup, **kwargs):
        compiled.append(launch(self, *args, warmup=True, **kwargs))

    triton.runtime.driver.set_active(AbsentCard(TARGETS[target]))
    JITFunction.run = run
    tiles.processors = prefill.processors = cases.processors = lambda: PROCESSORS[target]
    return compiled


def dump(kernel, option):
    program = triton.knobs.nvidia.cuobjdump.path
    env = {"NVDISASM_PATH": os.path.dirname(program)}
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([program, option, file.name], text=True, env=env)


def machine_facts(kernel):
    has_products = "wgmma" in (ptx := kernel.asm["ptx"])
    return {
        "spilled": int(re.search(r"STACK:(\d+)", dump(kernel, "-res-usage"))[1]),
        "narrow_loads": len(re.findall(r"ld\.global\S*?(?<!\.v\d)\.[bsu](?:8|16)\s", ptx)),
        "shuffles": ptx.count("shfl.sync"),
        "quads": lanes.along_rows(kernel.asm["ttgir"]),
        "early_writes": hazards.early_writes(dump(kernel, "-sass"))[:3] if has_products else [],
    }


def main(target):
    compiled = compile_only(target)
    for case in shapes.hopper_only() if target == "sm90" else shapes.qwen(kinds=["int8"]):
        for rank, settings in enumerate(case.candidates()):
            case.run(case.inputs("meta"), settings)
            for kernel in compiled:
                needs = {"kernel": kernel.name, "shared": kernel.metadata.shared}
                needs |= machine_facts(kernel) if target == "sm90" else {}
                where = {"case": shapes.name(case), "rank": rank, "settings": settings}
                print(json.dumps({"triton": triton.__version__, **needs, **where}), flush=True)
            compiled.clear()


if __name__ == "__main__":
    main(sys.argv[1])
