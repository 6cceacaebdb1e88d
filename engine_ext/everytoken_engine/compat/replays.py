"""`replays`: a decode step that repeats the last one is played from a recording.

vLLM 0.36 keeps each request's length, last token and sampling state on the card. So while the same
requests decode, every step launches the same kernels on the same arguments. Its own graph holds the
model alone, and the launches around that take the host longer than a small model's step takes the
card.

Only the lengths that the host keeps differ between such steps. Those are read by other attention
backends, by a forward pass outside a whole graph, and by users' logits processors, so none of
these is recorded. Nor is FlashInfer's sampler, which takes its random numbers from the host.
"""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from vllm import forward_context

from everytoken_engine import compat
from everytoken_engine.compat.patches import Patch, Patches
from everytoken_kernels.recording import Recording, Studio, Unrecordable, between_launches

OnFailure = Callable[[str, Exception], None]  # names the steps that were not recorded

MOST_REQUESTS = 16  # with more, the card is the slower
MOST_ROWS = 64  # of logits, which a recording keeps outside the memory that vLLM has counted
PATIENCE = 4  # steps that repeat before one is recorded, which costs about two steps on the host
LASTING = 32  # after a batch of so many steps, the next is recorded as soon as it repeats


def features(worker: Any) -> dict[str, object]:
    """What rules it out, and whether each is on."""
    if not compat.version().startswith("0.36."):
        return {f"vLLM {compat.version()}": True}
    from vllm.utils.platform_utils import is_uva_available
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    config = worker.vllm_config
    sampler, drafting = worker.model_runner.sampler, config.speculative_config
    graphs = config.compilation_config.cudagraph_mode
    return {
        "a host whose memory the card cannot read": worker.device.type == "cuda"
        and not is_uva_available(),
        "this card": worker.device.type != "cuda" or torch.version.hip,
        "a server without whole graphs": not graphs.has_full_cudagraphs(),
        "more than one rank": config.parallel_config.world_size_across_dp > 1,
        "this sampler": type(sampler) is not Sampler
        or sampler.trace_replay_state
        or sampler.return_sampling_mask,
        "a logits processor": len(getattr(sampler, "logits_processors", ())) > 3,  # vLLM's own
        "this drafter": drafting
        and (drafting.method != "mtp" or drafting.draft_sample_method != "greedy"),
        "a connector": config.ec_transfer_config or config.aux_output_config.enabled,
    }


def _batch(planned: Any) -> object:
    """What two steps must share. None for a step that does more than decode."""
    if (
        not 0 < len(planned.num_scheduled_tokens) <= MOST_REQUESTS
        or planned.total_num_scheduled_tokens > MOST_ROWS
        or planned.scheduled_new_reqs
        or planned.finished_req_ids
        or planned.preempted_req_ids
        or planned.kv_cache_block_copies
        or planned.mamba_prefill_checkpoints
        or planned.scheduled_encoder_inputs
        or planned.encoder_input_updates
        or planned.free_encoder_mm_hashes
        or planned.has_structured_output_requests
    ):
        return None
    drafts = {name: len(each) for name, each in planned.scheduled_spec_decode_tokens.items()}
    proposed = 0 if planned.skip_drafts else planned.num_spec_tokens_to_schedule
    return list(planned.num_scheduled_tokens.items()), drafts, proposed


def _has_new_pages(planned: Any) -> bool:
    return bool(any(planned.scheduled_cached_reqs.new_block_ids) or planned.new_block_ids_to_zero)


def _refuse_forward(*args: object, **kwargs: object) -> NoReturn:
    raise Unrecordable("the model ran outside a whole graph")


