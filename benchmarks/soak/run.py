"""Drives a soak in rounds. Each has an engine restart, and ends at rest, where it is audited."""

import asyncio
import contextlib
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import msgspec

from benchmarks.relay.client import Connection, Reply, get, reset
from benchmarks.relay.servers import Rig, Server
from benchmarks.soak import checks
from benchmarks.soak.plan import MAX_BODY_BYTES, Plan, plan
from everytoken.meter.record import Record

CLIENTS = 48
MAX_GROWTH_KB = 4096

_REST_S = 60
_SAMPLE = re.compile(r"^everytoken_(\w+(?<!_bucket))(\{.*\})? (\S+)$", re.MULTILINE)
_BYSTANDER_EVERY_S = 5
_WEBSOCKET = (
    b"GET /v1/responses HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
)
_ENDLESS_HEAD = b"GET /health HTTP/1.1\r\nx: " + b"a" * 200_000


class Result(NamedTuple):
    plan: Plan
    seen: checks.Seen
    disturbed: bool


@dataclass
class Totals:
    requests: int = 0
    tokens: int = 0
    restarts: int = 0
    disturbed: int = 0
    held_back: int = 0
    bystanders: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)
    memory_kb: list[int] = field(default_factory=list)  # after each round
    descriptors: list[int] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


async def _perform(connection: Connection, plan: Plan) -> checks.Seen:
    request, habit, transport = plan.request(), plan.kind.habit, connection.transport
    left = False

    def leave() -> None:
        nonlocal left
        if not (left or reply.ended.is_set()):
            left = True
            # A reset could discard the request before the proxy has read any of it.
            if plan.leaves_by_reset and reply.status:
                reset(transport)
            else:
                transport.close()

    reply: Reply = connection.send(request[:-20] if habit == "leaves_uploading" else request)
    if habit in ("leaves_uploading", "leaves_waiting"):
        await asyncio.sleep(plan.script.stall_ms / 3000)
        leave()
    elif habit == "leaves_reading":
        reply.on_body = lambda: leave() if reply.tokens >= plan.leaves_after else None
    elif habit == "stalls":
        transport.pause_reading()
        await asyncio.sleep(0.5)
        if not transport.is_closing():
            transport.resume_reading()
    await reply.wait()
    if plan.kind.body == "too_large":  # it never sends the rest
        transport.close()
    return checks.read(plan, reply, left=left)


