"""The proof of a whole model at its real size, on random weights, many times over.

Dummy weights are so small that no layer moves the logits. These have unit gain, and each round has
new prompts. The first proof is the start's own, on the dummy weights, and shows what a start pays.

Usage: EVERYTOKEN_KERNELS=all python -m benchmarks.kernels.agreement [OPTION ...]
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.kernels.model import SHAPES, write_checkpoint
from everytoken_engine import worker
from everytoken_engine.compat.core import Core
from everytoken_engine.proof import steps
from tests.plugin import quantised

_EIGHT_BIT_SPREAD = 32  # of an 8-bit weight's values


@torch.no_grad()
def randomise(engine_worker):
    """In place, where the graphs read them."""
    for module_name, module in engine_worker.get_model().named_modules():
        own = dict(module.named_parameters(recurse=False))
        for name, weight in own.items():
            if name == "A_log":
                weight.copy_(torch.linspace(-6, 0, len(weight)))
            elif "scale" in name:
                continue
            elif weight.dim() == 1:
                weight.normal_(float(module_name.endswith("linear_attn.norm")), 0.2)
            elif weight.element_size() == 2:
                weight.normal_(0, 1 if "embed" in module_name else weight.shape[-1] ** -0.5)
            else:
                for part in weight.split(16) if weight.dim() == 3 else [weight]:
                    values = _EIGHT_BIT_SPREAD * torch.randn_like(part, dtype=torch.bfloat16)
                    part.copy_(values.clamp_(-127, 127))
                inputs = weight.shape[-1 if weight.stride(-1) == 1 else -2]
                for scales in (own[each] for each in own if each.startswith(f"{name}_scale")):
                    scales.uniform_(0.5, 1.5).mul_(inputs**-0.5 / _EIGHT_BIT_SPREAD)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=SHAPES, default="27b")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--checkpoint", choices=["bf16", *quantised.FORMATS], default="bf16")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--engine", type=json.loads, default={}, help="vLLM's arguments, as JSON")
    arguments = parser.parse_args()
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    from vllm import LLM

    shape = SHAPES[arguments.shape]
    shape = shape | {"num_hidden_layers": arguments.layers or shape["num_hidden_layers"]}
    options = {"load_format": "dummy", "language_model_only": True, "max_model_len": 32768}
    options |= {"max_num_seqs": 128, "additional_config": {"gdn_prefill_backend": "triton"}}
    options |= {"quantization": "fp8"} if arguments.checkpoint == "fp8-tensor" else {}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), shape, kind=arguments.checkpoint)
        llm = LLM(folder, **options | arguments.engine)
    core, failures = Core(llm.llm_engine.engine_core.engine_core), 0
    core.ask_workers(randomise)
    for seed in range(1, arguments.rounds + 1):
        began = time.monotonic()
        if (scope := core.ask_workers(worker.begin_proof)) is None:
            return "no kernel of ours is attached"
        passed, words = core.ask_workers(worker.judge, steps.run(core, scope, seed=seed))
        failures += not passed
        seconds = time.monotonic() - began
        print(f"round {seed} {'passed' if passed else 'FAILED'} in {seconds:.1f} s: {words}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
