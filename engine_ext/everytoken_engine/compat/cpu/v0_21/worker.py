"""The worker and its model runner."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.block_table import PAD_SLOT_ID, BlockTable
from vllm.v1.worker.cpu_worker import CPUWorker

from everytoken_engine.compat.cpu import gdn
from everytoken_engine.compat.cpu.v0_18 import worker
from everytoken_kernels.gdn.reference import State


class Runner(worker.Runner):
    def _postprocess_triton(self) -> None:
        """vLLM would put C++ operators in place of its Triton kernels."""
        BlockTable.compute_slot_mapping = _fill_slots


class Worker(worker.Worker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # CPUWorker's own start binds memory to a NUMA node, through a C++ operator.
        super(CPUWorker, self).__init__(*args, **kwargs)

    def make_runner(self) -> Runner:
        if self.model_config.is_hybrid:
            from vllm.model_executor.layers.mamba.gdn_linear_attn import GatedDeltaNetAttention

            # As on a card, an operator then calls `_forward_core`, which a kernel can replace.
            GatedDeltaNetAttention.forward_cpu = GatedDeltaNetAttention.forward_cuda
            GatedDeltaNetAttention._forward_core = _gated_delta_net
            mamba_utils.batch_memcpy = worker.copy_states
        return Runner(self.vllm_config, self.device)


def _fill_slots(table: Any, rows: int, starts: torch.Tensor, positions: torch.Tensor) -> None:
    row = torch.arange(rows).repeat_interleave(starts[: rows + 1].diff())
    blocks = table.block_table.gpu[row, positions // table.block_size].long()
    table.slot_mapping.gpu[: len(row)] = blocks * table.block_size + positions % table.block_size
    table.slot_mapping.gpu[len(row) :] = PAD_SLOT_ID


def _gated_delta_net(
    layer: Any, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: Any
) -> None:
    if get_forward_context().attn_metadata is not None:  # the warm-up pass has no cache
        gdn.advance(layer, State(*layer.kv_cache), qkv=mixed_qkv, b=b, a=a, out=core_attn_out)
