"""The API server's part: it serves the steps to the holder of the key, and passes marks on."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TypeVar
from urllib.parse import unquote

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from everytoken_engine.scheduling.events import Poll

PATH = "/everytoken/steps"
_KEY, _TAG, _SHARE = b"x-everytoken-key", b"x-everytoken-tag", b"x-everytoken-share"
_MOST_TAG_DIGITS = _SIGNATURE_DIGITS = 16
_LOOK_S = 0.2

T = TypeVar("T")

tag_of_request: ContextVar[int] = ContextVar("tag_of_request", default=0)
share_of_request: ContextVar[str] = ContextVar("share_of_request", default="")


class StepsRoute:
    """ASGI middleware. `ask_ranks` takes a poll and gives each rank's frame, all as JSON."""

    def __init__(
        self, app: ASGIApp, *, key: str, ask_ranks: Callable[[str], Awaitable[list[str | None]]]
    ) -> None:
        self._app = app
        self._key = key.encode()
        self._ask_ranks = ask_ranks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        if scope["path"].removeprefix(scope.get("root_path", "")) == PATH:
            response = await self._answer(headers.get(_KEY, b""), scope["query_string"])
            return await response(scope, receive, send)
        tag = headers.get(_TAG, b"")
        token = tag_of_request.set(
            int(tag) if tag.isdigit() and len(tag) <= _MOST_TAG_DIGITS else 0
        )
        share = share_of_request.set(self._if_signed(headers.get(_SHARE, b"")))
        try:
            await self._app(scope, receive, send)
        finally:
            share_of_request.reset(share)
            tag_of_request.reset(token)

    def _if_signed(self, header: bytes) -> str:
        """A tenant and its weight, unless a client wrote them."""
        share, _, signature = header.rpartition(b" ")
        right = hmac.digest(self._key, b"share\0" + share, "sha256").hex()[:_SIGNATURE_DIGITS]
        return share.decode() if hmac.compare_digest(signature, right.encode()) else ""

    async def _answer(self, key: bytes, query: bytes) -> Response:
        if not hmac.compare_digest(key, self._key):
            return Response("this is not the engine's EVERYTOKEN_STEPS_KEY", 403)
        try:
            poll = msgspec.json.decode(unquote(query.decode()) or "{}", type=Poll)
        except (ValueError, msgspec.DecodeError) as error:
            return Response(str(error), 400)
        try:
            frames = await self._ask_ranks(msgspec.json.encode(poll).decode())
        except Exception as error:  # the engine is dead, or stopping
            return Response(f"the engine does not answer ({type(error).__name__})", 503)
        if None in frames:
            return Response("the recorder is off: the engine's log says why", 503)
        return Response(f"[{','.join(filter(None, frames))}]", media_type="application/json")


async def unless_dead(call: Awaitable[T], *, is_dead: Callable[[], bool]) -> T:
    """vLLM never ends a call to a core that has died, and its server waits for open requests."""
    answer = asyncio.ensure_future(call)
    try:
        while not (await asyncio.wait([answer], timeout=_LOOK_S))[0]:
            if is_dead():
                raise ConnectionError
        return answer.result()
    finally:
        answer.cancel()


def is_no_poll(line: logging.LogRecord) -> bool:
    """A filter for uvicorn's access log, which would get two lines a second."""
    if not isinstance(line.args, tuple) or len(line.args) != 5:
        return True
    _, _, target, _, status = line.args
    return not (status == 200 and str(target).partition("?")[0].endswith(PATH))
