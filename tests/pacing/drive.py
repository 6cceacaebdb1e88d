"""Give real vLLM the same traffic unpaced and paced, in this process, and save what it did.

A step takes 10 ms and 1 ms a token on the pacer's clock, so no load on the machine matters.

Usage: python -m tests.pacing.drive qwen|llama FOLDER [OPTIONS_AS_JSON]
"""

import json
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "EVERYTOKEN_MAX_GAP": "0.1"}

from tests.plugin import small_models

BLOCK = 128
ENGINE = {"dtype": "float32", "max_model_len": 2048, "max_num_batched_tokens": 1024}
ENGINE |= {"max_num_seqs": 8, "block_size": BLOCK, "enable_prefix_caching": True}
ENGINE |= {"language_model_only": True, "max_logprobs": -1}
VOCABULARY = 64


def words(count, seed):
    return random.Random(seed).choices(range(8, VOCABULARY), k=count)


class Clock:
    """It also counts what the steps held."""

    def __init__(self, scheduler):
        self.now, self.preemptions, self.drafts = 0.0, 0, 0
        self._update, scheduler.update_from_output = scheduler.update_from_output, self._ended

    def _ended(self, step, *args, **kwargs):
        if tokens := step.total_num_scheduled_tokens:
            self.now += 0.01 + 0.001 * tokens
        self.preemptions += len(step.preempted_req_ids or ())
        self.drafts += len(step.scheduled_spec_decode_tokens)
        return self._update(step, *args, **kwargs)


class Client:
    def __init__(self, llm, clock, salt):
        self._engine, self._clock, self._salt = llm.llm_engine, clock, salt
        self.replies = {}

    def send(self, name, prompt, tokens=3):
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        params = SamplingParams(
            temperature=0,
            max_tokens=tokens,
            ignore_eos=True,
            logprobs=VOCABULARY,
            output_kind=RequestOutputKind.DELTA,
        )
        inputs = {"prompt_token_ids": prompt, "cache_salt": self._salt}
        self._engine.add_request(f"{self._salt}/{name}", inputs, params)
        reply = {"prompt": prompt, "sent": self._clock.now, "is_done": False}
        self.replies[name] = reply | {"tokens": [], "logprobs": [], "times": []}

    def step(self):
        for output in self._engine.step():
            reply, (choice,) = self.replies[output.request_id.split("/")[1]], output.outputs
            reply["tokens"] += choice.token_ids
            reply["logprobs"] += [
                [step[token].logprob for token in range(VOCABULARY)] for step in choice.logprobs
            ]
            reply["times"].append(self._clock.now)
            reply.setdefault("cached", output.num_cached_tokens)
            reply["is_done"] = output.finished

    def wait_for(self, *names):
        for _ in range(2000):
            if all(self.replies[name]["is_done"] for name in names):
                return
            self.step()
        raise TimeoutError(f"one of {names} starves")


def traffic(client, *, cache_tokens):
    document = words(900, "document")
    client.send("stream", words(6, "stream") * 4, 110)
    for _ in range(4):
        client.step()
    for at, name in enumerate(("first", "second", "third")):
        client.send(name, document + words(200 - 60 * at, name))
        client.step()
    client.send("short", words(20, "short"))
    client.wait_for("first", "second", "third", "short")
    first = client.replies["first"]
    client.send("turn", first["prompt"] + first["tokens"] + words(150, "turn"))
    client.wait_for("turn", "stream")
    # They outgrow the cache.
    crowd = [f"crowd-{at}" for at in range(8)]
    for name in crowd:
        client.send(name, words(cache_tokens // BLOCK // 12 * BLOCK - 8, name), 180)
    client.wait_for(*crowd)


def main(kind, folder, options="{}"):
    from vllm import LLM

    from everytoken_engine.compat import pacing, version

    model = small_models.make(kind, Path(folder, "model"))
    blocks = 44 if kind == "qwen" else 24
    llm = LLM(
        str(model.folder), **ENGINE | {"num_gpu_blocks_override": blocks} | json.loads(options)
    )
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    paced, clock = scheduler.everytoken_paced, Clock(scheduler)
    result = {"version": version()}
    pacing.time = SimpleNamespace(monotonic=lambda: clock.now)
    for name in ("unpaced", "paced"):
        paced.is_on, clock.preemptions, clock.drafts = name == "paced", 0, 0
        traffic(client := Client(llm, clock, name), cache_tokens=blocks * BLOCK)
        result[name] = {"error": model.error(client.replies.values())}
        result[name] |= {"preemptions": clock.preemptions, "drafts": clock.drafts}
        for key in ("tokens", "cached", "sent", "times"):
            result[name][key] = {each: reply[key] for each, reply in client.replies.items()}
    result["is_on"] = paced.is_on
    Path(folder, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
