"""Qwen3.5, dense or with experts, and its draft layers: where their parts are."""

from typing import Any

from everytoken_engine.models.block import (
    Block,
    GatedAttention,
    GatedDeltaNet,
    GatedMlp,
    MixtureOfExperts,
)
from everytoken_engine.settings import first_unsupported


def blocks(model: Any) -> list[Block] | str:
    layers = [each for each in model.modules() if type(each).__name__ == "Qwen3_5DecoderLayer"]
    if not layers:
        return "this build of Qwen3.5 is not supported"
    for layer in layers:
        if obstacle := first_unsupported(_features(layer)):
            return obstacle
    return [_block(layer, is_last=layer is layers[-1]) for layer in layers]


def _features(layer: Any) -> dict[str, object]:
    if getattr(layer.mlp, "is_sequence_parallel", False):
        return {"sequence parallelism": True}
    if layer.layer_type == "linear_attention":
        gate = getattr(layer.linear_attn.norm, "activation", "silu")
        return {"this variant of the layer": layer.layer_scale or gate not in ("silu", "swish")}
    mixer, rotary = layer.self_attn, layer.self_attn.rotary_emb
    interleaved = getattr(rotary, "mrope_interleaved", False) and rotary.is_neox_style
    return {
        "this variant of the layer": layer.layer_scale
        or not mixer.attn_output_gate
        or mixer.qkv_proj.bias is not None,
        "this rotary embedding": not interleaved or rotary.rotary_dim % 16,
    }


def _block(layer: Any, *, is_last: bool) -> Block:
    mixer: GatedAttention | GatedDeltaNet
    if layer.layer_type == "linear_attention":
        inner = layer.linear_attn
        mixer = GatedDeltaNet(layer=inner)
        project_in, project_side, project_out = inner.in_proj_qkvz, inner.in_proj_ba, inner.out_proj
    else:
        inner = layer.self_attn
        mixer = GatedAttention(
            attention=inner.attn, q_norm=inner.q_norm, k_norm=inner.k_norm, rotary=inner.rotary_emb
        )
        project_in, project_side, project_out = inner.qkv_proj, None, inner.o_proj
    return Block(
        layer=layer,
        is_last=is_last,
        first_norm=layer.input_layernorm,
        project_in=project_in,
        project_side=project_side,
        mixer=mixer,
        project_out=project_out,
        second_norm=layer.post_attention_layernorm,
        mlp=_mlp(layer.mlp),
    )


def _mlp(mlp: Any) -> GatedMlp | MixtureOfExperts:
    if hasattr(mlp, "experts"):
        return MixtureOfExperts(layer=mlp)
    return GatedMlp(gate_up=mlp.gate_up_proj, down=mlp.down_proj)
