"""The proof of a whole model at its real size, on random weights, many times over.

Each round has new prompts. The first proof is the start's own, on vLLM's dummy weights, and shows
what a start pays.

Usage: EVERYTOKEN_KERNELS=all python -m benchmarks.kernels.agreement [OPTION ...]
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.kernels.model import SHAPES, write_checkpoint
from benchmarks.kernels.weights import randomise
from everytoken_engine import worker
from everytoken_engine.compat.core import Core
from everytoken_engine.proof import steps
from tests.plugin import quantised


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
    core.ask_workers(lambda each: randomise(each.get_model(), layers=shape["num_hidden_layers"]))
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
