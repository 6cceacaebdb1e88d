"""One engine behind the proxy, and a client that times its streams."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import time
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import httpx

from benchmarks.pacing import probe
from tests.support.proxy import running_proxy
from tests.support.real_engine import running_engine

WEIGHTS = {"light": 1, "heavy": 3}
_KEY = "pacing-benchmark"
_CARD_FLAGS = """--max-model-len 102400 --max-num-batched-tokens 8192
    --cudagraph-capture-sizes 1 2 4 8 16 32 64 128 192 256 320 352 384 416 448 480 512"""
_CPU_FLAGS = "--max-model-len 4096 --max-num-batched-tokens 2048 --enable-prefix-caching"


@dataclass
class Answer:
    sent: float = 0.0
    times: list = field(default_factory=list)  # of its chunks

    @property
    def ttft_s(self):
        return self.times[0] - self.sent

    def gaps_s(self, since=0.0, until=float("inf")):
        pairs = itertools.pairwise(self.times)
        return [end - start for start, end in pairs if end > since and start < until]


def random_prompt(tokens, seed=None):
    return random.Random(seed).choices(range(1000, 40_000), k=tokens)


class Rig:
    def __init__(self, url, out):
        self._out = out
        limits = httpx.Limits(max_connections=None)
        self._client = httpx.AsyncClient(base_url=url, timeout=3600, trust_env=False, limits=limits)

    async def switch(self, *, is_paced=False, cap=0):
        await asyncio.sleep(0.3)  # for the steps of streams that were just closed
        (self._out / "switch.json").write_text(json.dumps({"is_paced": is_paced, "cap": cap}))

    def send(self, prompt, output=1, *, after_s=0.0, tenant=None, answer=None, **fields):
        """The body is made at once, since that would hold up the streams' readers."""
        body = {"prompt": prompt, "max_tokens": output, "ignore_eos": True, "stream": True}
        content = json.dumps(body | {"temperature": 0} | fields).encode()
        return asyncio.create_task(self._stream(content, after_s, tenant, answer or Answer()))

    @contextlib.asynccontextmanager
    async def open_streams(self, count=4, *, output):
        answers = [Answer() for _ in range(count)]
        tasks = [self.send(random_prompt(64), output, answer=each) for each in answers]
        try:
            while min(len(each.times) for each in answers) < 8:
                if ended := [task for task in tasks if task.done()]:
                    raise RuntimeError(f"a stream ended at once: {ended[0].exception()}")
                await asyncio.sleep(0.02)
            yield answers
            if any(task.done() for task in tasks):
                raise RuntimeError("a stream ended before the prompts that it was to wait for")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def steps(self, since):
        steps = map(json.loads, (self._out / "steps.jsonl").read_text().split("\n")[:-1])
        return [step for step in steps if step["planned"] >= since]

    async def _stream(self, content, after_s, tenant, answer):
        await asyncio.sleep(after_s)
        headers = {"content-type": "application/json"}
        if tenant:
            headers |= {"x-team": tenant, "x-request-id": f"{tenant}.{random.getrandbits(32)}"}
        answer.sent = time.monotonic()
        request = self._client.stream("POST", "/v1/completions", content=content, headers=headers)
        async with request as response:
            if not response.is_success:
                raise RuntimeError(f"HTTP {response.status_code}: {await response.aread()}")
            async for line in response.aiter_lines():
                if '"choices"' in line:
                    answer.times.append(time.monotonic())
        return answer


@contextlib.contextmanager
def _card_engine(out, variables, flags, *, variant, after):
    from benchmarks.kernels import engines, model

    (folder := out / "model").mkdir()
    model.write_checkpoint(folder, model.QWEN_27B, kind="bf16")
    its_variables, its_flags = engines.VARIANTS[variant]
    with mock.patch.dict(engines.VARIANTS, engine=(its_variables | variables, its_flags)):
        engine = engines.Engine("engine", folder, out, more_flags=[*_CARD_FLAGS.split(), *flags])
    try:
        engine.wait_until_compiled()
        while after and not after.exists():
            time.sleep(0.2)
        engine.wait_until_ready()
        yield engine
    finally:
        engine.stop()


@contextlib.contextmanager
def serving(folder, out, *, max_gap_s, flags, variant, after):
    """On the CPU if there is no `variant`. `out` gets the engine's log, and `steps.jsonl`."""
    probe.install(folder / "probe")
    (out / "steps.jsonl").write_text("")
    variables = {"EVERYTOKEN_MAX_GAP": str(max_gap_s), "EVERYTOKEN_STEPS_KEY": _KEY}
    variables |= {probe.SWITCH: str(out / "switch.json"), probe.LOG: str(out / "steps.jsonl")}
    paths = os.pathsep.join(filter(None, [str(folder / "probe"), os.environ.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:
        log = Path(folder, "engine.log")
        stack.callback(lambda: log.exists() and (out / log.name).write_bytes(log.read_bytes()))
        stack.enter_context(mock.patch.dict(os.environ, PYTHONPATH=paths))
        if variant:
            starting = _card_engine(folder, variables, flags, variant=variant, after=after)
        else:
            starting = running_engine(folder, *_CPU_FLAGS.split(), *flags, env=variables)
        engine = stack.enter_context(starting)
        options = ["--max-gap", str(max_gap_s), "--tenant", "header:x-team"]
        options += [f"--tenant-weight={name}={weight}" for name, weight in WEIGHTS.items()]
        stack.enter_context(mock.patch.dict(os.environ, EVERYTOKEN_STEPS_KEY=_KEY))
        yield stack.enter_context(running_proxy(engine.url, *options)).url
