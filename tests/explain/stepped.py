"""Real vLLM in this process, with the plugin's recorder, on a clock that counts steps and tokens.

vLLM decides every step, and a tiny model runs it. No load on the machine changes a figure.
"""

import functools
import gc
import logging
import os
import random
from types import SimpleNamespace

import msgspec

from everytoken.store.steps import decode_frame
from everytoken_engine.compat import pacing, scheduler
from everytoken_engine.scheduling.route import tag_of_request
from tests.explain.scheduler import served

STEP_S, TOKEN_S, BLOCK = 0.05, 0.002, 128
_VOCABULARY = range(8, 64)
_OPTIONS = {"dtype": "float32", "max_model_len": 2048, "max_num_batched_tokens": 2048}
_OPTIONS |= {"max_num_seqs": 16, "block_size": BLOCK, "num_gpu_blocks_override": 128}
_OPTIONS |= {"enable_prefix_caching": True, "language_model_only": True}

clock = SimpleNamespace(now=0.0)
scheduler.time = pacing.time = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
gc.collect = lambda *_: 0  # vLLM's collections take seconds at each start
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "EVERYTOKEN_STEPS_KEY": "tests"}


def serve(model, requests, *, max_gap=None, **options):
    """The traces and steps of a new engine. `options` are vLLM's flags, and `max_gap` is ours."""
    from vllm import LLM

    engine = LLM(str(model), **_OPTIONS | options).llm_engine
    core = engine.engine_core.engine_core
    own = core.scheduler
    if max_gap:  # as EVERYTOKEN_MAX_GAP would, but for this engine alone
        paced = pacing.Paced(own, max_gap, logging.getLogger(__name__))
        own.add_request = functools.partial(_after, paced.join, own.add_request)
    own.update_from_output = functools.partial(_after, _tick, own.update_from_output)
    by_id = {request.id: request for request in requests}
    coming = sorted(requests, key=lambda request: request.at)
    clock.now = 0.0
    while (is_busy := engine.has_unfinished_requests()) or coming:
        now = clock.now if is_busy else max(clock.now, coming[0].at)
        while coming and coming[0].at <= now:
            clock.now = coming[0].at
            _add(engine, coming.pop(0))
        clock.now = now
        if gone := [each.id for each in requests if each.leaves_at <= now]:
            engine.abort_request(gone)
        for output in engine.step():
            request = by_id[output.request_id]
            request.cached = output.num_cached_tokens or 0
            request.times += [clock.now] * sum(len(each.token_ids) for each in output.outputs)
    frames, cursors = [], {}
    while not frames or frames[-1].has_more:
        poll = msgspec.json.encode({"cursors": cursors, "since_s": 1e9}).decode()
        frames.append(frame := decode_frame(core.everytoken_steps(poll)))
        cursors[frame.run] = frame.next
    return served(requests, frames)


def _add(engine, request):
    """Its `document` is a name and a length."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    name, length = request.document or ("", 0)
    prompt = random.Random(name).choices(_VOCABULARY, k=length)
    prompt += random.Random(request.id).choices(_VOCABULARY, k=request.prompt - length)
    params = SamplingParams(
        n=request.choices,
        max_tokens=request.output // request.choices,
        ignore_eos=True,
        output_kind=RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY,
    )
    request.times = []
    tag_of_request.set(request.tag)
    engine.add_request(request.id, {"prompt_token_ids": prompt}, params, priority=request.priority)


def _tick(step, *_):
    if tokens := step.total_num_scheduled_tokens:
        clock.now += STEP_S + TOKEN_S * tokens


def _after(first, then, *arguments):
    first(*arguments)
    return then(*arguments)
