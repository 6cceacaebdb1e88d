"""Real vLLM that speculates, so that its chunks hold several tokens."""

import json
import time

import httpx
import pytest

from everytoken import traces
from tests.support.proxy import running_proxy
from tests.support.real_engine import ALIAS, INTERPRETED, running_engine

pytestmark = pytest.mark.engine

# Drafts are copied from the prompt, which the model goes on repeating.
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
FLAGS = ["--speculative-config", json.dumps(NGRAM)]
FLAGS += ["--worker-cls", "tests.support.speculating_worker.Worker"]
TOKENS = 120
BODY = {"model": ALIAS, "prompt": "one two three four five " * 8, "max_tokens": TOKENS}
BODY |= {"temperature": 0, "ignore_eos": True}


def test_counts_and_tpot_are_by_the_token_and_not_by_the_chunk(tmp_path):
    with (
        running_engine(tmp_path, *FLAGS, env=INTERPRETED) as engine,
        running_proxy(engine.url, "--trace-dir", tmp_path / "run") as proxy,
        httpx.Client(trust_env=False, timeout=300) as client,
    ):
        asking = BODY | {"return_token_ids": True}
        (direct,) = client.post(f"{engine.url}/v1/completions", json=asking).json()["choices"]
        streamed = BODY | {"stream": True}
        with client.stream("POST", f"{proxy.url}/v1/completions", json=streamed) as response:
            times_s = [time.monotonic() for line in response.iter_lines() if '"text"' in line]
        counted = {}
        for sample in proxy.samples():
            counted[sample.name] = counted.get(sample.name, 0) + sample.value
        proxy.process.terminate()
        proxy.process.wait()
    (trace,) = traces.read(tmp_path / "run")
    (choice,) = trace.choices
    assert len(times_s) < TOKENS / 2, "the engine accepted too few drafts to show anything"
    assert (trace.outcome, trace.output_tokens) == ("ok", TOKENS)
    assert choice.token_ids == direct["token_ids"]
    assert len(choice.chunk_tokens) == len(times_s)
    assert counted["everytoken_output_tokens_total"] == TOKENS
    gaps = counted["everytoken_inter_token_latency_seconds_count"]
    assert gaps == TOKENS - choice.chunk_tokens[0]
    assert choice.tpot_s == pytest.approx((times_s[-1] - times_s[0]) / (TOKENS - 1), rel=0.5)
