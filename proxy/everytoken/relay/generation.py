"""An exchange on a route that generates tokens: it asks for ids, and measures the answer."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic, monotonic_ns

from starlette.types import Receive, Scope, Send

from everytoken.meter.tap import Tap
from everytoken.relay.engine_connection import EngineConnection
from everytoken.relay.failure import RelayError
from everytoken.relay.headers import find
from everytoken.relay.helpers import HelperError, TextLostError
from everytoken.relay.measured import Measured
from everytoken.relay.pool import read_whole
from everytoken.relay.routes import Target
from everytoken.relay.shared import Relay
from everytoken.wire.errors import error_events, says_overloaded
from everytoken.wire.intake import Arrival
from everytoken.wire.jsonedit import Text
from everytoken.wire.reader import Read, Reader
from everytoken.wire.request import Added, patch_request

_REFUSALS = (400, 422)
_MAX_REFUSAL_SEARCHED = 1 << 20
_UNCLAIMED_BYTES = 1 << 18  # of an event, which a stream may hold outside the budget
_FINGERPRINT_WAIT_S = 0.05


class Generation(Measured):
    """Adds the answer: it agrees with the engine on the fields to add, and relays each event
    through a `Tap`, which times its tokens and undoes what those fields did.

    Ordinary events go from socket to socket in the engine's read callback. This task wakes only
    for a heavy event, for room in the budget, and at the end.
    """

    __slots__ = ("_added", "_held_since_ns", "_is_streaming", "_read_ns", "_tap")

    def __init__(
        self, relay: Relay, target: Target, scope: Scope, receive: Receive, send: Send
    ) -> None:
        super().__init__(relay, target, scope, receive, send)
        self._tap: Tap | None = None
        self._added = Added()
        self._held_since_ns = self._read_ns = 0
        self._is_streaming = False

    def client_is_slow(self, slow: bool) -> None:
        super().client_is_slow(slow)
        self._note_hold(slow and self._tap is not None)

    def _note_hold(self, held: bool) -> None:
        now_ns = monotonic_ns()
        if self._held_since_ns:
            self._timeline.held_back_ns += now_ns - self._held_since_ns
        self._held_since_ns = now_ns if held else 0

    @property
    def _max_event_bytes(self) -> int:
        return min(self.relay.settings.max_event_bytes, self.relay.settings.max_buffered_bytes)

    async def _forward(self) -> None:
        arrival = await self._read_request()
        connection, refusal = await self._negotiate(arrival)
        self._forget_body()
        timeline, request = self._timeline, arrival.request
        status, headers = connection.status, connection.headers
        if refusal is not None:
            timeline.is_answered = True
            return await self._response.answer(status, headers, refusal)
        kind = (find(headers, b"content-type") or b"").lower()
        if b"event-stream" in kind and not request.is_read:
            timeline.facts.request = request._replace(stream=True)
        if status != 200 or (find(headers, b"content-encoding") or b"identity") != b"identity":
            timeline.misses += status == 200
            return await self._pass_through(connection)
        always_ids = self.relay.settings.always_ids
        self._tap = tap = Tap(
            timeline,
            Reader(request, self._added, always_ids=always_ids, lens=arrival.lens),
            negotiation=self.relay.engine.negotiation,
            max_event_bytes=self._max_event_bytes,
            on_model=self._saw_answer_of,
            quick=True,
        )
        if b"event-stream" in kind or (request.stream and b"json" not in kind):
            await self._response.start(status, headers)
            self._is_streaming = True
            await self._stream(connection, tap)
        else:
            body: Text = await read_whole(connection, self._max_event_bytes, self._claim)
            read, body = await self._read(tap.reader.answer, body)
            tap.note(read, None)
            await self._response.answer(status, headers, body)

    async def _negotiate(self, arrival: Arrival) -> tuple[EngineConnection, Text | None]:
        """Ask with the added fields, and with fewer if they may be what the engine refuses.

        So the client gets its answer, or the very error that it would have got directly. The
        second value is the body of such an error, if it has been read already.
        """
        negotiation, request = self.relay.engine.negotiation, arrival.request
        offers = negotiation.offers(request, monotonic(), arrival.extra)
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
                # One that is longer quotes the request, and so names what was added to it.
                length = int(find(connection.headers, b"content-length") or 0)
                if length <= _MAX_REFUSAL_SEARCHED:
                    error = await read_whole(connection, self._max_event_bytes)
                    if len(error) <= _MAX_REFUSAL_SEARCHED and not added.is_named_in(error):
                        return connection, error
                offers = offers[-1:]
            refused.append(added)

    async def _read(
        self, job: Callable[[Text], tuple[Read, Text]], text: Text
    ) -> tuple[Read, Text]:
        assert self._tap is not None
        try:
            return await self.relay.helpers.run(job, text)
        except HelperError:
            self._timeline.is_answered |= not self._is_streaming  # the fault is not the engine's
            return Read(self._tap.reader, None), text
        except TextLostError:
            raise RelayError("proxy_fault", "the proxy's helper process died") from None

    async def _stream(self, connection: EngineConnection, tap: Tap) -> None:
        """Up to the stream's last event. Reads are relayed by `_on_read`, without this task."""
        timeline, response = self._timeline, self._response
        shortcut = (
            partial(tap.shortcut, self._client.transport.write) if response.is_chunked else None
        )
        has_ended = False
        while not (has_ended or timeline.has_last_event):
            has_ended = await connection.read_body(self._on_read, shortcut)
            if tap.waiting:
                await self._read_heavy_units(tap)
            if tap.overflowed:
                message = f"the engine sent an event of over {self._max_event_bytes} bytes"
                raise RelayError("answer_too_large", f"{message} (--max-event-bytes)")
            if tap.held_bytes > _UNCLAIMED_BYTES:
                await self._claim.cover(tap.held_bytes, declared=None, limit=self._max_event_bytes)
            else:
                self._claim.shrink()
            if self._needs_delivery(tap):
                await self._deliver()
        if not timeline.has_last_event:
            response.write(tap.release())
            if rest := tap.take_rest():
                read, unit = await self._read(tap.reader.unit, rest)
                await response.write_large(tap.last(read, unit, connection.active_ns))
        if not (timeline.has_last_event or timeline.is_whole or timeline.has_error_event):
            raise RelayError("unfinished", "the engine ended the stream before its answer")

    def _needs_delivery(self, tap: Tap) -> bool:
        """A client may leave as soon as it has every choice, so that moment is noted."""
        return not (self._is_delivered or tap.kept_finish) and self._timeline.is_whole

    async def _deliver(self) -> None:
        if not self._is_delivered:
            await super()._deliver()

    async def _read_heavy_units(self, tap: Tap) -> None:
        while tap.waiting:
            read, unit = await self._read(tap.reader.unit, tap.waiting[-1])
            for part in tap.resume(read, unit, self._read_ns):
                await self._response.write_large(part)
            self._response.write(tap.go_on(self._read_ns))

    def _on_read(self, data: bytes, now_ns: int) -> bool:
        """Called from the engine socket's read callback. True if the task has something to do."""
        tap = self._tap
        assert tap is not None
        self._read_ns = now_ns
        self._response.write(tap.feed(data, now_ns))
        if self._timeline.has_error_event:  # the queue filled up after the 200 was sent
            self._is_shed |= says_overloaded(data)
        if tap.kept_finish:
            asyncio.get_running_loop().call_later(_FINGERPRINT_WAIT_S, self._release_finish)
        held_bytes, claimed = tap.held_bytes, self._claim.bytes
        is_claim_wrong = held_bytes > max(claimed, _UNCLAIMED_BYTES) or (claimed and not held_bytes)
        has_ended = self._timeline.has_last_event or self._needs_delivery(tap)
        return bool(tap.waiting or tap.overflowed or is_claim_wrong or has_ended)

    def _release_finish(self) -> None:
        if self._tap:
            self._response.write(self._tap.release())

    def _saw_answer_of(self, model: str) -> None:
        assert self._tap is not None
        dialect = self._tap.reader.dialect
        self.relay.engine.saw_dialect(dialect.name)
        self._saw_model(model, checked=dialect.checks_model)

    async def _report(self, failure: RelayError) -> None:
        tap, timeline = self._tap, self._timeline
        if tap is None or not self._is_streaming:
            return await super()._report(failure)
        self._response.write(tap.release())
        if failure.code != "client_left" and not (
            timeline.has_last_event or timeline.has_error_event
        ):
            endpoint, opening = timeline.facts.endpoint, tap.reader.opening
            self._response.write(error_events(endpoint, failure.status, str(failure), opening))

    async def _conclude(self, cause: str | None) -> None:
        timeline, tap = self._timeline, self._tap
        self._note_hold(False)
        timeline.facts.answer_id = tap.reader.answer_id if tap else None
        if tap and self._is_streaming and timeline.outcome == "ok" and timeline.tracks:
            countable = timeline.has_ids or tap.reader.counts_unasked
            negotiation = self.relay.engine.negotiation
            negotiation.saw_stream(timeline.facts.request, self._added, countable=countable)
        try:
            await super()._conclude(cause)
        finally:
            self._tap = None  # it may refer back to this object

    async def _finish_response(self) -> None:
        """The request is recorded at its last event, as a client may then look at the metrics."""
        if self._connection and self._is_streaming:
            await self._attempt(self._pass_the_rest)
            self._release()
        await self._response.end()

    async def _pass_the_rest(self) -> None:
        assert self._connection is not None and self._tap is not None
        if self._tap.held_bytes:
            await self._response.write_large(self._tap.take_rest())
        await self._connection.read_body(self._pass_on)
