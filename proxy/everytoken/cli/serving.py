"""The life of `everytoken serve`: the engine, then the proxy, until a signal or a crash."""

import asyncio
import json
import logging
import os
import secrets
import shlex
import signal
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvloop
from prometheus_client import CollectorRegistry, Gauge, Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from everytoken.errors import UserError
from everytoken.export import otel
from everytoken.export.outlet import Outlet, outlets
from everytoken.export.prometheus import Metrics
from everytoken.export.request_log import RequestLog
from everytoken.export.safe_text import SafeFormatter, escaped
from everytoken.export.tenants import TenantMetrics
from everytoken.launch import pacing
from everytoken.launch.engine import Engine
from everytoken.meter.answer import key_of
from everytoken.meter.observer import AnswerKey, Observer
from everytoken.relay import memory, steps
from everytoken.relay.descriptors import fit_to_descriptors
from everytoken.relay.identity import Identity
from everytoken.relay.listener import Port
from everytoken.relay.pacing import ShareSigner
from everytoken.relay.proxy import Proxy
from everytoken.relay.routes import Routes
from everytoken.relay.secret import load_secret
from everytoken.relay.settings import Settings, Upstream, parse_upstream
from everytoken.store.orders import Warden
from everytoken.store.trace_writer import TraceWriter

_DEFAULT_ADMIN_PORT = 8090


@dataclass(frozen=True)
class Service:
    settings: Settings
    upstreams: list[str]  # the last one counts
    model: str
    flags: list[str]
    profile: str | None
    host: str
    port: int
    admin_host: str
    admin_port: int | None
    has_inspector: bool
    metrics_host: str
    metrics_port: int | None
    slo_ttft_s: float | None
    slo_tpot_s: float | None
    tenant: str | None
    tenant_weights: dict[str, float]
    max_tenants: int
    labels: dict[str, str] | None
    log_requests: bool
    trace_dir: Path | None
    trace_ids: bool
    trace_max_bytes: int
    capture_logprobs: bool
    capture_max_bytes: int
    capture_max_age_s: float | None


class _DroppedLines(Collector):
    def __init__(self, *outlets: Outlet) -> None:
        self._outlets = outlets

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "everytoken_log_lines_dropped",
            "Lines lost to a full or dead stdout or stderr.",
            sum(outlet.dropped_lines for outlet in self._outlets),
        )


def _say(message: str | None) -> None:
    if message:
        logging.getLogger(__name__).warning("%s", message)


def _metrics_port(service: Service) -> Port | None:
    if service.metrics_port is None:
        return None
    if service.metrics_port and service.metrics_port in (service.port, service.admin_port):
        raise UserError("--metrics-port must differ from --port and --admin-port")
    return Port(service.metrics_host, service.metrics_port, "--metrics-host and --metrics-port")


def _admin_port(service: Service, main: Port) -> Port | None:
    """A second proxy on a machine, or a stranger on 8090, is no reason not to start."""
    options = "--admin-host and --admin-port"
    if service.admin_port == main.number:
        raise UserError("--port and --admin-port must differ")
    if service.admin_port is not None:
        return Port(service.admin_host, service.admin_port, options)
    if not service.has_inspector:
        return None
    try:
        wanted = (
            0 if _DEFAULT_ADMIN_PORT in (main.number, service.metrics_port) else _DEFAULT_ADMIN_PORT
        )
        port = Port(service.admin_host, wanted, options)
        port.listen()  # claims it against another proxy that is starting now
    except UserError:
        port = Port(service.admin_host, 0, options)
    return port


def _secret(service: Service) -> tuple[bytes, str | None]:
    """None is made on disk if no hash has to last. And what to say of it."""
    must_last = service.tenant == "key" or service.settings.capture
    if not (must_last or service.trace_dir):
        return secrets.token_bytes(32), None
    try:
        secret, notice = load_secret()
    except UserError as error:
        if must_last:
            raise
        secret = secrets.token_bytes(32)
        notice = f"answers' digests can be compared only within this run: {error}"
    return secret, notice


