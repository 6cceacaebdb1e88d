"""Puts the proxy together, starts it and drains it."""

import asyncio
import logging
from functools import partial
from time import monotonic

import httpx
from fastapi import FastAPI
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from everytoken import __version__
from everytoken.export.prometheus import Abandoned, Metrics
from everytoken.export.request_log import RequestLog
from everytoken.inspector.app import Inspector
from everytoken.meter.observer import Observer
from everytoken.relay import memory
from everytoken.relay.app import create_app
from everytoken.relay.budget import Budget
from everytoken.relay.client_connection import ClientConnection, Door
from everytoken.relay.clock import Clock
from everytoken.relay.engine_state import EngineState
from everytoken.relay.exchange import log_fault
from everytoken.relay.failure import RelayError
from everytoken.relay.helpers import Helpers
from everytoken.relay.identity import Identity
from everytoken.relay.listener import Listener, Port
from everytoken.relay.pool import Pool
from everytoken.relay.routes import Routes
from everytoken.relay.scrapes import Scrapes
from everytoken.relay.settings import Settings, Upstream
from everytoken.relay.shared import SHUTTING_DOWN, Relay
from everytoken.relay.steps import StepFeed
from everytoken.relay.turns import Turns

logger = logging.getLogger(__name__)

_LAG_SAMPLE_S = 0.25
_FIRST_CONTACT_S = 2.0
_LAST_RECORDS_S = 5.0
_ADMIN_CONNECTIONS = 16
_SAY_REFUSAL_EVERY_S = 10.0
_REFUSALS = ("too_many_streams", "too_many_connections", "too_many_bytes", "out_of_descriptors")


