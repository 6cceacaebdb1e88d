"""vLLM 0.18.1, which a DCU runs. Its models go through torch.compile."""

import contextlib
import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from everytoken_engine.compat.interface import Hook, Part
from everytoken_engine.compat.patches import Patch, Patches
from everytoken_engine.compat.v0_18_warm_up import compile_stocks_rest
from everytoken_kernels.cache_layout import SCALE_BYTES
from everytoken_kernels.gdn.reference import State


def in_int8(make_spec: Callable[..., Any]) -> Callable[..., Any]:
    """The spec keeps its exact type, which vLLM tests for. A wider head counts the scale."""

    def make(*args: Any, **kwargs: Any) -> Any:
        spec = make_spec(*args, **kwargs)
        head = spec.head_size + SCALE_BYTES
        return dataclasses.replace(spec, dtype=torch.int8, head_size=head, head_size_v=head)

    return make


class Part018(Part):
    backend_name = "TRITON_ATTN"  # its drafter and its platforms know backends by vLLM's names
    cache_order = None
    gdn_classes: tuple[str, ...] = ("Qwen3_5GatedDeltaNet", "Qwen3NextGatedDeltaNet")

    def install(self, patches: Patches, *, warm_up: Hook, int8_cache: bool) -> None:
        from vllm.model_executor.models import config
        from vllm.v1.worker.gpu_worker import Worker

        patches.around(Patch.WARM_UP, Worker, "compile_or_warm_up_model", after=warm_up)
        if not int8_cache:
            return
        hybrid = config.HybridAttentionMambaModelConfig
        size_pages = hybrid.verify_and_update_config

        def size_int8_pages(vllm_config: Any) -> None:
            with Patches() as meanwhile:
                spec = in_int8(config.FullAttentionSpec)
                meanwhile.set(Patch.INT8_PAGES, config, FullAttentionSpec=spec)
                size_pages(vllm_config)

        patches.set(
            Patch.INT8_PAGES, hybrid, verify_and_update_config=staticmethod(size_int8_pages)
        )

    def unsupported(self, config: Any) -> dict[str, object]:
        from vllm import envs
        from vllm.model_executor.layers.batch_invariant import vllm_is_batch_invariant

        return {
            "batch invariance": vllm_is_batch_invariant(),
            "the V2 model runner on this vLLM": envs.VLLM_USE_V2_MODEL_RUNNER,
        }

    def draft_model(self, worker: Any) -> torch.nn.Module | None:
        model = getattr(getattr(worker.model_runner, "drafter", None), "model", None)
        return model.unwrap() if hasattr(model, "unwrap") else model  # type: ignore[union-attr]

    def outside_graphs(self, function: Callable[..., None]) -> Callable[..., None]:
        return function

    def run_steps(self, worker: Any, *, prompts: list[int], decodes: list[int]) -> None:
        """Dummy runs, which use the null block."""
        from vllm.config import CUDAGraphMode
        from vllm.forward_context import set_forward_context

        runner, limits = worker.model_runner, worker.vllm_config.scheduler_config
        eagerly = {"cudagraph_runtime_mode": CUDAGraphMode.NONE, "force_attention": True}
        eagerly |= {"skip_eplb": True}
        for size in prompts:
            with Patches() as patches:
                patches.set(Patch.ONE_PROMPT, limits, max_num_seqs=1)
                runner._dummy_run(size, **eagerly)
            runner._dummy_run(size, create_mixed_batch=True, **eagerly)
        for rows in decodes:
            tokens = min(rows * runner.uniform_decode_query_len, limits.max_num_batched_tokens)
            runner._dummy_run(tokens, uniform_decode=True, **eagerly)
        for blocks in (1, 2, 16):
            runner._zero_block_ids([0] * blocks)
        with set_forward_context(None, worker.vllm_config):
            compile_stocks_rest(worker)
        runner._sync_device()

    def quantise_inputs_alone(self, patches: Patches, layer: Any) -> None:
        """FP8's quantiser is many PyTorch operations, unless torch.compile joins them."""
        product = getattr(getattr(layer, "scheme", layer.quant_method), "fp8_linear", None)
        if quantiser := getattr(product, "quant_fp8", None):
            kernel = quantiser.forward_hip if torch.version.hip else quantiser.forward_cuda
            patches.set(Patch.QUANTISED_INPUT, quantiser, _forward_method=kernel)

    def cache_view(self, cache: torch.Tensor, backend: str) -> torch.Tensor:
        return cache.transpose(0, 1) if backend == "FLASH_ATTN" else cache

    def page(self, config: Any, *, token_bytes: int, recurrent: Any | None) -> int:
        """On ROCm the block size has not grown yet."""
        size = int(config.cache_config.block_size)
        if recurrent is None:
            return size
        state_bytes = int(recurrent.get_kv_cache_spec(config).page_size_bytes)
        return size * max(1, state_bytes // (size * token_bytes))

    def use_int8_cache(self, patches: Patches, layer: Any) -> None:
        patches.set(Patch.INT8_SPEC, layer, get_kv_cache_spec=in_int8(layer.get_kv_cache_spec))

    def gdn_unsupported(self, layer: Any) -> dict[str, object]:
        return {}

    def gdn_state(self, layer: Any) -> State:
        return State(*layer.kv_cache[0])

    def exports_checkpoints(self, layer: Any) -> bool:
        return False  # the scheduler ends a chunk there instead

    def gdn_checkpoints(self, metadata: Any) -> None:
        return None

    def gdn_peer(self, step: Any, *, state: State, backend: str, head: int) -> tuple[Any, Any]:
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.model_executor.layers.fla.ops.layernorm_guard import rmsnorm_fn
        from vllm.model_executor.models import qwen3_next

        config = VllmConfig(additional_config={"gdn_prefill_backend": backend})
        with set_current_vllm_config(config):
            rule = qwen3_next.ChunkGatedDeltaRule()
        layer = object.__new__(qwen3_next.Qwen3NextGatedDeltaNet)
        vars(layer).update(kv_cache=[state], chunk_gated_delta_rule=rule)
        return layer, rmsnorm_fn

    def layer_spec(self, layer: Any, config: Any) -> Any:
        return layer.get_kv_cache_spec(config)

    def empty_cache(self, layer: Any, spec: Any, *, blocks: int, device: str) -> torch.Tensor:
        shape = layer.attn_backend.get_kv_cache_shape(
            blocks, spec.block_size, spec.num_kv_heads, spec.head_size
        )
        return torch.zeros(shape, dtype=spec.dtype, device=device)

    def lend_cache(self, patches: Patches, layer: Any, cache: Any) -> None:
        patches.set(Patch.REHEARSAL, layer, kv_cache=[cache])

    def rehearsing(self, config: Any) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def lengths_on_host(self, lengths: torch.Tensor, new: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"_seq_lens_cpu": lengths, "_num_computed_tokens_cpu": lengths - new}


PART = Part018()
