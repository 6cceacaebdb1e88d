"""What happens in each worker: kernels are chosen after the model loads, and warmed before use."""

import gc
import os
from typing import Any
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.distributed import get_pp_group, get_tp_group
from vllm.utils.torch_utils import set_random_seed

from everytoken_engine import logger, patches, survey
from everytoken_engine.plan import PLAN
from everytoken_engine.settings import ATTENTION, EIGHT_BIT, Request


def attach(worker: Any, request: Request) -> None:
    config, model = worker.vllm_config, worker.get_model()
    if hasattr(model, "get_language_model"):
        model = model.get_language_model()
    device = config.device_config.device_type
    references = device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1"
    obstacle = survey.engine_obstacle(config) or (not references and survey.dtype_obstacle(config))
    if obstacle:
        request.refuse_int8_cache(obstacle)
        logger.warning("everytoken: kernels in use: none, because %s", obstacle)
        return
    if request.int8_cache:
        layers = survey.attention_layers(model)
        if obstacle := survey.attention_obstacle(layers, config):
            request.refuse_int8_cache(obstacle)
        for layer in layers:
            patches.use_int8_cache(layer)
        logger.info("everytoken: the KV cache is INT8")
    if references:
        _attach_references(model, config, request)
    else:
        _attach_kernels(model, config, request, device)


def _attach_references(model: Any, config: Any, request: Request) -> None:
    """Without a card only the settings that change precision mean anything."""
    from everytoken_engine.compat.cpu.linear import EightBitMethod

    logger.info("everytoken: kernels in use: none, because there is no card")
    if request.prefill and (obstacle := survey.eight_bit_obstacle(config)):
        logger.info("everytoken: %s: stock, because %s", EIGHT_BIT, obstacle)
    elif request.prefill:
        rows = survey.eight_bit_rows(config)
        layers = survey.eight_bit_layers(model, request.prefill)
        for layer in layers:
            patches.use_products(layer, EightBitMethod(request.prefill, rows))
        logger.info(
            "everytoken: in steps of %d tokens or more, %d projections multiply in %s",
            *(rows, len(layers), request.prefill),
        )


def _attach_kernels(model: Any, config: Any, request: Request, device: str) -> None:
    from everytoken_engine import linear
    from everytoken_engine.choice import choose

    found, ranks = survey.survey(model, config), get_tp_group()
    choice = None
    if ranks.is_first_rank:
        choice = choose(found, request, config.model_config.model, device)
        gc.collect()
        torch.cuda.empty_cache()
        set_random_seed(config.model_config.seed)
    choice = ranks.broadcast_object(choice)
    for each in choice.results:
        if each.kernel in ATTENTION and each.off:
            request.refuse_int8_cache(f"{each.kernel}: {each.off}")
    for kernel in request.kernels:
        logger.info("everytoken: %s: %s", kernel, choice.describe(kernel))

    PLAN.settings, PLAN.stock_attention = choice.settings(), found.stock_attention
    PLAN.eight_bit, PLAN.eight_bit_rows = request.prefill, found.eight_bit_rows
    used = [kernel for kernel in request.kernels if choice.uses(kernel)]
    logger.info("everytoken: kernels in use: %s", ", ".join(used) or "none")
    patches.key_compile_cache(f"{choice.machine['kernels']} {used} {request.int8_cache}")
    if {*ATTENTION} & {*used}:
        for layer in survey.attention_layers(model):
            patches.use_attention(layer)
    if "linear" in used or EIGHT_BIT in used:
        for layer in survey.linear_layers(model):
            patches.use_products(layer, linear.LinearMethod())
    if "linear" in used:
        for layer in survey.head_layers(model):
            patches.use_products(layer, linear.HeadMethod())
    if "gdn_prefill" in used:
        for layer in survey.gdn_layers(model):
            patches.use_gdn_prefill(layer)
    if "fusions" in used:
        patches.use_fusions(survey.decoder_layers(model), config)


@torch.inference_mode()
def warm_up(worker: Any) -> None:
    """Run each kind of step on the null block, so that no request waits for a compiler."""
    if not PLAN.settings:
        return
    from everytoken_engine.trials import ROW_LIMITS

    runner, limits = worker.model_runner, worker.vllm_config.scheduler_config
    tokens, rows = limits.max_num_batched_tokens, limits.max_num_seqs
    eagerly = {"cudagraph_runtime_mode": CUDAGraphMode.NONE, "force_attention": True}
    longest = worker.vllm_config.model_config.max_model_len
    # Triton compiles apart for sizes of 1, multiples of 16 and others, in stock kernels too.
    for size in {min(each, tokens, longest) for each in (5, 32, 67, PLAN.eight_bit_rows, tokens)}:
        with mock.patch.object(limits, "max_num_seqs", 1):  # which makes it one prompt
            runner._dummy_run(size, skip_eplb=True, **eagerly)
        runner._dummy_run(size, skip_eplb=True, create_mixed_batch=True, **eagerly)
    if "cache write" in PLAN.settings:  # so much INT8 cache is read in place, not expanded
        size = min(2 * rows, tokens)
        runner._dummy_run(size, skip_eplb=True, profile_seq_lens=longest, **eagerly)
    for size in {min(each, rows) for each in ROW_LIMITS}:
        _, last = runner._dummy_run(size, skip_eplb=True, uniform_decode=True, **eagerly)
        if not runner.is_pooling_model and get_pp_group().is_last_rank:
            runner.model.compute_logits(last)
    for blocks in (1, 2, 16):
        runner._zero_block_ids([0] * blocks)
    runner._sync_device()
