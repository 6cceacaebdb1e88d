"""A client's connection: uvicorn's HTTP protocol, with limits, and with what ASGI cannot offer.

A token sent through ASGI needs a task to wake, and noticing that a client left needs a second
task. Here the engine's read callback writes to the socket, and the socket reports its own state.
"""

import asyncio
import contextlib
import fcntl
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from time import monotonic
from typing import Any, Protocol

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from everytoken.relay.inflow import Inflow
from everytoken.relay.turns import Turns
from everytoken.wire.errors import error_body

WEBSOCKET = "everytoken.websocket"  # a key of the scope, true if the client asked for one
CLIENT = "everytoken.client"  # a key of its state. A replay puts a stand-in there.

_MAX_HEAD_BYTES = 1 << 17
_MAX_SURPLUS = 24  # connections past the limit that are heard out, to be told why or to scrape
_LINGER_S = 2.0
_SIOCOUTQNSD = 0x894B  # Linux: the bytes that the kernel has not yet been able to send
PATIENCE_S = 1.0  # after which a client that sends too little gives way to one that needs its room


class Watcher(Protocol):
    def client_left(self) -> None: ...

    def client_is_slow(self, slow: bool) -> None: ...


@dataclass(kw_only=True)
class Door:
    """What the connections of one port share."""

    turns: Turns
    timeout_s: float  # for a request's head, and for a body that nobody will read
    max_connections: int
    on_refusal: Callable[[str, str], None]  # a code and a message, where there is no request yet
    connections: int = 0
    idle: "dict[ClientConnection, None]" = field(default_factory=dict)  # the longest idle is first
    # Those that owe a request's head, or the rest of a refused body, and since when.
    overdue: "dict[ClientConnection, float]" = field(default_factory=dict)

    def close_an_unused_connection(self) -> bool:
        oldest, since_s = next(iter(self.overdue.items()), (None, monotonic()))
        if oldest and monotonic() - since_s > PATIENCE_S:
            del self.overdue[oldest]
            oldest.transport.abort()
            return True
        if longest_idle := next(iter(self.idle), None):
            del self.idle[longest_idle]
            longest_idle.transport.close()
        return longest_idle is not None

    @property
    def is_full(self) -> str:
        return f"{self.max_connections} connections are open (--max-connections, or ulimit -n)"


class _Flow(FlowControl):
    """uvicorn's pauses hold the inflow, which pauses the socket."""

    def __init__(self, transport: asyncio.Transport, inflow: Inflow, pipeline: Any) -> None:
        super().__init__(transport)
        self._inflow, self._pipeline = inflow, pipeline

    def pause_reading(self) -> None:
        self._inflow.hold(True)

    def resume_reading(self) -> None:
        if not self._pipeline:  # else a client could queue requests without end
            self._inflow.hold(False)


