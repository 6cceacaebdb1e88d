"""A process that cannot outlive us, and that the terminal's signals do not reach."""

import asyncio
import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

import httpx

_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
_GRACE_S = 10  # from SIGTERM to SIGKILL
_LINE_LIMIT = 1 << 16
_POLL_S = 0.2


class Child:
    """Starts `command` in an empty folder. `on_line` gets its output, from another thread."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], on_line: Callable[[str], None]
    ) -> None:
        self._supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", _SUPERVISOR, str(_GRACE_S), *command],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._status: Future[int] = Future()
        self._status.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
        # Threads, so that a slow terminal or log never holds up the loop that relays tokens.
        self._reader = threading.Thread(target=self._read, args=(on_line,), daemon=True)
        self._reader.start()
        threading.Thread(target=self._reap, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._status.done()

    async def wait(self) -> int:
        """Wait until it and its descendants are gone. Returns a status as a shell gives it."""
        return await asyncio.wrap_future(self._status)

    async def stop(self) -> None:
        assert self._supervisor.stdin is not None
        self._supervisor.stdin.close()
        await self.wait()

    async def comes_up(self, url: str) -> bool:
        """Wait until `url` answers with success, or the process ends."""
        # Loopback needs no certificates, which take a while to load, and no HTTP_PROXY.
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            while not self.has_ended:
                with contextlib.suppress(httpx.TransportError):
                    if (await client.get(url)).is_success:
                        return True
                await asyncio.sleep(_POLL_S)
        return False

    def _read(self, on_line: Callable[[str], None]) -> None:
        assert self._supervisor.stdout is not None
        # Universal newlines make each redraw of a progress bar a line.
        with io.TextIOWrapper(self._supervisor.stdout, "utf-8", "replace") as output:
            while line := output.readline(_LINE_LIMIT):
                with contextlib.suppress(OSError, ValueError):  # a lost log must not block it
                    on_line(line.rstrip("\n"))

    def _reap(self) -> None:
        status = self._supervisor.wait()
        if status < 0:  # the supervisor itself was killed, so its work falls to us
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)
        self._reader.join(_GRACE_S)
        self._status.set_result(status if status >= 0 else 128 - status)


def reserve_port() -> socket.socket:
    """Hold a loopback port: the system gives it to no one else, yet a server can listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder
