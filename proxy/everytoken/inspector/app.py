"""The admin port's app: the page's files, and the private routes that the page polls."""

import asyncio
import ipaddress
import secrets
from importlib import resources
from itertools import islice
from pathlib import PurePath
from typing import Annotated
from urllib.parse import urlsplit

import httpx
import msgspec
from fastapi import Depends, FastAPI, HTTPException, Request, Response

from everytoken.inspector.names import NamesUnavailable, TokenNames
from everytoken.inspector.store import Store, summarise
from everytoken.meter.formulas import TIERS, UNKNOWN
from everytoken.meter.observer import Headers, Observer, OpenRequest
from everytoken.meter.record import Record

MAX_OPEN_LISTED = 200

_SNAPSHOTS_PER_TURN = 10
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


class Inspector(Observer):
    def __init__(self, engine: httpx.AsyncClient) -> None:
        self._store = Store()
        self._names = TokenNames(engine)
        self._run = secrets.token_hex(8)  # tells an open page that the proxy was restarted
        self._files = {
            file.name: (file.read_bytes(), media_type)
            for file in resources.files("everytoken.inspector").joinpath("page").iterdir()
            if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
        }
        self.app = FastAPI(openapi_url=None, dependencies=[Depends(_refuse_other_hosts)])
        self.app.add_api_route("/api/requests", self._requests)
        self.app.add_api_route("/api/timeline", self._timeline)
        self.app.add_api_route("/api/names", self._token_names, methods=["POST"])
        self.app.add_api_route("/{name:path}", self._file, methods=["GET", "HEAD"])

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        self._store.open[request.id] = request

    def ended(self, record: Record) -> None:
        self._store.add(record)

    async def _file(self, name: str) -> Response:
        if not (file := self._files.get(name or "index.html")):
            raise HTTPException(404)
        content, media_type = file
        return Response(content, media_type=media_type, headers=_HEADERS)

    async def _requests(self, run: str = "", after: int = 0) -> Response:
        """Open requests, and those that ended since the page last asked."""
        store = self._store
        summaries: dict[str, bytes] = {}
        for position, request_id in enumerate(list(islice(store.open, MAX_OPEN_LISTED)), 1):
            if request := store.open.get(request_id):
                summaries[request_id] = summarise(request.snapshot(chunks=False))
            if position % _SNAPSHOTS_PER_TURN == 0:
                await asyncio.sleep(0)
        ended = store.summaries_after(max(after, 0) if run == self._run else 0)
        reply = {
            "run": self._run,
            "tiers": [*TIERS, UNKNOWN],
            "open_count": len(store.open),
            "ended_count": store.ended_count,
            "kept_count": store.kept_count,
            "open": [msgspec.Raw(row) for key, row in summaries.items() if key in store.open],
            "ended": msgspec.Raw(b"[%b]" % b",".join(ended)),
        }
        return _json(msgspec.json.encode(reply))

    async def _timeline(self, request: str, at: float | None = None) -> Response:
        if not (timeline := self._store.timeline(request, at)):
            raise HTTPException(404, "The inspector does not hold this request's tokens.")
        return _json(timeline + b"\n")  # saved, it is a line of a trace file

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
