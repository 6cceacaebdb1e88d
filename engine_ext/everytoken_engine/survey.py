"""Reads from a loaded model the shapes that the kernels would serve, and what rules any out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.batch_invariant import vllm_is_batch_invariant
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from everytoken_engine.settings import ATTENTION, EIGHT_BIT
from everytoken_kernels.attention.batch import HEAD_SIZES
from everytoken_kernels.case import DTYPES
from everytoken_kernels.eight_bit.reference import FORMATS, fits
from everytoken_kernels.gdn.reference import TAPS

_FUSABLE_BACKENDS = ("TRITON_ATTN", "FLASH_ATTN")
_LEAST_EIGHT_BIT_ROWS = 2048  # below this, quantising the weights can cost more than it saves


class Projection(NamedTuple):
    """A weight's shape, and what is fused into its product."""

    n: int
    k: int
    side: int = 0
    normed: bool = False
    gated: bool = False
    residual: bool = False


@dataclass(frozen=True, kw_only=True)
class Survey:
    dtype: str
    context: int  # the longest request
    chunk: int  # the most tokens in a step
    eight_bit_rows: int = _LEAST_EIGHT_BIT_ROWS
    stock_attention: str = "TRITON_ATTN"
    stock_gdn: str = "triton"
    attention: dict[str, Any] = field(default_factory=dict)  # the fields of an AttentionCase
    gdn: dict[str, Any] = field(default_factory=dict)
    sections: tuple[int, ...] = ()
    heads: tuple[Projection, ...] = ()  # output heads
    plain: tuple[Projection, ...] = ()  # the other projections
    fused: tuple[Projection, ...] = ()  # what those become under fusions
    # By format, those of `plain` that may multiply in it.
    eight_bit: dict[str, tuple[Projection, ...]] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)  # by kernel


def named(model: torch.nn.Module, *classes: str) -> list[Any]:
    """By exact class name, so that no other model's code need be imported."""
    return [module for module in model.modules() if type(module).__name__ in classes]


def attention_layers(model: torch.nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if isinstance(module, AttentionLayerBase) and not isinstance(module, MambaBase)
    ]


def gdn_layers(model: torch.nn.Module) -> list[Any]:
    return named(model, "Qwen3_5GatedDeltaNet", "Qwen3NextGatedDeltaNet")


def decoder_layers(model: torch.nn.Module) -> list[Any]:
    return named(model, "Qwen3_5DecoderLayer")


def linear_layers(model: Any) -> list[Any]:
    return [
        module
        for module in model.modules()
        if type(getattr(module, "quant_method", None)) is UnquantizedLinearMethod
        and module.weight.dim() == 2  # GDN keeps its convolution in a linear layer
        and module.weight.is_contiguous()
        and module.weight.shape[1] % 8 == 0
    ]


def eight_bit_layers(model: torch.nn.Module, kind: str) -> list[Any]:
    """FP8 takes an MLP's gate and up alone: with all the others, perplexity rises by nearly 2%."""
    layers = [layer for layer in linear_layers(model) if fits(*layer.weight.shape)]
    if kind != "fp8":
        return layers
    # Kernels are chosen by shape, so a shape that another projection has too is left out.
    others = {_shape(layer) for layer in layers if not layer.prefix.endswith("gate_up_proj")}
    return [layer for layer in layers if _shape(layer) not in others]


def head_layers(model: torch.nn.Module) -> list[Any]:
    head = getattr(model, "lm_head", None)
    ours = type(getattr(head, "quant_method", None)) is UnquantizedEmbeddingMethod
    return [head] if ours else []


def engine_obstacle(config: Any) -> str | None:
    """A way of running vLLM under which nothing of ours is used."""
    parallel, offload = config.parallel_config, config.offload_config
    context_parallel = (
        parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    )
    features = {
        "speculative decoding": config.speculative_config,
        "LoRA": config.lora_config,
        "a KV connector": config.kv_transfer_config,
        "context parallelism": context_parallel > 1,
        "micro-batching": parallel.use_ubatching,
        "offloaded weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "batch invariance": vllm_is_batch_invariant(),
        "the V2 model runner": envs.VLLM_USE_V2_MODEL_RUNNER,
    }
    return _first(features)


