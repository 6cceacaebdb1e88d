"""Keeps vLLM from taking a very short prompt for a decode, which spoils a recurrent state.

- From 0.35, a prompt of one token that joins running requests is padded with placeholders for
  drafts. It has no state to roll back to, so the state reads them as text.
- Before 0.35, a request whose first step has one token is decoded from the state that another
  request left in its block.
- Before 0.35, a step whose prompts have one token more than the drafts takes the graph of decodes.

These are stock's faults, so this serves with the kernels on or off.
"""

import functools
from typing import Any

from everytoken_engine.compat import part_name
from everytoken_engine.compat.patches import Patch, Patches


@functools.cache
def install() -> None:
    patches = Patches()  # never closed
    if part_name() == "v0_35":
        from vllm.v1.core.sched.scheduler import Scheduler

        patches.around(Patch.SHORT_PROMPTS, Scheduler, "__init__", after=pad_no_prompts)
    else:
        from vllm.v1.worker.gpu_worker import Worker

        patches.around(Patch.SHORT_PROMPTS, Worker, "load_model", after=tell_from_decodes)


def pad_no_prompts(scheduler: Any) -> None:
    """It pads none if it has a table of drafts by batch size. This one changes no count."""
    has_table = getattr(scheduler, "dynamic_sd_lookup", None)
    if scheduler.has_mamba_layers and scheduler.num_spec_tokens and not has_table:
        table = [scheduler.num_spec_tokens] * (1 + scheduler.scheduler_config.max_num_seqs)
        Patches().set(Patch.SHORT_PROMPTS, scheduler, dynamic_sd_lookup=table)


def tell_from_decodes(worker: Any) -> None:
    if not worker.model_config.is_hybrid:
        return
    from vllm.v1.attention.backends import gdn_attn

    runner = worker.model_runner
    execute, has_drafts = runner.execute_model, worker.speculative_config is not None

    def execute_model(step: Any, *args: Any, **kwargs: Any) -> Any:
        begins_with_one = _begins_with_one_token(step)
        drafted = step.scheduled_spec_decode_tokens.keys()
        with Patches() as patches:
            if begins_with_one:
                patches.set(Patch.SHORT_PROMPTS, gdn_attn, split_decodes_and_prefills=_all_prompts)
            if begins_with_one or (has_drafts and step.num_scheduled_tokens.keys() - drafted):
                patches.set(Patch.SHORT_PROMPTS, runner, _is_uniform_decode=lambda **_: False)
            return execute(step, *args, **kwargs)

    Patches().set(Patch.SHORT_PROMPTS, runner, execute_model=execute_model)


def _begins_with_one_token(step: Any) -> bool:
    """The step's budget can cut any prompt so, and one that was preempted begins again."""
    known = step.scheduled_cached_reqs
    read = [(each.req_id, each.num_computed_tokens) for each in step.scheduled_new_reqs]
    read += zip(known.req_ids, known.num_computed_tokens, strict=True)
    return any(not tokens and step.num_scheduled_tokens[name] == 1 for name, tokens in read)


def _all_prompts(step: Any, **_: Any) -> tuple[int, int, int, int]:
    """The counts of decodes and prompts, then of their tokens. A prompt may resume or begin."""
    return 0, step.num_reqs, 0, step.num_actual_tokens
