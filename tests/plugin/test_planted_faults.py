"""A real `vllm serve` whose kernels have a fault that only the whole model shows."""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch

from tests.plugin import small_models
from tests.support.real_engine import engine_environment, free_port, own_cache

pytestmark = [pytest.mark.slow, pytest.mark.engine, pytest.mark.spread]
ON_CARD = torch.cuda.is_available()
on_card = [pytest.mark.gpu, pytest.mark.skipif(not ON_CARD, reason="needs a card")]

if ON_CARD:
    FLAGS = """--max-model-len 4096 --max-num-seqs 32 --gpu-memory-utilization 0.02
        --kv-cache-memory-bytes 1500000000 --max-cudagraph-capture-size 32
        --gdn-prefill-backend triton"""
else:
    FLAGS = "--max-model-len 24 --max-num-batched-tokens 24 --max-num-seqs 1 --block-size 16"
    FLAGS += " --dtype float16 --no-enable-prefix-caching"


class Server:
    def __init__(self, folder, model, variables, *, kernels):
        port, self._log = free_port(), folder / "server.log"
        self.url, self.cache = f"http://127.0.0.1:{port}", folder / "cache"
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model.folder]
        command += [*FLAGS.split(), "--language-model-only", "--host", "127.0.0.1"]
        command += ["--port", str(port), "--worker-extension-cls", "tests.plugin.faults.Extension"]
        paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
        env = engine_environment(PYTHONPATH=os.pathsep.join(paths), **variables)
        env |= own_cache(self.cache) | {"EVERYTOKEN_KERNELS": kernels}
        env |= {"EVERYTOKEN_CPU": "0"} if ON_CARD else {"TRITON_INTERPRET": "1"}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
            )

    def log(self):
        return self._log.read_text(errors="replace")

    def comes_up(self):
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).is_success:
                    return True
            time.sleep(0.5)
        return False

    def error(self, model, *, requests):
        """The root mean square error of the logprobs of the tokens that it chose."""
        words = range(8, model.model.config.vocab_size)
        prompts = [random.Random(at).choices(words, k=9) for at in range(requests)]
        body = {"prompt": prompts, "max_tokens": 8, "ignore_eos": True, "logprobs": 0}
        body |= {"temperature": 0, "return_token_ids": True}
        answer = httpx.post(f"{self.url}/v1/completions", json=body, timeout=300, trust_env=False)
        errors = [
            torch.tensor(model.logprobs(prompts[choice["index"]], choice["token_ids"]))
            - torch.tensor(choice["logprobs"]["token_logprobs"])
            for choice in answer.raise_for_status().json()["choices"]
        ]
        return torch.cat(errors).square().mean().sqrt().item()


@contextlib.contextmanager
def planted(folder, fault, **variables):
    # Only unfused layers run our products on vLLM's second stream.
    kind, kernels = ("experts", "all,-fusions") if fault == "shared-counters" else ("qwen", "all")
    model = small_models.make(kind, folder / "model")
    server = Server(folder, model, {"PLANTED_FAULT": fault, **variables}, kernels=kernels)
    try:
        yield server, model
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        pytest.param("late-layer", "in prompts of up to", marks=pytest.mark.both_vllms),
        pytest.param("one-batch-size", "in a decode of 24 requests", marks=on_card),
        pytest.param("in-a-graph", "from stock's", marks=on_card),
        pytest.param("shared-counters", "its logits are", marks=on_card),
    ],
)
def test_the_start_ends_with_stock_and_right_logprobs(tmp_path, fault, named):
    with planted(tmp_path, fault) as (server, model):
        assert server.comes_up(), server.log()[-6000:]
        [line] = re.findall("kernels in use: .*", server.log())
        error = server.error(model, requests=24 if ON_CARD else 1)
        print(fault, line, error)
        assert "none, because the whole model failed its proof" in line and named in line
        assert "Traceback" not in server.log()
        assert error < (0.06 if ON_CARD else 0.005)
    [saved] = server.cache.glob("everytoken/*")  # which `doctor` shows
    results = json.loads(saved.read_text())["results"]
    assert all(each["off"] for each in results) and any(each["wrong"] for each in results)


@pytest.mark.parametrize("fault", [pytest.param("late-layer", marks=on_card)])
def test_under_a_setting_that_stock_lacks_the_start_is_refused(tmp_path, fault):
    with planted(tmp_path, fault, EVERYTOKEN_KV_CACHE="int8") as (server, _):
        assert not server.comes_up()
        assert "EVERYTOKEN_KV_CACHE=int8 cannot be served: the whole model failed" in server.log()
