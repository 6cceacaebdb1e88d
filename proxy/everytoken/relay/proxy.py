"""Puts the proxy together, starts it and drains it."""

import asyncio
import contextlib
import gc
import resource
import sys
from time import monotonic

import httpx
from prometheus_client import CollectorRegistry, ProcessCollector

from everytoken import __version__
from everytoken.export.prometheus import Metrics
from everytoken.export.request_log import RequestLog
from everytoken.inspector.app import Inspector
from everytoken.meter.observer import Observer
from everytoken.relay.app import create_app
from everytoken.relay.client import ClientConnection
from everytoken.relay.engine_state import EngineState
from everytoken.relay.exchange import SHUTTING_DOWN, Relay
from everytoken.relay.failure import RelayError
from everytoken.relay.listener import Listener, Port
from everytoken.relay.pool import Pool
from everytoken.relay.routes import Routes
from everytoken.relay.settings import Settings, Upstream

_LAG_SAMPLE_S = 0.25
_FIRST_CONTACT_S = 2.0


def _tune_process() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # each stream takes two descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(0.001)  # how long a scrape's or a trace's thread may delay a token
    gc.collect()
    gc.freeze()  # later collections skip the imported modules, so their pauses stay short


class Proxy:
    def __init__(
        self,
        upstream: Upstream,
        settings: Settings,
        routes: Routes,
        port: Port,
        admin_port: Port,
        *,
        metrics: Metrics,
        registry: CollectorRegistry,
        observers: list[Observer],
        log_requests: bool,
    ) -> None:
        pool = Pool(upstream, settings)
        headers = {"user-agent": f"everytoken/{__version__}"}
        client = httpx.AsyncClient(
            transport=pool, base_url=upstream.url, headers=headers, trust_env=False
        )
        self.engine = EngineState(client)
        self._metrics = metrics
        log = RequestLog() if log_requests else None
        inspector = Inspector(client)
        self._relay = Relay(settings, pool, self.engine, [metrics, inspector, *observers], log)
        registry.register(metrics)  # type: ignore[arg-type,unused-ignore]
        ProcessCollector(registry=registry)
        protocol = ClientConnection.with_head_timeout(settings.upload_timeout_s)
        port.drop_stalled_after(settings.stall_timeout_s)
        self._listeners = [
            Listener(port, create_app(self._relay, routes, metrics, registry), protocol),
            Listener(admin_port, inspector.app, protocol),
        ]
        self._chores: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """An engine that is not up yet is no obstacle."""
        self._chores = [
            asyncio.create_task(self._relay.pool.enforce_time_limits()),
            asyncio.create_task(self._sample_loop_lag()),
        ]
        await self.engine.probe(_FIRST_CONTACT_S)
        _tune_process()
        for listener in self._listeners:
            listener.start()

    @property
    def open_requests(self) -> int:
        return len(self._relay.open)

    async def drain(self) -> None:
        """Refuse new requests, and wait for the open ones until the grace period ends."""
        self._relay.is_draining = True
        deadline_s = monotonic() + self._relay.settings.drain_timeout_s
        while self._relay.open and monotonic() < deadline_s:
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        relay = self._relay
        relay.is_draining = True
        for exchange in list(relay.open):
            exchange.interrupt(RelayError(503, "truncated", SHUTTING_DOWN))
        await asyncio.gather(*(listener.stop() for listener in self._listeners))
        for chore in self._chores:
            chore.cancel()
        await self.engine.client.aclose()
        for observer in relay.observers:
            observer.close()
        if relay.log:
            relay.log.close()

    async def _sample_loop_lag(self) -> None:
        while True:
            due_s = monotonic() + _LAG_SAMPLE_S
            await asyncio.sleep(_LAG_SAMPLE_S)
            self._metrics.add_loop_lag(max(0.0, monotonic() - due_s))
