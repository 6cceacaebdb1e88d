"""The worker and its model runner."""

import ctypes
import dataclasses
from typing import Any

import numpy as np
import torch
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

from everytoken_engine.compat.cpu import gdn
from everytoken_engine.compat.cpu.worker import TorchCpuWorker, cache_bytes
from everytoken_kernels.gdn.reference import State


class Runner(CPUModelRunner):
    def _init_kv_zero_meta(self) -> None:
        """Zeroing takes a Triton kernel, and our attention reads no slot before it is written."""

    def sample_tokens(self, grammar_output: Any) -> Any:
        """In the middle of a prompt vLLM draws from the seed and winds it back, as no CPU can."""
        seeded, unfinished = self.input_batch.generators, self.discard_request_mask.np
        hidden = {row: seeded.pop(row) for row in list(seeded) if unfinished[row]}
        try:
            return super().sample_tokens(grammar_output and self._for_all(grammar_output))
        finally:
            seeded.update(hidden)

    def _for_all(self, grammars: Any) -> Any:
        """To mask only some rows vLLM pins memory, which takes a card. So the rest allow all."""
        names, masks = grammars.structured_output_request_ids, grammars.grammar_bitmask
        others = [name for name in self.input_batch.req_ids if name not in names]
        rows = len(others) * (1 + self.num_spec_tokens)
        return dataclasses.replace(
            grammars,
            structured_output_request_ids=[*names, *others],
            grammar_bitmask=np.pad(masks, ((0, rows), (0, 0)), constant_values=-1),
        )


class Worker(TorchCpuWorker):
    def make_runner(self) -> Runner:
        if self.model_config.is_hybrid:
            from vllm.model_executor.models.qwen3_next import Qwen3NextGatedDeltaNet

            Qwen3NextGatedDeltaNet._forward_core = _gated_delta_net
            mamba_utils.batch_memcpy = copy_states
        return Runner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        if asked := self.cache_config.kv_cache_memory_bytes:
            return int(asked)
        if envs.VLLM_CPU_KVCACHE_SPACE:
            return int(super().determine_available_memory())
        return cache_bytes(
            spec.max_memory_usage_bytes(self.vllm_config) + spec.page_size_bytes  # a null block
            for spec in self.get_kv_cache_spec().values()
        )


def _gated_delta_net(
    layer: Any, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: Any
) -> None:
    context = get_forward_context()
    if context.attn_metadata is not None:  # the warm-up pass has no cache
        state = State(*layer.kv_cache[context.virtual_engine])
        gdn.advance(layer, state, qkv=mixed_qkv, b=b, a=a, out=core_attn_out)


def copy_states(sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor) -> None:
    """Prefix caching moves states between blocks by their addresses, with a Triton kernel."""
    for source, target, size in zip(
        sources.tolist(), targets.tolist(), sizes.tolist(), strict=True
    ):
        ctypes.memmove(target, source, size)
