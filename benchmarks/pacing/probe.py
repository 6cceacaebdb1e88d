"""A plugin for the benchmark's engine. It logs each step, and lets one engine be every variant.

The file that `SWITCH` names says whether the pacer is on, and what vLLM's own cap is.
"""

import json
import os
import time
from pathlib import Path

SWITCH, LOG = "PACING_BENCHMARK_SWITCH", "PACING_BENCHMARK_LOG"


def install(site):
    """Make it a plugin for any vLLM that has `site` on its path."""
    (info := site / "pacing_probe-0.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: pacing-probe\nVersion: 0\n")
    entry = f"[vllm.general_plugins]\npacing_probe = {__name__}:register\n"
    (info / "entry_points.txt").write_text(entry)


def register():
    from vllm.v1.core.sched.scheduler import Scheduler

    add_request = Scheduler.add_request

    def switch_and_add(scheduler, request):
        if hasattr(request, "everytoken_prompt"):  # or it is the plugin's proof
            _switch(scheduler)
        add_request(scheduler, request)

    Scheduler.add_request = switch_and_add


def _switch(scheduler):
    asked = json.loads(Path(os.environ[SWITCH]).read_text())
    if asked == getattr(scheduler, "pacing_switch", None):
        return
    if not hasattr(scheduler, "pacing_switch"):
        _log_steps(scheduler)
    scheduler.pacing_switch = asked
    scheduler.everytoken_paced.is_on = asked["is_paced"]
    scheduler.scheduler_config.long_prefill_token_threshold = asked["cap"]


def _log_steps(scheduler):
    log = open(os.environ[LOG], "a", buffering=1)  # noqa: SIM115
    schedule, launch, update = (
        scheduler.schedule,
        scheduler.get_grammar_bitmask,
        scheduler.update_from_output,
    )
    under_way = {}

    def schedule_and_note(*args, **kwargs):
        began = time.monotonic()
        output = schedule(*args, **kwargs)
        step = {"planned": began, "plan_s": time.monotonic() - began, "decoding": 0, "context": 0}
        step |= {"reads": [], "preempted": len(output.preempted_req_ids or ())}
        for name, tokens in output.num_scheduled_tokens.items():
            request = scheduler.requests[name]
            offset = request.num_computed_tokens - tokens
            if request.num_tokens - offset > 1:
                step["reads"].append([name, offset, tokens])
            else:
                step["decoding"] += tokens
                step["context"] += offset
        under_way[id(output)] = step
        return output

    def note_launch(output, *args, **kwargs):
        under_way.get(id(output), {})["launched"] = time.monotonic()
        return launch(output, *args, **kwargs)

    def note_result(output, *args, **kwargs):
        step = under_way.pop(id(output), None)
        if step and output.total_num_scheduled_tokens:
            log.write(json.dumps(step | {"ended": time.monotonic()}) + "\n")
        return update(output, *args, **kwargs)

    scheduler.schedule, scheduler.get_grammar_bitmask = schedule_and_note, note_launch
    scheduler.update_from_output = note_result
