"""Run real vLLM from this process, and save its logprobs and the names of the kernels that ran.

Usage: python -m tests.plugin.generate MODEL_FOLDER RESULT_FILE [OPTIONS_AS_JSON]

The options are vLLM's arguments, `transposed`, which is "all" or "squares", `compare_replays`, and
`warm_up`, which asks in the interpreter for what a card always does.
"""

import importlib.metadata
import itertools
import json
import os
import random
import sys
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
if importlib.metadata.version("vllm").startswith(("0.18", "0.21")):  # which trace the model
    os.environ["TORCHDYNAMO_DISABLE"] = "0"

from tests.kernels.interpreter import adjust_the_interpreter
from tests.plugin import pictures, stand_ins, watcher

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if INTERPRETED:
    ENGINE = {"dtype": "float16", "max_model_len": 128, "max_num_batched_tokens": 96}
    ENGINE |= {"max_num_seqs": 4, "block_size": 16}
    ALONE, MIXED, NEW_TOKENS = [100], [5, 47, 70], 3
else:
    ENGINE = {"dtype": "bfloat16", "max_model_len": 8192, "max_num_batched_tokens": 2048}
    ENGINE |= {"max_num_seqs": 32, "gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 5 << 28}
    ENGINE |= {"additional_config": {"gdn_prefill_backend": "triton"}}
    # Prompts end on and around pages and chunks. Nineteen rows leave padding in a graph.
    ALONE, MIXED, NEW_TOKENS = [4700], [2, 783, 784, 831, 832, 1552, 3000, *range(17, 600, 50)], 48
ENGINE |= {"language_model_only": True, "max_logprobs": -1, "disable_log_stats": False}
ENGINE |= {"worker_extension_cls": "tests.plugin.watcher.Watcher"}


class Client:
    def __init__(self, llm, *, temperature):
        self.llm, self.temperature = llm, temperature
        self.vocabulary = llm.llm_engine.model_config.get_vocab_size()

    def words(self, count):
        return random.Random(count).choices(range(8, self.vocabulary), k=count)

    def ask(self, prompts, **more):
        from vllm import SamplingParams

        sampling = [
            SamplingParams(
                temperature=self.temperature,
                seed=row if self.temperature else None,
                # Rows end at different steps, so the batch shrinks through several graphs.
                max_tokens=NEW_TOKENS - row % 20 * (not INTERPRETED) * 2,
                ignore_eos=True,
                logprobs=self.vocabulary,
            )
            for row in range(len(prompts))
        ]
        requests = [{"prompt_token_ids": prompt, **more} for prompt in prompts]
        return [
            {
                "prompt": list(reply.prompt_token_ids),
                "cached": reply.num_cached_tokens,
                "tokens": list(reply.outputs[0].token_ids),
                "logprobs": [
                    [step[token].logprob for token in range(self.vocabulary)]
                    for step in reply.outputs[0].logprobs
                ],
            }
            for reply in self.llm.generate(requests, sampling, use_tqdm=False)
        ]

    def batches(self):
        config = self.llm.llm_engine.vllm_config
        batches = {"alone": self.ask([self.words(length) for length in ALONE])}
        batches["mixed"] = self.ask([self.words(length) for length in MIXED])
        if not INTERPRETED:  # each has a step, and so a graph, to itself
            batches["brief"] = [self.ask([self.words(length)])[0] for length in (20, 50, 61)]
        if config.cache_config.enable_prefix_caching:
            [first] = batches["alone"]
            # In a prompt, the reference would take that token for a picture.
            answer = [token + (token == pictures.PAD) for token in first["tokens"]]
            batches["turn"] = self.ask([first["prompt"] + answer + self.words(11)])
        if not INTERPRETED and getattr(config.cache_config, "prefix_match_unit", None):
            prompt = self.words(150)  # one graph saves its state, and the next resumes from that
            batches["brief turn"] = self.ask([prompt]) + self.ask([prompt + self.words(70)])
        if (media := config.model_config.multimodal_config) and not media.language_model_only:
            prompt = [*self.words(9), *pictures.PLACEHOLDER, *self.words(13)]
            batches["image"] = self.ask([prompt], multi_modal_data={"image": pictures.picture()})
        return batches

    def vary_sampling(self):
        """Requests that only the sampler's kernels tell apart, and the shortest prompt."""
        from vllm import SamplingParams

        kinds = [{"temperature": 0, "logprobs": 0}, {"top_k": 20, "logprobs": 2}]
        kinds += [{"top_p": 0.9, "logprobs": 15}, {"top_k": 20, "top_p": 0.9, "logprobs": 20}]
        kinds += [{"temperature": 0.7}]
        rows = min(ENGINE["max_num_seqs"], 17)
        for batch in [*([kind] * rows for kind in kinds), kinds]:
            sampling = [SamplingParams(max_tokens=2, ignore_eos=True, **kind) for kind in batch]
            prompts = [{"prompt_token_ids": self.words(2)}] * len(batch)
            self.llm.generate(prompts, sampling, use_tqdm=False)
        self.ask([self.words(1)])

    def long_answers(self):
        """Batches that last, shrink and cross a page, with each kind of sampling."""
        from vllm import SamplingParams

        kinds = [{"temperature": 0}, {"temperature": 0.7, "top_k": 20, "top_p": 0.9}]
        kinds += [{"min_p": 0.1, "presence_penalty": 1.5, "repetition_penalty": 1.2}]
        kinds += [{"min_tokens": 15, "stop_token_ids": list(range(100)), "logit_bias": {300: 4}}]
        page = self.llm.llm_engine.vllm_config.cache_config.block_size
        answers = []
        for batch in (kinds[:1], kinds[1:2], kinds):
            sampling = [
                SamplingParams(max_tokens=30 + 25 * row, seed=row, logprobs=2, **kind)
                for row, kind in enumerate(batch)
            ]
            prompts = [
                {"prompt_token_ids": self.words(page - 20 - row)} for row in range(len(batch))
            ]
            self.llm.reset_prefix_cache()
            for reply in self.llm.generate(prompts, sampling, use_tqdm=False):
                answers.append([reply.outputs[0].token_ids, reply.outputs[0].cumulative_logprob])
        return answers


def take_all_for_streams():
    """`LLM` streams nothing, so the pacer would have nobody to protect."""
    from everytoken_engine.scheduling.pacer import Pacer

    prompt = Pacer.prompt
    Pacer.prompt = lambda *args, is_stream: prompt(*args, is_stream=True)


def paced_steps(llm):
    paced = getattr(llm.llm_engine.engine_core.engine_core.scheduler, "everytoken_paced", None)
    return paced.pacer.status.steps if paced and paced.is_on else 0


def steps_by_accepted_drafts(llm):
    found = {metric.name.partition("spec_decode_num_")[2]: metric for metric in llm.get_metrics()}
    if "drafts" not in found:
        return []
    at_least = [found["drafts"].value, *found["accepted_tokens_per_pos"].values, 0]
    return [more - fewer for more, fewer in itertools.pairwise(at_least)]


def main(model, result_file, options="{}"):
    options = json.loads(options)
    warm_up = options.pop("warm_up", False)
    if INTERPRETED:
        stand_ins.run_as_on_a_card(warm_up=warm_up)
        stand_ins.run_experts_in_pytorch()
        adjust_the_interpreter()
        watcher.note_interpreted_launches()
    if transposed := options.pop("transposed", None):
        stand_ins.store_weights_transposed(only_squares=transposed == "squares")
    take_all_for_streams()
    compares_replays = options.pop("compare_replays", False)
    from vllm import LLM

    llm = LLM(model, **ENGINE | options)
    # Greedy answers would accept every draft or none.
    client = Client(llm, temperature=float("speculative_config" in options))
    llm.collective_rpc("start_watching")
    proved = llm.collective_rpc("count_lone_prompts")[0]
    result = {"batches": client.batches(), "accepted": steps_by_accepted_drafts(llm)}
    result["lone_prompts"] = llm.collective_rpc("count_lone_prompts")[0] - proved
    result["warmed_up"] = (warm_up or not INTERPRETED) and "EVERYTOKEN_KERNELS" in os.environ
    if result["warmed_up"] and (not INTERPRETED or "speculative_config" in options):
        client.vary_sampling()
    seen = llm.collective_rpc("stop_watching")
    result |= {key: sorted({name for rank in seen for name in rank[key]}) for key in seen[0]}
    result["paced_steps"] = paced_steps(llm)
    if compares_replays:
        result["with_replays"] = client.long_answers()
        [result["replayed"]] = llm.collective_rpc("stop_replays")
        result["without_replays"] = client.long_answers()
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
