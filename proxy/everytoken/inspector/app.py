"""The inspector of a running proxy. It shares the relay's loop, so it computes little."""

import asyncio
import secrets
import threading
import time
from functools import partial
from itertools import islice
from typing import Any, Protocol

import httpx
from msgspec.structs import replace

from everytoken.inspector.analyst import Analyst
from everytoken.inspector.names import TokenNames, ask_engine
from everytoken.inspector.questions import Asked, Topic, UnavailableError
from everytoken.inspector.restarts import Restarts
from everytoken.inspector.site import Site
from everytoken.inspector.store import MAX_TIMELINE_BYTES, Held, Store, so_far
from everytoken.meter.observer import Headers, Observer, OpenRequest, Purge
from everytoken.meter.record import Record

MAX_OPEN = 1000

_TURN_S = 0.002
_PROBE_WAIT_S = 0.5


class _Models(Protocol):
    listed: dict[str, int | None]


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
        self._analyst = Analyst(self._store)
        self._stopping: threading.Thread | None = None
        self.app = Site(self, TokenNames(partial(ask_engine, client))).app

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        self._store.open[request.id] = request

    def ended(self, record: Record) -> None:
        self._store.add(record)
        if record.error == "engine_unreachable":
            self._restarts.saw_it_down()

    def put_steps(self, line: bytes) -> None:
        self._store.add_frame(line)

    def erase(self, purge: Purge) -> None:
        self._store.erase(purge)
        self._stopping = self._analyst.stop()
        self._run = secrets.token_hex(8)  # so that an open page drops what it shows

    def settle(self, purge: Purge) -> None:
        if self._stopping:
            self._stopping.join()

    def close(self) -> None:
        self._analyst.stop().join()

    async def _open_requests(self, *, chunks: bool, subject: str) -> list[Held]:
        """The oldest. It lets other streams' tokens through while it copies them."""
        found, room = [], MAX_TIMELINE_BYTES if chunks else 0
        due_s = time.monotonic() + _TURN_S
        for request_id in dict.fromkeys([subject, *islice(self._store.open, MAX_OPEN)]):
            if request := self._store.open.get(request_id):
                found.append(held := so_far(request, chunks=room > 0))
                room -= len(held.timeline)
            if time.monotonic() > due_s:
                await asyncio.sleep(0)
                due_s = time.monotonic() + _TURN_S
        return found

    async def _engine_state(self) -> dict[str, Any] | None:
        if not (engine := self._engine):
            return None
        if engine.is_news_stale:
            await engine.probe(_PROBE_WAIT_S)
        if not engine.is_up:
            self._restarts.saw_it_down()
        trouble = None if engine.is_up else engine.trouble or "it does not answer"
        return {"trouble": trouble, "model": min(engine.models.listed, default=None)}

    async def state(self) -> dict[str, Any]:
        store, engine = self._store, await self._engine_state()
        return {
            "run": self._run,
            "started_at": self._started_at,
            "now": time.time(),
            "url": self._url,
            "engine": engine,
            "open_count": len(store.open),
            "unlisted_count": max(0, len(store.open) - MAX_OPEN),
            "ended_count": store.ended_count,
            "frame_count": store.frame_count,
            "has_forgotten": store.has_forgotten,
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
        raise UnavailableError(
            f"The inspector does not hold the request {request_id}. {reason} "
            "“everytoken inspect” opens saved traces."
        )

    async def timeline(self, request_id: str, started_at: float | None) -> bytes:
        return self._find(request_id, started_at).line

    async def engine_changed_at(self) -> float | None:
        return await self._restarts.changed_at()

    async def answer(self, topic: Topic, asked: Asked) -> bytes:
        if topic == "story":
            subject = self._find(asked.request, asked.at)
            asked = replace(asked, request=subject.id, at=subject.started_at)
        opened = partial(self._open_requests, chunks=topic != "requests", subject=asked.request)
        return await self._analyst.ask(topic, asked, opened)
