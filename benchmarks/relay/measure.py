"""One measurement of each kind. A figure is returned only if the tokens arrived intact."""

import asyncio
import contextlib
import statistics
from collections.abc import AsyncIterator, Sequence
from time import perf_counter

from benchmarks.relay.client import Connection, Reply, RigError, get, until
from benchmarks.relay.script import Script
from benchmarks.relay.servers import Server

STEP_MS = 20  # 50 tokens a second

_OPENED_AT_ONCE = 64
_ENDLESS = 30_000


@contextlib.asynccontextmanager
async def streams(server: Server, request: bytes, count: int) -> AsyncIterator[list[Reply]]:
    """Open streams, each past its first token."""
    connections: list[Connection] = []
    replies: list[Reply] = []
    try:
        while missing := min(_OPENED_AT_ONCE, count - len(replies)):
            batch = await asyncio.gather(*(Connection.to(server.port) for _ in range(missing)))
            connections += batch
            replies.extend(connection.send(request) for connection in batch)
            await until(
                lambda: all(reply.tokens or reply.ended.is_set() for reply in replies),
                f"first tokens from {server.name}",
            )
        yield replies
    finally:
        for connection in connections:
            connection.transport.abort()


def check(server: Server, script: Script, replies: Sequence[Reply], *, whole: bool) -> None:
    for reply in replies:
        text = reply.text() if reply.status == 200 else None
        expected = script.text(0, script.tokens if whole else text.count("~") if text else 1)
        if text != expected or (reply.ended.is_set() and not whole):
            ending = b"".join(reply.parts)[-300:]
            raise RigError(f"{server.name} broke a stream (status {reply.status}): {ending!r}")


async def cpu_us_per_chunk(server: Server, count: int, tokens: int, chunk_tokens: int = 1) -> float:
    """Over whole requests, from connecting until a scrape and all deferred work are done.

    Each stream has `tokens` chunks, of `chunk_tokens` each.
    """
    script = Script(tokens=tokens * chunk_tokens, step_ms=STEP_MS, chunk_tokens=chunk_tokens)
    before_s = server.cpu_s()
    async with streams(server, script.request(), count) as replies:
        await asyncio.sleep(tokens * STEP_MS / 1000)
        for reply in replies:
            await reply.wait()
    if server.name.startswith("everytoken"):
        await get(server.port, "/metrics")
    await server.settle()
    used_s = server.cpu_s() - before_s
    check(server, script, replies, whole=True)
    return used_s * 1e6 / (count * tokens)


async def steady_cpu_us_per_chunk(server: Server, count: int, seconds: float) -> float:
    """In a window while all the streams run, so without the cost of their starts and ends."""
    script = Script(tokens=_ENDLESS, step_ms=STEP_MS)
    async with streams(server, script.request(), count) as replies:
        await asyncio.sleep(0.5)
        before_s, before = server.cpu_s(), sum(reply.tokens for reply in replies)
        await asyncio.sleep(seconds)
        used_s, chunks = server.cpu_s() - before_s, sum(reply.tokens for reply in replies) - before
        check(server, script, replies, whole=False)
    await server.settle()
    return used_s * 1e6 / chunks


async def delivered_percent(server: Server, count: int, seconds: float) -> float:
    """Of the tokens that were due in a window, once all the streams are running."""
    script = Script(tokens=_ENDLESS, step_ms=STEP_MS)
    async with streams(server, script.request(), count) as replies:
        await asyncio.sleep(1)
        before, started_s = sum(reply.tokens for reply in replies), perf_counter()
        await asyncio.sleep(seconds)
        arrived = sum(reply.tokens for reply in replies) - before
        due = count * (perf_counter() - started_s) * 1000 / STEP_MS
        check(server, script, replies, whole=False)
    await server.settle()
    return 100 * arrived / due


async def ttft_ms(servers: Sequence[Server], prompt_bytes: int, count: int) -> list[float]:
    """Each server's median on a kept connection. They take turns, one request at a time."""
    script = Script(tokens=1)
    request = script.request(prompt_bytes)
    connections = [await Connection.to(server.port) for server in servers]
    samples: list[list[float]] = [[] for _ in servers]
    for turn in range(count):
        for offset in range(len(servers)):
            which = (turn + offset) % len(servers)
            if connections[which].transport.is_closing():
                connections[which] = await Connection.to(servers[which].port)
            reply = await connections[which].send(request).wait()
            check(servers[which], script, [reply], whole=True)
            assert reply.first_token_at_s is not None
            samples[which].append(1000 * (reply.first_token_at_s - reply.sent_at_s))
            # One server's work after its answer must not fall into the next one's time.
            await asyncio.sleep(0.003)
    for connection in connections:
        connection.transport.close()
    return [statistics.median(each) for each in samples]


async def kb_per_stream(server: Server, count: int, prompt_bytes: int) -> float:
    """Needs a new process: one that has served a load would reuse the memory that it freed."""
    script = Script(tokens=_ENDLESS, step_ms=2000)
    before_kb = server.memory_kb()
    async with streams(server, script.request(prompt_bytes), count) as replies:
        await asyncio.sleep(2.5)
        grown_kb = server.memory_kb() - before_kb
        check(server, script, replies, whole=False)
    return grown_kb / count
