"""One forwarded request, from its arrival to its end, passed on as it is."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from time import monotonic_ns

from starlette.types import Receive, Scope, Send

from everytoken.meter.facts import Facts
from everytoken.meter.timeline import Timeline
from everytoken.relay.budget import Claim
from everytoken.relay.client_connection import WEBSOCKET, ClientConnection
from everytoken.relay.engine_connection import ClosedUnansweredError, EngineConnection, Parts
from everytoken.relay.failure import RelayError
from everytoken.relay.headers import (
    NOT_TO_ENGINE,
    end_to_end,
    ensure_request_id,
    find,
    without_keys,
)
from everytoken.relay.pool import UnreachableError
from everytoken.relay.response import Response
from everytoken.relay.routes import Target
from everytoken.relay.shared import SHUTTING_DOWN, Relay
from everytoken.relay.upload import Upload
from everytoken.wire.errors import says_overloaded
from everytoken.wire.jsonedit import Text
from everytoken.wire.request import ENDPOINTS

logger = logging.getLogger(__name__)

# An engine that closed an idle connection, or that refuses a field, shows it within this time.
# After it the body is let go, and the request is never sent again.
_RESEND_WINDOW_S = 2.0
_LEFT = "the client left"


def log_fault(where: str, fault: BaseException) -> None:
    """With the fault's own stack, and without its message, which might quote a prompt."""
    stack = "".join(traceback.format_tb(fault.__traceback__)).rstrip()
    logger.error(
        "%s in %s\nTraceback (most recent call last):\n%s", type(fault).__name__, where, stack
    )


