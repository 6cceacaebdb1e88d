"""One forwarded request, from its arrival to its end, passed on as it is."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic_ns

from starlette.types import Receive, Scope, Send

from everytoken.export.request_log import RequestLog
from everytoken.meter.observer import Headers, Observer
from everytoken.meter.record import Outcome
from everytoken.relay.client import ClientConnection
from everytoken.relay.connection import ClosedUnansweredError, EngineConnection
from everytoken.relay.engine_state import EngineState
from everytoken.relay.failure import RelayError
from everytoken.relay.headers import NOT_TO_ENGINE, REQUEST_ID, end_to_end, ensure_request_id, find
from everytoken.relay.pool import Pool, UnreachableError
from everytoken.relay.settings import Settings
from everytoken.wire.errors import error_body

logger = logging.getLogger(__name__)

# An engine that closed an idle connection, or that refuses a field, shows it within this time.
# After it the body is let go, and the request is never sent again.
_RESEND_WINDOW_S = 2.0
SHUTTING_DOWN = "the proxy is shutting down"


@dataclass
class Relay:
    """What all exchanges share."""

    settings: Settings
    pool: Pool
    engine: EngineState
    observers: list[Observer]
    log: RequestLog | None
    open: set["Exchange"] = field(default_factory=set)
    open_ids: set[str] = field(default_factory=set)
    is_draining: bool = False


def outcome_of(status: int) -> Outcome:
    return "ok" if status < 400 else "client_error" if status < 500 else "engine_error"


class Exchange:
    __slots__ = (
        "_arrived_ns",
        "_body",
        "_client",
        "_connection",
        "_interruption",
        "_is_chunked",
        "_receive",
        "_scope",
        "_send",
        "_task",
        "_write",
        "headers",
        "id",
        "relay",
        "status",
    )

    def __init__(self, relay: Relay, scope: Scope, receive: Receive, send: Send) -> None:
        self.relay = relay
        self.headers = end_to_end(scope["headers"], NOT_TO_ENGINE)  # for the engine
        self.id = ensure_request_id(self.headers)
        self.status: int | None = None  # set once the client has been sent a head
        self._scope, self._receive, self._send = scope, receive, send
        self._arrived_ns = monotonic_ns()
        self._client = ClientConnection.of(scope)
        self._write: Callable[[bytes], None] = self._client.write
        self._task = asyncio.current_task()
        self._connection: EngineConnection | None = None
        self._body: bytes | None = None
        self._interruption: RelayError | None = None
        self._is_chunked = False

    async def run(self) -> None:
        self.relay.open.add(self)
        self._client.tell(self)
        failure = None
        try:
            self._admit()
            await self._read_body()
            outcome = await self._forward()
        except RelayError as error:
            failure = error.with_traceback(None)
        except asyncio.CancelledError:
            failure = self._interruption or RelayError(503, "truncated", SHUTTING_DOWN)
        except Exception as error:
            # The message is left out of the log, since it might quote a prompt.
            logger.error("%s in the relay", type(error).__name__, stack_info=True)
            failure = RelayError(502, "engine_error", "the proxy could not relay the response")
        self._task = self._body = self._interruption = None
        self._client.tell(None)
        self._release()
        try:
            if failure:
                outcome = await self._report(failure)
            self._end(outcome, str(failure) if failure and outcome != "ok" else None)
            if self.status is not None and not self._client.has_left:
                await self._send({"type": "http.response.body"})
        finally:
            self.relay.open.discard(self)

    def interrupt(self, error: RelayError) -> None:
        """End the exchange from outside its task."""
        if self._task and not self._interruption:
            self._interruption = error
            if self._connection and not self._connection.is_complete:
                self._connection.close()
            self._task.cancel()

    def client_left(self) -> None:
        self.interrupt(RelayError(499, "cancelled", "the client left"))

    def client_is_slow(self, slow: bool) -> None:
        if self._connection:
            self._connection.pause(slow)

    def _admit(self) -> None:
        limit = self.relay.settings.max_streams
        if self._client.has_left:
            raise RelayError(499, "cancelled", "the client left")
        if self.relay.is_draining:
            raise RelayError(503, "rejected", SHUTTING_DOWN)
        if len(self.relay.open) > limit:
            raise RelayError(503, "rejected", f"{limit} requests are open already (--max-streams)")

    async def _read_body(self) -> None:
        limit = self.relay.settings.max_body_bytes
        declared = int(find(self._scope["headers"], b"content-length") or 0)
        parts: list[bytes] = []
        size = 0
        timer = asyncio.get_running_loop().call_later(
            self.relay.settings.upload_timeout_s, self._upload_is_late
        )
        try:
            while max(size, declared) <= limit:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise RelayError(499, "cancelled", "the client left")
                parts.append(message["body"])
                size += len(parts[-1])
                if size <= limit and not message["more_body"]:
                    self._client.keep_reading()
                    self._body = b"".join(parts)
                    return
        finally:
            timer.cancel()
        raise RelayError(413, "rejected", f"the body is over {limit} bytes (--max-body-bytes)")

    def _upload_is_late(self) -> None:
        limit_s = self.relay.settings.upload_timeout_s
        message = f"the body did not arrive within {limit_s:g} s (--upload-timeout)"
        self.interrupt(RelayError(408, "timeout", message))

    async def _forward(self) -> Outcome:
        connection = await self._ask(lambda body: body)
        self._body = None
        await self._start(connection.status, connection.headers)
        await connection.read_body(self._pass_on)
        return outcome_of(connection.status)

    async def _ask(
        self, patch: Callable[[bytes], bytes], *, keep: bool = False
    ) -> EngineConnection:
        """Send the request and wait for the response's head. `keep` holds the body until then."""
        assert self._body is not None
        pool, scope = self.relay.pool, self._scope
        target = pool.upstream.prefix.encode() + scope["raw_path"]
        if scope["query_string"]:
            target += b"?" + scope["query_string"]
        loop = asyncio.get_running_loop()
        fresh = False
        while True:
            self._release()
            try:
                self._connection = connection = await pool.send(
                    scope["method"], target, self.headers, patch(self._body), fresh=fresh
                )
            except UnreachableError as error:
                self.relay.engine.lost(str(error))
                raise self._interruption or error from None
            if self._interruption:  # before Python 3.12, `wait_for` can swallow a cancellation
                raise self._interruption
            sent_s = loop.time()
            timer = None if keep else loop.call_later(_RESEND_WINDOW_S, self._forget_body)
            try:
                await connection.wait_for_head()
            except ClosedUnansweredError:
                was_idle = connection.requests > 1 and loop.time() - sent_s < _RESEND_WINDOW_S
                if not was_idle or self._body is None:
                    raise
                fresh = True
                continue
            finally:
                if timer:
                    timer.cancel()
            if connection.status < 500:
                self.relay.engine.heard_from()
            return connection

    def _forget_body(self) -> None:
        self._body = None

    def _release(self) -> None:
        if self._connection:
            self.relay.pool.release(self._connection)
            self._connection = None

    async def _start(self, status: int, headers: Headers, length: int | None = None) -> None:
        """Send the head. A body that is not of a given `length` follows through `_pass_on`."""
        has_body = self._scope["method"] != "HEAD" and status not in (204, 304)
        headers = end_to_end(headers)
        if has_body:
            headers = [header for header in headers if header[0] != b"content-length"]
            if length is not None:
                headers.append((b"content-length", b"%d" % length))
            elif self._scope["http_version"] == "1.0":
                self._client.end_body_by_closing()
            else:
                self._is_chunked = True
                headers.append((b"transfer-encoding", b"chunked"))
        if find(headers, REQUEST_ID) is None:
            headers.append((REQUEST_ID, self.id.encode()))
        if 300 <= status < 400:  # a redirect must not lead around the proxy
            origin = self.relay.pool.upstream.url.encode() + b"/"
            headers = [
                (name, value[len(origin) - 1 :] if value.startswith(origin) else value)
                for name, value in headers
            ]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self.status = status

    def _pass_on(self, data: bytes, now_ns: int = 0) -> None:
        if data and not self._client.has_left:
            self._write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)

    async def _answer(self, status: int, headers: Headers, body: bytes) -> None:
        await self._start(status, headers, len(body))
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _report(self, failure: RelayError) -> Outcome:
        """Tell the client what went wrong, if it can still be told."""
        if failure.outcome == "cancelled":
            return failure.outcome
        if self.status is not None:
            self._client.transport.close()  # no ending is invented for a body that was cut
            return failure.outcome
        headers = [(b"content-type", b"application/json")]
        if failure.status == 503:
            headers.append((b"retry-after", b"1"))
        if failure.status == 408 or self.relay.is_draining:
            headers.append((b"connection", b"close"))
        body = error_body(self._scope["path"], failure.status, str(failure))
        start = {"type": "http.response.start", "status": failure.status}
        headers += ((b"content-length", b"%d" % len(body)), (REQUEST_ID, self.id.encode()))
        await self._send({**start, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
        self.status = failure.status
        return failure.outcome

    def _end(self, outcome: Outcome, error: str | None) -> None:
        if self.relay.log:
            duration_s = (monotonic_ns() - self._arrived_ns) // 1000 / 1e6
            method, path = self._scope["method"], self._scope["path"]
            self.relay.log.forwarded(self.id, method, path, self.status, outcome, duration_s, error)
