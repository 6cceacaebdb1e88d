"""A port, and the uvicorn server on it."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Generator

import uvicorn
from starlette.types import ASGIApp

from everytoken.errors import UserError

# Longer than any common balancer keeps an idle connection, so that it is the one to close.
_KEEP_ALIVE_S = 120
_BACKLOG = 8192
_LOCAL = ("127.0.0.1", "0.0.0.0", "::")


class Port:
    """Bound at once, so that a busy port fails before an engine loads. It listens later."""

    def __init__(self, host: str, port: int, option: str) -> None:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )[0]
            self.socket = socket.socket(family, kind, protocol)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(f"cannot listen on {host}:{port}: {cause} (see {option})") from None
        self.host, self.number = self.socket.getsockname()[:2]

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.number}" if ":" in host else f"http://{host}:{self.number}"

    def is_at(self, host: str, number: int) -> bool:
        names = (self.host, "localhost", "127.0.0.1") if self.host in _LOCAL else (self.host,)
        return number == self.number and host in names

    def listen(self) -> None:
        try:
            self.socket.listen(_BACKLOG)
        except OSError as error:
            raise UserError(f"cannot listen at {self.url}: {error.strerror}") from None

    def drop_stalled_after(self, seconds: float) -> None:
        """Have the kernel close a connection whose client takes no byte for this long."""
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            milliseconds = max(1, min(round(seconds * 1000), 2**31 - 1))
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


class Listener(uvicorn.Server):
    """uvicorn without its signal handlers and its ten wake-ups a second."""

    def __init__(self, port: Port, app: ASGIApp, protocol: Callable[..., asyncio.Protocol]) -> None:
        config = uvicorn.Config(
            app,
            http=protocol,  # type: ignore[arg-type]
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,  # the engine's own pass through
            date_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self._port = port
        self._stopping = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._port.listen()
        self._task = asyncio.create_task(self.serve([self._port.socket]))

    async def stop(self) -> None:
        self._stopping.set()
        if self._task:
            await self._task

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def main_loop(self) -> None:
        await self._stopping.wait()
