"""What the attention kernels are told about a step, and the layouts that they assume."""

from typing import NamedTuple

import torch

from everytoken_kernels.cache_layout import Layout, layout_of

HEAD_SIZES = (64, 128, 256)
HOPPER_BLOCK_M = 128  # packed query rows in a program of the Gluon kernel
LOG2_E = 1.4426950408889634


class Batch(NamedTuple):
    kv_offsets: torch.Tensor  # (rows, 2, pages) int32, from graph-prepare
    lengths: torch.Tensor  # (rows,) int32: cached tokens, the new ones included; 0 for padding
    query_starts: torch.Tensor  # (rows + 1,) int32: where each row begins among the new tokens
    first_prefill: int  # the rows before it are decode attention's
    longest: int  # no length is greater


def check_layout(
    query: torch.Tensor,  # (tokens, heads, head)
    cache: torch.Tensor,  # (blocks, 2, page, kv_heads, head)
    out: torch.Tensor,
    gate: torch.Tensor | None,
) -> Layout:
    layout = layout_of(cache)
    kv_heads, head = layout.KV_HEADS, layout.HEAD
    if layout.PAGE % 16 or head not in HEAD_SIZES:
        raise ValueError(f"unsupported KV cache: shape {cache.shape}, strides {cache.stride()}")
    alike = cache.dtype in (query.dtype, torch.int8)
    if query.shape[1] % kv_heads or query.stride()[1:] != (head, 1) or not alike:
        raise ValueError(f"unsupported query: {query.dtype} {query.shape} by {query.stride()}")
    if out.shape != query.shape or not out.is_contiguous():
        raise ValueError("the output must be contiguous and have the query's shape")
    if gate is not None and (gate.shape != query.shape or gate.stride(2) != 1):
        raise ValueError("the gate must have the query's shape and contiguous heads")
    return layout


def gate_arguments(gate: torch.Tensor | None) -> dict[str, object]:
    token, head = (0, 0) if gate is None else gate.stride()[:2]
    return {"gate": gate, "gate_stride": token, "gate_head_stride": head}
