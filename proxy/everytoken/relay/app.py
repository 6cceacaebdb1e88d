"""The main port's FastAPI app."""

import asyncio

import httpx
from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from everytoken.export.exposition import Exposition
from everytoken.export.prometheus import Metrics
from everytoken.relay.exchange import Exchange
from everytoken.relay.generation import Generation
from everytoken.relay.measured import Counted
from everytoken.relay.routes import Routes, Target
from everytoken.relay.shared import SHUTTING_DOWN, Relay
from everytoken.wire.errors import error_body
from everytoken.wire.request import ENDPOINTS
from everytoken.wire.totals import COUNTED_ROUTES

_SCRAPE_WAITS_FOR_PROBE_S = 0.5
_ENGINE_METRICS_TIMEOUT_S = 10.0
_APPENDED_METRICS_TIMEOUT_S = 3.0  # well within a scrape's own, so that ours still arrive


def _error(status: int, message: str) -> Response:
    return Response(error_body("", status, message), status, media_type="application/json")


class _App(FastAPI):
    """Takes forwarded requests ahead of the middleware, which each open stream would keep alive."""

    def __init__(self, relay: Relay, routes: Routes) -> None:
        super().__init__(openapi_url=None, redirect_slashes=False)
        self._relay = relay
        self._routes = routes

    def _kind(self, method: str, target: Target) -> type[Exchange]:
        if method == "POST" and target.path in ENDPOINTS:
            return Generation
        is_counted = self._relay.identity.tenant_source and target.path in COUNTED_ROUTES
        return Counted if method == "POST" and is_counted else Exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay, target = self._relay, self._routes.target(scope["raw_path"])
        if self._routes.forwards(target, guards_more=lambda: relay.engine.guards_more_routes):
            await self._kind(scope["method"], target)(relay, target, scope, receive, send).run()
        else:
            await super().__call__({**scope, "path": target.path}, receive, send)


def create_app(
    relay: Relay, routes: Routes, metrics: Metrics, registry: CollectorRegistry
) -> FastAPI:
    app = _App(relay, routes)
    engine = relay.engine
    scraping = asyncio.Lock()

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        advice = "the proxy does not forward this path (see --forward and --root-path)"
        response = _error(error.status_code, advice if error.status_code == 404 else error.detail)
        response.raw_headers += engine.cors.headers_for(request.headers.raw)
        return response

    async def ask_engine(
        request: Request, names: tuple[bytes, ...], timeout_s: float
    ) -> httpx.Response:
        headers = [header for header in request.headers.raw if header[0] in names]
        return await engine.client.get("/metrics", headers=headers, timeout=timeout_s)

    async def engines_text(request: Request) -> bytes:
        try:
            answer = await ask_engine(request, (b"authorization",), _APPENDED_METRICS_TIMEOUT_S)
        except httpx.HTTPError:
            return b""
        is_text = answer.headers.get("content-type", "text/plain").startswith("text/plain")
        return answer.content if answer.status_code == 200 and is_text else b""

    @app.get("/metrics")
    async def own_metrics(request: Request) -> Response:
        if engine.is_news_stale:
            await engine.probe(_SCRAPE_WAITS_FOR_PROBE_S)
        appends = relay.settings.engine_metrics
        engines = await engines_text(request) if appends else b""
        # The engine's text is appended as it is, so both must be in the plain format.
        exposition = Exposition("" if appends else request.headers.get("accept", ""))
        async with scraping:
            models = list(engine.models.listed)
            await relay.turns.run_steps(metrics.refresh(models, engine_is_up=engine.is_up))
            await relay.turns.run_steps(exposition.add(registry))
            await relay.turns.run_steps(exposition.append(engines))
        return Response(exposition.text(), headers={"content-type": exposition.media_type})

    @app.get("/metrics/engine")
    async def engine_metrics(request: Request) -> Response:
        try:
            names = (b"accept", b"authorization")
            answer = await ask_engine(request, names, _ENGINE_METRICS_TIMEOUT_S)
        except httpx.HTTPError as error:
            return _error(502, str(error))
        media_type = answer.headers.get("content-type", "text/plain")
        return Response(answer.content, answer.status_code, {"content-type": media_type})

    @app.api_route("/livez", methods=["GET", "HEAD"])
    async def liveness() -> Response:
        return Response("ok\n", media_type="text/plain")

    @app.api_route("/readyz", methods=["GET", "HEAD"])
    async def readiness() -> Response:
        if relay.is_draining:
            return _error(503, SHUTTING_DOWN)
        await engine.probe()
        return await liveness() if engine.is_up else _error(503, engine.trouble)

    return app
