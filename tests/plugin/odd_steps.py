"""Give real vLLM steps that can spoil a recurrent state, and save each one's error against fp32.

Usage: python -m tests.plugin.odd_steps qwen|drafting FOLDER [OPTIONS_AS_JSON]
"""

import json
import os
import random
import sys
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch

from tests.plugin import small_models

ENGINE = {"max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 4}
ENGINE |= {"language_model_only": True, "max_logprobs": -1, "enable_prefix_caching": False}
if torch.cuda.is_available():
    ENGINE |= {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 1 << 30}
    ENGINE |= {"additional_config": {"gdn_prefill_backend": "triton"}}
else:
    ENGINE |= {"dtype": "float32", "num_gpu_blocks_override": 24}


class Client:
    def __init__(self, llm):
        self._engine, self._random = llm.llm_engine, random.Random(0)
        self._vocabulary = self._engine.model_config.get_vocab_size()
        self._sent = 0

    def send(self, length, new_tokens=8):
        from vllm import SamplingParams

        self._sent += 1
        prompt = self._random.choices(range(8, self._vocabulary), k=length)
        params = SamplingParams(
            temperature=1.0,
            seed=self._sent,
            max_tokens=new_tokens,
            ignore_eos=True,
            logprobs=self._vocabulary,
        )
        self._engine.add_request(str(self._sent), {"prompt_token_ids": prompt}, params)

    def ask(self, length, new_tokens=8):
        """Runs all that was sent."""
        self.send(length, new_tokens)
        while self._engine.has_unfinished_requests():
            for output in self._engine.step():
                if output.finished and output.request_id == str(self._sent):
                    last = output
        [choice] = last.outputs
        logprobs = [[step[at].logprob for at in range(len(step))] for step in choice.logprobs]
        return {
            "prompt": last.prompt_token_ids,
            "tokens": [*choice.token_ids],
            "logprobs": logprobs,
        }

    def ask_beside_a_decode(self, length):
        self.send(20, new_tokens=40)
        for _ in range(4):
            self._engine.step()
        return self.ask(length)


def main(kind, folder, options="{}"):
    from vllm import LLM

    model = small_models.make(kind, Path(folder, "model"))
    options = ENGINE | json.loads(options)
    client = Client(LLM(str(model.folder), **options))
    replies = {"usual": [client.ask(30) for _ in range(24)]}  # which leave a state in each block
    for length in (1, 4):
        replies[f"{length} alone"] = [client.ask(length)]
        replies[f"{length} beside a decode"] = [client.ask_beside_a_decode(length)]
    # N-grams often find no match in these.
    replies["long answers"] = [client.ask(30, 40) for _ in range(6)]
    # The last step has no room for drafts.
    replies["to the context's end"] = [client.ask(options["max_model_len"] - 8) for _ in range(12)]
    errors = {name: model.error(each) for name, each in replies.items()}
    print(errors)
    Path(folder, "errors.json").write_text(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
