"""The main port's FastAPI app."""

import asyncio

import httpx
from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from everytoken.export.prometheus import Metrics
from everytoken.relay.exchange import SHUTTING_DOWN, Exchange, Relay
from everytoken.relay.generation import Generation
from everytoken.relay.routes import Routes
from everytoken.wire.errors import error_body
from everytoken.wire.request import ENDPOINTS

_SCRAPE_WAITS_FOR_PROBE_S = 0.5
_ENGINE_METRICS_TIMEOUT_S = 10.0


def _error(status: int, message: str) -> Response:
    return Response(error_body("", status, message), status, media_type="application/json")


class _App(FastAPI):
    """Takes forwarded requests ahead of the middleware, which each open stream would keep alive."""

    def __init__(self, relay: Relay, routes: Routes) -> None:
        super().__init__(openapi_url=None, redirect_slashes=False)
        self._relay = relay
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._routes.forwards(scope["path"], scope["raw_path"]):
            generates = scope["method"] == "POST" and scope["path"] in ENDPOINTS
            await (Generation if generates else Exchange)(self._relay, scope, receive, send).run()
        else:
            await super().__call__(scope, receive, send)


def create_app(
    relay: Relay, routes: Routes, metrics: Metrics, registry: CollectorRegistry
) -> FastAPI:
    app = _App(relay, routes)
    engine = relay.engine
    scraping = asyncio.Lock()

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        advice = "the proxy does not forward this path (see --forward)"
        return _error(error.status_code, advice if error.status_code == 404 else error.detail)

    @app.get("/metrics")
    async def own_metrics(request: Request) -> Response:
        if engine.is_news_stale:
            await engine.probe(_SCRAPE_WAITS_FOR_PROBE_S)
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        async with scraping:
            metrics.refresh(engine.models, engine_is_up=engine.is_up)
            text = await asyncio.to_thread(encode, registry)
        return Response(text, headers={"content-type": media_type})

    @app.get("/metrics/engine")
    async def engine_metrics(request: Request) -> Response:
        headers = [h for h in request.headers.raw if h[0] in (b"accept", b"authorization")]
        try:
            answer = await engine.client.get(
                "/metrics", headers=headers, timeout=_ENGINE_METRICS_TIMEOUT_S
            )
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
