"""Sends requests at fixed times, and times them as their clients see them."""

import asyncio
import itertools
import json
import random
import time
from dataclasses import asdict, dataclass
from typing import NamedTuple

import httpx
import msgspec


@dataclass(frozen=True)
class Limits:
    """The scheduler's, as `levers` takes them."""

    budget: int = 2048  # --max-num-batched-tokens
    places: int = 16  # --max-num-seqs
    threshold: int = 0  # --long-prefill-token-threshold
    is_recording: bool = True
    times_file: str | None = None


class Sent(NamedTuple):
    tenant: str
    at_s: float
    prompt: int
    output: int
    is_streamed: bool = True
    rank: int = 0
    patience_s: float | None = None  # then its client leaves


class Timed(msgspec.Struct):
    id: str
    tenant: str
    sent_at: float
    duration_s: float
    ttft_s: float
    chunks: int


class Run(msgspec.Struct):
    """A line of `runs.jsonl`. The intervention removes a tenant."""

    case: str
    is_intervention: bool
    requests: list[Timed]


class Speed(NamedTuple):
    """Loads are given in steps, so that they are the same load on any engine."""

    step_s: float
    tokens_a_step: float  # of one answer, which drafts raise
    read_a_step: float  # prompt tokens that are read in the time of a step


class Driver:
    def __init__(self, client: httpx.AsyncClient, *, engine_url: str, ranks: int) -> None:
        self._client, self.engine_url, self.ranks = client, engine_url, ranks
        self._numbers = itertools.count()

    async def _chunk_times(self, route: str, body: dict, headers: dict) -> list[float]:
        async with self._client.stream("POST", route, json=body, headers=headers) as response:
            response.raise_for_status()
            return [time.time() async for line in response.aiter_lines() if '"choices"' in line]

    async def _send(self, url: str, sent: Sent, **more: object) -> Timed:
        name = f"{sent.tenant}-{next(self._numbers)}"
        body = {"model": "m", "prompt": random.choices(range(100, 8000), k=sent.prompt), **more}
        body |= {"max_tokens": sent.output, "ignore_eos": True, "temperature": 0}
        body["stream"] = sent.is_streamed
        headers = {"x-request-id": name, "x-team": sent.tenant}
        if self.ranks > 1:  # or removing a tenant would also move the others
            headers["x-data-parallel-rank"] = str(sent.rank)
        await asyncio.sleep(sent.at_s)
        began = time.time()
        try:
            answer = self._chunk_times(f"{url}/v1/completions", body, headers)
            times = await asyncio.wait_for(answer, sent.patience_s)
        except asyncio.TimeoutError:
            times = [time.time()]
        if not times:
            raise RuntimeError(f"{name} got no answer")
        return Timed(
            id=name,
            tenant=sent.tenant,
            sent_at=began,
            duration_s=times[-1] - began,
            ttft_s=times[0] - began,
            chunks=len(times),
        )

    async def run(self, url: str, load: list[Sent]) -> list[Timed]:
        return await asyncio.gather(*(self._send(url, sent) for sent in load))

    async def limit(self, limits: Limits) -> None:
        await asyncio.sleep(0.1)  # a step may still be under way
        levers = {"levers": json.dumps(asdict(limits))}
        for rank in range(self.ranks):
            await self._send(self.engine_url, Sent("-", 0, 1, 1, rank=rank), vllm_xargs=levers)

    async def speed(self) -> Speed:
        """Under the present limits, and beside other streams. It also warms the engine up."""
        tokens = 32
        for rank in reversed(range(self.ranks)):
            chats = [Sent("-", 0, 8, tokens, rank=rank)] * 3
            chat = max(await self.run(self.engine_url, chats), key=lambda each: each.ttft_s)
        step_s = (chat.duration_s - chat.ttft_s) / (chat.chunks - 1)
        prompt = 64
        while True:
            (read,) = await self.run(self.engine_url, [Sent("-", 0, prompt, 1)])
            if read.ttft_s > 25 * step_s:
                (again,) = await self.run(self.engine_url, [Sent("-", 0, prompt, 1)])
                if (read_s := min(read.ttft_s, again.ttft_s)) > 25 * step_s:  # nothing compiled
                    return Speed(step_s, tokens / chat.chunks, prompt * step_s / read_s)
            prompt *= 2
