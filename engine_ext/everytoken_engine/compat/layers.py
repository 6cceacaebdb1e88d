"""Reads vLLM's layers: which of each kind a model has, and what rules our kernels out."""

from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from everytoken_engine.compat import part


def attention_layers(model: torch.nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if isinstance(module, AttentionLayerBase) and not isinstance(module, MambaBase)
    ]


def recurrent_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, MambaBase)]


def gdn_layers(model: torch.nn.Module) -> list[Any]:
    """By exact class name, since other Gated DeltaNets compute something else."""
    names = ("Qwen3_5GatedDeltaNet", "Qwen3NextGatedDeltaNet", "QwenGatedDeltaNetAttention")
    return [module for module in model.modules() if type(module).__name__ in names]


def linear_layers(model: torch.nn.Module) -> list[Any]:
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, LinearBase) and not name.endswith("conv1d")  # no product
    ]


def head_layer(model: torch.nn.Module) -> Any | None:
    head = getattr(model, "lm_head", None)
    return head if isinstance(head, VocabParallelEmbedding) else None


def features(layer: Any) -> tuple[int, int]:
    """The outputs and inputs of a projection or a head on this rank, whatever its weight says."""
    if isinstance(layer, VocabParallelEmbedding):
        return layer.num_embeddings_per_partition, layer.embedding_dim
    inputs = getattr(layer, "input_size_per_partition", layer.input_size)
    return sum(layer.output_partition_sizes), inputs


def is_unquantised(layer: Any) -> bool:
    return type(layer.quant_method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)


def is_plain_attention(layer: Any) -> bool:
    return type(layer) is Attention


def attention_features(layers: list[Any], config: Any) -> dict[str, object]:
    """Those that our attention lacks, and whether each is on."""
    first, backend = layers[0], config.attention_config.backend
    return {
        f"block size {config.cache_config.block_size}": config.cache_config.block_size % 16,
        f"--attention-backend {backend and backend.name}": backend
        and backend.name != "TRITON_ATTN",
        "a sliding window": any(each.sliding_window for each in layers)
        or getattr(config.model_config, "rswa_window", None),
        "attention sinks": any(each.has_sink for each in layers),
        "attention that is not causal": config.model_config.is_mm_prefix_lm
        or any(each.attn_type != "decoder" for each in layers),
        "ALiBi": getattr(first.impl, "alibi_slopes", None) is not None,
        "soft-capped attention": getattr(first.impl, "logits_soft_cap", None),
    }


def cache_features(layers: list[Any]) -> dict[str, object]:
    """Those under which we cannot write the cache."""
    kinds = {each.kv_cache_dtype for each in layers} - {"auto"}
    return {
        f"--kv-cache-dtype {min(kinds, default='')}": kinds,
        "a shared KV cache": any(each.kv_sharing_target_layer_name for each in layers),
    }


def gdn_features(layer: Any) -> dict[str, object]:
    return {
        "this variant of Gated DeltaNet": layer.activation != "silu"
        or layer.conv1d.bias is not None,
        **part().gdn_unsupported(layer),
    }
