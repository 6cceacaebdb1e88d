"""One HTTP/1.1 connection to the engine, which hands over body bytes as they are read."""

import asyncio
from collections.abc import Callable
from time import monotonic_ns
from typing import cast

import httptools

from everytoken.meter.observer import Headers
from everytoken.relay.failure import RelayError
from everytoken.relay.headers import find

_MAX_UNCLAIMED_BYTES = 1 << 18  # read before a sink is set
_SLICE_BYTES = 1 << 15  # a read is copied several times on its way, and a full one is 256 KB

Sink = Callable[[bytes, int], None]  # bytes, and when they were read


class ClosedUnansweredError(RelayError):
    """The connection closed before one byte of the response."""

    def __init__(self, cause: str) -> None:
        super().__init__(502, "engine_error", f"the engine closed the connection unanswered{cause}")


class EngineConnection(asyncio.Protocol):
    """The methods named `on_` are called by the parser."""

    __slots__ = (
        "_body",
        "_error",
        "_expects_body",
        "_feed",
        "_keep_alive",
        "_parser",
        "_sink",
        "_transport",
        "_unclaimed",
        "_waiter",
        "active_ns",
        "headers",
        "is_complete",
        "is_paused",
        "on_body",
        "requests",
        "status",
    )

    def __init__(self) -> None:
        self.status = 0
        self.headers: Headers = []
        self.is_complete = True
        self.is_paused = False
        self.active_ns = monotonic_ns()  # the last sign of life, for the pool's time limits
        self.requests = 0
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type,unused-ignore]
        self._feed = self._parser.feed_data
        self._sink: Sink | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._error: RelayError | None = None
        self._unclaimed = 0
        self._expects_body = self._keep_alive = True

    @property
    def is_reusable(self) -> bool:
        if self._error or not (self.is_complete and self._keep_alive):
            return False
        return not self._transport.is_closing() and not self._transport.get_write_buffer_size()

    def send(self, head: bytes, body: bytes) -> None:
        self.requests += 1
        self.status = self._unclaimed = 0
        self.headers = []
        self.is_complete = False
        self.active_ns = monotonic_ns()
        self._expects_body = not head.startswith(b"HEAD ")
        if self._transport.is_closing():
            self.fail(ClosedUnansweredError(""))
        else:
            self._transport.writelines((head, body))

    async def wait_for_head(self) -> None:
        while not self.status:
            await self._wait()

    async def read_body(self, sink: Sink) -> None:
        """Call `sink` from each socket read until the body ends. It may raise RelayError."""
        self._sink = sink
        try:
            if self._unclaimed > _MAX_UNCLAIMED_BYTES:
                self.pause(False)
            if self._body:
                self._deliver(sink, self.active_ns)
            while not self.is_complete:
                await self._wait()
        finally:
            self._sink = None

    def pause(self, paused: bool) -> None:
        if paused != self.is_paused and not self._transport.is_closing():
            self.is_paused = paused
            if paused:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def rest(self) -> None:
        """Get ready to lie idle."""
        self._body.clear()
        self.pause(False)
        self.active_ns = monotonic_ns()

    def close(self) -> None:
        """At once: a closed connection is how the engine learns to stop generating."""
        self._sink = None
        self._keep_alive = False
        self._transport.abort()

    def fail(self, error: RelayError) -> None:
        self._error = self._error or error
        self.close()
        self._wake()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _deliver(self, sink: Sink, now_ns: int) -> None:
        data = b"".join(self._body)
        self._body.clear()
        sink(data, now_ns)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if len(data) > _SLICE_BYTES:
            for start in range(0, len(data), _SLICE_BYTES):
                if not self._error:
                    self.data_received(data[start : start + _SLICE_BYTES])
            return
        self.active_ns = now_ns = monotonic_ns()
        if self.is_complete:  # nothing was asked
            self.close()
            return
        error = None
        try:
            self._feed(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as cause:
            error = self._broken(f"the engine's answer is not valid HTTP ({cause})")
        if self._sink is None:
            self._unclaimed += len(data)
            if self._unclaimed > _MAX_UNCLAIMED_BYTES and self.status:
                self.pause(True)
            elif self._unclaimed > _MAX_UNCLAIMED_BYTES:
                error = self._broken("the engine's response headers have no end")
        elif self._body:
            try:
                self._deliver(self._sink, now_ns)
            except RelayError as refusal:
                self.is_complete, error = False, refusal
        if error:
            self.fail(error)

    def connection_lost(self, exc: Exception | None) -> None:
        cause = f" ({exc})" if exc else ""
        if not self.status and not self._unclaimed:
            self.fail(ClosedUnansweredError(cause))
        elif self.status and not (exc or self._error or self._has_framing()):
            self.is_complete, self._keep_alive = True, False  # closing is this body's end
            self._wake()
        else:
            self.fail(self._broken(f"the engine closed the connection mid-response{cause}"))
        del self._parser, self._feed  # they refer back to this object

    def _has_framing(self) -> bool:
        return bool(
            find(self.headers, b"content-length") or find(self.headers, b"transfer-encoding")
        )

    def _broken(self, message: str) -> RelayError:
        return RelayError(502, "truncated" if self.status else "engine_error", message)

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else it is a trailer
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self.headers = []
            return
        self.status = status if status < 600 else 502
        self._keep_alive = self._parser.should_keep_alive() and self._expects_body
        self.is_complete = not self._expects_body  # the parser cannot be told so
        self._wake()

    def on_message_complete(self) -> None:
        if self.status:
            self.is_complete = True
            self._wake()
