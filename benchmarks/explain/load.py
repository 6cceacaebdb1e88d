"""Mixed load: a few streams that never stop, and scenes that get in their way."""

import asyncio
import contextlib
import itertools
import random
import re
from collections.abc import Awaitable, Callable

import httpx

from benchmarks.explain.servers import SLOTS

_STREAMS = 3
# A request's id says which scene sent it. vLLM wraps it in an id of its own.
REQUEST_ID = re.compile(r"req-([a-z]+)-\d{5}")


class Load:
    def __init__(self, client: httpx.AsyncClient, tokens_a_second: int, seed: int) -> None:
        self._client = client
        self._tokens_a_second = tokens_a_second
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._last_long: list[int] = []

    def _prompt(self, least_s: float, most_s: float) -> list[int]:
        """New tokens that take about so long to read."""
        length = max(8, int(self._random.uniform(least_s, most_s) * self._tokens_a_second))
        return self._random.choices(range(1000, 40_000), k=length)

    def _long(self) -> list[int]:
        self._last_long = self._prompt(0.62, 0.85)
        return self._last_long

    async def _send(
        self, scene: str, prompt: list[int], tokens: int, *, after_s: float = 0, stream: bool = True
    ) -> None:
        await asyncio.sleep(after_s)
        body = {"model": "m", "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        body |= {"temperature": 0, "stream": stream}
        if stream:
            body["stream_options"] = {"include_usage": True}
        headers = {"x-request-id": f"req-{scene}-{next(self._numbers):05}", "x-team": scene}
        response = await self._client.post("/v1/completions", json=body, headers=headers)
        response.raise_for_status()

    def _nearby(self, scene: str) -> list[Awaitable[None]]:
        """Shorter prompts, just before a scene's long one or while it is read."""
        choose = self._random
        return [
            self._send(
                scene,
                self._prompt(0.005, choose.choice([0.03, 0.2])),
                choose.randint(2, 8),
                after_s=choose.choice([choose.uniform(0, 0.03), choose.uniform(0, 0.5)]),
            )
            for _ in range(choose.randint(1, 2))
        ]

    async def _mixed(self) -> None:
        long = self._send("mixed", self._long(), 4, after_s=0.01)
        await asyncio.gather(long, *self._nearby("mixed"))

    async def _cached(self) -> None:
        """A prompt that is as long as the culprit's, but mostly cached, arrives with it."""
        turn = self._last_long + self._prompt(0.01, 0.05)
        await asyncio.gather(
            self._send("cached", turn, 4, after_s=self._random.uniform(0, 0.04)),
            self._send("cached", self._long(), 4, after_s=0.02),
        )

    async def _unstreamed(self) -> None:
        long = self._send("unstreamed", self._long(), 8, after_s=0.01, stream=False)
        await asyncio.gather(long, *self._nearby("unstreamed"))

    async def _full(self) -> None:
        """Every slot is taken, so prompts wait unread while others are read."""
        lengths = [self._random.randint(15, 70) for _ in range(SLOTS - _STREAMS)]
        fillers = [self._send("full", self._prompt(0, 0), tokens) for tokens in lengths]
        waiting = [self._send("full", self._long(), 30, after_s=0.1 + n / 10) for n in range(3)]
        await asyncio.gather(*fillers, *waiting, *self._nearby("full"))

    async def _crowded(self, block_tokens: int) -> None:
        """More than the KV cache holds. Each prompt ends just short of needing another block."""
        requests = []
        for position in range(7):
            prompt = self._prompt(0.9, 1.4)
            length = len(prompt) // block_tokens * block_tokens - self._random.randint(10, 40)
            requests.append(self._send("crowded", prompt[:length], 60, after_s=position * 0.4))
        await asyncio.gather(*requests)

    async def _keep_streaming(self) -> None:
        while True:
            await self._send("steady", self._prompt(0, 0), self._random.randint(60, 200))

    async def warm_up(self) -> None:
        for prompt in (self._prompt(0, 0), self._prompt(0.1, 0.1), self._long()):
            await asyncio.gather(*(self._send("warm", prompt[n:], 8) for n in range(3)))

    async def quiet(self) -> None:
        """A healthy service: two users at a time, with short prompts."""

        async def user() -> None:
            for _ in range(10):
                await self._send("quiet", self._prompt(0.005, 0.02), self._random.randint(15, 40))

        await asyncio.gather(user(), user())

    async def busy(self, block_tokens: int, is_enough: Callable[[], bool]) -> None:
        streams = asyncio.gather(*(self._keep_streaming() for _ in range(_STREAMS)))
        scenes = [self._mixed, self._cached] * 4 + [self._unstreamed] * 2 + [self._full]
        for lap in itertools.count():
            for scene in scenes:
                await asyncio.sleep(self._random.uniform(0.03, 0.12))
                await scene()
            if lap % 3 == 0:
                await self._crowded(block_tokens)
            if streams.done() or await asyncio.to_thread(is_enough):
                break
        streams.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await streams
