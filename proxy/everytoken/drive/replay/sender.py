"""Sends one request and measures its answer, with the proxy's own connections and meter."""

import asyncio
import contextlib
import secrets
import time
from functools import partial
from time import monotonic, monotonic_ns

import httpx
import msgspec

from everytoken import __version__
from everytoken.api_key import read_api_key
from everytoken.drive.replay.options import Options
from everytoken.drive.replay.recording import Outgoing, Target
from everytoken.errors import UserError
from everytoken.meter.facts import Facts
from everytoken.meter.observer import Headers
from everytoken.meter.record import Engine, Record
from everytoken.meter.tap import Tap
from everytoken.meter.timeline import Timeline
from everytoken.relay.engine_connection import ClosedUnansweredError, EngineConnection
from everytoken.relay.failure import RelayError
from everytoken.relay.headers import REQUEST_ID, find, new_request_id
from everytoken.relay.pool import Pool, read_whole
from everytoken.relay.settings import Settings, parse_upstream
from everytoken.wire.negotiation import Negotiation
from everytoken.wire.reader import Reader
from everytoken.wire.request import MESSAGES, Added, patch_request

_REFUSALS = (400, 422)
_RESEND_WINDOW_S = 2.0  # an engine that had closed an idle connection shows it by then
_LAST_BYTES_S = 0.02
_LOOK_TIMEOUT_S = 30.0
_LARGEST_ANSWER_BYTES = Settings.max_event_bytes