class Exchange:
    """Moves bytes and never looks into them: it admits a request, receives its body, asks the
    engine, and passes the answer on.

    `run` is the whole life of every kind of exchange. A subclass changes `_forward` (how to ask
    and relay), `_report` (how to tell the client of a failure) and `_conclude` (who hears of the
    end). `Measured` adds the request and the observers, and `Generation` the answer's tokens.
    None of them decides the outcome: they put evidence on the timeline, for `meter.outcome`.
    """

    __slots__ = (
        "_body",
        "_claim",
        "_client",
        "_connection",
        "_interruption",
        "_is_delivered",
        "_is_shed",
        "_receive",
        "_response",
        "_scope",
        "_target",
        "_task",
        "_timeline",
        "headers",
        "relay",
    )

    def __init__(
        self, relay: Relay, target: Target, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.relay = relay
        self.headers = end_to_end(scope["headers"], NOT_TO_ENGINE)  # for the engine
        identity, path = relay.identity, target.path
        facts = Facts(
            id=ensure_request_id(self.headers),
            endpoint=path if path in ENDPOINTS else without_keys(path, self.headers),
            started_at=relay.clock.now(),
            tenant=identity.tenant_of_headers(scope["headers"]),
            session=identity.session(scope["headers"], target.session),
            labels=identity.labels,
            instance=identity.instance,
            capture=relay.settings.capture,
        )
        self._timeline = Timeline(facts, monotonic_ns)
        self._target, self._scope, self._receive = target, scope, receive
        self._client = ClientConnection.of(scope)
        self._response = Response(relay, self._timeline, target, scope, send)
        self._claim = Claim(relay.budget)
        self._task: asyncio.Task[object] | None = None  # while it may be interrupted
        self._connection: EngineConnection | None = None
        self._body: Text | None = None
        self._interruption: RelayError | None = None
        self._is_delivered = False
        self._is_shed = False  # the engine said that its queue is full

    async def run(self) -> None:
        relay, timeline = self.relay, self._timeline
        relay.open.add(self)
        refusal = self._refusal()
        relay.admitted += refusal is None
        try:
            failure = refusal or await self._attempt(self._relay)
            self._forget_body()
            if failure:
                self._release()
                await self._report(failure)
            is_delivered = self._is_delivered or (timeline.is_whole and self._response.is_taken)
            code = failure.code if failure else None
            timeline.end(
                failure="engine_overloaded" if self._is_shed else code, is_delivered=is_delivered
            )
            if timeline.outcome == "rejected" and not self._is_shed:
                relay.count_refusal(str(timeline.error))
            await self._conclude(str(failure) if failure and timeline.error else None)
        finally:
            self._release()
            relay.admitted -= refusal is None
            relay.open.discard(self)
        await self._response.end()

    async def _attempt(self, work: Callable[[], Awaitable[None]]) -> RelayError | None:
        """Do work that a client's leaving or the proxy's stop may interrupt."""
        self._task = asyncio.current_task()
        self._client.tell(self)
        try:
            if self._client.has_left:
                return RelayError("client_left", _LEFT)
            await work()
        except RelayError as error:
            return RelayError(error.code, str(error))  # without the frames that it came through
        except asyncio.CancelledError:
            return self._interruption or RelayError("drain_timeout", SHUTTING_DOWN)
        except Exception as fault:
            log_fault("the relay", fault)
            return RelayError("proxy_fault", "the proxy could not relay the response")
        finally:
            self._task = self._interruption = None
            self._client.tell(None)
        return None

    def interrupt(self, error: RelayError) -> None:
        """End the exchange from outside its task."""
        if self._task and not self._interruption:
            self._interruption = error
            if self._connection and not self._connection.is_complete:
                self._connection.close()
            self._task.cancel()

    def client_left(self) -> None:
        self.interrupt(RelayError("client_left", _LEFT))

    def client_is_slow(self, slow: bool) -> None:
        if self._connection:
            self._connection.pause(slow)

    def _refusal(self) -> RelayError | None:
        relay, limit = self.relay, self.relay.settings.max_streams
        if self._scope.get(WEBSOCKET):  # on this status, Codex turns to plain HTTP at once
            return RelayError("websocket", "the proxy forwards no WebSockets: use HTTP")
        if relay.is_draining:
            return RelayError("draining", SHUTTING_DOWN)
        is_full = relay.admitted >= limit
        if not (is_full or self._client.is_surplus) or relay.budget.end_a_slow_upload():
            return None
        if is_full:
            message = f"{limit} requests are open already (--max-streams, or ulimit -n)"
            return RelayError("too_many_streams", message)
        return RelayError("too_many_connections", self._client.door.is_full)

    async def _relay(self) -> None:
        self._body = await self._read_body()
        await self._forward()
        await self._deliver()

    async def _read_body(self) -> Text:
        upload = Upload(
            self.relay,
            self._claim,
            self._timeline,
            client=self._client,
            receive=self._receive,
            interrupt=self.interrupt,
        )
        length = find(self._scope["headers"], b"content-length")
        return await upload.read(int(length) if length else None)

    async def _forward(self) -> None:
        await self._pass_through(await self._ask(lambda body: [memoryview(body)]))

    async def _pass_through(self, connection: EngineConnection) -> None:
        self._forget_body()
        await self._response.start(connection.status, connection.headers)
        await connection.read_body(self._pass_on)
        self._timeline.is_answered = True

    def _pass_on(self, data: bytes, now_ns: int) -> None:
        if self._timeline.engine_status == 503:
            self._is_shed |= says_overloaded(data)
        self._response.write(data)

    async def _deliver(self) -> None:
        """Wait until the client has taken what was written."""
        await self._response.wait_until_taken()
        self._is_delivered = True

    async def _ask(self, patch: Callable[[Text], Parts], *, keep: bool = False) -> EngineConnection:
        """Send the request and wait for the response's head. `keep` holds the body until then."""
        loop = asyncio.get_running_loop()
        fresh = False
        while True:
            connection = await self._send(patch, fresh=fresh)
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
            self._timeline.engine_status = connection.status
            if connection.status < 500:
                self.relay.engine.heard_from()
            if origin := find(self.headers, b"origin"):
                self.relay.engine.cors.learn(origin, connection.status, connection.headers)
            return connection

    async def _send(self, patch: Callable[[Text], Parts], *, fresh: bool) -> EngineConnection:
        assert self._body is not None
        pool, scope = self.relay.pool, self._scope
        target = (pool.upstream.prefix + self._target.raw_path).encode("latin-1")
        if scope["query_string"]:
            target += b"?" + scope["query_string"]
        self._release()
        try:
            self._connection = connection = await pool.connection(fresh=fresh)
        except UnreachableError as error:
            self.relay.engine.lost(str(error))
            raise
        body = patch(self._body)
        self._timeline.is_sent, self._timeline.engine_status = True, None
        await connection.send(pool.head(scope["method"], target, self.headers, body), body)
        return connection

    def _forget_body(self) -> None:
        self._body = None
        self._claim.shrink()

    def _release(self) -> None:
        if self._connection:
            self.relay.pool.release(self._connection)
            self._connection = None

    async def _report(self, failure: RelayError) -> None:
        """Tell the client what went wrong, if it can still be told."""
        if self._timeline.status is not None:
            self._response.cut()  # no ending is invented for a body that was cut
        elif failure.code != "client_left":
            await self._response.refuse(failure)

    async def _conclude(self, cause: str | None) -> None:
        """The outcome is decided. `cause` is the proxy's own message, if it had one."""
        if self.relay.log:
            record = self._timeline.snapshot(chunks=False)
            self.relay.log.forwarded(self._scope["method"], record, cause)
