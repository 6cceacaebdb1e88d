"""A vLLM plugin for tests: `vllm_xargs={"script": "1,2,3"}` dictates a request's token ids.

The script repeats until it reaches an end token or `max_tokens`. Only sampling is overridden:
the model still runs, and detokenizing, parsing and framing are the engine's own.

/v1/messages takes no `vllm_xargs`. So `SCRIPT_FOR_97=1,2,3` in the engine's environment scripts
each request whose `max_tokens` is 97.
"""

import os


def register():
    from vllm.v1.core.sched.scheduler import Scheduler

    accept_output = Scheduler.update_from_output

    def accept_scripted_output(scheduler, scheduled, output):
        for request_id, sampled in zip(output.req_ids, output.sampled_token_ids, strict=False):
            request = scheduler.requests.get(request_id)
            if sampled and request is not None and (script := _script_of(request)):
                sampled[:] = [script[request.num_output_tokens % len(script)]]
        return accept_output(scheduler, scheduled, output)

    Scheduler.update_from_output = accept_scripted_output


def _script_of(request):
    extras = request.sampling_params.extra_args or {}
    script = extras.get("script") or os.environ.get(f"SCRIPT_FOR_{request.max_tokens}", "")
    return [int(token) for token in str(script).split(",") if token]
