"""The connections to the engine: opening, reuse and time limits."""

import asyncio
import errno
import os
import ssl
from functools import partial
from time import monotonic_ns

import httpx

from everytoken.meter.observer import Headers
from everytoken.relay.budget import Claim
from everytoken.relay.engine_connection import ClosedUnansweredError, EngineConnection, Parts
from everytoken.relay.failure import RelayError
from everytoken.relay.headers import NOT_TO_ENGINE, end_to_end, find
from everytoken.relay.settings import Settings, Upstream
from everytoken.relay.turns import Turns
from everytoken.timeouts import timeout

_MAX_IDLE_NS = 2 * 10**9  # vLLM closes an idle connection after 5 s
_MAX_OWN_ANSWER_BYTES = 16 << 20
_NO_BODY_METHODS = ("GET", "HEAD", "OPTIONS", "DELETE")


def _cause(error: OSError) -> str:
    plain = error.errno and error.errno > 0 and not isinstance(error, ssl.SSLError)
    return os.strerror(error.errno or 0) if plain else str(error) or type(error).__name__


class Pool(httpx.AsyncBaseTransport):
    """Relayed requests use `send` directly. As an httpx transport it serves the proxy's own."""

    def __init__(self, upstream: Upstream, settings: Settings) -> None:
        self.upstream = upstream
        self._settings = settings
        self._tls = ssl.create_default_context() if upstream.scheme == "https" else None
        self._host_line = b" HTTP/1.1\r\nhost: %b\r\n" % upstream.authority.encode()
        self._turns = Turns()  # apart from the proxy's other work, which tokens must not wait for
        self._idle: list[EngineConnection] = []  # the most recently used is last
        self._busy: set[EngineConnection] = set()

    async def connection(self, *, fresh: bool = False) -> EngineConnection:
        """The caller must `release` it."""
        connection = (not fresh and self._take_idle()) or await self._connect()
        self._busy.add(connection)
        return connection

    def head(self, method: str, target: bytes, headers: Headers, body: Parts) -> bytes:
        lines = [b"%b: %b\r\n" % header for header in headers]
        if (size := sum(map(len, body))) or method not in _NO_BODY_METHODS:
            lines.append(b"content-length: %d\r\n" % size)
        return b"%b %b%b%b\r\n" % (method.encode(), target, self._host_line, b"".join(lines))

    def release(self, connection: EngineConnection) -> None:
        self._busy.discard(connection)
        if connection.is_reusable:
            connection.rest()
            self._idle.append(connection)
        else:
            connection.close()

    async def enforce_time_limits(self) -> None:
        """Runs for ever. One sweep costs less than moving a timer at every chunk."""
        limit_s = self._settings.engine_timeout_s
        message = f"the engine sent nothing for {limit_s:g} s (--engine-timeout)"
        while True:
            await asyncio.sleep(min(1.0, limit_s / 4))
            now_ns = monotonic_ns()
            for connection in self._busy:
                if connection.is_paused:  # waiting for the client, not for the engine
                    connection.active_ns = now_ns
                elif now_ns - connection.active_ns > limit_s * 1e9 and connection.is_awaited:
                    connection.fail(RelayError("engine_timeout", message))
            while self._idle and now_ns - self._idle[0].active_ns > _MAX_IDLE_NS:
                self._idle.pop(0).close()

    def _take_idle(self) -> EngineConnection | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.is_reusable and monotonic_ns() - connection.active_ns < _MAX_IDLE_NS:
                return connection
            connection.close()
        return None

    async def _connect(self) -> EngineConnection:
        upstream, limit_s = self.upstream, self._settings.connect_timeout_s
        loop = asyncio.get_running_loop()
        protocol = partial(EngineConnection, self._turns)
        opening = (
            loop.create_unix_connection(protocol, upstream.socket_path)
            if upstream.socket_path
            else loop.create_connection(protocol, upstream.host, upstream.port, ssl=self._tls)
        )
        unreachable = f"cannot reach the engine at {upstream.name}"
        try:
            async with timeout(limit_s):
                _, connection = await opening
        except asyncio.TimeoutError:
            message = f"{unreachable}: no connection within {limit_s:g} s (--connect-timeout)"
            raise UnreachableError("connect_timeout", message) from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                message = "the proxy has run out of file descriptors (ulimit -n)"
                raise RelayError("out_of_descriptors", message) from None
            raise UnreachableError(
                "engine_unreachable", f"{unreachable}: {_cause(error)}"
            ) from None
        return connection

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            try:
                return await self._fetch(request, fresh=False)
            except ClosedUnansweredError:  # the proxy's own requests change nothing
                return await self._fetch(request, fresh=True)
        except RelayError as error:
            is_ours = error.code == "out_of_descriptors"
            kind = httpx.PoolTimeout if is_ours else httpx.NetworkError
            raise kind(str(error), request=request) from None
        except asyncio.TimeoutError:
            raise httpx.ReadTimeout("the engine did not answer in time", request=request) from None

    async def _fetch(self, request: httpx.Request, *, fresh: bool) -> httpx.Response:
        async with timeout(request.extensions["timeout"]["read"]):
            headers = end_to_end([(k.lower(), v) for k, v in request.headers.raw], NOT_TO_ENGINE)
            body = [await request.aread()]
            head = self.head(request.method, request.url.raw_path, headers, body)
            connection = await self.connection(fresh=fresh)
            try:
                await connection.send(head, body)
                await connection.wait_for_head()
                content = bytes(await read_whole(connection, _MAX_OWN_ANSWER_BYTES))
                return httpx.Response(
                    connection.status, headers=connection.headers, content=content
                )
            finally:
                self.release(connection)

    async def aclose(self) -> None:
        for connection in (*self._idle, *self._busy):
            connection.close()


class UnreachableError(RelayError):
    """No connection could be made."""


async def read_whole(
    connection: EngineConnection, max_bytes: int, claim: Claim | None = None
) -> bytearray:
    body = bytearray()
    length = find(connection.headers, b"content-length")
    declared = int(length) if length else None
    too_large = f"the engine's answer is over {max_bytes} bytes (--max-event-bytes)"

    def keep(data: bytes, _: int) -> bool:
        body.extend(data)
        return len(body) > (min(claim.bytes, max_bytes) if claim else max_bytes)

    while max(len(body), declared or 0) <= max_bytes:
        if claim:
            await claim.cover(declared or len(body), declared=declared, limit=max_bytes)
        if await connection.read_body(keep):
            if claim:
                claim.shrink(len(body))
            return body
    raise RelayError("answer_too_large", too_large)
