"""The page's files, and the private routes through which it asks a source for requests."""

import ipaddress
from importlib import resources
from pathlib import PurePath
from typing import Annotated, Any, Literal, Protocol
from urllib.parse import urlsplit

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Request, Response

from everytoken.inspector.names import NamesUnavailable, TokenNames
from everytoken.meter.formulas import TIERS, UNKNOWN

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


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json", headers=_HEADERS)


class Asked(msgspec.Struct):
    """What the page has already, and its filters. It applies them itself to what it is sent."""

    run: str = ""
    after: int = 0
    since: float | None = None
    until: float | None = None
    tenant: str = ""
    outcome: str = ""  # an outcome, or `not ok`
    order: Literal["newest", "duration", "ttft", "tpot"] = "newest"


class Unavailable(HTTPException):
    """The message is shown on the page."""

    def __init__(self, message: str) -> None:
        super().__init__(404, message)


class Source(Protocol):
    """A request is named by its id and arrival. Without the arrival, it is the id's latest."""

    async def listing(self, asked: Asked) -> dict[str, Any]: ...

    async def timeline(self, request_id: str, started_at: float | None) -> bytes:
        """The request's trace."""

    async def story(self, request_id: str, started_at: float | None) -> bytes:
        """Its explanation, as `story.tell` gives it."""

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
        self.app.add_api_route("/api/requests", self._requests)
        self.app.add_api_route("/api/timeline", self._timeline)
        self.app.add_api_route("/api/story", self._story)
        self.app.add_api_route("/api/engine", self._engine)
        self.app.add_api_route("/api/names", self._token_names, methods=["POST"])
        self.app.add_api_route("/{name:path}", self._file, methods=["GET", "HEAD"])

    async def _file(self, name: str) -> Response:
        if not (file := self._files.get(name or "index.html")):
            raise HTTPException(404)
        content, media_type = file
        return Response(content, media_type=media_type, headers=_HEADERS)

    async def _requests(self, request: Request) -> Response:
        try:
            asked = msgspec.convert(dict(request.query_params), Asked, strict=False)
        except msgspec.ValidationError as error:
            raise HTTPException(400, str(error)) from None
        reply = await self._source.listing(asked)
        return _json(msgspec.json.encode({"tiers": [*TIERS, UNKNOWN], **reply}))

    async def _timeline(self, request: str, at: float | None = None) -> Response:
        return _json(await self._source.timeline(request, at) + b"\n")  # a trace file's line

    async def _story(self, request: str, at: float | None = None) -> Response:
        return _json(await self._source.story(request, at))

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