class Replays:
    played = 0

    def __init__(self, worker: Any, patches: Patches, on_failure: OnFailure) -> None:
        self._on_failure = on_failure
        self._runner = runner = worker.model_runner
        self._execute, self._sample = runner.execute_model, runner.sample_tokens
        self._studio = Studio()
        self._pool_rows = 0  # the most that its pool has held
        self._batch: object = None
        self._repeats, self._patience = 0, PATIENCE
        self._page_counts: Any = None  # the one of vLLM's buffers for them that is recorded
        self._recording: Recording | None = None  # the last one, which keeps the pool
        self._refused: set[int] = set()  # counts of requests
        self._output: Any = None  # of the last step that was played
        self._is_played = False
        patches.set(
            Patch.REPLAYS,
            runner,
            execute_model=self.execute_model,
            sample_tokens=self.sample_tokens,
        )

    def execute_model(self, planned: Any, *args: Any, **kwargs: Any) -> Any:
        is_refused = len(planned.num_scheduled_tokens) in self._refused
        batch = None if is_refused or kwargs.get("dummy_run") else _batch(planned)
        if batch and batch == self._batch:
            self._repeats += 1
        else:
            if self._repeats:
                self._patience = 1 if self._repeats >= LASTING else PATIENCE
            self._batch, self._repeats, self._is_played = batch, 0, False
        if _has_new_pages(planned):
            if self._is_played:
                self._add_pages(planned)
        elif not self._is_played and self._repeats >= self._patience:
            self._is_played = self._record(planned)
        if self._is_played:
            return self._play()
        output = self._execute(planned, *args, **kwargs)
        if batch and self._runner.execute_model_state.input_batch.has_prefill:
            self._batch = None
        return output

    def sample_tokens(self, grammar: Any) -> Any:
        if self._is_played:
            return self._output
        if not self._batch or self._repeats < self._patience - 1:
            return self._sample(grammar)
        with Patches() as patches:  # so that it sets up nothing for the first time in a capture
            patches.set(Patch.RECORDING, self._runner.sampler, use_flashinfer=False)
            return self._sample(grammar)

    def stop(self) -> None:
        self._refused.update(range(MOST_REQUESTS + 1))

    @torch.inference_mode()
    def _add_pages(self, planned: Any) -> None:
        """A step that still runs may see the larger counts, but reads no page past its end."""
        self._runner.update_requests(planned)
        self._runner.block_tables.apply_staged_writes()
        counts = self._runner.block_tables.num_blocks
        while counts.gpu.data_ptr() != self._page_counts.data_ptr():  # its buffers take turns
            counts.copy_to_uva()

    def _play(self) -> None:
        assert self._recording
        if self._output:  # its tokens are copied to the host from tensors that this step writes
            self._runner.main_stream.wait_event(self._output.copy_event)
        self._recording.play()
        self.played += 1

    def _record(self, planned: Any) -> bool:
        from vllm.v1.worker.gpu import model_runner

        count = len(planned.num_scheduled_tokens)
        copy_out, runner = model_runner.AsyncOutput, self._runner

        def copy_out_later(*, model_runner_output: Any, **others: Any) -> None:
            def start() -> None:
                self._output = copy_out(
                    model_runner_output=copy.copy(model_runner_output), **others
                )

            between_launches(start)

        rows = planned.total_num_scheduled_tokens
        if rows > self._pool_rows:  # or the old pool would keep blocks that are too small
            self._pool_rows, self._studio.pool = rows, torch.cuda.graph_pool_handle()
        recording = Recording(self._studio)
        try:
            with Patches() as patches, recording.capturing():
                patches.set(Patch.RECORDING, model_runner, AsyncOutput=copy_out_later)
                patches.set(Patch.RECORDING, runner.sampler, use_flashinfer=False)
                patches.set(
                    Patch.RECORDING, forward_context, create_forward_context=_refuse_forward
                )
                self._execute(planned)
                self._sample(None)
        except Exception as failure:  # nothing has run on the card, so stock can take the step
            self._on_failure(f"steps of {count} requests", failure)
            self._refused.add(count)
            self._pool_rows = 0  # a pool ends with its last graph
            return False
        self._recording, self._page_counts = recording, runner.block_tables.num_blocks.gpu
        return True
