"""A vLLM plugin for this benchmark alone, so that one start of the engine serves every case.

A request's `vllm_xargs` sets the scheduler's own limits, which its flags set at the start. It can
also take the recorder's hooks out of the steps, and have the steps timed.
"""

import json
import time
from pathlib import Path

_HOOKS_OF_A_STEP = ("schedule", "get_grammar_bitmask", "update_from_output")


class _Levers:
    def __init__(self, scheduler):
        self._scheduler, self._cache = scheduler, scheduler.kv_cache_manager
        self._hooks = {name: getattr(scheduler, name) for name in _HOOKS_OF_A_STEP}
        self._allocate = self._cache.allocate_slots
        self._most_tokens = scheduler.max_num_scheduled_tokens
        self._times_file, self._times, self._host_s = None, [], 0.0

    def pull(self, *, budget, places, threshold, is_recording, times_file):
        scheduler = self._scheduler
        recorder = scheduler.everytoken_recorder
        budget = min(budget, self._most_tokens)
        places = min(places, scheduler.scheduler_config.max_num_seqs)
        recorder._budget = scheduler.max_num_scheduled_tokens = budget
        recorder._places = scheduler.max_num_running_reqs = scheduler.max_num_active_reqs = places
        scheduler.scheduler_config.long_prefill_token_threshold = threshold

        if self._times_file:
            Path(self._times_file).write_text(json.dumps(self._times))
        self._times_file, self._times = times_file, []
        for name, hook in self._hooks.items():
            call = hook if is_recording else getattr(type(scheduler), name).__get__(scheduler)
            setattr(scheduler, name, self._timed(call, name) if times_file else call)
        stock = type(self._cache).allocate_slots.__get__(self._cache)
        self._cache.allocate_slots = self._allocate if is_recording else stock

    def _timed(self, call, name):
        """For each step: its requests, its end, and the time spent in the scheduler."""

        def timed(*args, **kwargs):
            began = time.perf_counter()
            result = call(*args, **kwargs)
            self._host_s += time.perf_counter() - began
            if name == "update_from_output":
                self._times.append((len(args[0].num_scheduled_tokens), began, self._host_s))
                self._host_s = 0.0
            return result

        return timed


def register():
    from vllm.v1.core.sched.scheduler import Scheduler

    if hasattr(Scheduler, "levers"):
        return
    add_request = Scheduler.add_request

    def add_request_and_pull(scheduler, request):
        if asked := (request.sampling_params.extra_args or {}).get("levers"):
            scheduler.levers = scheduler.levers or _Levers(scheduler)
            scheduler.levers.pull(**json.loads(asked))
        add_request(scheduler, request)

    Scheduler.levers, Scheduler.add_request = None, add_request_and_pull
