"""Answers Prometheus. The series that name tenants are for the operator's ports alone."""

import asyncio

import httpx
from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry

from everytoken.export.exposition import Exposition
from everytoken.export.prometheus import Metrics
from everytoken.relay.shared import Relay
from everytoken.wire.errors import error_body

_WAIT_FOR_PROBE_S = 0.5
_ENGINE_TIMEOUT_S = 10.0
_APPENDED_TIMEOUT_S = 3.0  # well within a scrape's own, so that ours still arrive


class Scrapes:
    def __init__(
        self,
        relay: Relay,
        metrics: Metrics,
        *,
        public: CollectorRegistry,
        private: CollectorRegistry,
    ) -> None:
        self._relay, self._metrics = relay, metrics
        self._public, self._private = public, private
        self._scraping = asyncio.Lock()

    async def for_clients(self, request: Request) -> Response:
        return await self._scrape(request, self._public)

    async def for_operators(self, request: Request) -> Response:
        return await self._scrape(request, self._public, self._private)

    def add_to(self, app: FastAPI) -> FastAPI:
        """Give an operator's app its /metrics, ahead of any route that takes every path."""
        app.add_api_route("/metrics", self.for_operators)
        app.router.routes.insert(0, app.router.routes.pop())
        return app

    async def of_engine(self, request: Request) -> Response:
        try:
            names = (b"accept", b"authorization")
            answer = await self._ask_engine(request, names, _ENGINE_TIMEOUT_S)
        except httpx.HTTPError as error:
            return Response(error_body("", 502, str(error)), 502, media_type="application/json")
        media_type = answer.headers.get("content-type", "text/plain")
        return Response(answer.content, answer.status_code, {"content-type": media_type})

    async def _scrape(self, request: Request, *registries: CollectorRegistry) -> Response:
        engine, run_steps = self._relay.engine, self._relay.turns.run_steps
        if engine.is_news_stale:
            await engine.probe(_WAIT_FOR_PROBE_S)
        appends = self._relay.settings.engine_metrics
        engines = await self._engines_text(request) if appends else b""
        # The engine's text is appended as it is, so both must be in the plain format.
        exposition = Exposition("" if appends else request.headers.get("accept", ""))
        async with self._scraping:
            models = list(engine.models.listed)
            await run_steps(self._metrics.refresh(models, engine_is_up=engine.is_up))
            for registry in registries:
                await run_steps(exposition.add(registry))
            await run_steps(exposition.append(engines))
        return Response(exposition.text(), headers={"content-type": exposition.media_type})

    async def _ask_engine(
        self, request: Request, names: tuple[bytes, ...], timeout_s: float
    ) -> httpx.Response:
        headers = [header for header in request.headers.raw if header[0] in names]
        return await self._relay.engine.client.get("/metrics", headers=headers, timeout=timeout_s)

    async def _engines_text(self, request: Request) -> bytes:
        try:
            answer = await self._ask_engine(request, (b"authorization",), _APPENDED_TIMEOUT_S)
        except httpx.HTTPError:
            return b""
        is_text = answer.headers.get("content-type", "text/plain").startswith("text/plain")
        return answer.content if answer.status_code == 200 and is_text else b""