def _steps_key(service: Service) -> str | None:
    """Our own engine tells its steps unasked, except under the contest's rules."""
    default = "" if service.upstreams else secrets.token_hex(16)
    key = steps.read_steps_key(os.environ, default=default)
    if (max_gap_s := service.settings.max_gap_s) and not key:
        needs = f"the same {steps.VARIABLE} here and for the engine, and {pacing.VARIABLE}"
        needs = f"{needs}={max_gap_s:g} there" if service.upstreams else f"{steps.VARIABLE} not off"
        raise UserError(f"--max-gap needs {needs}")
    return None if service.profile == "bench" else key


def _observers(
    service: Service,
    registry: CollectorRegistry,
    *,
    tenants_registry: CollectorRegistry,
    upstream: Upstream,
    secret: bytes,
) -> list[Observer]:
    spans = otel.from_environment(upstream.socket_path or upstream.host, upstream.port or None)
    observers = [spans] if spans else []
    if service.tenant:
        tenants = TenantMetrics(
            ttft_limit_s=service.slo_ttft_s,
            tpot_limit_s=service.slo_tpot_s,
            max_tenants=service.max_tenants,
        )
        tenants_registry.register(tenants)  # type: ignore[arg-type,unused-ignore]
        observers.append(tenants)
    if service.trace_dir:
        about = "Where traces are kept, for an alert's command."
        folder = Gauge("everytoken_trace_dir_info", about, ["path"], registry=tenants_registry)
        folder.labels(escaped(str(service.trace_dir.absolute()))).set(1)
        observers.append(AnswerKey(key_of(secret)))
        keep_ids, max_bytes = service.trace_ids, service.trace_max_bytes
        observers.append(
            TraceWriter(
                service.trace_dir,
                keep_ids=keep_ids,
                max_bytes=max_bytes,
                ids_max_age_s=service.capture_max_age_s,
                registry=registry,
            )
        )
    if service.trace_dir and service.settings.capture:
        from everytoken.capture.recorder import Recorder  # it loads NumPy

        recorder = Recorder(
            service.trace_dir,
            mode="full" if service.settings.capture == "full" else "shape",
            logprobs=service.capture_logprobs,
            max_bytes=service.capture_max_bytes,
            max_age_s=service.capture_max_age_s,
            secret=secret,
            tenant_source=service.tenant,
            registry=registry,
        )
        observers.append(recorder)
    return observers


def _banner(url: str, *, metrics_url: str, inspector_url: str, model: str) -> str:
    request = {"model": model, "stream": True, "max_tokens": 64}
    body = json.dumps({**request, "messages": [{"role": "user", "content": "Say hi."}]})
    return (
        f"everytoken is ready at {url}/v1\n"
        f"  metrics    {metrics_url}/metrics\n"
        f"  inspector  {inspector_url}\n"
        f"Try:\n  curl -N {url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(body)}"
    )


async def _first_of(*jobs: Coroutine[Any, Any, object]) -> None:
    """Run until one job ends, cancel the rest, and raise its error if it has one."""
    tasks = [asyncio.create_task(job) for job in jobs]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
    for task in done:
        task.result()


def _on_signals() -> tuple[asyncio.Event, asyncio.Event]:
    """Set by the first signal to stop, and by a second."""
    asked, asked_twice = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, lambda: (asked_twice if asked.is_set() else asked).set())
    # A terminal that closes sends two hangups, and under nohup none counts.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, asked.set)
    return asked, asked_twice


