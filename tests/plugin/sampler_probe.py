"""Warm up a recent vLLM's sampler under --enforce-eager, and name the kernels that it compiles.

Usage: python -m tests.plugin.sampler_probe MODEL_FOLDER
"""

import json
import sys
from types import SimpleNamespace

import triton
import vllm.platforms
from triton.runtime.jit import JITFunction

from tests.kernels.offline import TARGETS, AbsentCard
from tests.plugin.platform_probe import platform


def main(folder):
    vllm.platforms.current_platform = platform("rocm")
    from vllm import EngineArgs
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
    from vllm.v1.sample.ops import topk_topp_triton

    from everytoken_engine.compat.v0_35 import _warm_sampler

    topk_topp_triton._supported_device = lambda: True  # 0.36 has a list of cards
    config = EngineArgs(folder, language_model_only=True, enforce_eager=True).create_engine_config()
    vllm.platforms.current_platform.device_type = "meta"
    runner = SimpleNamespace(jit_warmup_registry=JitWarmupRegistry(config))
    triton.runtime.driver.set_active(AbsentCard(TARGETS["gfx90a"]))
    compiled = set()
    JITFunction.run = lambda kernel, *_, **__: compiled.add(kernel.fn.__name__)
    _warm_sampler(SimpleNamespace(vllm_config=config, model_runner=runner, device="meta"))
    print(json.dumps({"compiled": sorted(compiled)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
