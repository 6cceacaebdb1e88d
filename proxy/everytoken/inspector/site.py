"""The page's files, and the private routes through which it asks a source for requests."""

import ipaddress
from collections.abc import Awaitable, Callable
from importlib import resources
from pathlib import PurePath
from typing import Annotated, Any, Protocol, get_args
from urllib.parse import urlsplit

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Request, Response

from everytoken.inspector.names import NamesUnavailable, TokenNames
from everytoken.inspector.questions import Asked, Topic, UnavailableError

_MAX_NAMES_BODY_BYTES = 64 << 10
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # The page shows a model's output, so the browser is told to refuse any markup made from text.
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}

_Id = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
_Piece = Annotated[list[_Id], msgspec.Meta(min_length=1, max_length=16)]
_PIECES = msgspec.json.Decoder(Annotated[list[_Piece], msgspec.Meta(min_length=1, max_length=128)])


def _is_no_sites_name(host_header: str) -> bool:
    try:
        name = (urlsplit(f"//{host_header}").hostname or ".").removesuffix(".")
        return bool(name) and ("." not in name or bool(ipaddress.ip_address(name)))
    except ValueError:
        return False


async def _refuse_other_hosts(request: Request) -> None:
    """A web site can point its own name at 127.0.0.1, but the browser still sends that name."""
    if not _is_no_sites_name(request.headers.get("host", "")):
        raise HTTPException(403, "open the inspector by its IP address, or by a name with no dot")


def _json(body: bytes, status: int = 200) -> Response:
    return Response(body, status, media_type="application/json", headers=_HEADERS)


async def _unavailable(request: Request, error: Exception) -> Response:
    return _json(msgspec.json.encode({"detail": str(error)}), 404)


def _asked(request: Request) -> Asked:
    try:
        return msgspec.convert(dict(request.query_params), Asked, strict=False)
    except msgspec.ValidationError as error:
        raise HTTPException(400, f"The address is not valid: {error}") from None


class Source(Protocol):
    async def state(self) -> dict[str, Any]:
        """Asked every second. Its `run` changes when what the page holds has become wrong."""

    async def answer(self, topic: Topic, asked: Asked) -> bytes:
        """As `listing`, `about_period` or `tell` gives it, or null if it has no such request."""

    async def timeline(self, request_id: str, started_at: float | None) -> bytes:
        """The request's trace."""

    async def engine_changed_at(self) -> float | None:
        """The tokens of a request that arrived before then may be another tokenizer's."""


class Site:
    def __init__(self, source: Source, names: TokenNames) -> None:
        self._source = source
        self._names = names
        self._files = {
            file.name: (file.read_bytes(), media_type)
            for file in resources.files("everytoken.inspector").joinpath("page").iterdir()
            if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
        }
        self.app = FastAPI(openapi_url=None, dependencies=[Depends(_refuse_other_hosts)])
        self.app.add_exception_handler(UnavailableError, _unavailable)
        self.app.add_api_route("/api/state", self._state)
        for topic in get_args(Topic):
            self.app.add_api_route(f"/api/{topic}", self._answering(topic))
        self.app.add_api_route("/api/timeline", self._timeline)
        self.app.add_api_route("/api/engine", self._engine)
        self.app.add_api_route("/api/names", self._token_names, methods=["POST"])
        self.app.add_api_route("/{name:path}", self._file, methods=["GET", "HEAD"])

    async def _file(self, name: str) -> Response:
        if not (file := self._files.get(name or "index.html")):
            raise HTTPException(404)
        content, media_type = file
        return Response(content, media_type=media_type, headers=_HEADERS)

    async def _state(self) -> Response:
        return _json(msgspec.json.encode(await self._source.state()))

    def _answering(self, topic: Topic) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            return _json(await self._source.answer(topic, _asked(request)))

        return answer

    async def _timeline(self, request: Request) -> Response:
        asked = _asked(request)
        return _json(await self._source.timeline(asked.request, asked.at) + b"\n")  # a file's line

    async def _engine(self) -> Response:
        return _json(msgspec.json.encode({"changed_at": await self._source.engine_changed_at()}))

    async def _token_names(self, request: Request) -> Response:
        # Another site's page can send this type only after a preflight, which is never granted.
        if request.headers.get("content-type") != "application/json":
            raise HTTPException(415, "send application/json")
        body = b""
        async for part in request.stream():
            body += part
            if len(body) > _MAX_NAMES_BODY_BYTES:
                raise HTTPException(413, "too many ids")
        try:
            return _json(msgspec.json.encode(await self._names.of(_PIECES.decode(body))))
        except msgspec.DecodeError as error:
            raise HTTPException(400, str(error)) from None
        except NamesUnavailable as error:
            raise HTTPException(502, str(error)) from None