async def serve(
    service: Service, *, stdout: Outlet, stderr: Outlet, stops: tuple[asyncio.Event, asyncio.Event]
) -> None:
    """The first of `stops` starts the drain, and the second ends it."""
    asked_to_stop, asked_twice = stops
    async with AsyncExitStack() as stack:
        # Every setting is checked before the engine's long load.
        steps_key, engine = _steps_key(service), None
        if not service.upstreams:
            told = {steps.VARIABLE: steps_key} if steps_key else {}
            told[pacing.VARIABLE] = str(service.settings.max_gap_s or "off")
            engine = Engine(service.model, service.flags, service.profile, env=told)
        upstream = parse_upstream(engine.url if engine else service.upstreams[-1])
        routes = Routes(service.settings.forward, service.settings.root_path)
        port = Port(service.host, service.port, "--host and --port")
        metrics_port, admin_port = _metrics_port(service), _admin_port(service, port)
        if port.is_at(upstream.host, upstream.port):
            raise UserError(f"--upstream {upstream.name} is the proxy itself: change --port")
        settings, shortage = fit_to_descriptors(service.settings)
        secret, secret_notice = _secret(service)
        identity = Identity(
            tenant_source=service.tenant,
            secret=secret,
            keeps_sessions=bool(service.tenant or settings.capture),
            labels=service.labels,
        )
        registry, tenants_registry = CollectorRegistry(), CollectorRegistry()
        registry.register(_DroppedLines(stdout, stderr))
        observers = _observers(
            service,
            registry,
            tenants_registry=tenants_registry,
            upstream=upstream,
            secret=identity.secret,
        )
        if steps_key and service.tenant:
            observers.append(ShareSigner(steps_key, service.tenant_weights))
        if warden := service.trace_dir and Warden(service.trace_dir):
            observers.append(warden)
        _say(secret_notice)
        _say(shortage)
        if len(service.upstreams) > 1:
            _say(f"a proxy serves one engine, so only the last --upstream counts: {upstream.name}")
        if engine:
            stack.push_async_callback(engine.stop)
            await _first_of(engine.start(), asked_to_stop.wait())
        if asked_to_stop.is_set():
            return
        proxy = Proxy(
            upstream=upstream,
            settings=settings,
            identity=identity,
            routes=routes,
            port=port,
            admin_port=admin_port,
            metrics_port=metrics_port,
            has_inspector=service.has_inspector,
            metrics=Metrics(service.slo_ttft_s, service.slo_tpot_s),
            registry=registry,
            tenants_registry=tenants_registry,
            observers=observers,
            log=RequestLog(stderr.write_bytes) if service.log_requests else None,
            steps_key=steps_key,
        )
        stack.push_async_callback(proxy.stop)
        if warden:
            warden.start(proxy.observers, on_loop=asyncio.get_running_loop().call_soon_threadsafe)
        await proxy.start()
        if not proxy.engine.is_up:
            _say(f"{proxy.engine.trouble}; the proxy will use the engine once it is up")
        model = engine.served_name if engine else min(proxy.engine.models.listed, default="MODEL")
        # The port that shows the most: the clients' own has no tenants.
        scraped = metrics_port or (admin_port if service.tenant else None) or port
        inspector_url = admin_port.url if admin_port and service.has_inspector else "off"
        banner = _banner(
            port.url, metrics_url=scraped.url, inspector_url=inspector_url, model=model
        )
        stdout.write(f"{banner}\n")
        await _first_of(asked_to_stop.wait(), *([engine.wait()] if engine else []))
        if awaited := proxy.awaited:
            limit_s = service.settings.drain_timeout_s
            _say(f"waiting up to {limit_s:g} s for {awaited}; Ctrl-C again stops now")
        await _first_of(proxy.drain(), asked_twice.wait())


def run(service: Service) -> None:
    async def until_a_signal() -> None:
        await serve(service, stdout=stdout, stderr=stderr, stops=_on_signals())

    memory.tune_process()
    with outlets() as (stdout, stderr):
        handler = logging.StreamHandler(stderr)
        handler.setFormatter(SafeFormatter("everytoken: %(message)s"))
        logging.basicConfig(handlers=[handler])
        uvloop.run(until_a_signal())
