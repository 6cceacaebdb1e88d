"""Before 0.35, keeps a request's accepted drafts in its recurrent state when no drafts follow.

A step with drafts leaves a state for each of its tokens, and only a next step with drafts picks the
accepted one. Any other reads the first, and so forgets those tokens. A request has no drafts where
its n-gram finds no match, its grammar refuses them, its context ends, or a step leaves it out.

This is stock's fault, so it serves with the kernels on or off.
"""

import functools
from typing import Any

from everytoken_engine import compat
from everytoken_engine.compat.patches import Patch, Patches


@functools.cache
def install() -> None:
    if compat.part_name() != "v0_35":
        from vllm.v1.worker.gpu_worker import Worker

        Patches().around(Patch.ACCEPTED_DRAFTS, Worker, "load_model", after=_keep)


def _keep(worker: Any) -> None:
    if not worker.speculative_config or worker.use_v2_model_runner:
        return
    from everytoken_engine.compat.layers import gdn_layers

    runner = worker.model_runner
    execute, layers = runner.execute_model, gdn_layers(worker.get_model())

    def execute_model(step: Any, *args: Any, **kwargs: Any) -> Any:
        settle(runner, step, layers)
        return execute(step, *args, **kwargs)

    if layers:
        Patches().set(Patch.ACCEPTED_DRAFTS, runner, execute_model=execute_model)


def settle(runner: Any, step: Any, layers: list[Any]) -> None:
    """Move each accepted state to the first place. The runner's batch is still the last step's."""
    batch = runner.input_batch
    lost_blocks = step.finished_req_ids | step.scheduled_cached_reqs.resumed_req_ids
    lost_blocks |= step.preempted_req_ids or set()
    for name in batch.req_id_to_index.keys() - step.scheduled_spec_decode_tokens - lost_blocks:
        request, row = runner.requests[name], batch.req_id_to_index[name]
        if not request.output_token_ids:  # a prompt had no drafts, so it need not wait for a count
            continue
        runner.num_accepted_tokens_event.synchronize()
        if not (drafts := int(batch.num_accepted_tokens_cpu[row]) - 1):
            continue
        batch.num_accepted_tokens_cpu[row] = 1
        first = runner.mamba_state_idx.get(name, 0)  # which moves only under the prefix cache
        groups = zip(runner.kv_cache_config.kv_cache_groups, request.block_ids, strict=True)
        blocks_of = {layer: blocks for group, blocks in groups for layer in group.layer_names}
        for layer in layers:
            (conv, memory), blocks = compat.part().gdn_state(layer), blocks_of[layer.prefix]
            conv[blocks[first], :-drafts] = conv[blocks[first], drafts:].clone()
            memory[blocks[first]] = memory[blocks[first + drafts]]
