"""The clients' port's FastAPI app."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from everytoken.relay.exchange import Exchange
from everytoken.relay.generation import Generation
from everytoken.relay.measured import Counted
from everytoken.relay.routes import Routes, Target
from everytoken.relay.scrapes import Scrapes
from everytoken.relay.shared import SHUTTING_DOWN, Relay
from everytoken.wire.errors import error_body
from everytoken.wire.request import ENDPOINTS
from everytoken.wire.totals import is_counted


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
        is_billed = self._relay.identity.tenant_source or self._relay.settings.hash_prompts
        return Counted if method == "POST" and is_billed and is_counted(target.path) else Exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay, target = self._relay, self._routes.target(scope["raw_path"])
        if self._routes.forwards(target, guards_more=lambda: relay.engine.guards_more_routes):
            await self._kind(scope["method"], target)(relay, target, scope, receive, send).run()
        else:
            await super().__call__({**scope, "path": target.path}, receive, send)


def create_app(relay: Relay, routes: Routes, scrapes: Scrapes) -> FastAPI:
    app = _App(relay, routes)
    engine = relay.engine

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        advice = "the proxy does not forward this path (see --forward and --root-path)"
        response = _error(error.status_code, advice if error.status_code == 404 else error.detail)
        response.raw_headers += engine.cors.headers_for(request.headers.raw)
        return response

    app.add_api_route("/metrics", scrapes.for_clients)
    app.add_api_route("/metrics/engine", scrapes.of_engine)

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
