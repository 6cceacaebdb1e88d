"""How much of the proxy's CPU time a token waits while another request does its worst.

One stream runs in lock step: the engine sends a token, and the proxy's CPU clock is read until it
arrives. The engine and the clients are in this process, and write only bytes made beforehand.
"""

import asyncio
import functools
import gzip
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import httptools

from benchmarks.relay.client import HOST, Connection, RigError, get, until
from benchmarks.relay.script import CHAT
from benchmarks.relay.servers import Rig, Server

OPEN_STREAMS = 5000

_MB = 1_000_000
_HEAD = b'data: {"id":"c","object":"chat.completion.chunk","created":1,"model":"m","choices":['
_SSE = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_ASK = b'{"model":"m","stream":true,"messages":[]}'


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _token(ids: bytes = b"7", finish: bytes = b"null", index: int = 0) -> bytes:
    choice = b'{"index":%d,"delta":{"content":"~"},"logprobs":null,"finish_reason":%b,' % (
        index,
        finish,
    )
    return _HEAD + choice + b'"token_ids":[%b]}]}\n\n' % ids


def _stream(*events: bytes) -> bytes:
    role = _HEAD + b'{"index":0,"delta":{"role":"assistant"}}],"prompt_token_ids":[1]}\n\n'
    return _SSE + b"".join(map(_chunk, (role, *events)))


def _plain(body: bytes) -> bytes:
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body


def _post(body: bytes, headers: bytes = b"") -> bytes:
    head = b"POST %b HTTP/1.1\r\nhost: x\r\n" % CHAT.encode()
    head += b"%bcontent-length: %d\r\n\r\n" % (headers, len(body))
    return head + body


_ENDING = _chunk(_token(finish=b'"stop"') + b"data: [DONE]\n\n") + _chunk(b"")
_SHORT = _stream() + _ENDING


def _cases() -> Iterator[tuple[str, bytes, bytes]]:
    """A name, what the client sends, and what the engine answers."""

    def asking(member: bytes) -> bytes:
        return _post(b'%b,"return_token_ids":false,%b}' % (_ASK[:-1], member))

    def answer(choices: bytes) -> bytes:
        return _plain(b'{"model":"m","prompt_token_ids":[1],"choices":[%b]}' % choices)

    document = json.dumps(json.dumps([{"a": "b"}] * 400_000)).encode()
    yield "7 MB of JSON in a prompt, with ids refused", asking(b'"prompt":' + document), _SHORT
    yield "A 64 MB image", asking(b'"prompt":"%b"' % (b"A" * 64 * _MB)), _SHORT
    yield "600 KB of prompt, read on the loop", asking(b'"prompt":"%b"' % (b"A" * 600_000)), _SHORT
    members = b",".join(b'"%x":0' % number for number in range(150_000))
    yield "A body of 150,000 members", asking(members), _SHORT
    yield "A NaN before 2 MB of brackets", asking(b'"a":NaN,"b":[%b0]' % (b"[]," * 700_000)), _SHORT
    packed = gzip.compress(b'{"prompt":"%b"}' % (b"A" * 60 * _MB), 1)
    yield "60 MB, gzipped", _post(packed, b"content-encoding: gzip\r\n"), _SHORT
    head = b"POST %b HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n" % CHAT.encode()
    yield (
        "An upload of a million chunks",
        head + _chunk(b" ") * _MB + _chunk(_ASK) + _chunk(b""),
        _SHORT,
    )
    plain, ids = _post(b'{"model":"m"}'), b",".join([b"123456"] * 32_000)
    logprobs = b",".join([b'{"token":"a","logprob":-0.5,"bytes":[97]}'] * 42_000)
    choice = b'{"index":%d,"finish_reason":"stop","logprobs":{"content":[%b]},"token_ids":[%b]}'
    choices = b",".join(choice % (index, logprobs, ids) for index in range(32))
    yield "A 64 MB answer with logprobs and a million ids", plain, answer(choices)
    choices = b",".join(choice % (index, b"", b"1") for index in range(20_000))
    yield "An answer of 20,000 choices", plain, answer(choices)
    yield "One event of 56 MB", _post(_ASK), _stream(_token(b",".join([ids] * 250))) + _ENDING
    yield "300,000 events at once", _post(_ASK), _stream(*[_token() * 100] * 3000) + _ENDING
    yield "A million blank lines", _post(_ASK), _stream(b"\n" * _MB) + _ENDING
    ends = (_token(b"1", index=n) + _token(b"2", b'"stop"', n) for n in range(4096))
    yield "A stream of 4,096 choices", _post(_ASK), _stream(*ends) + _ENDING


