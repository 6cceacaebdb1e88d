"""Where the recorder of steps enters vLLM. These seams are the same in every version of ours.

The API server hands a request's tag to the engine's core in its trace headers, and fetches the
steps with the core's utility calls. Those reach every rank, on whatever host it runs.
"""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Hashable
from typing import Any

import msgspec
from fastapi import FastAPI

from everytoken_engine.compat import pacing
from everytoken_engine.compat.patches import Patch, Patches
from everytoken_engine.scheduling.events import Poll
from everytoken_engine.scheduling.prefixes import Prefixes
from everytoken_engine.scheduling.recorder import Load, Progress, Recorder
from everytoken_engine.scheduling.route import (
    StepsRoute,
    is_no_poll,
    share_of_request,
    tag_of_request,
    unless_dead,
)

_HEADER = "everytoken"  # its value is the tag, and the Unix time at which it was sent
_NO_TRAFFIC = "everytoken-proof"  # the ids of the plugin's own requests

OnFault = Callable[[Exception], None]


@functools.cache
def install(key: str, on_fault: OnFault) -> None:
    """It runs in every process. A failure patches nothing."""
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.input_processor import InputProcessor

    assign_id, build_stack = InputProcessor.assign_request_id, FastAPI.build_middleware_stack

    def assign_id_and_tag(request: Any) -> None:
        assign_id(request)
        mark = f"{tag_of_request.get()} {time.time()}"
        request.trace_headers = {**(request.trace_headers or {}), _HEADER: mark}
        if pacing.is_installed():
            request.trace_headers[pacing.SHARE_HEADER] = share_of_request.get()

    def build_stack_with_route(app: FastAPI) -> Any:
        logging.getLogger("uvicorn.access").addFilter(is_no_poll)
        return StepsRoute(build_stack(app), key=key, ask_ranks=functools.partial(_ask, app))

    with Patches() as patches:
        watch = functools.partial(_watch, on_fault=on_fault)
        patches.around(Patch.STEPS, Scheduler, "__init__", after=watch)
        patches.set(Patch.STEPS_CALL, EngineCore, everytoken_steps=_frame)
        patches.set(Patch.TAG, InputProcessor, assign_request_id=staticmethod(assign_id_and_tag))
        patches.set(Patch.STEPS_ROUTE, FastAPI, build_middleware_stack=build_stack_with_route)
        patches.pop_all()


async def _ask(app: FastAPI, poll: str) -> list[str | None]:
    engine = app.state.engine_client  # it is given after the stack is built
    client = engine.engine_core

    async def frames() -> list[str | None]:  # a bare gather logs a traceback when it is cancelled
        ask = functools.partial(client._call_utility_async, "everytoken_steps", poll)
        return [*await asyncio.gather(*(ask(engine=rank) for rank in client.core_engines))]

    return await unless_dead(frames(), is_dead=lambda: engine.errored)


def _frame(core: Any, poll: str) -> str | None:
    recorder: Recorder | None = getattr(core.scheduler, "everytoken_recorder", None)
    if recorder is None:
        return None
    frame = recorder.frame(msgspec.json.decode(poll, type=Poll), time.monotonic())
    frame.pacing = pacing.status_of(core.scheduler)
    return msgspec.json.encode(frame).decode()


def _recorder_for(scheduler: Any) -> Recorder:
    cache = scheduler.kv_cache_manager
    groups = cache.coordinator.single_type_managers
    recurrent = [
        each.kv_cache_group_id for each in groups if hasattr(each, "num_speculative_blocks")
    ]

    def has_state(block_hash: Hashable) -> bool:
        return cache.block_pool.get_cached_block(block_hash, recurrent) is not None

    return Recorder(
        rank=scheduler.parallel_config.data_parallel_index,
        places=getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs),
        budget=scheduler.max_num_scheduled_tokens,
        prefixes=Prefixes(
            hash_tokens=cache.block_pool.hash_block_size,
            block_tokens=scheduler.block_size,
            has_state=has_state if scheduler.need_mamba_block_aligned_split else None,
            drops_last_block=getattr(scheduler, "use_eagle", False),
        ),
    )


def _watch(scheduler: Any, *, on_fault: OnFault) -> None:
    """Wrap the methods of the scheduler itself, so that a subclass's own are covered.

    Whatever goes wrong on our side takes the wrappers off again, and the step goes on.
    """
    patches = Patches()

    def guarded(note: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            try:
                note(*args)
            except Exception as fault:
                patches.close()
                on_fault(fault)

        return call

    guarded(_wrap)(scheduler, patches, guarded)


def _wrap(scheduler: Any, patches: Patches, guarded: Callable[..., Callable[..., None]]) -> None:
    recorder, cache, clock = _recorder_for(scheduler), scheduler.kv_cache_manager, time.monotonic
    schedule, allocate = scheduler.schedule, cache.allocate_slots
    is_cache_full = False

    def before(method: str, note: Callable[[Any], None]) -> None:
        original, safe_note = getattr(scheduler, method), guarded(note)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if args:
                safe_note(args[0])
            return original(*args, **kwargs)

        patches.set(Patch.STEPS, scheduler, **{method: wrapper})

    def allocate_slots(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_cache_full
        if (blocks := allocate(*args, **kwargs)) is None:
            is_cache_full = True
        return blocks

    @guarded
    def note_plan(output: Any, began: float) -> None:
        running, waiting = scheduler.get_request_counts()
        lacks_cache = is_cache_full or pacing.is_short_of_cache(scheduler)
        load = Load(running, waiting, cache.usage, lacks_cache, pacing.has_prompts(scheduler))
        recorder.planned(id(output), output.num_scheduled_tokens, load, began)

    def schedule_and_note(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_cache_full
        began, is_cache_full = clock(), False
        output = schedule(*args, **kwargs)
        note_plan(output, began)
        return output

    def note_arrival(request: Any) -> None:
        headers = dict(request.trace_headers or {})
        tag, _, sent_at = headers.pop(_HEADER, "").partition(" ")
        request.trace_headers = headers or None  # or they would go back with every token
        if not tag and request.request_id.startswith(_NO_TRAFFIC):
            return
        params = request.sampling_params or request.pooling_params
        uses_cache = cache.enable_caching and not params.skip_reading_prefix_cache
        recorder.joined(
            request.request_id,
            tag=int(tag or 0),
            sent=clock() - (max(0.0, time.time() - float(sent_at)) if sent_at else 0.0),
            prompt=request.num_prompt_tokens,
            progress=lambda: Progress(
                computed=request.num_computed_tokens,
                known=request.num_tokens,
                hashes=request.block_hashes if uses_cache else None,
            ),
        )

    before("add_request", note_arrival)
    before("_preempt_request", lambda request: recorder.preempted(request.request_id))
    before("_free_request", lambda request: recorder.left(request.request_id, clock()))
    # The core asks for this right after it has launched a step.
    before("get_grammar_bitmask", lambda output: recorder.launched(id(output), clock()))
    before("update_from_output", lambda output: recorder.ended(id(output), clock()))
    patches.set(Patch.STEPS, cache, allocate_slots=allocate_slots)
    patches.set(Patch.STEPS, scheduler, schedule=schedule_and_note, everytoken_recorder=recorder)
