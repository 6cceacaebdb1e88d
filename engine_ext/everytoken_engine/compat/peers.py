"""The stock operations that our kernels are timed against, on the same inputs.

Each peer takes a case and its inputs, and returns the call to time.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import override_forward_context
from vllm.model_executor.layers.utils import dispatch_unquantized_gemm

from everytoken_engine.compat import part
from everytoken_kernels.linear.weights import SCALE_BLOCK

Call = Callable[[], object]
_FLASH_SPLITS = 32  # vLLM's default under graphs
_TRITON_SPLITS = 16
_PLAIN_LAYER = SimpleNamespace(cpu_linear=torch.nn.functional.linear)  # only the CPU reads it


def default_backend(head: int) -> str:
    from vllm.v1.attention.selector import get_attn_backend

    with set_current_vllm_config(VllmConfig()):
        return str(get_attn_backend(head, torch.bfloat16, "auto").get_name())


def product(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """An 8-bit weight's is vLLM's usual one, which first quantises `x` as the weight is."""
    from vllm import _custom_ops as ops

    out: torch.Tensor
    if scales is None:
        out = dispatch_unquantized_gemm()(_PLAIN_LAYER, x, weight, None)
        return out
    if weight.dtype == torch.int8:
        rounded, x_scales, _ = ops.scaled_int8_quant(x)
    elif scales.dim() == 2 and scales.shape[1] > 1:
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        rounded, x_scales = fp8_utils.per_token_group_quant_fp8(
            x, SCALE_BLOCK, column_major_scales=True, use_ue8m0=False
        )
        scales = scales.T
    else:
        rounded, x_scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    out = ops.cutlass_scaled_mm(rounded, weight.T, x_scales, scales, x.dtype)
    return out


def flash_attention(
    *, query: torch.Tensor, cache: torch.Tensor, out: torch.Tensor, **arguments: Any
) -> None:
    """On our view of the cache, which it reads through its strides."""
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    version = get_flash_attn_version(head_size=query.shape[2])
    keys, values = cache.unbind(1)
    flash_attn_varlen_func(
        q=query, k=keys, v=values, out=out, causal=True, fa_version=version, **arguments
    )


def attention(case: Any, inputs: Any, *, backend: str) -> Call:
    """With a gate it takes two more launches, as it does within our fusions."""
    attend = _attention(case, inputs, backend=backend)
    if inputs.gate is None:
        return attend
    return lambda: (attend(), inputs.out.mul_(inputs.gate.sigmoid()))


def _attention(case: Any, inputs: Any, *, backend: str) -> Call:
    inputs.cache.nan_to_num_()  # vLLM zeroes each new block
    arguments = {
        "cu_seqlens_q": inputs.batch.query_starts,
        "max_seqlen_q": max(new for new, _ in case.rows),
        "seqused_k": inputs.batch.lengths,
        "max_seqlen_k": inputs.batch.longest,
        "softmax_scale": case.scale,
        "block_table": inputs.block_ids.clamp_min(0),
        "out": inputs.out,
    }
    if backend == "FLASH_ATTN":
        arguments |= _flash_plan(case, inputs, most_new=arguments["max_seqlen_q"])
        return partial(flash_attention, query=inputs.query, cache=inputs.cache, **arguments)
    if backend != "TRITON_ATTN":
        raise NotImplementedError(f"the backend {backend} cannot be timed")
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    most_rows = 128 // case.kv_heads
    split_tokens = most_rows * arguments["max_seqlen_q"] if case.graphed else most_rows
    shape = (split_tokens, case.heads, _TRITON_SPLITS)
    ones = torch.ones(1, device=inputs.query.device).expand(len(case.rows), case.kv_heads)
    return partial(
        unified_attention,
        q=inputs.query,
        k=inputs.cache[:, 0],
        v=inputs.cache[:, 1],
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


def _flash_plan(case: Any, inputs: Any, *, most_new: int) -> dict[str, Any]:
    """Under graphs, vLLM plans FlashAttention-3's step once for all its layers."""
    from vllm.v1.attention.backends import fa_utils

    if not case.graphed or fa_utils.get_flash_attn_version(head_size=case.head) != 3:
        return {}
    plan = fa_utils.get_scheduler_metadata(
        batch_size=len(case.rows),
        max_seqlen_q=most_new,
        max_seqlen_k=inputs.batch.longest,
        num_heads_q=case.heads,
        num_heads_kv=case.kv_heads,
        headdim=case.head,
        cache_seqlens=inputs.batch.lengths,
        qkv_dtype=inputs.query.dtype,
        cu_seqlens_q=inputs.batch.query_starts,
        page_size=case.page,
        causal=True,
        num_splits=_FLASH_SPLITS,
    )
    return {"num_splits": _FLASH_SPLITS, "scheduler_metadata": plan}


def gdn(case: Any, inputs: Any, *, backend: str, rule: Callable[..., Any] | None = None) -> Call:
    """vLLM's own `_forward_core` on a stand-in layer, and for a decode its gated norm."""
    from vllm.triton_utils.allocation import set_triton_allocator
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    set_triton_allocator(inputs.out.device)  # in a server, the model does this
    rows, tokens = len(inputs.slots), len(inputs.qkvz)
    decoding = rows == tokens
    step = GDNAttentionMetadata(
        num_prefills=0 if decoding else rows,
        num_prefill_tokens=0 if decoding else tokens,
        num_decodes=rows if decoding else 0,
        num_decode_tokens=rows if decoding else 0,
        num_spec_decodes=0,
        num_spec_decode_tokens=0,
        num_actual_tokens=tokens,
        has_initial_state=inputs.resumes,
        non_spec_query_start_loc=inputs.starts,
        non_spec_state_indices_tensor=inputs.slots,
    )
    step.nums_dict, step.batch_ptr, step.token_chunk_offset_ptr = compute_causal_conv1d_metadata(
        inputs.starts.cpu(), device=inputs.starts.device
    )
    layer, norm = part().gdn_peer(step, state=inputs.state, backend=backend, head=case.size)
    vars(layer).update(
        prefix="",
        tp_size=1,
        num_k_heads=case.key_heads,
        num_v_heads=case.heads,
        key_dim=case.key_heads * case.size,
        value_dim=case.heads * case.size,
        head_k_dim=case.size,
        head_v_dim=case.size,
        activation="silu",
        conv1d=SimpleNamespace(weight=inputs.weights.conv[:, None], bias=None),
        A_log=inputs.weights.a_log.float(),
        dt_bias=inputs.weights.dt_bias,
        enable_packed_recurrent_decode=True,
        chunk_gated_delta_rule=rule or layer.chunk_gated_delta_rule,
    )
    context = SimpleNamespace(attn_metadata={"": step}, virtual_engine=0)
    qkv, b, a = inputs.projections()
    b, a = b.contiguous(), a.contiguous()
    gate = torch.ones_like(inputs.out)

    def call() -> None:
        with override_forward_context(context):
            layer._forward_core(qkv, b, a, inputs.out)
        if decoding:
            norm(inputs.out, inputs.norm.weight, None, z=gate)

    return call