def dtype_obstacle(config: Any) -> str | None:
    return _first({str(config.model_config.dtype): _name(config.model_config.dtype) not in DTYPES})


def attention_obstacle(layers: list[Any], config: Any) -> str | None:
    if not layers or any(type(layer) is not Attention for layer in layers):
        return "this kind of attention is not supported"
    shapes = {(each.num_heads, each.num_kv_heads, each.head_size) for each in layers}
    first, backend = layers[0], config.attention_config.backend
    features = {
        "a mix of head shapes": len(shapes) > 1 or first.head_size_v != first.head_size,
        f"head size {first.head_size}": first.head_size not in HEAD_SIZES,
        f"block size {config.cache_config.block_size}": config.cache_config.block_size % 16,
        f"--kv-cache-dtype {first.kv_cache_dtype}": first.kv_cache_dtype != "auto",
        f"--attention-backend {backend and backend.name}": backend
        and backend.name != "TRITON_ATTN",
        "a sliding window": any(each.sliding_window for each in layers),
        "attention sinks": any(each.has_sink for each in layers),
        "attention that is not causal": first.use_mm_prefix
        or any(each.attn_type != "decoder" for each in layers),
        "a shared KV cache": any(each.kv_sharing_target_layer_name for each in layers),
        "ALiBi": getattr(first.impl, "alibi_slopes", None) is not None,
        "soft-capped attention": getattr(first.impl, "logits_soft_cap", None),
    }
    return _first(features)


def _gdn_obstacle(layers: list[Any]) -> str | None:
    if not layers:
        return "the model has no Gated DeltaNet"
    gdn = layers[0]
    sizes = gdn.head_k_dim == gdn.head_v_dim and gdn.head_k_dim in (32, 64, 128)
    served = sizes and gdn.conv_kernel_size == TAPS and gdn.activation == "silu"
    return _first({"this shape of Gated DeltaNet": not served})


def _fusion_obstacle(model: torch.nn.Module, config: Any) -> str | None:
    layers, full = decoder_layers(model), named(model, "Qwen3NextAttention")
    if not layers or not full or not gdn_layers(model):
        return "they are made for Qwen3.5"
    first, rotary = full[0], full[0].rotary_emb
    backend = first.attn.attn_backend.get_name()
    interleaved = getattr(rotary, "mrope_interleaved", False) and rotary.is_neox_style
    features = {
        "a mixture of experts": not named(layers[0], "Qwen2MoeMLP")
        or hasattr(layers[0].mlp, "gate"),
        "a quantised model": config.quant_config,
        "this variant of the layer": layers[0].layer_scale
        or not first.attn_output_gate
        or first.qkv_proj.bias is not None,
        "this rotary embedding": not interleaved or rotary.rotary_dim % 16,
        f"head size {first.head_dim}": first.head_dim not in HEAD_SIZES,
        f"--kv-cache-dtype {first.attn.kv_cache_dtype}": first.attn.kv_cache_dtype != "auto",
        f"the backend {backend}": backend not in _FUSABLE_BACKENDS,
        "the HND cache layout": envs.VLLM_KV_CACHE_LAYOUT == "HND",
    }
    return _first(features) or _gdn_obstacle(gdn_layers(model))


def _first(features: dict[str, Any]) -> str | None:
    return next((f"{name} is not supported" for name, used in features.items() if used), None)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _shape(layer: Any, **fused: Any) -> Projection:
    n, k = layer.weight.shape
    return Projection(n, k, **fused)


def _shapes(layers: list[Any]) -> tuple[Projection, ...]:
    return tuple(sorted({_shape(layer) for layer in layers}))


def _fused_projections(model: torch.nn.Module) -> tuple[Projection, ...]:
    gdn, full = gdn_layers(model)[0], named(model, "Qwen3NextAttention")[0]
    mlp = decoder_layers(model)[0].mlp
    projections = [
        _shape(gdn.in_proj_qkvz, side=len(gdn.in_proj_ba.weight), normed=True),
        _shape(full.qkv_proj, normed=True),
        _shape(gdn.out_proj, residual=True),
        _shape(full.o_proj, residual=True),
        _shape(mlp.gate_up_proj, normed=True, gated=True),
        _shape(mlp.down_proj, residual=True),
    ]
    return tuple(dict.fromkeys(projections))


