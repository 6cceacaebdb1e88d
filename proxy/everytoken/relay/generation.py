"""An exchange on a route that generates tokens: it asks for ids, and measures the answer."""

import asyncio
import logging
import time
from functools import partial
from time import monotonic, monotonic_ns

from starlette.types import Receive, Scope, Send

from everytoken.meter.record import Outcome
from everytoken.meter.tap import Tap
from everytoken.meter.timeline import Timeline
from everytoken.relay.connection import EngineConnection
from everytoken.relay.exchange import Exchange, Relay, outcome_of
from everytoken.relay.failure import RelayError
from everytoken.relay.headers import find, new_request_id
from everytoken.relay.pool import read_whole
from everytoken.wire.errors import error_event
from everytoken.wire.nesting import nests_deeper
from everytoken.wire.reader import Reader
from everytoken.wire.request import Added, Request, patch_request, read_request

logger = logging.getLogger(__name__)

_REFUSALS = (400, 422)
_LARGE_BODY_BYTES = 1 << 20  # read in a thread, so that other streams go on meanwhile


class Generation(Exchange):
    __slots__ = ("_added", "_has_ended", "_held_since_ns", "_named_model", "_tap", "_timeline")

    def __init__(self, relay: Relay, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(relay, scope, receive, send)
        # A compressed stream could be neither timed nor edited.
        self.headers = [header for header in self.headers if header[0] != b"accept-encoding"]
        self.headers.append((b"accept-encoding", b"identity"))
        if self.id in relay.open_ids:
            self.id = f"{self.id}.{new_request_id()}"
        relay.open_ids.add(self.id)
        self._timeline = Timeline(self.id, scope["path"], time.time(), monotonic_ns)
        self._tap: Tap | None = None  # set for a stream only
        self._added = Added()
        self._named_model: str | None = None
        self._held_since_ns = 0
        self._has_ended = False
        for observer in relay.observers:
            try:
                observer.opened(self._timeline, self.headers)
            except Exception:
                logger.exception("%s failed", type(observer).__name__)

    def client_is_slow(self, slow: bool) -> None:
        super().client_is_slow(slow)
        self._note_hold(slow and self._tap is not None)

    def _note_hold(self, held: bool) -> None:
        now_ns = monotonic_ns()
        if self._held_since_ns:
            self._timeline.held_back_ns += now_ns - self._held_since_ns
        self._held_since_ns = now_ns if held else 0

    def _read_request(self) -> Request:
        body, settings = self._body or b"", self.relay.settings
        if nests_deeper(body, settings.max_json_depth):
            message = f"the JSON nests over {settings.max_json_depth} levels (--max-json-depth)"
            raise RelayError(400, "rejected", message)
        return read_request(self._scope["path"], body, hash_prompt=settings.hash_prompts)

    async def _forward(self) -> Outcome:
        is_large = len(self._body or b"") > _LARGE_BODY_BYTES
        request = await asyncio.to_thread(self._read_request) if is_large else self._read_request()
        self._timeline.request = request
        self._timeline.model = self.relay.engine.label(request.model)
        connection, refusal = await self._negotiate(request)
        self._body = None
        status, headers = connection.status, connection.headers
        if refusal is not None:
            await self._answer(status, headers, refusal)
            return outcome_of(status)
        if status != 200 or (find(headers, b"content-encoding") or b"identity") != b"identity":
            self._timeline.misses += status == 200
            await self._start(status, headers)
            await connection.read_body(self._pass_on)
            return outcome_of(status)
        settings = self.relay.settings
        reader = Reader(request, self._added, always_ids=settings.always_ids)
        tap = Tap(
            self._timeline, reader, settings.max_event_bytes, partial(self._saw_model, reader)
        )
        kind = (find(headers, b"content-type") or b"").lower()
        if b"event-stream" in kind or (request.stream and b"json" not in kind):
            self._tap = tap
            await self._start(status, headers)
            self._timeline.status = status
            await connection.read_body(self._on_read)
            self._pass_on(tap.flush(connection.active_ns))
            if not (tap.is_done or self._timeline.is_finished or self._timeline.reported_failure):
                raise RelayError(502, "truncated", "the engine ended the stream before its answer")
        else:
            body = await read_whole(connection, settings.max_event_bytes)
            await self._answer(status, headers, tap.whole(body))
        return self._timeline.reported_failure or "ok"

    async def _negotiate(self, request: Request) -> tuple[EngineConnection, bytes | None]:
        """Ask with the added fields, and with fewer if they may be what the engine refuses.

        So the client gets its answer, or the very error that it would have got directly. The
        second value is the body of such an error, if it has been read already.
        """
        negotiation = self.relay.engine.negotiation
        offers = negotiation.offers(request, monotonic())
        refused: list[Added] = []
        while True:
            self._added = added = offers.pop(0)
            is_proven = negotiation.is_proven(request, added)
            patch = partial(patch_request, request=request, added=added)
            connection = await self._ask(patch, keep=bool(offers) and not is_proven)
            if connection.status == 200 and (refused or not is_proven):
                negotiation.settle(request, refused, added, monotonic())
            if connection.status not in _REFUSALS or not offers or self._body is None:
                return connection, None
            if is_proven:
                error = await read_whole(connection, self.relay.settings.max_event_bytes)
                if not added.is_named_in(error):
                    return connection, error
                offers = offers[-1:]
            refused.append(added)

    def _on_read(self, data: bytes, now_ns: int) -> None:
        """The hot path: called from the engine socket's read callback."""
        tap = self._tap
        assert tap is not None
        if data := tap.feed(data, now_ns):
            try:
                self._write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
            except RuntimeError:  # uvloop's word for a socket that has just closed
                return
        if tap.is_done:
            # A client may stop reading here and look at the metrics, before the body's last byte.
            asyncio.get_running_loop().call_soon(self._end_stream)
        elif tap.overflowed:
            limit = self.relay.settings.max_event_bytes
            message = f"the engine sent an event of over {limit} bytes (--max-event-bytes)"
            raise RelayError(502, "engine_error", message)

    def _saw_model(self, reader: Reader, model: str) -> None:
        engine = self.relay.engine
        engine.saw_model(model, self.headers, checked=reader.dialect.checks_model)
        self._named_model = model
        self._timeline.model = engine.label(model)

    async def _report(self, failure: RelayError) -> Outcome:
        tap, timeline = self._tap, self._timeline
        if tap is None or self.status is None:
            return await super()._report(failure)
        is_cancelled = failure.outcome == "cancelled"
        if tap.is_done or (is_cancelled and timeline.is_finished):  # nothing was missing
            return timeline.reported_failure or "ok"
        if timeline.reported_failure != "engine_error":
            self._pass_on(error_event(timeline.request.endpoint, failure.status, str(failure)))
        return timeline.reported_failure or failure.outcome

    def _end_stream(self) -> None:
        self._end(self._timeline.reported_failure or "ok", None)

    def _end(self, outcome: Outcome, error: str | None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        relay, timeline = self.relay, self._timeline
        self._note_hold(False)
        timeline.status = self.status
        timeline.model = relay.engine.label(self._named_model or timeline.request.model)
        if self._tap and outcome == "ok" and timeline.tracks:
            countable = timeline.has_ids or self._tap.reader.counts_unasked
            relay.engine.negotiation.saw_stream(timeline.request, self._added, countable=countable)
        record = timeline.snapshot(outcome)
        relay.open_ids.discard(self.id)
        for observer in relay.observers:
            try:
                observer.ended(record)
            except Exception:
                logger.exception("%s failed", type(observer).__name__)
        if relay.log:
            relay.log.measured(record, error)
