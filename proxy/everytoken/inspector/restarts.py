"""When the engine last changed. Traces hold ids, which another tokenizer would misname."""

import asyncio
import contextlib
import re
import time

import httpx

from everytoken.inspector.names import NamesUnavailable, ask_engine
from everytoken.timeouts import timeout

_STARTED = re.compile(rb"\nprocess_start_time_seconds (\d[\d.]*(?:e\+\d\d?)?)\n")
_SAMPLE_IDS = [33, 65, 97, 129, 161, 193, 225, 257]
_TIMEOUT_S = 2.0


class Restarts:
    def __init__(self, engine: httpx.AsyncClient) -> None:
        self._engine = engine
        self._sample: str | None = None
        self._noticed_at: float | None = None

    def saw_it_down(self) -> None:
        self._noticed_at = time.time()

    async def changed_at(self) -> float | None:
        """By the engine's own word, or else when it was last seen down or with other tokens."""
        with contextlib.suppress(httpx.HTTPError, asyncio.TimeoutError, ValueError):
            async with timeout(_TIMEOUT_S):
                response = await self._engine.get("/metrics")
            if started := _STARTED.search(response.content):
                return float(started[1])
        with contextlib.suppress(NamesUnavailable):
            sample = await ask_engine(self._engine, _SAMPLE_IDS)
            if self._sample not in (None, sample):
                self._noticed_at = time.time()
            self._sample = sample
        return self._noticed_at
