"""The stock operations that our kernels are timed against, on the same inputs.

Each function takes a case and its inputs, and returns the call to time.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.forward_context import override_forward_context
from vllm.model_executor.layers.utils import dispatch_unquantized_gemm

from everytoken_kernels.linear.kernel import LIBRARY, linear

Call = Callable[[], object]
_FLASH_SPLITS = 32  # vLLM's default under graphs
_TRITON_SPLITS = 16


def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out: torch.Tensor = dispatch_unquantized_gemm()(_PLAIN_LAYER, x, weight, None)
    return out


_PLAIN_LAYER = SimpleNamespace(cpu_linear=torch.nn.functional.linear)  # only the CPU reads it


def projection(case: Any, inputs: Any) -> Call:
    """The library's product, with one launch for each neighbour, as torch.compile leaves it."""
    x, weight, side, norm, residual = inputs
    fused = {"norm": norm, "side_weight": side, "gated": case.gated, "residual": residual}
    return partial(linear, x, weight, LIBRARY, library=product, **fused)


def flash_attention(
    query: torch.Tensor, cache: torch.Tensor, out: torch.Tensor, **arguments: Any
) -> None:
    """On our cache layout, which it reads through its strides."""
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    version = get_flash_attn_version(head_size=query.shape[2])
    keys, values = cache.unbind(1)
    flash_attn_varlen_func(
        q=query, k=keys, v=values, out=out, causal=True, fa_version=version, **arguments
    )


def attention(backend: str, case: Any, inputs: Any) -> Call:
    query, cache, out, _, block_ids, batch = inputs
    most_new = max(new for new, _ in case.rows)
    arguments = {
        "cu_seqlens_q": batch.query_starts,
        "max_seqlen_q": most_new,
        "seqused_k": batch.lengths,
        "max_seqlen_k": batch.longest,
        "softmax_scale": case.scale,
        "block_table": block_ids.clamp_min(0),
    }
    cache.nan_to_num_()  # vLLM zeroes each new block
    if backend == "FLASH_ATTN":
        from vllm.v1.attention.backends import fa_utils

        if most_new == 1 and fa_utils.get_flash_attn_version(head_size=case.head) == 3:
            # vLLM plans a step once for all its layers.
            arguments["num_splits"] = _FLASH_SPLITS
            arguments["scheduler_metadata"] = fa_utils.get_scheduler_metadata(
                *(len(case.rows), 1, batch.longest, case.heads, case.kv_heads, case.head),
                cache_seqlens=batch.lengths,
                qkv_dtype=query.dtype,
                cu_seqlens_q=batch.query_starts,
                page_size=case.page,
                causal=True,
                num_splits=_FLASH_SPLITS,
            )
        return partial(flash_attention, query, cache, out, **arguments)
    if backend != "TRITON_ATTN":
        raise NotImplementedError(f"the backend {backend} cannot be timed")
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    most_rows = 128 // case.kv_heads
    shape = (most_rows, case.heads, _TRITON_SPLITS)
    ones = torch.ones(1, device=query.device).expand(len(case.rows), case.kv_heads)
    return partial(
        unified_attention,
        *(query, *cache.unbind(1), out),
        **arguments,
        causal=True,
        window_size=(-1, -1),
        softcap=0,
        q_descale=None,
        k_descale=ones,
        v_descale=ones,
        seq_threshold_3D=most_rows,
        num_par_softmax_segments=_TRITON_SPLITS,
        softmax_segm_output=ones.new_empty((*shape, case.head)),
        softmax_segm_max=ones.new_empty(shape),
        softmax_segm_expsum=ones.new_empty(shape),
    )


def gdn(backend: str, case: Any, inputs: Any, rule: Callable[..., Any] | None = None) -> Call:
    """vLLM's own `_forward_core` on a layer without weights, and for a decode its gated norm."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fla.ops.layernorm_guard import rmsnorm_fn
    from vllm.model_executor.models.qwen3_next import ChunkGatedDeltaRule, Qwen3NextGatedDeltaNet
    from vllm.triton_utils.allocation import set_triton_allocator
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    set_triton_allocator(inputs.out.device)  # in a server, the compiled model does this
    rows, tokens = len(inputs.slots), len(inputs.qkvz)
    decoding = rows == tokens
    if rule is None and not decoding:
        with set_current_vllm_config(
            VllmConfig(additional_config={"gdn_prefill_backend": backend})
        ):
            rule = ChunkGatedDeltaRule()
    layer = object.__new__(Qwen3NextGatedDeltaNet)
    vars(layer).update(
        prefix="",
        tp_size=1,
        key_dim=case.key_heads * case.size,
        value_dim=case.heads * case.size,
        head_k_dim=case.size,
        head_v_dim=case.size,
        activation="silu",
        conv1d=SimpleNamespace(weight=inputs.weights.conv[:, None], bias=None),
        A_log=inputs.weights.a_log,
        dt_bias=inputs.weights.dt_bias,
        kv_cache=[inputs.state],
        chunk_gated_delta_rule=rule,
        enable_packed_recurrent_decode=True,
    )
    counts = (0, 0, rows, rows) if decoding else (rows, tokens, 0, 0)
    step = GDNAttentionMetadata(*counts, 0, 0, tokens, inputs.resumes)
    step.non_spec_query_start_loc, step.non_spec_state_indices_tensor = inputs.starts, inputs.slots
    step.nums_dict, step.batch_ptr, step.token_chunk_offset_ptr = compute_causal_conv1d_metadata(
        inputs.starts.cpu(), device=inputs.starts.device
    )
    context = SimpleNamespace(attn_metadata={"": step}, virtual_engine=0)
    qkv, b, a = inputs.projections()
    b, a = b.contiguous(), a.contiguous()
    gate = torch.ones_like(inputs.out)

    def call() -> None:
        with override_forward_context(context):
            layer._forward_core(qkv, b, a, inputs.out)
        if decoding:
            rmsnorm_fn(inputs.out, inputs.norm.weight, None, z=gate)

    return call
