"""vLLM 0.21.0, on which Hygon's later builds rest. It runs a model much as 0.18.1 does."""

import functools
import math
from typing import Any

import torch

from everytoken_engine.compat import v0_18
from everytoken_engine.compat.interface import Hook
from everytoken_engine.compat.patches import Patch, Patches
from everytoken_kernels.gdn.reference import State


def _unwatched(warm_up: Hook, worker: Any) -> None:
    """By now vLLM warns of each kernel that compiles, as if a request were waiting."""
    from triton import knobs

    with knobs.runtime.scope(), knobs.autotuning.scope():
        knobs.runtime.jit_post_compile_hook, knobs.autotuning.print = None, False
        warm_up(worker)


class Part021(v0_18.Part018):
    gdn_classes = ("GatedDeltaNetAttention",)

    def install(self, patches: Patches, *, warm_up: Hook, int8_cache: bool) -> None:
        from vllm.platforms.interface import Platform
        from vllm.v1 import kv_cache_interface

        super().install(patches, warm_up=functools.partial(_unwatched, warm_up), int8_cache=False)
        if not int8_cache:
            return
        size_pages = Platform._align_hybrid_block_size.__func__

        def size_int8_pages(*arguments: Any) -> None:
            with Patches() as meanwhile:
                spec = v0_18.in_int8(kv_cache_interface.FullAttentionSpec)
                meanwhile.set(Patch.INT8_PAGES, kv_cache_interface, FullAttentionSpec=spec)
                size_pages(*arguments)

        sizing = classmethod(size_int8_pages)
        patches.set(Patch.INT8_PAGES, Platform, _align_hybrid_block_size=sizing)

    def unsupported(self, config: Any) -> dict[str, object]:
        from vllm import envs

        return {
            "batch invariance": envs.VLLM_BATCH_INVARIANT,
            "the V2 model runner on this vLLM": envs.VLLM_USE_V2_MODEL_RUNNER,
        }

    def run_steps(self, worker: Any, *, prompts: list[int], decodes: list[int]) -> None:
        """A kernel now finds each token's slot, and dummy runs leave it out."""
        for tokens in (1, 2, 16):
            positions = torch.zeros(tokens, dtype=torch.int64, device=worker.device)
            starts = positions.new_tensor([0, tokens], dtype=torch.int32)
            if tokens <= worker.model_runner.max_num_tokens:
                tables = worker.model_runner.input_batch.block_table
                tables.compute_slot_mapping(1, starts, positions)
        super().run_steps(worker, prompts=prompts, decodes=decodes)

    def page(self, config: Any, *, token_bytes: int, recurrent: Any | None) -> int:
        """On every platform, the block size grows only after the model is loaded."""
        size = int(config.cache_config.block_size)
        if recurrent is None:
            return size
        state_bytes = int(recurrent.get_kv_cache_spec(config).page_size_bytes)
        return size * math.ceil(state_bytes / (size * token_bytes))

    def gdn_state(self, layer: Any) -> State:
        from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

        conv, memory = layer.kv_cache
        return State(conv.transpose(1, 2) if is_conv_state_dim_first() else conv, memory)

    def gdn_peer(self, step: Any, *, state: State, backend: str, head: int) -> tuple[Any, Any]:
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.model_executor.layers.fla.ops import index, layernorm_guard, utils
        from vllm.model_executor.layers.mamba import gdn_linear_attn as gdn

        config = VllmConfig(additional_config={"gdn_prefill_backend": backend})
        with set_current_vllm_config(config):
            rule = gdn.ChunkGatedDeltaRule()
        layer = object.__new__(gdn.GatedDeltaNetAttention)
        vars(layer).update(kv_cache=state, chunk_gated_delta_rule=rule)
        starts = step.non_spec_query_start_loc
        step.chunk_indices = index.prepare_chunk_indices(starts, utils.FLA_CHUNK_SIZE)
        step.chunk_offsets = index.prepare_chunk_offsets(starts, utils.FLA_CHUNK_SIZE)
        return layer, layernorm_guard.rmsnorm_fn

    def lend_cache(self, patches: Patches, layer: Any, cache: Any) -> None:
        patches.set(Patch.REHEARSAL, layer, kv_cache=cache)

    def lengths_on_host(self, lengths: torch.Tensor, new: torch.Tensor) -> dict[str, torch.Tensor]:
        return super().lengths_on_host(lengths, new) | {"seq_lens_cpu_upper_bound": lengths}


PART = Part021()
