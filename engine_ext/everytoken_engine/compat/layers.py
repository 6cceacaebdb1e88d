"""Reads vLLM's layers: which of each kind a model has, and what rules our kernels out."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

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


class Layer(Protocol):
    """One of vLLM's modules. Outside `compat` it can be called, and has no attribute to read."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head: int
    value_head: int


class GdnShape(NamedTuple):
    key_heads: int
    heads: int
    size: int
    value_size: int
    taps: int
    state_dtype: str

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, keys and values."""
        return 2 * self.key_heads * self.size + self.heads * self.value_size


def language_model(model: Any) -> Any:
    return model.get_language_model() if hasattr(model, "get_language_model") else model


def attention_layers(model: Any) -> list[Any]:
    return [
        module
        for module in model.modules()
        if isinstance(module, AttentionLayerBase) and not isinstance(module, MambaBase)
    ]


def recurrent_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, MambaBase)]


def gdn_layers(model: torch.nn.Module) -> list[Layer]:
    """By exact class name, since other Gated DeltaNets compute something else."""
    names = part().gdn_classes
    return [module for module in model.modules() if type(module).__name__ in names]


def linear_layers(model: Any) -> list[Layer]:
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, LinearBase) and not name.endswith("conv1d")  # no product
    ]


def head_layer(model: torch.nn.Module) -> Layer | None:
    head = getattr(model, "lm_head", None)
    return head if isinstance(head, VocabParallelEmbedding) else None


def features(layer: Any) -> tuple[int, int]:
    """The outputs and inputs of a projection or a head on this rank, whatever its weight says."""
    if isinstance(layer, VocabParallelEmbedding):
        return layer.num_embeddings_per_partition, layer.embedding_dim
    inputs = getattr(layer, "input_size_per_partition", layer.input_size)
    return sum(layer.output_partition_sizes), inputs


def name_of(layer: Any) -> str:
    return str(getattr(layer, "layer_name", None) or getattr(layer, "prefix", "the head"))


def attention_shape(layer: Any) -> AttentionShape:
    return AttentionShape(layer.num_heads, layer.num_kv_heads, layer.head_size, layer.head_size_v)


def attention_backend(layer: Any) -> str:
    return str(layer.attn_backend.get_name())


def gdn_shape(layer: Any) -> GdnShape:
    """On this rank."""
    return GdnShape(
        key_heads=layer.num_k_heads // layer.tp_size,
        heads=layer.num_v_heads // layer.tp_size,
        size=layer.head_k_dim,
        value_size=layer.head_v_dim,
        taps=layer.conv_kernel_size,
        state_dtype=str(layer.get_state_dtype()[1]).removeprefix("torch."),
    )


def product_of(layer: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """A projection's product as it is now, with no bias and no sum over the ranks."""
    method = layer.quant_method
    return lambda x: method.apply(layer, x, None)


def method_name(layer: Any) -> str:
    return type(getattr(layer, "scheme", layer.quant_method)).__name__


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
    return {f"--kv-cache-dtype {min(kinds, default='')}": kinds}


def rehearsal_features(model: torch.nn.Module) -> dict[str, object]:
    """Those under which the model cannot run on a cache of ours, and so cannot be proved."""
    attention = attention_layers(model)
    return {
        "this kind of attention": not all(map(is_plain_attention, attention)),
        "a shared KV cache": any(
            getattr(each, "kv_sharing_target_layer_name", None) for each in attention
        ),
    }


def gdn_features(layer: Any) -> dict[str, object]:
    return {
        "this variant of Gated DeltaNet": layer.activation != "silu"
        or layer.conv1d.bias is not None,
        **part().gdn_unsupported(layer),
    }
