"""Run real vLLM in this process, and save its logprobs and the names of the kernels that ran.

Usage: python -m tests.plugin.generate MODEL_FOLDER RESULT_FILE
"""

import contextlib
import json
import os
import random
import sys
from pathlib import Path
from unittest import mock

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ["TORCHDYNAMO_DISABLE"] = "0"

import torch
import triton

from tests.kernels.fp8_rounding import round_as_a_card_does

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if INTERPRETED:
    ENGINE = {"dtype": "float16", "max_model_len": 128, "max_num_batched_tokens": 64}
    ENGINE |= {"max_num_seqs": 4, "block_size": 16}
    ALONE, MIXED, NEW_TOKENS = [100], [5, 47, 70], 3
else:
    ENGINE = {"dtype": "bfloat16", "max_model_len": 8192, "max_num_batched_tokens": 2048}
    ENGINE |= {"max_num_seqs": 32, "gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 2 << 30}
    ENGINE |= {"additional_config": {"gdn_prefill_backend": "triton"}}
    # Prompts end on and around pages and chunks. Nineteen rows leave padding in a graph.
    ALONE, MIXED, NEW_TOKENS = [4700], [2, 783, 784, 1552, 3000, *range(17, 700, 50)], 48


def run_as_on_a_card():
    """Trace the model, warm it up and fuse it, none of which the CPU engine does."""
    from vllm.config import CompilationMode, CUDAGraphMode
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    from everytoken_engine import survey, worker
    from everytoken_engine.compat.cpu.device import TorchCpuPlatform
    from everytoken_engine.compat.cpu.worker import TorchCpuWorker
    from everytoken_kernels.int8_cache.reference import write_cache

    configure_cpu = TorchCpuPlatform.check_and_update_config.__func__

    def configure(platform, config):
        configure_cpu(platform, config)
        # Traced and split as on a card, but with no code generated.
        compilation = config.compilation_config
        compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "eager"
        compilation.cudagraph_mode, compilation.compile_sizes = CUDAGraphMode.NONE, []

    # Without a card, vLLM's own Triton kernels are placeholders.
    TritonAttentionImpl.do_kv_cache_update = lambda self, layer, *tensors: write_cache(*tensors)
    TorchCpuPlatform.check_and_update_config = classmethod(configure)
    TorchCpuPlatform.simple_compile_backend = "eager"
    TorchCpuWorker.compile_or_warm_up_model = lambda self: worker.warm_up(self) or 0.0
    survey._FUSABLE_BACKENDS += ("CPU_ATTN",)
    survey._LEAST_EIGHT_BIT_ROWS = 48


@contextlib.contextmanager
def watching(launched, compiled):
    """Kernels replayed from a graph are seen by the card's profiler alone."""
    if INTERPRETED:
        from triton.runtime.interpreter import GridExecutor

        launch = GridExecutor.__call__

        def noting(self, *args, **kwargs):
            launched.add(self.fn.__name__)
            return launch(self, *args, **kwargs)

        with mock.patch.object(GridExecutor, "__call__", noting):
            yield
        return
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.append(fn.name)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield
    launched.update(event.name for event in profile.events())


def generate(llm, lengths):
    from vllm import SamplingParams

    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    prompts = [random.Random(n).choices(range(8, vocabulary), k=n) for n in lengths]
    # Rows end at different steps, so the batch shrinks through several graphs.
    counts = [NEW_TOKENS - row % 20 * (not INTERPRETED) * 2 for row in range(len(lengths))]
    sampling = [
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=vocabulary)
        for count in counts
    ]
    replies = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return [
        {
            "prompt": prompt,
            "tokens": list(reply.outputs[0].token_ids),
            "logprobs": [
                [step[token].logprob for token in range(vocabulary)]
                for step in reply.outputs[0].logprobs
            ],
        }
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


def main(model, result_file):
    if INTERPRETED:
        run_as_on_a_card()
        round_as_a_card_does()
    from vllm import LLM

    llm = LLM(model, language_model_only=True, max_logprobs=-1, **ENGINE)
    launched, compiled = set(), []
    with watching(launched, compiled):
        result = {"alone": generate(llm, ALONE), "mixed": generate(llm, MIXED)}
    result |= {"launched": sorted(launched), "compiled": compiled}
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