class Proxy:
    def __init__(
        self,
        *,
        upstream: Upstream,
        settings: Settings,
        identity: Identity,
        routes: Routes,
        port: Port,
        admin_port: Port | None,
        metrics_port: Port | None,
        has_inspector: bool,
        metrics: Metrics,
        registry: CollectorRegistry,
        tenants_registry: CollectorRegistry,
        observers: list[Observer],
        log: RequestLog | None,
        steps_key: str | None,
    ) -> None:
        pool = Pool(upstream, settings)
        headers = {"user-agent": f"everytoken/{__version__}", "accept-encoding": "identity"}
        client = httpx.AsyncClient(
            transport=pool, base_url=upstream.url, headers=headers, trust_env=False
        )
        self.engine = EngineState(client, ask_usage=settings.ask_usage or bool(settings.capture))
        self.engine.models.on_forgotten = metrics.forget
        self._metrics = metrics
        observers = [Abandoned(metrics), *observers]
        self._refusals = Counter(
            "everytoken_refusals_total",
            "Requests and connections that the proxy refused, on any route.",
            ["reason"],
            registry=registry,
        )
        self._say_refusal_at_s = 0.0
        inspector = Inspector(client, engine=self.engine, url=port.url) if has_inspector else None
        turns = Turns()
        self._relay = relay = Relay(
            settings=settings,
            identity=identity,
            pool=pool,
            engine=self.engine,
            budget=Budget(settings.max_buffered_bytes, wait_s=settings.upload_timeout_s),
            turns=turns,
            helpers=Helpers(turns),
            clock=Clock(),
            observers=[metrics, *([inspector] if inspector else []), *observers],
            log=log,
            count_refusal=lambda reason: self._refusals.labels(reason).inc(),
        )
        if steps_key:
            relay.steps = StepFeed(
                steps_key,
                client,
                instance=identity.instance,
                now=relay.clock.now,
                turns=turns,
                observers=list(relay.observers),
                waiting=[observer for observer in observers if observer.waits_for_engine],
                registry=registry,
                max_gap_s=settings.max_gap_s,
            )
            relay.observers.append(relay.steps)
        door = partial(
            Door, turns=turns, timeout_s=settings.upload_timeout_s, on_refusal=self._refused_unread
        )
        self._door = door(max_connections=settings.max_connections)
        self._register(registry)
        port.drop_stalled_after(settings.stall_timeout_s)
        scrapes = Scrapes(relay, metrics, public=registry, private=tenants_registry)
        app = create_app(relay, routes, scrapes)
        self._listeners = [Listener(port, app, partial(ClientConnection, door=self._door))]
        for private_port, site in ((admin_port, inspector), (metrics_port, None)):
            if private_port:
                app = scrapes.add_to(site.app if site else FastAPI(openapi_url=None))
                protocol = partial(ClientConnection, door=door(max_connections=_ADMIN_CONNECTIONS))
                self._listeners.append(Listener(private_port, app, protocol))
        self._chores: list[asyncio.Task[None]] = []

    @property
    def observers(self) -> list[Observer]:
        return self._relay.observers

    def _register(self, registry: CollectorRegistry) -> None:
        registry.register(self._metrics)  # type: ignore[arg-type,unused-ignore]
        ProcessCollector(registry=registry)
        for reason in _REFUSALS:
            self._refusals.labels(reason)
        door, budget = self._door, self._relay.budget
        gauge = partial(Gauge, namespace="everytoken", registry=registry)
        gauge("connections", "Clients' connections open now.").set_function(
            lambda: door.connections
        )
        gauge("buffered_bytes", "Room that bodies take now.").set_function(
            lambda: budget.used_bytes
        )

    def _refused_unread(self, reason: str, message: str) -> None:
        """These have no request, and so no line of their own in the log."""
        self._relay.count_refusal(reason)
        if monotonic() >= self._say_refusal_at_s:
            self._say_refusal_at_s = monotonic() + _SAY_REFUSAL_EVERY_S
            logger.warning("refused a client: %s", message)

    async def start(self) -> None:
        """An engine that is not up yet is no obstacle."""
        self._chores = [
            asyncio.create_task(self._relay.pool.enforce_time_limits()),
            asyncio.create_task(self._watch_the_clocks()),
            asyncio.create_task(
                memory.keep_tidy(self._relay.budget, lambda: self._door.connections)
            ),
        ]
        if self._relay.steps:
            self._chores.append(asyncio.create_task(self._relay.steps.follow()))
        await self.engine.probe(_FIRST_CONTACT_S)
        for listener in self._listeners:
            listener.start()

    @property
    def awaited(self) -> str | None:
        """What a drain would wait for."""
        if self._relay.open:
            return "open requests"
        steps = self._relay.steps
        return "the engine's account of ended requests" if steps and steps.is_holding else None

    async def drain(self) -> None:
        """Refuse new requests. Wait for the open ones and their costs, for the grace period."""
        relay = self._relay
        relay.is_draining = True
        deadline_s = monotonic() + relay.settings.drain_timeout_s
        while self.awaited and monotonic() < deadline_s:
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        relay = self._relay
        relay.is_draining = True
        deadline_s = monotonic() + _LAST_RECORDS_S
        while relay.open and monotonic() < deadline_s:
            for exchange in list(relay.open):
                exchange.interrupt(RelayError("drain_timeout", SHUTTING_DOWN))
            await asyncio.sleep(0.05)
        await asyncio.gather(*(listener.stop() for listener in self._listeners))
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        if relay.steps:
            await relay.steps.finish()
        relay.helpers.close()
        await self.engine.close()
        for observer in relay.observers:
            try:
                observer.close()
            except Exception as fault:
                log_fault(type(observer).__name__, fault)

    async def _watch_the_clocks(self) -> None:
        while True:
            due_s = monotonic() + _LAG_SAMPLE_S
            await asyncio.sleep(_LAG_SAMPLE_S)
            self._metrics.add_loop_lag(max(0.0, monotonic() - due_s))
            if (offset_s := self._relay.clock.new_offset_s()) is not None:
                logger.warning(
                    "the system's clock was set, and is now %+.1f s from the time in traces and in"
                    " this log, which run on unchanged until the next start",
                    offset_s,
                )
