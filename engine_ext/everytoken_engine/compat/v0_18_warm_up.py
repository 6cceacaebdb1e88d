"""Launches the Triton kernels that vLLM 0.18.1 would first compile in a request.

Triton compiles apart for each type, and for sizes of 1, multiples of 16 and others.
"""

from types import SimpleNamespace
from typing import Any

import torch


def compile_stocks_rest(worker: Any) -> None:
    runner, config = worker.model_runner, worker.vllm_config
    vocabulary = config.model_config.get_vocab_size()
    if config.cache_config.mamba_cache_mode == "align":
        _copy_a_state(worker.device)
    tower = getattr(worker.get_model(), "visual", None)
    if type(tower).__name__ == "Qwen3_VisionTransformer":
        _see_pictures(tower)
    with torch.device(worker.device):
        _keep_likeliest(vocabulary)
        if drafting := config.speculative_config:
            _judge_drafts(vocabulary)
            if drafting.use_eagle():  # MTP is one
                for rows in {min(each, runner.max_num_reqs) for each in (1, 2, 16)}:
                    _prepare_drafts(runner, rows=rows, vocabulary=vocabulary)


def _copy_a_state(device: torch.device) -> None:
    from vllm.v1.worker import mamba_utils

    nowhere = torch.zeros(1, dtype=torch.int64, device=device)
    mamba_utils.batch_memcpy(nowhere, nowhere, sizes=nowhere.int())


def _see_pictures(tower: Any) -> None:
    for side in (2, 4):
        patches = torch.zeros(side * side, tower.patch_embed.proj.weight[0].numel())
        tower(patches, grid_thw=[[1, side, side]])


def _integers(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.int32)


def _keep_likeliest(vocabulary: int) -> None:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    for rows in (8, 16):  # fewer are sorted by PyTorch
        counts, shares = _integers(rows), torch.full((rows,), 0.5, dtype=torch.float32)
        for top_k, top_p in ((counts, None), (None, shares), (counts, shares)):
            apply_top_k_top_p(torch.randn(rows, vocabulary, dtype=torch.float32), top_k, top_p)


def _judge_drafts(vocabulary: int) -> None:
    from vllm.v1.sample.rejection_sampler import apply_sampling_constraints, rejection_sample

    one, whole = _integers(1), torch.ones(1, dtype=torch.float32)
    for greedy, random in ((True, False), (False, True), (False, False)):
        sampling = SimpleNamespace(
            all_greedy=greedy,
            all_random=random,
            temperature=whole,
            top_k=one,
            top_p=whole,
            generators={},
        )
        logits = torch.randn(1, vocabulary, dtype=torch.float32)
        rejection_sample(
            draft_token_ids=one,
            num_draft_tokens=[1],
            max_spec_len=1,
            cu_num_draft_tokens=one,
            draft_probs=None,
            target_logits=apply_sampling_constraints(logits, one, sampling),
            bonus_token_ids=_integers(1, 1),
            sampling_metadata=sampling,
        )


def _prepare_drafts(runner: Any, *, rows: int, vocabulary: int) -> None:
    """On tensors of our own, but for the block table, which is only read."""
    from vllm.v1.spec_decode import utils

    drafter = runner.drafter
    ones, first_out, second_out = (_integers(rows + 1) for _ in range(3))
    for tokens in range(1, drafter.num_speculative_tokens + 2):
        utils.eagle_prepare_next_token_padded_kernel[rows,](
            sampled_token_ids_ptr=_integers(rows, tokens),
            discard_request_mask_ptr=ones.bool(),
            backup_next_token_ids_ptr=ones,
            next_token_ids_ptr=first_out,
            valid_sampled_tokens_count_ptr=second_out,
            vocab_size=vocabulary,
            num_sampled_tokens_per_req=tokens,
            num_reqs=rows,
            stride_sampled_token_ids=tokens,
            BLOCK_SIZE_TOKENS=1 << (tokens - 1).bit_length(),
        )
    utils.eagle_prepare_inputs_padded_kernel[rows,](ones, ones, ones, first_out, second_out, rows)
    table = runner.input_batch.block_table[drafter.kv_cache_gid]
    utils.eagle_step_update_slot_mapping_and_metadata(
        positions_1d=_integers(rows).long(),
        block_table_tensor=table.get_device_tensor(rows),
        seq_lens=_integers(rows),
        block_size=drafter.block_size,
        max_model_len=drafter.max_model_len,
        out_clamped_positions=first_out.long(),
        out_slot_mapping=second_out.long(),
    )
