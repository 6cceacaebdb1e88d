"""A vLLM plugin for this benchmark alone: it logs what the scheduler ran in each step.

It changes nothing that the scheduler decides. The log's first line describes the KV cache.
"""

import json
import os
import time

VARIABLE = "SCHEDULER_LOG"


def register() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    if getattr(Scheduler, "is_logged", False):
        return
    Scheduler.is_logged = True
    schedule, accept_output = Scheduler.schedule, Scheduler.update_from_output
    planned = {}  # with asynchronous scheduling, two steps are under way at once
    log = None

    def logged_schedule(scheduler, *args, **kwargs):
        began_at = time.time()
        output = schedule(scheduler, *args, **kwargs)
        reading, decoding = {}, []
        for name, tokens in output.num_scheduled_tokens.items():
            request = scheduler.requests[name]
            if tokens > 1 or request.num_computed_tokens <= request.num_prompt_tokens:
                reading[name] = [request.num_computed_tokens - tokens, tokens]
            else:
                decoding.append(name)
        planned[id(output)] = {
            "began_at": began_at,
            "reading": reading,
            "decoding": decoding,
            "preempted": sorted(output.preempted_req_ids or ()),
        }
        return output

    def logged_output(scheduler, output, *args, **kwargs):
        nonlocal log
        if log is None:
            log = open(os.environ[VARIABLE], "w", buffering=1)  # noqa: SIM115
            print(json.dumps({"block_tokens": scheduler.cache_config.block_size}), file=log)
        if step := planned.pop(id(output), None):
            print(json.dumps({**step, "ended_at": time.time()}), file=log)
        return accept_output(scheduler, output, *args, **kwargs)

    Scheduler.schedule, Scheduler.update_from_output = logged_schedule, logged_output