class Soak:
    def __init__(self, rig: Rig, proxy: Server, traces: Path, seed: int) -> None:
        self._rig, self._proxy, self._traces, self._seed = rig, proxy, traces, seed
        self._engine_up = True
        self._series: dict[tuple[str, str], str] = {}
        self._results: list[Result] = []
        self.totals = Totals()

    @classmethod
    async def start(cls, rig: Rig, seed: int, *, engine_timeout_s: float = 5) -> "Soak":
        traces = rig.folder / "traces"
        limits = ["--engine-timeout", engine_timeout_s, "--max-body-bytes", MAX_BODY_BYTES]
        proxy = await rig.everytoken("--trace-dir", traces, "--tenant", "user", *limits)
        return cls(rig, proxy, traces, seed)

    async def round(self, requests: int) -> None:
        totals = self.totals
        numbers = iter(range(totals.requests, totals.requests + requests))
        restart_after = random.Random(f"{self._seed}/restart/{totals.requests}").uniform(0.2, 0.8)
        totals.requests += requests
        self._results = []
        clients = (self._client(numbers) for _ in range(CLIENTS))
        is_over = asyncio.Event()
        bystander = asyncio.create_task(self._bystander(is_over))
        await asyncio.gather(self._restart_engine(int(restart_after * requests)), *clients)
        is_over.set()
        await bystander
        metrics = await self._rest()
        self._audit_traces()
        self._audit_metrics(metrics)
        totals.memory_kb.append(self._proxy.memory_kb())
        totals.descriptors.append(await self._descriptors_at_rest())

    def finish(self) -> Totals:
        """The first third of the rounds fills the proxy's bounded stores, and is not judged."""
        totals = self.totals
        warm = (len(totals.memory_kb) - 1) // 3
        if (growth_kb := totals.memory_kb[-1] - totals.memory_kb[warm]) > MAX_GROWTH_KB:
            totals.problems.append(f"memory grew by {growth_kb} KB after warming up")
        if totals.descriptors[-1] > totals.descriptors[0]:
            totals.problems.append(f"descriptors grew: {totals.descriptors}")
        log = self._proxy.log.read_text()
        _, traceback, rest = log.partition("Traceback")
        if "ASGI callable" in log:
            totals.problems.append("uvicorn found a response unfinished")
        if traceback:
            totals.problems.append(f"the proxy logged a {traceback}{rest[:3000]}")
        return totals

    async def _client(self, numbers: Iterator[int]) -> None:
        connection, idle_since_s = None, 0.0
        for number in numbers:
            # Like a real client, it does not reuse a connection that the proxy may be closing.
            if connection and perf_counter() - idle_since_s > 1:
                connection.transport.close()
            if connection is None or connection.transport.is_closing():
                connection = await Connection.to(self._proxy.port)
            request = plan(self._seed, number)
            was_up, restarts = self._engine_up, self.totals.restarts
            seen = await _perform(connection, request)
            idle_since_s = perf_counter()
            disturbed = not was_up or restarts != self.totals.restarts
            self._results.append(Result(request, seen, disturbed))
            if not self._engine_up:
                await asyncio.sleep(0.25)  # or an outage would use up the round
        if connection:
            connection.transport.close()

    async def _bystander(self, is_over: asyncio.Event) -> None:
        """Scrapes, and sends what is refused before it is a request to the engine."""
        while not is_over.is_set():
            await self._metrics()
            for request, status in ((_WEBSOCKET, 426), (_ENDLESS_HEAD, 431)):
                connection = await Connection.to(self._proxy.port)
                if (got := (await connection.send(request).wait()).status) != status:
                    self.totals.problems.append(f"a bystander got {got}, not {status}")
                connection.transport.close()
            self.totals.bystanders += 2
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(is_over.wait(), _BYSTANDER_EVERY_S)

    async def _restart_engine(self, after_requests: int) -> None:
        while len(self._results) < after_requests:
            await asyncio.sleep(0.02)
        self._engine_up = False
        self.totals.restarts += 1
        self._rig.engine.kill()
        self._rig.engine.start()
        await self._rig.engine.ready()
        self._engine_up = True

    async def _metrics(self) -> Counter[str]:
        """Each metric summed over its labels, and the requests of each outcome."""
        text = (await get(self._proxy.admin_port, "/metrics")).decode()
        # The series of a model that is long gone are dropped, so each counter's last value is kept.
        self._series = {key: v for key, v in self._series.items() if key[0] != "requests_in_flight"}
        self._series |= {(name, labels): value for name, labels, value in _SAMPLE.findall(text)}
        sums: Counter[str] = Counter()
        for (name, labels), value in self._series.items():
            sums[name] += int(float(value))
            if name == "requests_total":
                sums[labels.partition('outcome="')[2].partition('"')[0]] += int(float(value))
        return sums

    async def _rest(self) -> Counter[str]:
        """Wait for the proxy to end every request, and for the engine to see that it has."""
        deadline_s = perf_counter() + _REST_S
        while True:
            generating = int(await get(self._rig.engine.port, "/rig/rest"))
            metrics = await self._metrics()
            written = metrics["traces_written_total"] + metrics["traces_dropped_total"]
            busy = generating or metrics["requests_in_flight"] or written < self.totals.requests
            if not busy or perf_counter() > deadline_s:
                break
            await asyncio.sleep(0.1)
        if generating:
            self.totals.problems.append(f"{generating} generations were never aborted")
        return metrics

    async def _descriptors_at_rest(self) -> int:
        """The least of several readings, as the proxy's own health probes come and go."""
        counts = []
        for _ in range(10):
            with contextlib.suppress(OSError):
                await get(self._rig.engine.port, "/rig/rest")
            await asyncio.sleep(0.05)
            counts.append(self._proxy.descriptors())
        return min(counts)

    def _audit_traces(self) -> None:
        totals, records = self.totals, []
        for path in sorted(self._traces.glob("*.jsonl")):
            records += msgspec.json.Decoder(Record).decode_lines(path.read_bytes())
            path.unlink()
        by_hash = {record.prompt_hash: record for record in records if record.prompt_hash}
        nameless = [record for record in records if not record.prompt_hash]
        if not len(self._results) == len(records) == len(by_hash) + len(nameless):
            totals.problems.append(f"{len(self._results)} requests left {len(records)} traces")
        if len({record.id for record in records}) != len(records):
            totals.problems.append("two traces have one id")
        if others := {record.outcome for record in nameless} - {"cancelled", "rejected"}:
            totals.problems.append(f"traces without a prompt hash ended as {others}")
        for request, seen, disturbed in self._results:
            record = by_hash.get(request.prompt_hash())
            totals.problems += [
                f"request {request.script.seed} ({request.kind.name}): {problem}"
                for problem in checks.problems(request, seen, record, disturbed=disturbed)
            ]
            totals.kinds[request.kind.name] += 1
            totals.disturbed += disturbed
        totals.outcomes.update(str(record.outcome) for record in records)
        totals.tokens += sum(record.output_tokens for record in records)
        totals.held_back += sum(record.held_back_s > 0 for record in records)

    def _audit_metrics(self, metrics: Counter[str]) -> None:
        totals = self.totals
        expected = {
            "requests_total": totals.requests,
            "request_duration_seconds_count": totals.requests,
            "traces_written_total": totals.requests,
            "tenant_requests_total": totals.requests,
            "tenant_output_tokens_total": totals.tokens,
            "refusals_total": totals.bystanders + totals.outcomes["rejected"],
            "output_tokens_total": totals.tokens,
            "buffered_bytes": 0,
            "requests_in_flight": 0,
            **totals.outcomes,
        }
        totals.problems += [
            f"after {totals.requests} requests, /metrics has {metrics[name]} {name}, not {value}"
            for name, value in expected.items()
            if metrics[name] != value
        ]