class _Engine(asyncio.Protocol):
    """Gives `answers[0]` to a POST, or with the header `x-park`, opens a stream and waits."""

    def __init__(self, answers: list[bytes], parked: list[asyncio.Transport]) -> None:
        self._answers, self._parked = answers, parked
        self._parser = httptools.HttpRequestParser(self)
        self._parks = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._parks |= name == b"x-park"

    def on_message_complete(self) -> None:
        if self._parks:
            self._transport.write(_stream(_token() * 150))
            self._parked.append(self._transport)
        elif self._parser.get_method() == b"POST":
            self._transport.write(self._answers[0])
        else:
            self._transport.write(_plain(b'{"data":[{"id":"m","owned_by":"vllm"}]}'))


def _lock_step(
    proxy: Server, source: socket.socket, client: socket.socket, busy: list[int]
) -> float:
    worst_s, token, extra = 0.0, _chunk(_token()), 200
    while extra := extra - (not busy):
        before_s = proxy.cpu_s()
        source.send(token)
        client.recv(1 << 16)
        worst_s = max(worst_s, proxy.cpu_s() - before_s)
    return worst_s * 1000


async def _send(proxy: Server, request: bytes) -> None:
    connection = await Connection.to(proxy.port)
    reply = await connection.send(request).wait()
    connection.transport.close()
    if reply.status != 200 or not reply.whole:
        raise RigError(f"the proxy answered {reply.status}: {b''.join(reply.parts)[-300:]!r}")


async def measure(rig: Rig) -> AsyncIterator[tuple[str, float]]:
    loop = asyncio.get_running_loop()
    answers: list[bytes] = [b""]
    parked: list[asyncio.Transport] = []
    engine = await loop.create_server(lambda: _Engine(answers, parked), HOST, 0, backlog=4096)
    upstream = f"http://{HOST}:{engine.sockets[0].getsockname()[1]}"
    proxy = await rig.everytoken("--trace-dir", rig.folder / "stalls", upstream=upstream)
    park = _post(_ASK, b"x-park: 1\r\n")
    client = socket.create_connection((HOST, proxy.port))
    client.sendall(park)
    await until(lambda: parked, "the first stream")
    await proxy.settle()
    client.recv(1 << 20)
    source = parked[0].get_extra_info("socket").dup()

    async def during(job: Callable[[], Awaitable[object]]) -> float:
        busy = [1]
        with ThreadPoolExecutor(1) as thread:
            worst_ms = loop.run_in_executor(thread, _lock_step, proxy, source, client, busy)
            try:
                await job()
                await asyncio.sleep(1.5)  # for the trace, and for memory to be given back
            finally:
                busy.clear()
            return await worst_ms

    for name, request, answers[0] in _cases():
        yield name, await during(functools.partial(_send, proxy, request))

    connections: list[Connection] = []

    async def open_streams() -> None:
        while len(connections) < OPEN_STREAMS:
            batch = await asyncio.gather(*(Connection.to(proxy.port) for _ in range(50)))
            connections.extend(batch)
            replies = [connection.send(park) for connection in batch]
            await until(lambda: all(reply.tokens == 150 for reply in replies), "tokens")  # noqa: B023

    streams = f"{OPEN_STREAMS:,} streams"
    yield f"Opening {streams}, 50 at a time", await during(open_streams)
    yield f"A scrape with {streams} open", await during(lambda: get(proxy.port, "/metrics"))
    inspect = functools.partial(get, proxy.admin_port, "/api/requests")
    yield f"The inspector with {streams} open", await during(inspect)
    proxy.kill()
    for connection in connections:
        connection.transport.abort()
    for each in (client, source, engine):
        each.close()
