"""One HTTP/1.1 connection to the engine, which hands over body bytes as they are read."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import cast

import httptools

from everytoken.meter.observer import Headers
from everytoken.relay.failure import RelayError
from everytoken.relay.headers import find
from everytoken.relay.inflow import Inflow
from everytoken.relay.turns import Turns

_MAX_HEAD_BYTES = 1 << 18
_WRITE_BYTES = 1 << 18

# Takes bytes, and when they were read. True asks for a halt, so that the reading task can act.
Sink = Callable[[bytes, int], bool | None]
# Takes a read, framing and all, if it is exactly one HTTP chunk of a kind that it knows.
Shortcut = Callable[[bytes, int], bool]
Offer = Callable[[], Shortcut | None]  # asked after each read that went the long way
Parts = Sequence[bytes | memoryview]


class ClosedUnansweredError(RelayError):
    """The connection closed before one byte of the response."""


def _closed_unanswered(cause: str = "") -> RelayError:
    message = f"the engine closed the connection unanswered{cause}"
    return ClosedUnansweredError("engine_unanswered", message)


class EngineConnection(asyncio.Protocol):
    """The methods named `on_` are called by the parser."""

    __slots__ = (
        "_body",
        "_error",
        "_expects_body",
        "_fault",
        "_head_bytes",
        "_inflow",
        "_is_between_chunks",
        "_is_full",
        "_keep_alive",
        "_loss",
        "_offer",
        "_parser",
        "_shortcut",
        "_sink",
        "_transport",
        "_turns",
        "_waiter",
        "active_ns",
        "headers",
        "is_complete",
        "is_paused",
        "requests",
        "status",
    )

    def __init__(self, turns: Turns) -> None:
        self.status = 0
        self.headers: Headers = []
        self.is_complete = True
        self.is_paused = False  # for a slow client
        self.active_ns = monotonic_ns()  # the last sign of life, for the pool's time limits
        self.requests = 0
        self._turns = turns
        self._body: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type,unused-ignore]
        self._sink: Sink | None = None
        self._offer: Offer | None = None
        self._shortcut: Shortcut | None = None  # while it may be taken
        self._waiter: asyncio.Future[None] | None = None
        self._error: RelayError | None = None
        self._fault: Exception | None = None  # of the sink
        self._loss: str | None = None
        self._head_bytes = 0
        self._expects_body = self._keep_alive = True
        self._is_between_chunks = self._is_full = False

    @property
    def is_reusable(self) -> bool:
        if self._error or self._inflow.waiting or not (self.is_complete and self._keep_alive):
            return False
        return not self._transport.is_closing() and not self._transport.get_write_buffer_size()

    @property
    def is_awaited(self) -> bool:
        """Whether a silence now is the engine's own."""
        is_unread = self.is_paused or self._inflow.waiting or (self.status and not self._sink)
        return not (self.is_complete or is_unread)

    async def send(self, head: bytes, body: Parts) -> None:
        """A large body goes in slices, until the engine answers or closes."""
        self.requests += 1
        self.status = self._head_bytes = 0
        self.headers = []
        self.is_complete = False
        self.active_ns = monotonic_ns()
        self._expects_body = not head.startswith(b"HEAD ")
        if self._transport.is_closing():
            self.fail(_closed_unanswered())
        elif sum(map(len, body)) <= _WRITE_BYTES:
            self._transport.write(b"".join((head, *body)))
        else:
            await self._send_slices([head, *body])

    async def _send_slices(self, parts: Parts) -> None:
        for part in parts:
            for start in range(0, len(part), _WRITE_BYTES):
                await self._turns.run(lambda: None)
                while self._is_full and not (self.status or self._error):
                    await self._wait()
                if self.status or self._transport.is_closing():
                    self._keep_alive = False
                    return
                self._transport.write(bytes(part[start : start + _WRITE_BYTES]))
                self.active_ns = monotonic_ns()

    async def wait_for_head(self) -> None:
        while not self.status:
            await self._wait()

    async def read_body(self, sink: Sink, shortcut: Offer | None = None) -> bool:
        """Call `sink` from each socket read. False if it asked for a halt, True at the body's end.

        It may raise RelayError.
        """
        self._sink, self._offer = sink, shortcut
        try:
            if self._body:
                self._deliver(sink, self.active_ns)
            self._regulate()
            while self._sink is not None and not self.is_complete:
                await self._wait()
            if self._fault:
                raise self._fault
            return self._sink is not None
        finally:
            self._sink = self._offer = self._fault = None
            self._regulate()

    def pause(self, paused: bool) -> None:
        self.is_paused = paused
        self._regulate()

    def rest(self) -> None:
        """Get ready to lie idle."""
        self._body.clear()
        self.pause(False)
        self.active_ns = monotonic_ns()

    def close(self) -> None:
        """At once: a closed connection is how the engine learns to stop generating."""
        self._keep_alive = False
        self._shortcut = self._offer = None
        self._inflow.close()
        self._transport.abort()

    def fail(self, error: RelayError) -> None:
        self._error = self._error or error
        self.close()
        self._wake()

    def _regulate(self) -> None:
        is_held = self.is_paused or bool(self.status and not (self._sink or self.is_complete))
        self._inflow.hold(is_held)
        is_open = self._is_between_chunks and not (is_held or self._inflow.waiting)
        self._shortcut = self._offer() if is_open and self._offer else None

    async def _wait(self) -> None:
        if self._error:
            # A copy, since its traceback will refer back to this object.
            raise type(self._error)(self._error.code, str(self._error))
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _deliver(self, sink: Sink, now_ns: int) -> None:
        data = b"".join(self._body)
        self._body.clear()
        if sink(data, now_ns):
            self._sink = None
            self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._inflow = Inflow(self._transport, self._turns, self._feed)

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._wake()

    def data_received(self, data: bytes) -> None:
        self.active_ns = now_ns = monotonic_ns()
        if (shortcut := self._shortcut) is None or not shortcut(data, now_ns):
            self._shortcut = None
            self._inflow.add(data, now_ns)

    def _feed(self, data: bytes, now_ns: int) -> None:
        if not data:
            return self._end()
        if self.is_complete:  # nothing was asked
            return self.close()
        error = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as cause:
            error = self._broken(f"the engine's answer is not valid HTTP ({cause})")
        # Else the next chunk's size has begun.
        self._is_between_chunks = self._is_between_chunks and data.endswith(b"\r\n")
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                error = self._broken("the engine's response headers have no end")
        elif self._sink and self._body:
            try:
                self._deliver(self._sink, now_ns)
            except RelayError as refusal:
                self.is_complete, error = False, refusal.with_traceback(None)
            except Exception as fault:  # raised in the reading task, which reports it
                self._sink, self._fault = None, fault
                self._wake()
        if error:
            self.fail(error)
        self._regulate()

    def connection_lost(self, exc: Exception | None) -> None:
        self._loss = f" ({exc})" if exc else ""
        self._shortcut = None
        self._is_full = False
        if self._inflow.waiting:  # what was read before comes first
            self._inflow.add(b"", self.active_ns)
            self._wake()
        else:
            self._end()

    def _end(self) -> None:
        if not self.status and not self._head_bytes:
            self.fail(_closed_unanswered(self._loss or ""))
        elif self.status and not (self._loss or self._error or self._has_framing()):
            self.is_complete = True  # closing is this body's end
            self.close()
            self._wake()
        else:
            self.fail(self._broken(f"the engine closed the connection mid-response{self._loss}"))
        del self._parser  # it refers back to this object

    def _has_framing(self) -> bool:
        return bool(
            find(self.headers, b"content-length") or find(self.headers, b"transfer-encoding")
        )

    def _broken(self, message: str) -> RelayError:
        return RelayError("cut_off" if self.status else "engine_unanswered", message)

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

    def on_chunk_header(self) -> None:
        self._is_between_chunks = False

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_chunk_complete(self) -> None:
        self._is_between_chunks = True

    def on_message_complete(self) -> None:
        self._is_between_chunks = False
        if self.status:
            self.is_complete = True
            self._wake()
