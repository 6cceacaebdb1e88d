"""Our attention backend: vLLM's Triton backend and its cache layout, with our kernels inside."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)

from everytoken_engine import stock
from everytoken_engine.plan import PLAN
from everytoken_kernels.attention.batch import Batch
from everytoken_kernels.attention.decode import decode_attention
from everytoken_kernels.attention.prefill import prefill_attention
from everytoken_kernels.graph_prepare.kernel import prepare_decode
from everytoken_kernels.int8_cache.kernel import write_cache


@dataclass(kw_only=True)
class Step(TritonAttentionMetadata):
    batch: Batch
    has_decodes: bool


class StepBuilder(TritonAttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    reorder_batch_threshold = 1  # decodes first

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._most_rows = self.vllm_config.scheduler_config.max_num_seqs
        self._buffers: tuple[torch.Tensor, torch.Tensor] | None = None  # captured graphs read these

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        common = common_attn_metadata
        table, rows = common.block_table_tensor, common.num_reqs
        if self._buffers is None:
            most = self._most_rows
            self._buffers = table.new_zeros((most, 2, table.shape[1])), table.new_zeros(most)
        kv_offsets, lengths = self._buffers
        prepare_decode(table[:rows], common.seq_lens, kv_offsets=kv_offsets, lengths_out=lengths)
        first_prefill, has_decodes = rows, True
        if common.max_query_len > 1:
            new = common.query_start_loc_cpu.diff()
            first_prefill, has_decodes = int((new > 1).int().argmax()), bool((new == 1).any())
        starts, longest = common.query_start_loc, common.max_seq_len
        batch = Batch(kv_offsets, lengths[:rows], starts, first_prefill, longest)
        plain = super().build(common_prefix_len, common, fast_build)
        return Step(**vars(plain), batch=batch, has_decodes=has_decodes)


class Attention(TritonAttentionImpl):
    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,  # (tokens, heads, head)
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
        gate: torch.Tensor | None = None,  # the output is multiplied by its sigmoid
    ) -> torch.Tensor:
        step = attn_metadata
        if step is None:  # a profiling run, which has no cache
            return output.zero_()
        prefills = step.max_query_len > 1
        prefill = PLAN.settings.get("prefill")
        decode = PLAN.settings.get("decode 1" if len(step.batch.lengths) == 1 else "decode many")
        tensors = (query, kv_cache, output, step.batch, self.scale)
        if prefills and prefill:
            prefill_attention(*tensors, prefill, gate, skip_decodes=bool(decode))
            if decode and step.has_decodes:
                decode_attention(*tensors, decode, gate, mixed=True)
            return output
        if decode and not prefills:
            decode_attention(*tensors, decode, gate)
            return output
        if prefills and PLAN.stock_attention == "FLASH_ATTN":
            tokens = step.num_actual_tokens
            stock.flash_attention(
                *(query[:tokens], kv_cache, output[:tokens]),
                cu_seqlens_q=step.query_start_loc,
                max_seqlen_q=step.max_query_len,
                seqused_k=step.seq_lens,
                max_seqlen_k=step.max_seq_len,
                softmax_scale=self.scale,
                block_table=step.block_table,
            )
        else:
            super().forward(layer, query, key, value, kv_cache, step, output)
        return output if gate is None else output.mul_(gate.sigmoid())

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.dtype == torch.int8:
            write_cache(key, value, kv_cache, slot_mapping)
        else:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def fused_rope_kvcache_supported(self) -> bool:
        return False


class Backend(TritonAttentionBackend):
    """It keeps the name TRITON_ATTN, because vLLM looks names up in an enum of its own."""

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder
