"""Qwen3.5's decoder layer as three operators: a projection, the mixer, and all the rest.

The layer's input and output are the residual stream itself: each output projection adds it.
"""

from typing import Any

import torch
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    tensor_model_parallel_all_reduce,
)
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.models.qwen3_5 import Qwen3_5DecoderLayer
from vllm.utils.torch_utils import direct_register_custom_op

from everytoken_engine import gdn
from everytoken_engine.attention import Attention
from everytoken_engine.linear import project
from everytoken_kernels.norm.reference import Norm
from everytoken_kernels.rotary.kernel import rotate_and_cache
from everytoken_kernels.rotary.reference import Rotary

# These read a step's metadata, so piecewise graphs must leave them out.
SPLITTING_OPS = ("vllm::everytoken_gdn", "vllm::everytoken_attention")
ATTENTION_MODULES: dict[str, Any] = {}  # by the name of the attention layer inside each


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


def _begin(
    x: torch.Tensor, norm: torch.Tensor, eps: float, weight: torch.Tensor, side: torch.Tensor | None
) -> list[torch.Tensor]:
    return list(project(x, weight, Norm(norm, eps), side))


def _fake_begin(
    x: torch.Tensor, norm: torch.Tensor, eps: float, weight: torch.Tensor, side: torch.Tensor | None
) -> list[torch.Tensor]:
    return [x.new_empty((x.shape[0], each.shape[0])) for each in (weight, side) if each is not None]


def _gdn(qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor, layer_name: str) -> None:
    gdn.mix(get_forward_context().no_compile_layers[layer_name], qkvz, ba, out)


def _attention(
    qkv: torch.Tensor, positions: torch.Tensor, out: torch.Tensor, layer_name: str
) -> None:
    step, layer, cache, slots = get_attention_context(layer_name)
    if step is None:  # a profiling run, which has no cache
        out.zero_()
        return
    module = ATTENTION_MODULES[layer_name]
    table, sections = module.rotary_emb.cos_sin_cache, module.rotary_emb.mrope_section
    rotary = Rotary(_norm(module.q_norm), _norm(module.k_norm), table, sections)
    # In a hybrid model FlashAttention's cache is ours, with the first two axes swapped.
    swapped = layer.attn_backend.get_name() == "FLASH_ATTN"
    query = rotate_and_cache(qkv, positions, rotary, cache.transpose(0, int(swapped)), slots)
    gate = qkv[:, : 2 * module.q_size].unflatten(1, (module.num_heads, 2, -1))[:, :, 1]
    if isinstance(layer.impl, Attention):
        layer.impl.forward(layer, query, None, None, cache, step, out, gate=gate)
    else:
        layer.impl.forward(layer, query, None, None, cache, step, out)
        out.mul_(gate.sigmoid())


def _add_product(x: torch.Tensor, weight: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
    """The ranks' products are summed, so only the first adds the stream."""
    residual = stream.contiguous() if get_tensor_model_parallel_rank() == 0 else None
    (out,) = project(x, weight, residual=residual, adds=True)
    if get_tensor_model_parallel_world_size() > 1:
        out = tensor_model_parallel_all_reduce(out)
    return out


def _finish(
    x: torch.Tensor,
    mixed: torch.Tensor,
    out_weight: torch.Tensor,
    norm: torch.Tensor,
    eps: float,
    gate_up: torch.Tensor,
    down: torch.Tensor,
) -> torch.Tensor:
    x = _add_product(mixed.flatten(1), out_weight, x)
    return _add_product(project(x, gate_up, Norm(norm, eps), gated=True)[0], down, x)


direct_register_custom_op("everytoken_begin", _begin, fake_impl=_fake_begin)
direct_register_custom_op("everytoken_gdn", _gdn, ["out"], lambda *_, **__: None)
direct_register_custom_op("everytoken_attention", _attention, ["out"], lambda *_, **__: None)
direct_register_custom_op("everytoken_finish", _finish, [], lambda x, *_: x.new_empty(x.shape))


class FusedLayer(Qwen3_5DecoderLayer):
    is_last = False

    def forward(
        self,
        hidden_states: torch.Tensor,
        residual: torch.Tensor | None,
        positions: torch.Tensor | None = None,
        **kwargs: object,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        x = hidden_states if residual is None else hidden_states + residual
        ops, first, second = torch.ops.vllm, self.input_layernorm, self.post_attention_layernorm
        normed = (x, first.weight, first.variance_epsilon)
        if self.layer_type == "linear_attention":
            mixer = self.linear_attn
            qkvz, ba = ops.everytoken_begin(
                *normed, mixer.in_proj_qkvz.weight, mixer.in_proj_ba.weight
            )
            mixed = x.new_empty((x.shape[0], mixer.num_v_heads // mixer.tp_size, mixer.head_v_dim))
            ops.everytoken_gdn(qkvz, ba, mixed, mixer.prefix)
            out_weight = mixer.out_proj.weight
        else:
            mixer = self.self_attn
            (qkv,) = ops.everytoken_begin(*normed, mixer.qkv_proj.weight, None)
            mixed = x.new_empty((x.shape[0], mixer.num_heads, mixer.head_dim))
            ops.everytoken_attention(qkv, positions, mixed, mixer.attn.layer_name)
            out_weight = mixer.o_proj.weight
        x = ops.everytoken_finish(
            *(x, mixed, out_weight, second.weight, second.variance_epsilon),
            *(self.mlp.gate_up_proj.weight, self.mlp.down_proj.weight),
        )
        # What follows the last layer expects two parts to add.
        return x, torch.zeros_like(x) if self.is_last else None
