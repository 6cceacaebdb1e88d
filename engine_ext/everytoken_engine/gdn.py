"""Gated DeltaNet's kernels on one of vLLM's layers."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context

from everytoken_engine.plan import PLAN
from everytoken_kernels.gdn.decode import gdn_decode
from everytoken_kernels.gdn.prefill import gdn_prefill
from everytoken_kernels.gdn.reference import State, Weights
from everytoken_kernels.norm.kernel import gated_norm_
from everytoken_kernels.norm.reference import Norm


def _step(layer: Any) -> Any:
    """None in a profiling run, which has no state."""
    steps = get_forward_context().attn_metadata
    return steps and steps[layer.prefix]


def _weights(layer: Any) -> Weights:
    return Weights(layer.conv1d.weight.squeeze(1), layer.A_log, layer.dt_bias)


def _state(layer: Any) -> State:
    return State(*layer.kv_cache[get_forward_context().virtual_engine])


def forward_core(
    layer: Any,
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
) -> None:
    """Steps with a prefill are ours, and the rest are stock's."""
    step = _step(layer)
    if not step:
        return  # stock would tune its prefill kernels here
    if not step.num_prefills:
        type(layer)._forward_core(layer, mixed_qkv, b, a, core_attn_out)
        return
    gdn_prefill(
        *(mixed_qkv, b, a, _weights(layer), _state(layer), step.non_spec_state_indices_tensor),
        *(step.non_spec_query_start_loc, step.has_initial_state, core_attn_out),
        PLAN.settings["gdn prefill"],
    )


def mix(layer: Any, qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor) -> None:
    """Everything between the layer's projections."""
    step, norm = _step(layer), Norm(layer.norm.weight, layer.norm.eps)
    if step and not step.num_prefills:
        rows, slots = step.num_actual_tokens, step.non_spec_state_indices_tensor
        gdn_decode(
            *(qkvz[:rows], ba[:rows], _weights(layer), norm, _state(layer), slots),
            *(layer.everytoken_readers, out[:rows], PLAN.settings["gdn decode"]),
        )
        return
    qkv, gate = qkvz.tensor_split([len(layer.conv1d.weight)], dim=1)
    b, a = ba.chunk(2, dim=1)
    if "gdn prefill" not in PLAN.settings:
        b, a = b.contiguous(), a.contiguous()
    if not step:
        out.zero_()
    layer._forward_core(qkv, b, a, out)
    gated_norm_(out, gate, norm)
