"""vLLM's own schedulers under random traffic, with no model: a script answers each step.

It reaches what the CPU engine cannot: drafts on every version, and two steps under way at once.
A step takes 10 ms and 0.1 ms a token on the pacer's clock.
"""

import collections
import copy
import inspect
import logging
import random
from types import SimpleNamespace
from unittest import mock

import torch

from everytoken_engine.compat import pacing

BLOCK, DRAFTS = 256, 3


def config_of(folder):
    from vllm.config import SpeculativeConfig
    from vllm.engine.arg_utils import EngineArgs

    drafts = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_max": 3}
    config = EngineArgs(
        str(folder),
        dtype="float32",
        max_model_len=8192,
        max_num_batched_tokens=4096,
        max_num_seqs=12,
        block_size=BLOCK,
        enable_prefix_caching=True,
        skip_tokenizer_init=True,
    ).create_engine_config()
    config.speculative_config = SpeculativeConfig(  # which the CPU engine would have refused
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
        **drafts,
    )
    return config


def _groups():
    """Of the cache: one of attention, and one of recurrent states."""
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

    paged = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    state = {"block_size": BLOCK, "shapes": ((2 * BLOCK,),), "dtypes": (torch.float32,)}
    if hasattr(kv, "FullAttentionSpec"):  # before 0.36
        recurrent = kv.MambaSpec(**state, mamba_cache_mode="align", num_speculative_blocks=DRAFTS)
        specs = {"a": kv.FullAttentionSpec(**paged), "b": recurrent}
        return [kv.KVCacheGroupSpec([name], spec) for name, spec in specs.items()]
    layers = {
        "a": FullAttentionManager.layer_config(kv.AttentionSpec(**paged)),
        "b": MambaManager.layer_config(
            kv.MambaSpec(**state), enable_prefix_caching=True, num_speculative_blocks=DRAFTS
        ),
    }
    return [kv.KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]


def scheduler_for(config, *, is_hybrid, is_asynchronous, blocks):
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler, Scheduler
    from vllm.v1.structured_output import StructuredOutputManager

    config = copy.deepcopy(config)
    config.cache_config.num_gpu_blocks = blocks
    config.scheduler_config.async_scheduling = is_asynchronous
    if is_hybrid:
        config.cache_config.mamba_cache_mode = "align"
    return (AsyncScheduler if is_asynchronous else Scheduler)(
        vllm_config=config,
        kv_cache_config=kv.KVCacheConfig(blocks, [], _groups()[: 1 + is_hybrid]),
        structured_output_manager=StructuredOutputManager(config),
        block_size=BLOCK,
    )


class Script:
    def __init__(self, scheduler, max_gap_s, *, is_asynchronous, seed):
        from vllm.utils.hashing import sha256
        from vllm.v1.core import kv_cache_utils

        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
        self.scheduler, self.now, self.draw = scheduler, 0.0, random.Random(seed)
        self.paced = pacing.Paced(scheduler, max_gap_s, logging.getLogger(__name__))
        self.gaps_s, self.counts = [], collections.Counter()
        self._under_way, self._depth = collections.deque(), 1 + is_asynchronous

    def send(self, prompt, output, *, share="", grammar=None):
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
        from vllm.v1.request import Request

        self.counts["sent"] += 1
        request = Request(
            request_id=str(self.counts["sent"]),
            prompt_token_ids=prompt,
            sampling_params=SamplingParams(
                max_tokens=output,
                output_kind=RequestOutputKind.DELTA,
                structured_outputs=grammar and StructuredOutputsParams(regex="a"),
            ),
            pooling_params=None,
            trace_headers={pacing.SHARE_HEADER: share},
            block_hasher=self._hasher,
        )
        if grammar:
            request.structured_output_request.grammar = grammar
        self.paced.join(request)
        self.scheduler.add_request(request)
        return request

    def step(self):
        with mock.patch.object(pacing, "time", SimpleNamespace(monotonic=lambda: self.now)):
            streams = {r.request_id for r in self.scheduler.running if r.num_output_tokens}
            output = self.scheduler.schedule()
            requests = map(self.scheduler.requests.get, output.num_scheduled_tokens)
            gainers = {each.request_id for each in requests if not each.is_prefill_chunk}
            self._under_way.append((output, gainers, streams & gainers))
            if len(self._under_way) == self._depth:
                self._answer(*self._under_way.popleft())

    def _answer(self, output, gainers, streams):
        from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

        names, drafts = list(output.num_scheduled_tokens), output.scheduled_spec_decode_tokens
        took_s = 0.01 + 1e-4 * output.total_num_scheduled_tokens
        self.now += took_s
        self.gaps_s += [took_s] if streams else []
        self.counts.update(f"{len(each)} drafts" for each in drafts.values())
        self.counts["preemptions"] += len(output.preempted_req_ids or ())
        result = ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=[
                [9] * (name in gainers) * self.draw.randint(1, 1 + len(drafts.get(name, ())))
                for name in names
            ],
            **{"req_id_to_index": {name: at for at, name in enumerate(names)}}
            if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters
            else {},
        )
        self.scheduler.update_from_output(output, result)
        if self._depth == 1:
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, [[9] * DRAFTS] * len(names)))
