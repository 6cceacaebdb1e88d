"""What the proxy knows of its engine: whether it is up, what it is, and what it takes."""

import asyncio
import contextlib
import re
from time import monotonic

import httpx
import msgspec

from everytoken.meter.record import Engine
from everytoken.relay.cors import PROBE_ORIGIN, Cors
from everytoken.relay.models import Models
from everytoken.wire.negotiation import Negotiation
from everytoken.wire.reading import name_in

_NEWS_LASTS_S = 5.0
_VERSION_LASTS_S = 60.0  # an engine can be replaced between two requests
_PROBE_TIMEOUT_S = 5.0
# SGLang's /health makes a token, and gives that 20 s on a busy engine.
_SLOW_PROBE_TIMEOUT_S = 30.0
_SLOW_AFTER_S = 1.0
_NAME_OF_OWNER = {"library": "ollama"}
_VERSION_ROUTES = {
    "vllm": "/version",
    "tensorrt_llm": "/version",
    "sglang": "/server_info",
    "ollama": "/api/version",
    "llamacpp": "/props",
}


class _About(msgspec.Struct, gc=False):
    version: str | None = None
    build_info: str | None = None  # llama.cpp's


class EngineState:
    """Traffic is the news of the engine's health. It is probed only when someone asks."""

    def __init__(self, client: httpx.AsyncClient, *, ask_usage: bool = False) -> None:
        self.client = client
        self.negotiation = Negotiation(ask_usage=ask_usage)
        self.models = Models(client, on_owner=self._saw_owner)
        self.cors = Cors()
        self.about: Engine | None = None
        self.is_up = False
        self.trouble = "the engine has not answered yet"
        self._heard_s = -_NEWS_LASTS_S
        self._version_due_s = 0.0
        self._is_unhealthy = False  # by its own word
        self._probe: asyncio.Task[None] | None = None
        self._asking_version: asyncio.Task[None] | None = None

    def heard_from(self) -> None:
        self.is_up, self._heard_s = True, monotonic()
        if self._heard_s >= self._version_due_s:
            self._ask_version_soon()

    def lost(self, trouble: str) -> None:
        self.is_up, self.trouble, self._heard_s = False, trouble, monotonic()
        self._version_due_s = 0.0
        self.models.has_listing = False
        self.negotiation.forget()

    def saw_dialect(self, name: str | None) -> None:
        """Where the list of models needs a key, an answer is first to say what the engine is."""
        if name and self.negotiation.engine is None:
            self._saw_owner(name)

    @property
    def guards_more_routes(self) -> bool:
        """Whether its API key guards /v2, /inference and /cohere. In vLLM 0.18.1 they are open."""
        about = self.about if self._version_due_s else None
        if not (about and about.name in ("vllm", None) and about.version):
            return False
        return tuple(map(int, re.findall(r"\d+", about.version)[:2])) >= (0, 35)

    @property
    def is_news_stale(self) -> bool:
        return not self.is_up or monotonic() - self._heard_s > _NEWS_LASTS_S

    @property
    def _is_slow_to_say(self) -> bool:
        return self.negotiation.engine == "sglang"

    async def probe(self, wait_s: float | None = None) -> None:
        """Update `is_up`. Callers share one probe, which goes on if they stop waiting."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask_health())
        probe, started_s = self._probe, monotonic()
        await asyncio.wait([probe], timeout=min(wait_s or _SLOW_AFTER_S, _SLOW_AFTER_S))
        if not (probe.done() or (self.is_up and self._is_slow_to_say)):
            left_s = None if wait_s is None else max(0.0, started_s + wait_s - monotonic())
            await asyncio.wait([probe], timeout=left_s)

    async def _ask_health(self) -> None:
        was_up = self.is_up
        if not was_up:  # so that a model's counters start at zero, before its first request
            await self.models.refresh([])
            if self.models.has_listing and self._is_slow_to_say and not self._is_unhealthy:
                self.heard_from()
        is_quick = self.negotiation.engine == "vllm"
        try:
            answer = await self.client.get(
                "/health",
                headers={b"origin": PROBE_ORIGIN},
                timeout=_PROBE_TIMEOUT_S if is_quick else _SLOW_PROBE_TIMEOUT_S,
            )
        except httpx.PoolTimeout:  # the proxy's own want of descriptors is no news of the engine
            return
        except httpx.HTTPError as error:
            self._is_unhealthy = isinstance(error, httpx.ReadTimeout)
            self.lost(str(error))
            return
        status = answer.status_code
        # A server without the route is up all the same.
        self._is_unhealthy = status >= 500 and status != 501
        if self._is_unhealthy:
            self.lost(f"the engine's /health answers {status}")
            return
        headers = [(name.lower(), value) for name, value in answer.headers.raw]
        self.cors.learn(PROBE_ORIGIN, status, headers)
        self.heard_from()
        if not was_up and self._asking_version:
            await asyncio.wait([self._asking_version], timeout=_SLOW_AFTER_S / 2)

    def _saw_owner(self, owner: str) -> None:
        name = name_in(_NAME_OF_OWNER.get(owner.lower(), owner.lower()), 64) or ""
        self.negotiation.saw_engine(name)
        if self.about is None or self.about.name != name:
            # vLLM's route was asked while the engine had no name.
            unnamed = self.about if self.about and self.about.name is None else Engine()
            self.about = Engine(name=name, version=unnamed.version if name == "vllm" else None)
            self._ask_version_soon()

    def _ask_version_soon(self) -> None:
        route = _VERSION_ROUTES.get(self.negotiation.engine or "vllm")
        if route and (self._asking_version is None or self._asking_version.done()):
            self._version_due_s = monotonic() + _VERSION_LASTS_S
            self._asking_version = asyncio.create_task(self._ask_version(route))

    async def _ask_version(self, route: str) -> None:
        version = None
        with contextlib.suppress(httpx.HTTPError, ValueError, RecursionError, msgspec.DecodeError):
            answer = await self.client.get(route, timeout=_PROBE_TIMEOUT_S)
            about = msgspec.json.decode(answer.content, type=_About)
            version = name_in(about.version or about.build_info, 64)
        if self.negotiation.engine or version:
            self.about = Engine(name=self.negotiation.engine, version=version)

    async def close(self) -> None:
        self.models.close()
        for task in filter(None, (self._probe, self._asking_version)):
            task.cancel()
        await self.client.aclose()
