"""The worker, and what it puts in place of the C++ operators that its model runner calls."""

import functools
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu import sampler
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker

from everytoken_engine.compat.cpu import gdn
from everytoken_engine.compat.cpu.v0_35 import bookkeeping, sampling
from everytoken_engine.compat.cpu.worker import TorchCpuWorker, cache_bytes
from everytoken_kernels.gdn.reference import State

_OPERATORS = {
    "prepare_prefill_inputs_cpu": bookkeeping.copy_prompt_tokens,
    "prepare_pos_seq_lens_cpu": bookkeeping.fill_positions,
    "prepare_mrope_positions_cpu": bookkeeping.fill_rotary_positions,
    "combine_sampled_and_draft_tokens_cpu": bookkeeping.copy_sampled_tokens,
    "gather_block_table_cpu": bookkeeping.gather_block_table,
    "compute_slot_mapping_cpu": bookkeeping.fill_slots,
    "post_update_cpu": bookkeeping.record_step,
    "get_prompt_logprobs_token_ids_cpu": bookkeeping.next_prompt_tokens,
    "apply_logit_bias_cpu": sampling.restrict_logits,
    "gumbel_sample_cpu": sampling.sample,
}


class Worker(TorchCpuWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # CPUWorker's own start binds memory to a NUMA node, through a C++ operator.
        super(CPUWorker, self).__init__(*args, **kwargs)

    def make_runner(self) -> StandaloneCPUModelRunner:
        for name, operator in _OPERATORS.items():
            setattr(_cpu_ops, name, operator)
        sampler.apply_top_k_top_p = _keep_likeliest
        if self.model_config.is_hybrid:
            _replace_gated_delta_net()
        return StandaloneCPUModelRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        asked: int | None = self.cache_config.kv_cache_memory_bytes
        return asked or cache_bytes(
            layer.max_memory_usage_bytes(self.vllm_config) + layer.spec.page_size_bytes  # null
            for layer in self.get_kv_cache_layer_configs().values()
        )


def _keep_likeliest(logits: torch.Tensor, k: Any, p: Any, has_topp_only_rows: bool = True) -> Any:
    """Where the machine also has a card, vLLM would take its Triton kernel."""
    return apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync=True)


@functools.cache
def _replace_gated_delta_net() -> None:
    """As on a card, the operator calls the layer's `_forward_core`, which a kernel can replace."""
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
        QwenGatedDeltaNetAttention,
    )
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

    def through_layer(
        mixed_qkv: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        core_attn_out: torch.Tensor,
        layer_name: LayerNameType,
    ) -> None:
        layer = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
        layer._forward_core(mixed_qkv=mixed_qkv, b=b, a=a, core_attn_out=core_attn_out)

    gdn_attention.cpu_gdn_attention_core = through_layer
    QwenGatedDeltaNetAttention._forward_core = _gated_delta_net


def _gated_delta_net(
    layer: Any, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: Any
) -> None:
    if get_forward_context().attn_metadata is not None:  # the warm-up pass has no cache
        gdn.advance(layer, State(*layer.kv_cache), qkv=mixed_qkv, b=b, a=a, out=core_attn_out)
