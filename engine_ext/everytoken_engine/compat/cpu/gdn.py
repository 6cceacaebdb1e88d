"""Gated DeltaNet on the CPU engine, through the kernels' reference."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context

from everytoken_kernels.gdn.reference import State, Weights, gated_delta_net


def advance(
    layer: Any,
    state: State,
    qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Run this step's tokens through the layer's convolution and recurrence."""
    step = get_forward_context().attn_metadata[layer.prefix]
    tokens, rows = step.num_actual_tokens, step.num_decodes + step.num_prefills
    resumes = step.has_initial_state
    out[:tokens] = gated_delta_net(
        qkv=qkv[:tokens],
        b=b[:tokens],
        a=a[:tokens],
        weights=Weights(
            conv=layer.conv1d.weight.flatten(1), a_log=layer.A_log, dt_bias=layer.dt_bias
        ),
        state=state,
        slots=step.non_spec_state_indices_tensor[:rows],
        starts=step.non_spec_query_start_loc[: rows + 1],
        resumes=torch.ones(rows, dtype=torch.bool) if resumes is None else resumes,
    )