def _page(layer: Any, model: torch.nn.Module, config: Any) -> int:
    """vLLM grows a page to the size of a recurrent state. On ROCm it has not done so yet."""
    state = next((each for each in model.modules() if isinstance(each, MambaBase)), None)
    if state is None:
        return int(config.cache_config.block_size)
    spec = layer.get_kv_cache_spec(config)
    growth = state.get_kv_cache_spec(config).page_size_bytes // spec.page_size_bytes
    return int(spec.block_size * max(1, growth))


def eight_bit_rows(config: Any) -> int:
    """More tokens than any decode-only step has, padding included."""
    decodes = config.scheduler_config.max_num_seqs
    captured = config.compilation_config.max_cudagraph_capture_size or 0
    return int(max(_LEAST_EIGHT_BIT_ROWS, decodes + 1, captured + 1))


def eight_bit_obstacle(config: Any) -> str | None:
    chunk, least = config.scheduler_config.max_num_batched_tokens, eight_bit_rows(config)
    if chunk >= least:
        return None
    return f"it takes steps of {least} tokens or more, and --max-num-batched-tokens is {chunk}"


def survey(model: torch.nn.Module, config: Any) -> Survey:
    full, gdn = attention_layers(model), gdn_layers(model)
    obstacles = dict.fromkeys(ATTENTION, attention_obstacle(full, config))
    obstacles |= {"gdn_prefill": _gdn_obstacle(gdn), "fusions": _fusion_obstacle(model, config)}
    obstacles[EIGHT_BIT] = eight_bit_obstacle(config)
    found: dict[str, Any] = {}
    if full and type(full[0]) is Attention:
        found["stock_attention"] = full[0].attn_backend.get_name()
        found["attention"] = {
            "heads": full[0].num_heads,
            "kv_heads": full[0].num_kv_heads,
            "head": full[0].head_size,
            "page": _page(full[0], model, config),
        }
    if gdn:
        found["stock_gdn"] = config.additional_config.get("gdn_prefill_backend", "auto")
        found["gdn"] = {
            "key_heads": gdn[0].num_k_heads // gdn[0].tp_size,
            "heads": gdn[0].num_v_heads // gdn[0].tp_size,
            "size": gdn[0].head_k_dim,
            "state_dtype": _name(gdn[0].get_state_dtype()[1]),
        }
    if not obstacles["fusions"]:
        found["sections"] = tuple(named(model, "Qwen3NextAttention")[0].rotary_emb.mrope_section)
        found["fused"] = _fused_projections(model)
    return Survey(
        dtype=_name(config.model_config.dtype),
        context=config.model_config.max_model_len,
        chunk=config.scheduler_config.max_num_batched_tokens,
        eight_bit_rows=eight_bit_rows(config),
        heads=_shapes(head_layers(model)),
        plain=_shapes(linear_layers(model)),
        eight_bit={kind: _shapes(eight_bit_layers(model, kind)) for kind in FORMATS},
        obstacles={kernel: reason for kernel, reason in obstacles.items() if reason},
        **found,
    )


def qwen_27b(stock_attention: str) -> Survey:
    """The target model on one card, for when none is loaded."""
    fused = (
        Projection(16384, 5120, 96, normed=True),
        Projection(14336, 5120, normed=True),
        Projection(5120, 6144, residual=True),
        Projection(34816, 5120, normed=True, gated=True),
        Projection(5120, 17408, residual=True),
    )
    large = tuple(Projection(each.n, each.k) for each in fused)
    return Survey(
        dtype="bfloat16",
        context=32768,
        chunk=4096,
        stock_attention=stock_attention,
        attention={"heads": 24, "kv_heads": 4, "head": 256, "page": 784},
        gdn={"key_heads": 16, "heads": 48, "size": 128},
        sections=(11, 11, 10),
        heads=(Projection(248320, 5120),),
        plain=(Projection(96, 5120), *large),
        fused=fused,
        eight_bit={"int8": large, "fp8": (Projection(34816, 5120),)},
    )
