"""The client's side of an exchange: the head, the body, and whether the client has taken it."""

import asyncio

from starlette.types import Scope, Send

from everytoken.meter.observer import Headers
from everytoken.meter.timeline import Timeline
from everytoken.relay.client_connection import ClientConnection
from everytoken.relay.failure import RelayError
from everytoken.relay.headers import REQUEST_ID, end_to_end, find
from everytoken.relay.routes import Target
from everytoken.relay.shared import Relay
from everytoken.wire.errors import error_body
from everytoken.wire.jsonedit import Text

_SLICE_BYTES = 1 << 18
_FIRST_LOOK_S, _LATER_LOOKS_S = 0.002, 0.25


class Response:
    __slots__ = (
        "_client",
        "_has_ended",
        "_has_lost_bytes",
        "_relay",
        "_scope",
        "_send",
        "_target",
        "_timeline",
        "is_chunked",
    )

    def __init__(
        self, relay: Relay, timeline: Timeline, target: Target, scope: Scope, send: Send
    ) -> None:
        self.is_chunked = False
        self._relay, self._timeline, self._target = relay, timeline, target
        self._scope, self._send = scope, send
        self._client = ClientConnection.of(scope)
        self._has_lost_bytes = self._has_ended = False

    async def start(self, status: int, headers: Headers, length: int | None = None) -> None:
        """Send the head. A body that is not of a given `length` follows through `write`."""
        has_body = self._scope["method"] != "HEAD" and status not in (204, 304)
        headers = end_to_end(headers)
        if has_body:
            headers = [header for header in headers if header[0] != b"content-length"]
            if length is not None:
                headers.append((b"content-length", b"%d" % length))
            elif self._scope["http_version"] == "1.0":
                self._client.end_body_by_closing()
            else:
                self.is_chunked = True
                headers.append((b"transfer-encoding", b"chunked"))
        if 300 <= status < 400:  # a redirect must not lead around the proxy
            origin = self._relay.pool.upstream.url.encode() + b"/"
            prefix = self._target.prefix.encode("latin-1")
            headers = [
                (name, prefix + value[len(origin) - 1 :] if value.startswith(origin) else value)
                for name, value in headers
            ]
        await self._send_head(status, headers)

    async def _send_head(self, status: int, headers: Headers) -> None:
        if find(headers, REQUEST_ID) is None:
            headers.append((REQUEST_ID, self._timeline.facts.id.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._timeline.status = status

    def write(self, data: bytes) -> None:
        if data and self._client.has_left:
            self._has_lost_bytes = True
        elif data:
            framed = b"%x\r\n%b\r\n" % (len(data), data) if self.is_chunked else data
            self._client.transport.write(framed)

    async def write_large(self, data: Text, *, is_sized: bool = False) -> None:
        """In slices, each when the client has room for it. `is_sized` follows a `length`."""
        had_lost_bytes, self._has_lost_bytes = self._has_lost_bytes, True  # should it be cut short
        for start in range(0, len(data), _SLICE_BYTES):
            if start:
                await self._relay.turns.run(lambda: None)
                await self._client.flow.drain()
            part = bytes(data[start : start + _SLICE_BYTES])
            if is_sized:
                await self._send({"type": "http.response.body", "body": part, "more_body": True})
            else:
                self.write(part)
        self._has_lost_bytes = had_lost_bytes or self._client.has_left

    async def answer(self, status: int, headers: Headers, body: Text) -> None:
        self._has_lost_bytes = True
        await self.start(status, headers, len(body))
        self._has_lost_bytes = False
        await self.write_large(body, is_sized=True)

    async def refuse(self, failure: RelayError) -> None:
        cors, asked = self._relay.engine.cors, self._scope["headers"]
        if self._scope["method"] == "OPTIONS" and (headers := cors.preflight_for(asked)):
            return await self._send_head(204, headers)
        body = error_body(self._target.path, failure.status, str(failure))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        headers += cors.headers_for(asked)
        if failure.status == 503:
            headers.append((b"retry-after", b"1"))
        if closes := failure.status in (408, 503):
            headers.append((b"connection", b"close"))
        await self._send_head(failure.status, headers)
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
        if closes and not self._client.has_left:
            self._client.close_after_response()

    @property
    def is_taken(self) -> bool:
        return not self._has_lost_bytes and self._client.has_taken_all

    async def wait_until_taken(self) -> None:
        """No event tells of this, so it looks. The exchange is interrupted if the client leaves."""
        pause_s = 0.0  # writes go out at the end of the loop's turn
        while not self.is_taken:
            if self._client.has_left:
                raise RelayError("client_left", "the client left")
            await asyncio.sleep(pause_s)
            pause_s = min(max(2 * pause_s, _FIRST_LOOK_S), _LATER_LOOKS_S)

    def cut(self) -> None:
        self._client.transport.close()

    async def end(self) -> None:
        has_ended, self._has_ended = self._has_ended, True
        if self._client.has_left:
            self._client.abandon_response()
        elif self._timeline.status is not None and not has_ended:
            await self._send({"type": "http.response.body"})
