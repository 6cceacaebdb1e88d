"""An exchange whose request is read, and which the observers hear of."""

import asyncio
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from everytoken.meter.observer import Observer, OpenRequest
from everytoken.meter.record import Record
from everytoken.relay.exchange import Exchange, log_fault
from everytoken.relay.failure import RelayError
from everytoken.relay.headers import find, new_request_id, without_keys
from everytoken.relay.helpers import HelperError
from everytoken.relay.routes import Target
from everytoken.relay.shared import Relay
from everytoken.wire.intake import Arrival, Intake
from everytoken.wire.reading import Reading
from everytoken.wire.request import ENDPOINTS, Request
from everytoken.wire.totals import COUNTED_ROUTES, OTHER_ROUTE, Totals


class Measured(Exchange):
    """Adds what is known of the request: it reads the body for its model, tenant and session, and
    tells each observer when the request opens, is read and ends. The answer is a subclass's work.
    """

    __slots__ = ("_listing", "_named_model")

    def __init__(
        self, relay: Relay, target: Target, scope: Scope, receive: Receive, send: Send
    ) -> None:
        super().__init__(relay, target, scope, receive, send)
        # A compressed answer could be neither timed nor read.
        self.headers = [header for header in self.headers if header[0] != b"accept-encoding"]
        self.headers.append((b"accept-encoding", b"identity"))
        timeline = self._timeline
        if timeline.id in relay.open_ids:
            timeline.id = timeline.facts.id = f"{timeline.id}.{new_request_id()}"
        relay.open_ids.add(timeline.id)
        self._named_model: str | None = None
        self._listing: asyncio.Future[None] | None = None  # which may give the model its label
        for observer in self._observers:
            try:
                observer.opened(timeline, self.headers)
            except Exception as fault:
                log_fault(type(observer).__name__, fault)

    @property
    def _observers(self) -> list[Observer]:
        if self._target.path in ENDPOINTS:
            return self.relay.observers
        return [observer for observer in self.relay.observers if observer.takes_other_routes]

    async def _read_request(self) -> Arrival:
        assert self._body is not None
        relay, facts = self.relay, self._timeline.facts
        intake = Intake(
            endpoint=facts.endpoint,
            encoding=(find(self.headers, b"content-encoding") or b"identity").lower(),
            max_depth=relay.settings.max_json_depth,
            max_bytes=relay.settings.max_body_bytes,
            hash_prompt=relay.settings.hash_prompts,
            lens=facts.witness.lens if facts.witness else None,
        )
        try:
            arrival, _ = await relay.helpers.run(intake, self._body)
        except HelperError:
            arrival = Arrival(Request(facts.endpoint))
            self._timeline.misses += 1
        if arrival.is_too_deep:
            message = f"the JSON nests over {intake.max_depth} levels (--max-json-depth)"
            raise RelayError("body_too_deep", message)
        request = arrival.request
        if request.model and not relay.engine.models.knows(request.model):
            request = request._replace(model=without_keys(request.model, self.headers))
        facts.request, facts.model = request, relay.engine.models.label(request.model)
        facts.tenant = facts.tenant or relay.identity.tenant_of_user(request.user, self.headers)
        facts.session = facts.session or relay.identity.session_of_user(request.user, self.headers)
        if facts.witness and arrival.lens:
            facts.witness.saw_request(request, self._body, arrival.lens)
        for observer in self._observers:
            try:
                observer.asked(self._timeline, self.headers)
            except Exception as fault:
                log_fault(type(observer).__name__, fault)
        return arrival

    def _saw_model(self, model: str, *, checked: bool) -> None:
        models = self.relay.engine.models
        self._listing = models.seek(model, self.headers, checked=checked)
        self._named_model = model
        self._timeline.facts.model = models.label(model)

    async def _conclude(self, cause: str | None) -> None:
        timeline, models = self._timeline, self.relay.engine.models
        asked = timeline.facts.request.model
        if asked and not self._named_model and timeline.outcome in ("ok", "cancelled", "truncated"):
            self._saw_model(asked, checked=False)
        try:
            if self._listing and not self._listing.done():  # a new model's first request
                if timeline.outcome == "ok":
                    await self._finish_response()
                await models.wait_for(self._listing)
        finally:
            timeline.facts.model = models.label(self._named_model or asked)
            if timeline.is_sent:
                timeline.facts.max_model_len = models.listed.get(timeline.facts.model)
            timeline.facts.engine = self.relay.engine.about
            steps = self._tell_observers(cause)
            try:
                await self.relay.turns.run_steps(steps)
            finally:  # even if the proxy stops meanwhile
                for _ in steps:
                    pass
        await self._finish_response()

    async def _finish_response(self) -> None:
        """Send what is left of the response after its outcome is known."""

    def _tell_observers(self, cause: str | None) -> Iterator[None]:
        timeline = self._timeline
        record = timeline.snapshot(chunks=False)
        yield from timeline.describe(record)
        observers, steps, logged = self._observers, self.relay.steps, record
        if record.status != 200 and record.endpoint not in (*ENDPOINTS, *COUNTED_ROUTES):
            record = replace(record, endpoint=OTHER_ROUTE)
        late = [observer for observer in observers if steps and observer in steps.waiting]
        yield from _tell([each for each in observers if each not in late], timeline, record)
        self.relay.open_ids.discard(timeline.id)
        if self.relay.log:
            self.relay.log.measured(logged, cause)
        if steps:
            yield from steps.hold(record, partial(_tell, late, timeline))


def _tell(observers: list[Observer], request: OpenRequest, record: Record) -> Iterator[None]:
    for observer in observers:
        try:
            yield from observer.digest(request, record)
        except Exception as fault:
            log_fault(type(observer).__name__, fault)
    for observer in observers:
        try:
            observer.ended(record)
        except Exception as fault:
            log_fault(type(observer).__name__, fault)


class Counted(Measured):
    """Embeddings and the like: passed on as they are, with their usage noted for the tenant."""

    __slots__ = ("_totals",)

    async def _forward(self) -> None:
        self._totals = Totals()
        kind = find(self.headers, b"content-type") or b""
        if not kind.lower().startswith(b"multipart/"):  # a sound's bytes may look deeply nested
            await self._read_request()
        await super()._forward()
        if self._timeline.engine_status == 200:
            self._timeline.add(Reading(usage=self._totals.usage, has_choices=False), None)

    def _pass_on(self, data: bytes, now_ns: int) -> None:
        self._totals.feed(data)
        super()._pass_on(data, now_ns)
