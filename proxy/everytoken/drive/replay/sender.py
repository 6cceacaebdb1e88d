"""Sends requests to one URL through the proxy's own exchange, so both measure by the same code."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import httpx
import msgspec
from msgspec.structs import replace

from everytoken.drive.replay.client import Client
from everytoken.drive.replay.headers import HeaderMaker
from everytoken.drive.replay.options import Options
from everytoken.drive.replay.recording import Outgoing, Target
from everytoken.errors import UserError
from everytoken.meter.observer import Headers, Observer, OpenRequest
from everytoken.meter.record import Record
from everytoken.relay.budget import Budget
from everytoken.relay.clock import Clock
from everytoken.relay.engine_state import EngineState
from everytoken.relay.generation import Generation
from everytoken.relay.headers import REQUEST_ID, new_request_id
from everytoken.relay.helpers import Helpers
from everytoken.relay.identity import Identity
from everytoken.relay.pool import Pool
from everytoken.relay.routes import Routes
from everytoken.relay.settings import Settings, Upstream, parse_upstream
from everytoken.relay.shared import Relay
from everytoken.relay.turns import Turns
from everytoken.store.replayed import STOPPED, UNLIKE

_LOOK_TIMEOUT_S = 30.0
_NO_LIMIT = 1 << 40  # the proxy's limits guard it against clients, and a replay has none


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Version(msgspec.Struct):
    version: str


@dataclass
class _Open:
    outgoing: Outgoing
    client: Client
    on_record: Callable[[Record], None]
    record: Record | None = None
    is_stopped: bool = False


def _labels(options: Options) -> dict[str, str]:
    labels = {
        "replay_load": options.load,
        "replay_greedy": "true" if options.greedy else None,
        "replay_model": options.model,
        "replay_scale": f"{options.scale:g}" if options.scale != 1 else None,
    }
    return {name: value for name, value in labels.items() if value}


def parse_url(url: str) -> Upstream:
    try:
        return parse_upstream(url)
    except UserError as error:
        if "@" in url:
            raise UserError("the URL takes no user or password: set OPENAI_API_KEY") from None
        if "?" in url:  # which may hold a key
            raise UserError("the URL takes no query: send a key with --header") from None
        raise UserError(str(error).removeprefix("--upstream ")) from None


class Sender(Observer):
    def __init__(self, url: str, options: Options, *, hashes_prompts: bool) -> None:
        upstream = parse_url(url)
        self.url = upstream.name
        self._headers = HeaderMaker(options.headers)
        self._default_model = options.model or ""
        self._routes = Routes()
        self._open: dict[str, _Open] = {}
        settings = Settings(
            always_ids=True,
            hash_prompts=hashes_prompts,
            engine_timeout_s=options.timeout_s,
            max_body_bytes=_NO_LIMIT,
            max_buffered_bytes=_NO_LIMIT,
            max_streams=_NO_LIMIT,
        )
        pool, turns = Pool(upstream, settings), Turns()
        self._asker = httpx.AsyncClient(
            transport=pool,
            base_url=upstream.url,
            headers=self._headers.own(),
            timeout=_LOOK_TIMEOUT_S,
            trust_env=False,
        )
        self._relay = Relay(
            settings=settings,
            identity=Identity(labels=_labels(options)),
            pool=pool,
            engine=EngineState(self._asker, ask_usage=True),
            budget=Budget(_NO_LIMIT, wait_s=0),
            turns=turns,
            helpers=Helpers(turns),
            clock=Clock(),
            observers=[self],
            log=None,
            count_refusal=lambda reason: None,
        )

    async def __aenter__(self) -> "Sender":
        self._watch = asyncio.create_task(self._relay.pool.enforce_time_limits())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watch.cancel()
        self._relay.helpers.close()
        await self._relay.engine.close()

    async def look(self) -> Target:
        """An engine that is not there, or refuses the key, stops the replay before it starts."""
        try:
            listed = await self._asker.get("/v1/models")
        except httpx.TransportError as error:
            raise UserError(str(error)) from None
        if listed.status_code in (401, 403):
            raise UserError(
                f"{self.url} answers {listed.status_code}: set OPENAI_API_KEY to its key, "
                "or send one with --header"
            )
        if listed.status_code >= 500:
            raise UserError(f"{self.url} answers {listed.status_code}: it is not ready")
        try:
            models = msgspec.json.decode(listed.content, type=_Models).data
        except msgspec.DecodeError:
            models = []
        self._default_model = self._default_model or (models[0].id if models else "")
        engine = self._relay.engine
        await engine.probe(_LOOK_TIMEOUT_S)
        is_vllm = engine.negotiation.engine == "vllm"
        return Target(
            models={model.id: model.max_model_len for model in models},
            vllm_version=await self._version() if is_vllm else None,
            is_behind_a_proxy=REQUEST_ID.decode() in listed.headers,
        )

    async def _version(self) -> str | None:
        with contextlib.suppress(httpx.TransportError, msgspec.DecodeError):
            answer = await self._asker.get("/version")
            return msgspec.json.decode(answer.content, type=_Version).version
        return None

    async def send(self, outgoing: Outgoing, on_record: Callable[[Record], None]) -> None:
        """If it is cancelled, its client leaves, and the record says that it was stopped."""
        entry, request_id = outgoing.entry, new_request_id()
        client = Client(outgoing.body)
        sent = self._open[request_id] = _Open(outgoing, client, on_record)
        headers = self._headers.of(entry, endpoint=outgoing.endpoint, request_id=request_id)
        target = self._routes.target(outgoing.endpoint.encode())
        exchange = Generation(
            self._relay, target, client.scope(headers), client.receive, client.send
        )
        running = asyncio.create_task(exchange.run())
        left_early = entry.outcome == "cancelled" and not entry.output_tokens
        try:
            await asyncio.wait([running], timeout=entry.duration_s if left_early else None)
        except asyncio.CancelledError:
            sent.is_stopped = True
            raise
        finally:
            client.leave()
            await running
            del self._open[request_id]
            self._report(sent)

    def opened(self, request: OpenRequest, headers: Headers) -> None:
        sent, facts = self._open[request.id], request.facts
        entry = sent.outgoing.entry
        facts.tenant, facts.session = entry.tenant, entry.session
        facts.capture, facts.replay_of = entry.mode, entry.id
        facts.answer_key = sent.outgoing.answer_key
        if entry.outcome == "cancelled" and (tokens := entry.output_tokens):
            sent.client.has_enough = lambda: request.snapshot(chunks=False).output_tokens >= tokens

    def ended(self, record: Record) -> None:
        self._open[record.id].record = record

    def _report(self, sent: _Open) -> None:
        outgoing, record = sent.outgoing, sent.record
        assert record is not None
        if record.error == "out_of_descriptors":  # no fault of the engine's, so no trace
            raise UserError("too many requests are open for `ulimit -n`: raise it")
        labels = dict(record.labels or {})
        if sent.is_stopped and record.outcome == "cancelled":
            labels[STOPPED] = "true"
        if outgoing.lost_hits(record.cached_tokens):
            labels[UNLIKE] = "cache"
        record = replace(record, model=outgoing.entry.model or self._default_model, labels=labels)
        if outgoing.entry.mode == "shape":  # these would describe the made-up tokens
            record = replace(record, prompt_hash=None, fingerprint=None, temperature=None)
        sent.on_record(record)
