"""Starts the fake engine and the proxies on loopback, and reads what they use. Linux only."""

import asyncio
import contextlib
import ctypes
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

import uvloop

from benchmarks.relay.client import HOST, PATIENCE_S, Connection, RigError, get
from benchmarks.relay.script import Script
from tests.support.real_engine import free_port

_ROOT = Path(__file__).parents[2]
_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    client_body_buffer_size 256k;
    client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream engine {{ server {host}:{engine_port}; keepalive 256; }}
    server {{
        listen {host}:{port} backlog=4096;
        location / {{
            proxy_pass http://engine;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
        }}
    }}
}}
"""

T = TypeVar("T")


def _program(name: str, install: str) -> str:
    folders = (str(Path(sys.executable).parent), os.environ.get("PATH", ""), "/usr/sbin")
    if not (found := shutil.which(name, path=os.pathsep.join(folders))):
        raise RigError(f"{name} is not installed ({install})")
    return found


class Server:
    """One process. `helpers` adds those that everytoken starts for large bodies."""

    def __init__(self, name: str, port: int, command: Sequence[object], log: Path) -> None:
        self.name, self.port, self.log = name, port, log
        self.admin_port = 0
        self._command = [str(word) for word in command]
        self.start()

    def start(self) -> None:
        settings = {k: v for k, v in os.environ.items() if not k.startswith(("EVERYTOKEN", "OTEL"))}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=_ROOT,
                env={**settings, "VLLM_NO_USAGE_STATS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # However the benchmark ends, its servers end with it.
                preexec_fn=lambda: _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    async def ready(self, path: str = "/health") -> "Server":
        deadline_s = time.monotonic() + PATIENCE_S
        while self.process.poll() is None and time.monotonic() < deadline_s:
            with contextlib.suppress(OSError):
                await get(self.port, path)
                return self
            await asyncio.sleep(0.05)
        raise RigError(f"{self.name} did not start:\n{self.log.read_text()[-2000:]}")

    async def warm(self) -> "Server":
        """Relay a few streams, so that what is done once is not measured."""
        connection = await Connection.to(self.port)
        for _ in range(20):
            reply = await connection.send(Script(tokens=8).request()).wait()
            if reply.tokens != 8:
                raise RigError(f"{self.name} answered {reply.status}: {b''.join(reply.parts)!r}")
        connection.transport.close()
        await self.settle()
        return self

    async def settle(self) -> None:
        """Wait until the work that the process put off is done."""
        for _ in range(100):
            before_s = self.cpu_s()
            await asyncio.sleep(0.2)
            if self.cpu_s() - before_s < 0.004:
                return

    def _pids(self, *, helpers: bool) -> list[int]:
        pid = self.process.pid
        if self.process.poll() is not None:
            raise RigError(f"{self.name} has exited:\n{self.log.read_text()[-2000:]}")
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text() if helpers else ""
        return [pid, *map(int, children.split())]

    def cpu_s(self, *, helpers: bool = False) -> float:
        """User and system time of all its threads, to the nanosecond."""
        total_s, clock = 0.0, ctypes.c_int()
        for pid in self._pids(helpers=helpers):
            if not _LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)):
                total_s += time.clock_gettime(clock.value)
        return total_s

    def memory_kb(self, *, peak: bool = False) -> int:
        """Resident memory."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0])

    def descriptors(self) -> int:
        """Less one for each helper, which comes and goes."""
        pid, *helpers = self._pids(helpers=True)
        return len(os.listdir(f"/proc/{pid}/fd")) - len(helpers)


class Rig:
    """The fake engine, and whichever proxies are started before it."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self._stack = folder, stack
        port = free_port()
        self.engine = self._start(
            "no proxy", port, [sys.executable, "-m", "benchmarks.relay.engine", port]
        )
        self._upstream = f"http://{HOST}:{port}"

    def _start(self, name: str, port: int, command: Sequence[object]) -> Server:
        server = Server(name, port, command, self.folder / f"{port}.log")
        self._stack.callback(server.kill)
        return server

    async def everytoken(
        self, *flags: object, name: str = "everytoken", upstream: str = "", checkout: Path = _ROOT
    ) -> Server:
        """With its default settings, so with the request log and the inspector."""
        port, admin_port = free_port(), free_port()
        python = ["env", f"PYTHONPATH={checkout.absolute() / 'proxy'}", sys.executable]
        command = [*python, "-m", "everytoken", "serve", "--upstream", upstream or self._upstream]
        options = ["--host", HOST, "--port", port, "--admin-host", HOST, "--admin-port", admin_port]
        server = self._start(name, port, [*command, *options, *flags])
        server.admin_port = admin_port
        return await server.ready("/readyz")

    async def nginx(self) -> Server:
        """At its fastest: a long prompt stays in memory, where by default it goes to a file."""
        nginx = _program("nginx", "on Debian: apt-get install nginx-light")
        port = free_port()
        config = Path(tempfile.mkdtemp(dir=self.folder), "nginx.conf")
        config.write_text(_NGINX_CONFIG.format(host=HOST, port=port, engine_port=self.engine.port))
        command = [nginx, "-e", "stderr", "-p", config.parent, "-c", config]
        return await self._start("nginx", port, command).ready()

    async def router(self) -> Server:
        """At its fastest: round robin does not index prompts, as its default policy does."""
        router = _program("vllm-router", "pip install vllm-router==0.1.17")
        command = [router, "--worker-urls", self._upstream, "--policy", "round_robin"]
        port = free_port()
        options = ["--host", HOST, "--port", port, "--log-level", "error"]
        metrics = ["--prometheus-host", HOST, "--prometheus-port", free_port()]
        return await self._start("vllm-router", port, [*command, *options, *metrics]).ready()


def run(benchmark: Callable[[Rig], Coroutine[Any, Any, T]]) -> T:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    async def on_a_rig() -> T:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="everytoken-rig-"))
            rig = Rig(Path(folder), stack)
            await rig.engine.ready()
            return await benchmark(rig)

    return uvloop.run(on_a_rig())


def main(benchmark: Callable[[Rig], Coroutine[Any, Any, bool]]) -> None:
    """Exit with 0 if the benchmark's targets are met, 1 if not, and 2 if it could not run."""
    try:
        sys.exit(0 if run(benchmark) else 1)
    except RigError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
