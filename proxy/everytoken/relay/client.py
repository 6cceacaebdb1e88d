"""The client's connection: uvicorn's HTTP protocol, with what ASGI cannot offer.

A token sent through ASGI needs a task to wake, and noticing that a client left needs a second
task. Here the engine's read callback writes to the socket, and the socket reports its own state.
"""

import asyncio
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_KEY = "everytoken.client"
_MAX_HEAD_BYTES = 1 << 17


class Listener(Protocol):
    def client_left(self) -> None: ...

    def client_is_slow(self, slow: bool) -> None: ...


class ClientConnection(HttpToolsProtocol):
    head_timeout_s: ClassVar[float]  # set by `with_head_timeout`

    def __init__(self, *args: Any, app_state: dict[str, Any], **kwargs: Any) -> None:
        state = {**app_state, _KEY: self}  # uvicorn copies it into each request's scope
        super().__init__(*args, **kwargs, app_state=state)  # type: ignore[misc]
        self._listener: Listener | None = None
        self._head_bytes: int | None = 0  # None while a body is being read
        self._head_timer: asyncio.TimerHandle | None = None

    @classmethod
    def with_head_timeout(cls, seconds: float) -> "type[ClientConnection]":
        return type(cls.__name__, (cls,), {"head_timeout_s": seconds})

    @staticmethod
    def of(scope: Scope) -> "ClientConnection":
        connection: ClientConnection = scope["state"][_KEY]
        return connection

    @property
    def has_left(self) -> bool:
        return self.transport.is_closing()

    @property
    def write(self) -> Callable[[bytes], None]:
        return self.transport.write

    def tell(self, listener: Listener | None) -> None:
        self._listener = listener

    def keep_reading(self) -> None:
        """uvicorn stops reading after a large body, and would then miss the client's leaving."""
        if not self.pipeline:
            self.flow.resume_reading()

    def end_body_by_closing(self) -> None:
        """For HTTP/1.0, which has no chunks. uvicorn would send them all the same."""
        self.cycle.chunked_encoding = self.cycle.keep_alive = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_head_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_head_timer()
        self.app_state.clear()  # a cycle, which would leave this object to the collector
        if self._listener:
            self._listener.client_left()

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._listener:
            self._listener.client_is_slow(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._listener:
            self._listener.client_is_slow(False)

    # uvicorn bounds neither the size of a request's head nor the time that it takes to arrive.

    def data_received(self, data: bytes) -> None:
        cycle = self.cycle
        in_head = self._head_bytes is not None
        super().data_received(b"")  # ends the keep-alive wait
        try:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(data[upgrade.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.send_400_response("Invalid HTTP request received.")
        if in_head and self._head_bytes is not None and self.cycle is cycle:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.transport.abort()
            elif not self._listener:
                self._start_head_timer()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._head_bytes = None
            self._stop_head_timer()
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self._head_bytes is None:
            self._head_bytes = 0
            super().on_message_complete()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again without `Upgrade`, after which the parser skips the body.

        Java's HTTP client and `curl --http2` offer HTTP/2 this way on a plain connection.
        """
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join((*lines, b"", rest)))

    def _start_head_timer(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(self.head_timeout_s, self.transport.abort)

    def _stop_head_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
