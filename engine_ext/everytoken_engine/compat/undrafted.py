"""Before 0.35, keeps answers right where a request has no drafts in a step.

It has none where its n-gram finds no match, its grammar refuses them, its context ends, or a step
leaves it out.

- A step with drafts leaves a state for each token, and only a next step with drafts picks the
  accepted one. Any other reads the first, and so forgets those tokens.
- Rows with drafts take the step's first gates, though other rows may come before them.
- Under asynchronous scheduling, one that was left out comes back with placeholders for drafts,
  which nothing fills.

These are stock's faults, so this serves with the kernels on or off.
"""

import functools
import inspect
from typing import Any

from everytoken_engine import compat
from everytoken_engine.compat.patches import Patch, Patches

_RECURRENCE = "fused_sigmoid_gating_delta_rule_update"


@functools.cache
def install() -> None:
    if compat.part_name() == "v0_35":
        return
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.worker.gpu_worker import Worker

    patches = Patches()  # never closed
    patches.around(Patch.UNDRAFTED, Worker, "load_model", after=_mend)
    patches.around(
        Patch.PLACEHOLDERS, AsyncScheduler, "_update_after_schedule", after=drop_placeholders
    )


def drop_placeholders(scheduler: Any) -> None:
    if scheduler.num_spec_tokens:
        for request in scheduler.running:
            if request.request_id not in scheduler.prev_step_scheduled_req_ids:
                request.spec_token_ids = []


def _mend(worker: Any) -> None:
    if not worker.speculative_config or worker.use_v2_model_runner:
        return
    from everytoken_engine.compat.layers import gdn_layers

    layers: list[Any] = gdn_layers(worker.get_model())
    if not layers:
        return
    runner = worker.model_runner
    execute = runner.execute_model

    def execute_model(step: Any, *args: Any, **kwargs: Any) -> Any:
        settle(runner, step, layers)
        return execute(step, *args, **kwargs)

    patches = Patches()  # never closed
    patches.set(Patch.UNDRAFTED, runner, execute_model=execute_model)
    stock = inspect.getmodule(type(layers[0])._forward_core)
    if recur := getattr(stock, _RECURRENCE, None):
        gated = functools.partial(with_own_gates, recur, layers[0].prefix)
        patches.set(Patch.UNDRAFTED, stock, **{_RECURRENCE: gated})


def with_own_gates(recur: Any, layer: str, *, a: Any, b: Any, q: Any, **rest: Any) -> Any:
    """Stock has picked the drafted tokens' queries. Every layer has the same tokens."""
    from vllm.forward_context import get_forward_context

    if rest.get("num_accepted_tokens") is not None and q.shape[1] < len(a):
        tokens = get_forward_context().attn_metadata[layer].spec_token_indx
        a, b = a.index_select(0, tokens), b.index_select(0, tokens)
    return recur(a=a, b=b, q=q, **rest)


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
