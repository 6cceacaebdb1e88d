"""An HTTP client that only keeps bytes and times, so that the cores are left to the proxy."""

import asyncio
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, cast

import httptools
import msgspec

HOST = "127.0.0.1"
PATIENCE_S = 120.0

_TOKEN_MARK = b"~"  # in each token's text, and nowhere else in a response


class RigError(Exception):
    """The benchmark could not run, or its figures would mean nothing."""


def reset(transport: asyncio.Transport) -> None:
    """End a connection with RST, not FIN."""
    if not transport.is_closing():
        no_linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, no_linger
        )
        transport.abort()


async def until(condition: Callable[[], object], what: str) -> None:
    deadline_s = perf_counter() + PATIENCE_S
    while not condition():
        if perf_counter() > deadline_s:
            raise RigError(f"waited {PATIENCE_S:.0f} s for {what}")
        await asyncio.sleep(0.005)


@dataclass
class Reply:
    sent_at_s: float = field(default_factory=perf_counter)
    first_token_at_s: float | None = None
    status: int | None = None
    tokens: int = 0  # those with text
    parts: list[bytes] = field(default_factory=list)
    whole: bool = False  # as HTTP
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    on_body: Callable[[], object] | None = None

    async def wait(self) -> "Reply":
        try:
            await asyncio.wait_for(self.ended.wait(), PATIENCE_S)
        except asyncio.TimeoutError:
            raise RigError(f"a response did not end within {PATIENCE_S:.0f} s") from None
        return self

    def events(self) -> list[Any]:
        """The JSON of each whole event, and `[DONE]` as a string."""
        *events, _ = b"".join(self.parts).split(b"\n\n")
        data = (event.removeprefix(b"data: ") for event in events)
        return ["[DONE]" if each == b"[DONE]" else msgspec.json.decode(each) for each in data]

    def text(self) -> str:
        chunks = (event for event in self.events() if isinstance(event, dict))
        choices = (choice for chunk in chunks for choice in chunk.get("choices", ()))
        return "".join(choice["delta"]["content"] for choice in choices)


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._reply = Reply()

    @classmethod
    async def to(cls, port: int) -> "Connection":
        return (await asyncio.get_running_loop().create_connection(cls, HOST, port))[1]

    def send(self, request: bytes) -> Reply:
        self._reply = Reply()
        self.transport.write(request)
        return self._reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reply.ended.set()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_headers_complete(self) -> None:
        self._reply.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        reply = self._reply
        reply.tokens += body.count(_TOKEN_MARK)
        if reply.tokens and reply.first_token_at_s is None:
            reply.first_token_at_s = perf_counter()
        reply.parts.append(body)
        if reply.on_body:
            reply.on_body()

    def on_message_complete(self) -> None:
        self._reply.whole = True
        self._reply.ended.set()
        if not self._parser.should_keep_alive():
            self.transport.close()


async def get(port: int, path: str) -> bytes:
    connection = await Connection.to(port)
    try:
        reply = await connection.send(
            f"GET {path} HTTP/1.1\r\nhost: {HOST}\r\n\r\n".encode()
        ).wait()
    finally:
        connection.transport.close()
    if reply.status != 200:
        raise ConnectionError(f"GET {path} on port {port} gave {reply.status or 'no response'}")
    return b"".join(reply.parts)
