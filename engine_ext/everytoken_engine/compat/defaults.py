"""Fits two of vLLM's defaults to the memory, where the operator gave no value.

`everytoken serve` and our image ask for this, with the kernels on or off. It saves a second start.
"""

import functools
from logging import Logger
from typing import Any

from everytoken_engine import room
from everytoken_engine.compat import part_name
from everytoken_engine.compat.patches import Patch, Patches

_SET_DEFAULTS = "_set_default_max_num_seqs_and_batched_tokens_args"
_FIT_CONTEXT = -1  # what --max-model-len auto gives


@functools.cache
def install(log: Logger) -> None:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1 import engine
    from vllm.v1.engine.core import EngineCore

    set_defaults, make_cache = getattr(EngineArgs, _SET_DEFAULTS), EngineCore._initialize_kv_caches

    def set_fitting_defaults(arguments: Any, usage: Any, model: Any, *more: Any) -> None:
        is_free = arguments.max_num_seqs is None
        set_defaults(arguments, usage, model, *more)
        if is_free and model.hf_text_config.model_type in room.FAMILIES:
            _fit_sequences(arguments, model, log)

    def make_fitting_cache(core: Any, config: Any) -> Any:
        model, whole = config.model_config, config.model_config.max_model_len
        if model.original_max_model_len is not None:
            return make_cache(core, config)
        # 0.18.1 cannot tell its API server of a shorter context, so it must refuse.
        if hasattr(engine, "EngineCoreReadyResponse"):
            # Only now: some models shorten their own context unless one was given.
            model.original_max_model_len = _FIT_CONTEXT
        with _counting_every_block():
            cache = make_cache(core, config)
        if model.max_model_len < whole:
            log.warning(
                "everytoken: using --max-model-len %d, because the cache cannot hold the model's "
                "context of %d tokens",
                model.max_model_len,
                whole,
            )
        return cache

    patches = Patches()  # never closed
    patches.set(Patch.SEQUENCES, EngineArgs, **{_SET_DEFAULTS: set_fitting_defaults})
    patches.set(Patch.CONTEXT, EngineCore, _initialize_kv_caches=make_fitting_cache)


def _counting_every_block() -> Patches:
    """Before 0.35, vLLM undercounts a request's blocks, and admits prompts that it can never end.

    It forgets the null block, which its pool keeps back. 0.18.1 also counts only the first group.
    """
    from vllm.v1.core import kv_cache_utils

    patches, part = Patches(), part_name()
    if part not in ("v0_18", "v0_21"):
        return patches
    counted = kv_cache_utils._max_memory_usage_bytes_from_groups

    def needed(config: Any, groups: list[Any]) -> int:
        if not groups:
            return 0
        spec = groups[0].kv_cache_spec
        is_of_all_layers = isinstance(spec, kv_cache_utils.UniformTypeKVCacheSpecs)
        pages = 1 if is_of_all_layers else max(len(group.layer_names) for group in groups)
        firsts = range(len(groups) if part == "v0_18" else 1)
        each = (counted(config, groups[at:] + groups[:at]) for at in firsts)
        return int(sum(each) + pages * spec.page_size_bytes)

    patches.set(Patch.CONTEXT, kv_cache_utils, _max_memory_usage_bytes_from_groups=needed)
    return patches


def _fit_sequences(arguments: Any, model: Any, log: Logger) -> None:
    text, cache_bytes = model.hf_text_config, _cache_bytes(arguments, model)
    if cache_bytes is None or arguments.num_gpu_blocks_override:
        return
    state_type = arguments.mamba_ssm_cache_dtype
    state_type = getattr(text, "mamba_ssm_dtype", None) if state_type == "auto" else state_type
    found = room.room(
        text, cache_bytes=cache_bytes, state_item_bytes=4 if state_type == "float32" else 2
    )
    sequences = max(found.sequences, getattr(arguments, "max_num_active_seqs", None) or 0)
    if found.sequences and max(found.blocks, sequences) < arguments.max_num_seqs:
        log.warning(
            "everytoken: using --max-num-seqs %d, because the cache has no room for the states "
            "of more. vLLM's default is %d",
            sequences,
            arguments.max_num_seqs,
        )
        arguments.max_num_seqs = sequences


def _cache_bytes(arguments: Any, model: Any) -> float | None:
    """At most, on all the cards of one replica. None if that cannot be told."""
    from vllm.platforms import current_platform

    cards = arguments.tensor_parallel_size * arguments.pipeline_parallel_size
    if arguments.kv_cache_memory_bytes:
        return float(cards * arguments.kv_cache_memory_bytes)
    if current_platform.is_cpu() or arguments.cpu_offload_gb or arguments.offload_group_size:
        return None
    try:
        card_bytes = current_platform.get_device_total_memory()
    except Exception:  # vLLM, too, goes on: under Ray this process may have no card
        return None
    # Of a quantised checkpoint, the least that its format can take.
    item_bytes = {None: model.dtype.itemsize, "fp8": 1}.get(model.quantization, 0.5)
    weight_bytes = room.parameters(model.hf_text_config) * item_bytes
    if model.is_moe:  # replicas share out the experts
        weight_bytes /= arguments.data_parallel_size
    return float(cards * card_bytes * (arguments.gpu_memory_utilization or 1) - weight_bytes)
