"""The inspector of a running proxy. It shares the relay's loop, so it computes little."""

import asyncio
import contextlib
import secrets
import sys
import time
from collections.abc import AsyncIterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import httpx
import msgspec

import everytoken
from everytoken.inspector.names import TokenNames, ask_engine
from everytoken.inspector.restarts import Restarts
from everytoken.inspector.site import Asked, Site, Unavailable
from everytoken.inspector.store import Held, Store, so_far, summarise
from everytoken.meter.observer import Headers, Observer, OpenRequest, Purge
from everytoken.meter.record import Record

MAX_OPEN_LISTED = 200

_MAX_OPEN_EXPLAINED = 1000
_TURN_S = 0.002
_PROBE_WAIT_S = 0.5
_NEARBY_S = 60.0
_STORY_LIMIT_S = 25.0


class _Models(Protocol):
    listed: dict[str, None]


class EngineNews(Protocol):
    is_up: bool
    trouble: str

    @property
    def models(self) -> _Models: ...

    @property
    def is_news_stale(self) -> bool: ...

    async def probe(self, wait_s: float | None = None) -> None: ...


class Inspector(Observer):
    def __init__(
        self, client: httpx.AsyncClient, *, engine: EngineNews | None = None, url: str | None = None
    ) -> None:
        """`url` is the proxy's own, for the page to show."""
        self._engine = engine
        self._url = url
        self._store = Store()
        self._restarts = Restarts(client)
        self._run = secrets.token_hex(8)  # tells an open page that the proxy was restarted
        self._started_at = time.time()
        self._telling = asyncio.Lock()
        self.app = Site(self, TokenNames(partial(ask_engine, client))).app

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        self._store.open[request.id] = request

    def ended(self, record: Record) -> None:
        self._store.add(record)
        if record.error == "engine_unreachable":
            self._restarts.saw_it_down()

    def erase(self, purge: Purge) -> None:
        self._store.erase(purge)
        self._run = secrets.token_hex(8)  # so that an open page drops its own list

    async def _oldest_open(self, most: int) -> AsyncIterator[OpenRequest]:
        """Lets other streams' tokens through while the caller works on these."""
        due_s = time.monotonic() + _TURN_S
        for request_id in list(islice(self._store.open, most)):
            if request := self._store.open.get(request_id):
                yield request
            if time.monotonic() > due_s:
                await asyncio.sleep(0)
                due_s = time.monotonic() + _TURN_S

    async def _engine_state(self) -> dict[str, Any] | None:
        if not (engine := self._engine):
            return None
        if engine.is_news_stale:
            await engine.probe(_PROBE_WAIT_S)
        if not engine.is_up:
            self._restarts.saw_it_down()
        trouble = None if engine.is_up else engine.trouble or "it does not answer"
        return {"trouble": trouble, "model": min(engine.models.listed, default=None)}

    async def listing(self, asked: Asked) -> dict[str, Any]:
        """Open requests, and those that ended since the page last asked."""
        store, engine = self._store, await self._engine_state()
        summaries = {
            request.id: summarise(request.snapshot(chunks=False))
            async for request in self._oldest_open(MAX_OPEN_LISTED)
        }
        ended = store.summaries_after(max(asked.after, 0) if asked.run == self._run else 0)
        return {
            "run": self._run,
            "started_at": self._started_at,
            "url": self._url,
            "engine": engine,
            "open_count": len(store.open),
            "ended_count": store.ended_count,
            "kept_count": store.kept_count,
            "open": [msgspec.Raw(row) for key, row in summaries.items() if key in store.open],
            "ended": msgspec.Raw(b"[%b]" % b",".join(ended)),
        }

    def _find(self, request_id: str, started_at: float | None) -> Held:
        if held := self._store.find(request_id, started_at):
            return held
        if started_at is not None and started_at < self._started_at:
            reason = "It arrived before this proxy started."
        elif self._store.has_forgotten:
            reason = "It keeps only the most recent requests, and may have dropped this one."
        else:
            reason = "No such id has come through this proxy since it started: is it another's?"
        raise Unavailable(
            f"The inspector does not hold the request {request_id}. {reason} "
            "`everytoken inspect` opens saved traces."
        )

    async def timeline(self, request_id: str, started_at: float | None) -> bytes:
        return self._find(request_id, started_at).line

    async def engine_changed_at(self) -> float | None:
        return await self._restarts.changed_at()

    async def _lines_around(self, subject: Held) -> AsyncIterator[bytes]:
        since, until = subject.started_at - _NEARBY_S, subject.ended_at + _NEARBY_S
        yield subject.line
        async for request in self._oldest_open(_MAX_OPEN_EXPLAINED):
            yield so_far(request).line
        for held in self._store.ended_lines():
            if held.ended_at >= since and held.started_at <= until:
                yield held.line

    async def story(self, request_id: str, started_at: float | None) -> bytes:
        """Told by another process: its arithmetic would delay tokens, and NumPy would stay."""
        async with self._telling:
            subject = self._find(request_id, started_at)
            try:
                return await asyncio.wait_for(self._ask_teller(subject), _STORY_LIMIT_S)
            except (OSError, RuntimeError, asyncio.TimeoutError) as error:
                raise Unavailable(f"It could not be explained: {error!r}") from None

    async def _ask_teller(self, subject: Held) -> bytes:
        teller = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            "everytoken.inspector.story",
            cwd=Path(everytoken.__file__).parents[1],  # so that it imports this very package
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        assert teller.stdin and teller.stdout
        try:
            async for line in self._lines_around(subject):
                teller.stdin.write(line + b"\n")
                await teller.stdin.drain()
                await asyncio.sleep(0)
            teller.stdin.close()
            story = await teller.stdout.read()
            if code := await teller.wait():
                raise OSError(f"the process for it exited with {code}")
            return story
        finally:
            with contextlib.suppress(ProcessLookupError):
                teller.kill()
