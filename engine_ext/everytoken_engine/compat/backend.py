"""Our attention backend: vLLM's Triton backend and its cache layout, with our kernels inside."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)

from everytoken_engine.compat import part, peers
from everytoken_engine.compat.steps import AttentionStep
from everytoken_kernels.attention.batch import Batch
from everytoken_kernels.graph_prepare.kernel import prepare_decode
from everytoken_kernels.int8_cache.kernel import write_cache


class Kernels(Protocol):
    def serves(self, step: AttentionStep) -> bool:
        """Or else the step is stock's."""

    def __call__(
        self,
        step: AttentionStep,
        *,
        query: torch.Tensor,
        cache: torch.Tensor,
        out: torch.Tensor,
        gate: torch.Tensor | None,
        scale: float,
    ) -> None: ...


@dataclass(kw_only=True)
class Metadata(TritonAttentionMetadata):
    ours: AttentionStep


class Builder(TritonAttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)  # decodes first
        self._most_rows = max(
            config.scheduler_config.max_num_seqs,
            config.compilation_config.max_cudagraph_capture_size or 0,
        )
        drafting = config.speculative_config
        self._decode_tokens = 1 + (drafting.num_speculative_tokens if drafting else 0)
        self._buffers: tuple[torch.Tensor, torch.Tensor] | None = None  # captured graphs read these

    def _refresh(self, plain: TritonAttentionMetadata) -> tuple[torch.Tensor, torch.Tensor]:
        table, rows = plain.block_table, len(plain.seq_lens)
        if self._buffers is None:
            most = self._most_rows
            self._buffers = table.new_zeros((most, 2, table.shape[1])), table.new_zeros(most)
        kv_offsets, lengths = self._buffers
        prepare_decode(table[:rows], plain.seq_lens, kv_offsets=kv_offsets, lengths_out=lengths)
        return kv_offsets, lengths[:rows]

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        common = common_attn_metadata
        plain = super().build(common_prefix_len, common, fast_build)
        kv_offsets, lengths = self._refresh(plain)
        first_prefill, has_decodes = len(lengths), True
        if common.max_query_len > self._decode_tokens:
            new = common.query_start_loc_cpu.diff()
            prefills = new > self._decode_tokens
            first_prefill = int(prefills.int().argmax())
            has_decodes = bool(((new > 0) & ~prefills).any())
        batch = Batch(
            kv_offsets=kv_offsets,
            lengths=lengths,
            query_starts=common.query_start_loc,
            first_prefill=first_prefill,
            longest=common.max_seq_len,
        )
        step = AttentionStep(batch, most_new=int(common.max_query_len), has_decodes=has_decodes)
        return Metadata(**vars(plain), ours=step)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Between drafts, 0.35 lengthens the rows on the card and builds nothing."""
        self._refresh(metadata)


class Attention(TritonAttentionImpl):
    kernels: Kernels
    stock_backend: str

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,  # (tokens, heads, head)
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Metadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
        gate: torch.Tensor | None = None,  # the output is multiplied by its sigmoid
    ) -> torch.Tensor:
        step = attn_metadata
        if step is None:  # a profiling run, which has no cache
            return output.zero_()
        cache = part().cache_view(kv_cache, Backend.get_name())
        if self.kernels.serves(ours := step.ours):
            self.kernels(ours, query=query, cache=cache, out=output, gate=gate, scale=self.scale)
            return output
        if ours.has_prefills and self.stock_backend == "FLASH_ATTN":
            tokens = step.num_actual_tokens
            peers.flash_attention(
                query=query[:tokens],
                cache=cache,
                out=output[:tokens],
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
        write_cache(key, value, part().cache_view(kv_cache, Backend.get_name()), slot_mapping)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def fused_rope_kvcache_supported(self) -> bool:
        return False


class Backend(TritonAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return part().backend_name

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder
