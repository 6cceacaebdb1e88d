"""A client's view of a running proxy: requests, metrics and traces."""

import asyncio
import contextlib
import json
import os
import re
import socket
import tempfile
import time
from pathlib import Path

import httpx
import openai

from everytoken.wire.request import CHAT
from tests.support.fake_engine import FakeEngine
from tests.support.proxy import proxy_in_a_thread, running_proxy, total

ASK = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Say hi."}]}


@contextlib.contextmanager
def pair(*flags, env=None, engine=None, suffix="", process=False, **engine_options):
    """An engine (a scripted one, unless given), the proxy before it, and its trace folder."""
    with contextlib.ExitStack() as stack:
        engine = engine or stack.enter_context(FakeEngine(**engine_options))
        traces = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        start = running_proxy if process else proxy_in_a_thread
        proxy = start(engine.url + suffix, "--trace-dir", traces, *flags, env=env)
        yield engine, stack.enter_context(proxy), traces


async def eventually(check, limit_s=30):
    """The first true value of `check()`."""
    deadline = time.monotonic() + limit_s
    while not (value := check()):
        assert time.monotonic() < deadline, "it did not come to pass"
        await asyncio.sleep(0.02)
    return value


def raw_request(body=ASK, target=CHAT, method="POST", headers=()):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"{method} {target} HTTP/1.1", "host: proxy", f"content-length: {len(body)}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode("latin-1") + body


class Rig:
    def __init__(self, engine, proxy, traces):
        self.engine, self.proxy, self._traces = engine, proxy, traces
        self._before = proxy.samples()
        self._log_start = len(proxy.log())
        self._writers = []
        limits = httpx.Limits(max_connections=None)
        self.client = httpx.AsyncClient(
            base_url=proxy.url, trust_env=False, verify=False, timeout=120, limits=limits
        )

    @property
    def sdk(self):
        return openai.AsyncOpenAI(
            base_url=f"{self.proxy.url}/v1", api_key="k", max_retries=0, http_client=self.client
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for writer in self._writers:
            writer.transport.abort()
        await self.client.aclose()
        log = self.proxy.log()[self._log_start :]
        assert "Traceback" not in log and "in the relay" not in log, log

    async def post(self, path=CHAT, headers=None, **fields):
        return await self.client.post(path, json={**ASK, **fields}, headers=headers)

    def stream(self, path=CHAT, headers=None, **fields):
        return self.client.stream("POST", path, json={**ASK, **fields}, headers=headers)

    async def connect(self, data=b"", receive_buffer_bytes=None):
        """A bare socket, for what an HTTP library would not send."""
        connection = socket.socket()
        if receive_buffer_bytes:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
        connection.connect(("127.0.0.1", self.proxy.port))
        reader, writer = await asyncio.open_connection(sock=connection)
        self._writers.append(writer)
        writer.write(data)
        return reader, writer

    async def status_of(self, data):
        reader, _ = await self.connect(data)
        return int((await asyncio.wait_for(reader.readline(), 30)).split()[1])

    def records(self):
        text = "".join(file.read_text() for file in sorted(self._traces.glob("*.jsonl")))
        return [json.loads(line) for line in text.split("\n")[:-1]]

    async def record(self, request):
        """The one trace of a request, given by its response or its id."""
        wanted = request if isinstance(request, str) else request.headers["x-request-id"]
        (record,) = await eventually(lambda: [r for r in self.records() if r["id"] == wanted])
        return record

    def metric(self, name, **labels):
        """How much a metric has grown since this rig was made."""
        return self.proxy.metric(name, **labels) - total(self._before, name, **labels)

    def outcomes(self):
        after = self.proxy.samples()
        names = {sample.labels["outcome"] for sample in after if "outcome" in sample.labels}
        grown = {
            name: total(after, "requests_total", outcome=name)
            - total(self._before, "requests_total", outcome=name)
            for name in names
        }
        return {name: count for name, count in grown.items() if count}

    def memory_kb(self, field="VmRSS"):
        status = Path(f"/proc/{self.proxy.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1])

    def sockets(self):
        count = 0
        for descriptor in Path(f"/proc/{self.proxy.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                count += os.readlink(descriptor).startswith("socket:")
        return count
