"""vLLM 0.35.0. Qwen3.5 runs without torch.compile there, in graphs that are captured in pieces."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch

from everytoken_engine.compat import version
from everytoken_engine.compat.interface import Hook, Part
from everytoken_engine.compat.patches import Patch, Patches
from everytoken_kernels.cache_layout import SCALE_BYTES, from_heads_first
from everytoken_kernels.gdn.reference import State


@functools.cache
def _in_int8(backend: Any) -> type:
    class Int8Backend(backend):
        @classmethod
        def customize_spec(cls, spec: Any) -> Any:
            room = 2 * (spec.head_size + SCALE_BYTES)
            return dataclasses.replace(spec, dtype=torch.int8, state_content_bytes=room)

    return Int8Backend


def _warm_sampler(worker: Any) -> None:
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
    from vllm.v1.sample.ops.topk_topp_sampler import register_top_k_top_p_warmups
    from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

    # vLLM counts on FlashInfer for these, but cannot use it beside a greedy or a seeded request.
    registry = JitWarmupRegistry(worker.vllm_config)
    with registry.activate():
        register_top_k_top_p_warmups()
    registry.warmup()
    # It warms up 5 logprobs, and compiles again at and after each power of two.
    model = worker.vllm_config.model_config
    vocabulary = model.get_vocab_size()
    most = vocabulary if model.max_logprobs < 0 else min(model.max_logprobs, vocabulary)
    counts = {min(2**power - less, most) for power in range(11) for less in (0, 1)}
    sampled = torch.zeros(1, dtype=torch.int64, device=worker.device)
    for dtype, count in itertools.product({model.dtype, torch.float32}, counts):
        compute_topk_scores(sampled.new_zeros((1, vocabulary), dtype=dtype), count, sampled)


def widen_own_warm_up(worker: Any) -> None:
    """With drafts, it runs once more for requests that set a temperature, but mask no token."""
    from vllm import SamplingParams
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    def twice(*arguments: Any) -> None:
        plain = staticmethod(functools.partial(SamplingParams, temperature=0.9))
        with Patches() as meanwhile:
            meanwhile.set(Patch.OWN_WARM_UP, SamplingParams, for_sampler_warmup=plain)
            warmup_kernels(*arguments)
        warmup_kernels(*arguments)

    patches = Patches()  # never closed
    patches.set(Patch.OWN_WARM_UP, worker.vllm_config.kernel_config, enable_jit_warmup=True)
    if worker.speculative_config:
        patches.set(Patch.OWN_WARM_UP, gpu_worker, warmup_kernels=twice)


def _in_memory_order(cache: torch.Tensor) -> torch.Tensor:
    """The same pages, whose other dimensions go from the longest stride to the shortest."""
    return cache.permute(0, *sorted(range(1, cache.dim()), key=cache.stride, reverse=True))


class Part035(Part):
    backend_name = "EVERYTOKEN"
    cache_order = "LBNHC"
    gdn_classes = ("QwenGatedDeltaNetAttention",)

    def install(self, patches: Patches, *, warm_up: Hook, int8_cache: bool) -> None:
        from vllm.v1.attention.backends.registry import register_backend
        from vllm.v1.worker.gpu_worker import Worker

        register_backend(self.backend_name, f"{__package__}.backend.Backend")
        # Before vLLM's own, which ends by sizing the cache and watching for compiles.
        patches.around(Patch.WARM_UP, Worker, "compile_or_warm_up_model", before=warm_up)

    def unsupported(self, config: Any) -> dict[str, object]:
        from vllm import envs

        drafting = config.speculative_config
        return {
            "batch invariance": envs.VLLM_BATCH_INVARIANT,
            "adaptive verification": drafting and drafting.enable_adaptive_verification,
        }

    def draft_model(self, worker: Any) -> torch.nn.Module | None:
        model: torch.nn.Module | None = worker.get_draft_model()
        return model

    def outside_graphs(self, function: Callable[..., None]) -> Callable[..., None]:
        from vllm.compilation.breakable_cudagraph import eager_break_during_capture

        broken: Callable[..., None] = eager_break_during_capture(function)
        return broken

    def run_steps(self, worker: Any, *, prompts: list[int], decodes: list[int]) -> None:
        from vllm.v1.worker.gpu.warmup import run_mixed_prefill_decode_warmup

        runner = worker.model_runner
        with runner.eplb.suppress():
            for size in prompts:
                with Patches() as patches:
                    patches.set(Patch.ONE_PROMPT, runner, max_num_reqs=1)
                    runner._dummy_run(size, skip_eplb=True)
                run_mixed_prefill_decode_warmup(
                    runner, worker.execute_model, worker.sample_tokens, num_tokens=size
                )
            for rows in decodes:
                rows = min(rows, runner.max_num_tokens // runner.decode_query_len)
                tokens = rows * runner.decode_query_len
                runner._dummy_run(tokens, uniform_decode=True, skip_eplb=True)
        if worker.device.type != "cpu":
            _warm_sampler(worker)
            widen_own_warm_up(worker)

    def quantise_inputs_alone(self, patches: Patches, layer: Any) -> None:
        patches.set(Patch.QUANTISED_INPUT, layer, requires_unquantized_input=True)

    def cache_view(self, cache: torch.Tensor, backend: str) -> torch.Tensor:
        return from_heads_first(cache)

    def page(self, config: Any, *, token_bytes: int, recurrent: Any | None) -> int:
        size = int(config.cache_config.block_size)
        if recurrent is None:
            return size
        state_bytes = int(recurrent.get_kv_cache_config(config).spec.page_size_bytes)
        unit = math.lcm(max(size, 16), recurrent.get_cache_checkpoint_alignment() or 1)
        return max(size, unit * math.ceil(state_bytes / (unit * token_bytes)))

    def use_int8_cache(self, patches: Patches, layer: Any) -> None:
        patches.set(Patch.INT8_SPEC, layer, attn_backend=_in_int8(layer.attn_backend))

    def gdn_unsupported(self, layer: Any) -> dict[str, object]:
        return {
            "ReplaySSM": layer.use_replayssm,
            "Gated DeltaNet with negative eigenvalues": layer.beta_scale != 1,
            "this alignment of checkpoints": (layer.get_cache_checkpoint_alignment() or 0) % 64,
        }

    def gdn_state(self, layer: Any) -> State:
        from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

        conv, memory = layer.kv_cache
        return State(conv.transpose(1, 2) if is_conv_state_dim_first() else conv, memory)

    def exports_checkpoints(self, layer: Any) -> bool:
        return layer.get_cache_checkpoint_alignment() is not None

    def gdn_checkpoints(self, metadata: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        found = metadata.checkpoint
        return found and (found.checkpoint_offsets, found.state_indices)

    def skip_stock_gdn_plans(self, patches: Patches) -> None:
        from vllm.v1.attention.backends import gdn_attn

        builder = gdn_attn.GDNAttentionMetadataBuilder
        patches.set(Patch.GDN_PLANS, builder, _build_chunk_metadata=lambda *_: (None, None))
        patches.set(
            Patch.GDN_PLANS, gdn_attn, compute_causal_conv1d_metadata=lambda *_, **__: (None,) * 3
        )

    def copy_pages_whole(self, patches: Patches) -> None:
        if not version().startswith("0.36."):
            return
        from vllm.v1.worker.gpu import model_runner

        copy = model_runner.copy_kv_cache_blocks_inplace

        def copy_in_order(caches: list[torch.Tensor], *others: Any) -> None:
            copy(map(_in_memory_order, caches), *others)

        patches.set(Patch.PAGE_COPIES, model_runner, copy_kv_cache_blocks_inplace=copy_in_order)

    def gdn_peer(self, step: Any, *, state: State, backend: str, head: int) -> tuple[Any, Any]:
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
        from vllm.third_party.flash_linear_attention.ops import index, layernorm_guard

        config = VllmConfig(additional_config={"gdn_prefill_backend": backend})
        heads = SimpleNamespace(linear_key_head_dim=head, linear_value_head_dim=head)
        with set_current_vllm_config(config), Patches() as patches:
            model = SimpleNamespace(hf_text_config=heads, dtype=state.conv.dtype)
            patches.set(Patch.REHEARSAL, config, model_config=model)
            rule = gdn.ChunkGatedDeltaRule()
        layer = object.__new__(gdn.QwenGatedDeltaNetAttention)
        vars(layer).update(
            kv_cache=state,
            chunk_gated_delta_rule=rule,
            gdn_prefill_backend=rule.gdn_prefill_backend,
            use_replayssm=False,
            beta_scale=1.0,
        )
        step.prefill_query_start_loc = starts = step.non_spec_query_start_loc
        step.prefill_state_indices = step.non_spec_state_indices_tensor
        step.prefill_has_initial_state = step.has_initial_state
        step.chunk_indices = index.prepare_chunk_indices(starts, gdn.FLA_CHUNK_SIZE)
        step.chunk_offsets = index.prepare_chunk_offsets(starts, gdn.FLA_CHUNK_SIZE)
        return layer, layernorm_guard.rmsnorm_fn

    def layer_spec(self, layer: Any, config: Any) -> Any:
        return layer.get_attn_backend().customize_spec(layer.get_kv_cache_config(config).spec)

    def empty_cache(self, layer: Any, spec: Any, *, blocks: int, device: str) -> torch.Tensor:
        shape = (blocks, spec.block_size, spec.num_heads, spec.state_content_size_bytes)
        return torch.zeros(shape, dtype=torch.int8, device=device).view(spec.dtype).transpose(1, 2)

    def lend_cache(self, patches: Patches, layer: Any, cache: Any) -> None:
        patches.set(Patch.REHEARSAL, layer, kv_cache=cache)

    def rehearsing(self, config: Any) -> AbstractContextManager[object]:
        patches = Patches()
        patches.set(Patch.REHEARSAL, config.cache_config, kv_cache_layout=self.cache_order)
        return patches

    def lengths_on_host(self, lengths: torch.Tensor, new: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"seq_lens_cpu_upper_bound": lengths}


PART = Part035()