class _Model(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Version(msgspec.Struct):
    version: str


def _labels(options: Options) -> dict[str, str]:
    labels = {
        "replay_load": options.load,
        "replay_greedy": "true" if options.greedy else None,
        "replay_model": options.model,
        "replay_scale": f"{options.scale:g}" if options.scale != 1 else None,
    }
    return {name: value for name, value in labels.items() if value}


class Sender:
    def __init__(self, url: str, options: Options) -> None:
        try:
            upstream = parse_upstream(url)
        except UserError as error:
            advice = "the URL takes no user or password: set OPENAI_API_KEY"
            raise UserError(
                advice if "@" in url else str(error).removeprefix("--upstream ")
            ) from None
        self.url = upstream.name
        self._pool = Pool(upstream, Settings(engine_timeout_s=options.timeout_s))
        self._key = read_api_key()
        self._negotiation = Negotiation(ask_usage=True)
        self._labels = _labels(options)
        self._instance = secrets.token_hex(6)
        self._engine: Engine | None = None
        self._default_model = options.model or ""
        self._epoch_s = time.time() - monotonic()  # a step of the wall clock changes no figure

    async def __aenter__(self) -> "Sender":
        self._watch = asyncio.create_task(self._pool.enforce_time_limits())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watch.cancel()
        await self._pool.aclose()

    async def _get(self, path: str) -> httpx.Response:
        headers = {"user-agent": f"everytoken/{__version__}"}
        if self._key:
            headers["authorization"] = f"Bearer {self._key}"
        limit = {"timeout": {"read": _LOOK_TIMEOUT_S}}
        url = self._pool.upstream.url + path
        return await self._pool.handle_async_request(
            httpx.Request("GET", url, headers=headers, extensions=limit)
        )

    async def look(self) -> Target:
        """An engine that is not there, or refuses the key, stops the replay before it starts."""
        try:
            listed = await self._get("/v1/models")
        except httpx.TransportError as error:
            raise UserError(str(error)) from None
        if listed.status_code in (401, 403):
            raise UserError(
                f"{self.url} answers {listed.status_code}: set OPENAI_API_KEY to its key"
            )
        if listed.status_code >= 500:
            raise UserError(f"{self.url} answers {listed.status_code}: it is not ready")
        try:
            models = msgspec.json.decode(listed.content, type=_Models).data
        except msgspec.DecodeError:
            models = []
        if models and (name := (models[0].owned_by or "").lower()):
            self._negotiation.saw_engine(name)
            self._engine = Engine(
                name=name, version=await self._version() if name == "vllm" else None
            )
        self._default_model = self._default_model or (models[0].id if models else "")
        return Target({model.id: model.max_model_len for model in models})

    async def _version(self) -> str | None:
        with contextlib.suppress(httpx.TransportError, msgspec.DecodeError):
            return msgspec.json.decode((await self._get("/version")).content, type=_Version).version
        return None

    def _headers(self, facts: Facts) -> Headers:
        headers = [
            (b"content-type", b"application/json"),
            (b"accept-encoding", b"identity"),
            (b"user-agent", b"everytoken-replay/" + __version__.encode()),
            (REQUEST_ID, facts.id.encode()),
        ]
        if self._key:
            headers.append((b"authorization", b"Bearer " + self._key.encode()))
        if facts.endpoint == MESSAGES:
            headers.append((b"anthropic-version", b"2023-06-01"))
        if facts.session and facts.session.isprintable():  # a router may go by it
            headers.append((b"x-session-id", facts.session.encode()))
        return headers

    async def send(self, outgoing: Outgoing) -> Record:
        entry = outgoing.entry
        facts = Facts(
            id=new_request_id(),
            endpoint=outgoing.request.endpoint,
            started_at=self._epoch_s + monotonic(),
            tenant=entry.tenant,
            session=entry.session,
            labels=self._labels,
            instance=self._instance,
            capture=entry.mode,
            replay_of=entry.id,
            model=entry.model or self._default_model,
            engine=self._engine,
        )
        facts.request = outgoing.request
        timeline = Timeline(facts, monotonic_ns)
        leaves = entry.outcome == "cancelled"
        exchange = self._exchange(
            outgoing.body, timeline, leaves_after=entry.output_tokens if leaves else 0
        )
        try:
            if leaves and not entry.output_tokens:
                await asyncio.wait_for(exchange, entry.duration_s)
            else:
                await exchange
        except asyncio.TimeoutError:
            timeline.end(failure="client_left")
        except RelayError as error:
            if error.code == "out_of_descriptors":  # no fault of the engine's, so no trace
                raise UserError("too many requests are open for `ulimit -n`: raise it") from None
            timeline.status = timeline.status or (None if error.status == 499 else error.status)
            timeline.end(failure=error.code)
        return timeline.snapshot()

    async def _exchange(self, body: bytes, timeline: Timeline, *, leaves_after: int) -> None:
        """As the proxy does, it asks again with fewer fields if they may be what was refused."""
        request, negotiation = timeline.facts.request, self._negotiation
        offers = negotiation.offers(request, monotonic())
        refused: list[Added] = []
        while True:
            added = offers.pop(0)
            connection = await self._ask(body, timeline, added)
            try:
                status = connection.status
                if status == 200:
                    negotiation.settle(request, refused, added, monotonic())
                    timeline.status = status
                    return await self._read(connection, timeline, added, leaves_after=leaves_after)
                error = await read_whole(connection, _LARGEST_ANSWER_BYTES)
            finally:
                self._pool.release(connection)
            may_be_ours = not negotiation.is_proven(request, added) or added.is_named_in(error)
            if not (status in _REFUSALS and offers and may_be_ours):
                timeline.status, timeline.is_answered = status, status >= 400
                return timeline.end()
            refused.append(added)

    async def _ask(self, body: bytes, timeline: Timeline, added: Added) -> EngineConnection:
        """The connection, once the response's head has come. The caller releases it."""
        pool, facts = self._pool, timeline.facts
        parts = patch_request(body, facts.request, added)
        target = (pool.upstream.prefix + facts.endpoint).encode()
        head = pool.head("POST", target, self._headers(facts), parts)
        fresh = False
        while True:
            connection = await pool.connection(fresh=fresh)
            timeline.is_sent, sent_s = True, monotonic()
            try:
                await connection.send(head, parts)
                await connection.wait_for_head()
            except BaseException as error:
                pool.release(connection)
                fresh = connection.requests > 1 and monotonic() - sent_s < _RESEND_WINDOW_S
                if not (fresh and isinstance(error, ClosedUnansweredError)):
                    raise
            else:
                timeline.engine_status = connection.status
                return connection

    async def _read(
        self, connection: EngineConnection, timeline: Timeline, added: Added, *, leaves_after: int
    ) -> None:
        request = timeline.facts.request
        reader = Reader(request, added, always_ids=True)
        tap = Tap(
            timeline, reader, negotiation=self._negotiation, max_event_bytes=_LARGEST_ANSWER_BYTES
        )
        kind = (find(connection.headers, b"content-type") or b"").lower()
        if not (b"event-stream" in kind or (request.stream and b"json" not in kind)):
            tap.whole(await read_whole(connection, _LARGEST_ANSWER_BYTES))
            return timeline.end()

        def take(data: bytes, now_ns: int) -> bool:
            tap.feed(data, now_ns)
            if tap.overflowed:
                raise RelayError("answer_too_large", "the engine sent an event with no end")
            if leaves_after and not timeline.is_whole:
                tokens = sum(track.tokens for track in timeline.tracks.values())
                if tokens >= leaves_after:
                    raise RelayError("client_left", "the recorded client left here")
            return timeline.has_last_event

        shortcut = None if leaves_after else partial(tap.shortcut, lambda chunk: None)
        if await connection.read_body(take, shortcut):
            tap.flush(connection.active_ns)
        timeline.end()
        if not connection.is_complete:  # its last bytes, so that the connection can be used again
            with contextlib.suppress(RelayError, asyncio.TimeoutError):
                await asyncio.wait_for(connection.read_body(lambda *_: False), _LAST_BYTES_S)