class ClientConnection(HttpToolsProtocol):
    def __init__(self, *args: Any, door: Door, app_state: dict[str, Any], **kwargs: Any) -> None:
        state = {**app_state, CLIENT: self}  # uvicorn copies it into each request's scope
        super().__init__(*args, **kwargs, app_state=state)  # type: ignore[misc]
        self.door = door
        self.is_surplus = False  # past the limit on connections
        self._watcher: Watcher | None = None
        self._head_bytes: int | None = 0  # None while a body is being read
        self._timer: asyncio.TimerHandle | None = None
        self._answering: RequestResponseCycle | None = None
        self._trailer_bytes = 0
        self._is_relayed = False
        self._is_lingering = self._wants_websocket = self._had_taken_all = False

    @staticmethod
    def of(scope: Scope) -> "ClientConnection":
        connection: ClientConnection = scope["state"][CLIENT]
        return connection

    @property
    def has_left(self) -> bool:
        return self.transport.is_closing()

    @property
    def has_whole_request(self) -> bool:
        return not (self._answering and self._answering.more_body)

    @property
    def has_taken_all(self) -> bool:
        """Whether every byte written has left this machine, or had when the client closed."""
        if self.has_left:
            return self._had_taken_all
        if self.transport.get_write_buffer_size():
            return False
        try:
            descriptor = self.transport.get_extra_info("socket").fileno()
            unsent = fcntl.ioctl(descriptor, _SIOCOUTQNSD, bytes(4))
        except OSError:
            return True
        return not int.from_bytes(unsent, sys.byteorder)

    def tell(self, watcher: Watcher | None) -> None:
        self._watcher, self._is_relayed = watcher, True

    def abandon_response(self) -> None:
        """The client has left. uvicorn notes that only later, and only of its latest request."""
        if self._answering:
            self._answering.disconnected = True
            self._answering.message_event.set()

    def end_body_by_closing(self) -> None:
        """For HTTP/1.0, which has no chunks. uvicorn would send them all the same."""
        self.cycle.chunked_encoding = self.cycle.keep_alive = False

    def close_after_response(self) -> None:
        """Closing on bytes that are unread would reset the connection, and lose the response."""
        if self._head_bytes is None and not self.pipeline:
            self.cycle.keep_alive = self._is_lingering = True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._inflow = Inflow(transport, self.door.turns, self._feed)
        self.flow = _Flow(transport, self._inflow, self.pipeline)
        door = self.door
        door.connections += 1
        if door.connections > door.max_connections:
            self.is_surplus = not door.close_an_unused_connection()
        if self.is_surplus and door.connections > door.max_connections + _MAX_SURPLUS:
            self._refuse(503, "too_many_connections", door.is_full)
            transport.close()
        else:
            self._start_timer(_LINGER_S if self.is_surplus else door.timeout_s)

    def eof_received(self) -> None:
        self._had_taken_all = self.has_taken_all
        if self._watcher and not self._had_taken_all:  # a close would wait for a dead reader
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._stop_timer()
        self._inflow.close()
        self.door.connections -= 1
        self.door.idle.pop(self, None)
        self.abandon_response()
        while self.pipeline:  # these have arrived too, and must be counted
            cycle, app = self.pipeline.pop()
            cycle.disconnected = True
            self.tasks.add(task := self.loop.create_task(cycle.run_asgi(app)))
            task.add_done_callback(self.tasks.discard)
        # These are cycles, which would leave this object to the collector.
        self.app_state.clear()
        self.cycle = self.scope = self._answering = None  # type: ignore[assignment]
        if self._watcher:
            self._watcher.client_left()

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._watcher:
            self._watcher.client_is_slow(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._watcher:
            self._watcher.client_is_slow(False)

    def data_received(self, data: bytes | memoryview) -> None:
        self._inflow.add(bytes(data), 0)

    # uvicorn bounds neither the size of a request's head nor the time that it takes to arrive.

    def _feed(self, data: bytes, _: int) -> None:
        if self._is_lingering or self.has_left:
            return
        cycle, in_head = self.cycle, self._head_bytes is not None
        body_bytes = 0 if in_head else len(cycle.body)
        self._unset_keepalive_if_required()
        self.door.idle.pop(self, None)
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
                self._refuse_the_head()
            elif not self._watcher:
                self._start_timer(self.door.timeout_s)
        elif not (in_head or cycle.response_complete):  # trailers are headers too
            has_grown = len(cycle.body) > body_bytes
            self._trailer_bytes = 0 if has_grown else self._trailer_bytes + len(data)
            if self._trailer_bytes > _MAX_HEAD_BYTES:
                self.transport.abort()

    def _refuse_the_head(self) -> None:
        if self.cycle and not self.cycle.response_complete:  # an answer is on its way
            self.transport.abort()
        else:
            self._refuse(431, "head_too_large", f"the headers are over {_MAX_HEAD_BYTES} bytes")
            self._linger()

    def _refuse(self, status: int, code: str, message: str) -> None:
        self.door.on_refusal(code, message)
        body = error_body("", status, message)
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", "content-type: application/json"]
        lines += ["retry-after: 1"] * (status == 503)
        lines += [f"content-length: {len(body)}", "connection: close", "", ""]
        self.transport.write("\r\n".join(lines).encode() + body)

    def _linger(self) -> None:
        """Say that nothing more will be sent, and discard what comes until the client closes."""
        self._is_lingering = True
        self._inflow.hold(False)
        self._stop_timer()
        self._start_timer(_LINGER_S)
        with contextlib.suppress(OSError, RuntimeError):
            self.transport.write_eof()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._head_bytes = None
            self._stop_timer()
            self.scope[WEBSOCKET], self._wants_websocket = self._wants_websocket, False  # type: ignore[literal-required]
            super().on_headers_complete()
            if not self.pipeline:
                self._answering = self.cycle
            if self.is_surplus:
                self.cycle.keep_alive = False

    def on_message_complete(self) -> None:
        if self._head_bytes is None:
            self._head_bytes = 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        is_last = not self.pipeline
        self._answering = None if is_last else self.pipeline[-1][0]
        super().on_response_complete()
        if self.has_left or not is_last:
            return
        if self._is_lingering:
            self._linger()
        elif self._head_bytes != 0:  # the rest of a refused body, or the start of another head
            self._start_timer(self.door.timeout_s)
        elif self._is_relayed:  # a scraper's or a probe's connection never has to give way
            self.door.idle[self] = None

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again without `Upgrade`, after which the parser skips the body.

        Java's HTTP client and `curl --http2` offer HTTP/2 this way on a plain connection.
        """
        offers = (value.lower() for name, value in self.headers if name == b"upgrade")
        self._wants_websocket = any(b"websocket" in offer for offer in offers)
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join((*lines, b"", rest)))

    def _start_timer(self, seconds: float) -> None:
        if self._timer is None:
            self._timer = self.loop.call_later(seconds, self.transport.abort)
            self.door.overdue[self] = monotonic()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self.door.overdue.pop(self, None)
