"""Where the pacer enters vLLM's scheduler. These seams are the same in every version of ours.

The scheduler has one place where it asks how much of a request to take, knowing what the cache
gave it: the cut that ends a hybrid model's chunks on blocks. The pacer's plan is applied there, for
every model. Besides that, the pacer only reorders the scheduler's two lists.

Requests join through the core. The proof's go straight to the scheduler, so they are neither paced
nor learnt from.
"""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from everytoken_engine import compat
from everytoken_engine.compat.patches import Patch, Patches
from everytoken_engine.scheduling.allowance import LEAST_TOKENS
from everytoken_engine.scheduling.events import Pacing
from everytoken_engine.scheduling.forecast import Shape
from everytoken_engine.scheduling.pacer import Batch, Pacer
from everytoken_engine.scheduling.shares import Prompt, Share
from everytoken_engine.settings import first_unsupported

SHARE_HEADER = "everytoken-share"  # among a request's trace headers: a tenant, and its weight
_CUT = "_mamba_block_aligned_split"
_QUEUES = ("waiting", "skipped_waiting", "kv_holding_waiting")  # a version has two of them


@functools.cache
def install(max_gap_s: float, logger: logging.Logger) -> None:
    """It runs in every process, and before the recorder's, whose wrappers may come off again."""
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    getattr(Scheduler, _CUT)
    add_request = EngineCore.add_request

    @functools.wraps(add_request)
    def join_and_add(core: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        core.scheduler.everytoken_paced.join(request)
        add_request(core, request, *args, **kwargs)

    def pace(scheduler: Any) -> None:
        Paced(scheduler, max_gap_s, logger)

    with Patches() as patches:
        patches.around(Patch.PACING, Scheduler, "__init__", after=pace)
        patches.set(Patch.PACING, EngineCore, add_request=join_and_add)
        patches.pop_all()


def is_installed() -> bool:
    return install.cache_info().currsize > 0


def status_of(scheduler: Any) -> Pacing | None:
    paced: Paced | None = getattr(scheduler, "everytoken_paced", None)
    return paced.pacer.status if paced and paced.is_on else None


def has_prompts(scheduler: Any) -> bool:
    """Whether any was ready to be read in the step that was paced last."""
    paced: Paced | None = getattr(scheduler, "everytoken_paced", None)
    return bool(paced and paced.is_on and paced.has_prompts)


def is_short_of_cache(scheduler: Any) -> bool:
    """The pacer keeps out a prompt that would not fit, so the cache never gets to refuse it."""
    return has_prompts(scheduler) and bool(scheduler.everytoken_paced.pacer.is_short_of_cache)


def _obstacle(config: Any) -> str | None:
    return first_unsupported(
        {
            "--no-enable-chunked-prefill": not config.scheduler_config.enable_chunked_prefill,
            "--scheduling-policy priority": config.scheduler_config.policy != "fcfs",
            "--pipeline-parallel-size": config.parallel_config.pipeline_parallel_size > 1,
            "--kv-transfer-config": config.kv_transfer_config is not None,
        }
    )


def _graph_tokens(config: Any) -> int:
    """The largest step with a prompt in it that a captured graph takes."""
    compilation = config.compilation_config
    if config.model_config.enforce_eager or not compilation.cudagraph_mode:
        return 0
    return int(compilation.max_cudagraph_capture_size or 0)


def _is_ready(request: Any) -> bool:
    """Whether it waits for its turn alone, and not for its grammar or for more of its input."""
    grammar = getattr(request.structured_output_request, "_grammar", None)
    if isinstance(grammar, Future) and not grammar.done():
        return False
    return not (request.resumable and request.status.name == "WAITING_FOR_STREAMING_REQ")


class Paced:
    """One scheduler, and the `pacer.Engine` that it is. A fault of ours leaves it stock."""

    def __init__(self, scheduler: Any, max_gap_s: float, logger: logging.Logger) -> None:
        if obstacle := _obstacle(scheduler.vllm_config):
            raise ValueError(f"--max-gap (EVERYTOKEN_MAX_GAP) cannot be served: {obstacle}")
        self._scheduler, self._cache = scheduler, scheduler.kv_cache_manager
        self._logger = logger
        self._schedule, self._update = scheduler.schedule, scheduler.update_from_output
        self._stock_cut = getattr(scheduler, _CUT)
        self._is_hybrid = scheduler.need_mamba_block_aligned_split
        self._least_tokens = max(1, getattr(scheduler, "prefill_chunk_alignment", 1))
        if self._is_hybrid and compat.part_name() != "v0_35":
            self._least_tokens = scheduler.cache_config.block_size
        groups = self._cache.coordinator.single_type_managers
        recurrent = [group for group in groups if hasattr(group, "num_speculative_blocks")]
        self._state_blocks = sum(2 + group.num_speculative_blocks for group in recurrent)
        self._block_sizes = [group.block_size for group in groups if group not in recurrent]
        self.hash_tokens: int = self._cache.block_pool.hash_block_size
        self.pacer = Pacer(
            max_gap_s,
            self,
            graph_tokens=_graph_tokens(scheduler.vllm_config),
            say=functools.partial(logger.warning, "everytoken: %s"),
        )
        self.is_on = True
        self._has_traffic = self.has_prompts = False
        self._plan: dict[Prompt, int] = {}
        self._offered: list[Prompt] = []
        Patches().set(
            Patch.PACING,
            scheduler,
            schedule=self._schedule_paced,
            update_from_output=self._note_result,
            everytoken_paced=self,
            **{_CUT: self._grant},
        )
        logger.info("everytoken: prompts are paced, for gaps of at most %g ms", 1e3 * max_gap_s)
        if self._is_hybrid and self._least_tokens > LEAST_TOKENS:
            logger.warning(
                "everytoken: with a hybrid model's prefix cache, the smallest step of vLLM %s is a "
                "block of %d tokens, so no gap is shorter than that takes. From 0.35 it can be",
                compat.version(),
                self._least_tokens,
            )

    def join(self, request: Any) -> None:
        headers = dict(request.trace_headers or {})
        tenant, _, weight = headers.pop(SHARE_HEADER, "").partition(" ")
        request.trace_headers = headers or None
        params = request.sampling_params
        request.everytoken_prompt = self.pacer.prompt(
            request.request_id,
            Share(tenant, float(weight or 1)),
            is_stream=params is not None and params.output_kind.name != "FINAL_ONLY",
        )
        self._has_traffic = True

    def blocks_for(self, tokens: int) -> int:
        return self._state_blocks + sum(-(-tokens // size) for size in self._block_sizes)

    def cached_tokens(self, prompt: Prompt) -> int:
        request, cache = self._scheduler.requests[prompt.name], self._cache
        if request.num_computed_tokens or not prompt.hashes:
            return int(request.num_computed_tokens)
        with _set(cache, "log_stats", False):  # or 0.18.1 would count it as a query
            return int(cache.get_computed_blocks(request)[1])

    def cut(self, prompt: Prompt, tokens: int) -> int:
        scheduler, least = self._scheduler, self._least_tokens
        request = scheduler.requests[prompt.name]
        if tokens < prompt.unread:
            tokens = min(prompt.unread, max(least, tokens - tokens % least))
        if scheduler.scheduler_config.disable_chunked_mm_input:
            for item in request.mm_features or ():
                start = item.mm_position.offset - prompt.offset
                if start < tokens < start + item.mm_position.length:
                    tokens = start if start > 0 else start + item.mm_position.length
        if not self._is_hybrid:
            return tokens
        # From 0.35 it goes below a block if it finds the step's whole budget to be that small.
        with _set(scheduler, "max_num_scheduled_tokens", tokens):
            cached = prompt.offset - request.num_computed_tokens
            return int(self._stock_cut(request, tokens, cached))

    def _schedule_paced(self, *args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        batch = self._guarded(self._plan_step) if self._has_traffic else None
        if batch is None:
            return self._schedule(*args, **kwargs)
        with _set(self._scheduler, "need_mamba_block_aligned_split", True):
            output = self._schedule(*args, **kwargs)
        self._guarded(self._note_plan, output, batch, began)
        return output

    def _note_result(self, output: Any, *args: Any, **kwargs: Any) -> Any:
        self._guarded(self.pacer.ended, id(output), time.monotonic())
        return self._update(output, *args, **kwargs)

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        if not self.is_on:
            return None
        try:
            return work(*args)
        except Exception:
            self.is_on = False
            self._logger.exception("everytoken: the pacer failed, so prompts are no longer paced")
            return None

    def _plan_step(self) -> Batch:
        scheduler = self._scheduler
        decoders, readers = [], []
        decoding = context = streams = 0
        for request in scheduler.running:
            if request.num_tokens - request.num_computed_tokens > 1:
                readers.append(request)
            else:
                decoders.append(request)
                decoding += 1 + len(request.spec_token_ids)
                context += request.num_computed_tokens
                streams += request.everytoken_prompt.is_stream
        if readers:  # the last is the first to be preempted, and to find the budget spent
            scheduler.running[:] = decoders + readers
        places = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        batch = Batch(
            decodes=Shape(decoding, context),
            streams=streams,
            budget=scheduler.max_num_scheduled_tokens,
            places=places - len(scheduler.running),
            free_blocks=self._cache.block_pool.get_num_free_blocks(),
        )
        prompts = [self._prompt_of(request, is_admitted=True) for request in readers]
        if batch.places > 0:
            waiting = itertools.chain(*(getattr(scheduler, name, ()) for name in _QUEUES))
            ready = filter(_is_ready, waiting)
            prompts += [self._prompt_of(request, is_admitted=False) for request in ready]
        self.has_prompts = bool(prompts)
        self._plan, self._offered = self.pacer.plan(batch, prompts), []
        for prompt in reversed(self._plan):
            if not prompt.is_admitted:
                with contextlib.suppress(ValueError):  # it is in a queue that goes first anyway
                    scheduler.waiting.remove_request(request := scheduler.requests[prompt.name])
                    scheduler.waiting.prepend_request(request)
        return batch

    def _prompt_of(self, request: Any, *, is_admitted: bool) -> Prompt:
        prompt: Prompt = request.everytoken_prompt
        is_new = prompt.length != request.num_tokens or prompt.is_admitted != is_admitted
        prompt.length, prompt.is_admitted = request.num_tokens, is_admitted
        if is_new:
            params = request.sampling_params or request.pooling_params
            uses_cache = self._cache.enable_caching and not params.skip_reading_prefix_cache
            prompt.hashes = request.block_hashes if uses_cache else ()
            prompt.was_preempted = request.num_output_tokens > 0
            is_asked = getattr(params, "prompt_logprobs", None) is not None
            prompt.is_scored = is_asked and not prompt.was_preempted
        if is_admitted:
            prompt.offset = request.num_computed_tokens
        elif is_new:
            prompt.offset = self.cached_tokens(prompt)
        return prompt

    def _grant(self, request: Any, tokens: int, *cached: int) -> int:
        """Given 0, the scheduler passes over a running request, and stops at a waiting one."""
        if self._has_traffic and (cached or request.num_tokens - request.num_computed_tokens > 1):
            granted: int | None = self._guarded(self._planned_tokens, request, tokens, cached)
            if granted is not None:
                return granted
        return int(self._stock_cut(request, tokens, *cached)) if self._is_hybrid else tokens

    def _planned_tokens(self, request: Any, tokens: int, cached: tuple[int, ...]) -> int | None:
        prompt, waiting = request.everytoken_prompt, self._scheduler.waiting
        most = self._plan.pop(prompt, 0)
        if cached and not most and not (waiting and waiting.peek_request() is request):
            # It was set aside, as for its grammar, and now stands before all who were to be let in.
            displaced = next((each for each in self._plan if not each.is_admitted), prompt)
            most = self._plan.pop(displaced, 0)
        if not (most and tokens):
            return 0
        prompt.length, prompt.offset = request.num_tokens, request.num_computed_tokens + sum(cached)
        self._offered.append(prompt)
        if most >= min(tokens, prompt.unread):
            return None
        return min(tokens, self.cut(prompt, most))

    def _note_plan(self, output: Any, batch: Batch, began: float) -> None:
        given = output.num_scheduled_tokens
        reads = {prompt: given[prompt.name] for prompt in self._offered if prompt.name in given}
        decoding = output.total_num_scheduled_tokens - sum(reads.values())
        batch = batch._replace(decodes=Shape(decoding, batch.decodes.context if decoding else 0))
        has_images = bool(output.scheduled_encoder_inputs)
        self.pacer.planned(id(output), batch, reads, began, has_images=has_images)


@contextlib.contextmanager
def _set(owner: Any, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
