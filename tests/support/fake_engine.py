"""A scriptable engine on a real socket, in a thread, and builders for vLLM's events."""

import asyncio
import contextlib
import json
import threading
from dataclasses import dataclass

import h11

from everytoken.launch.child import reserve_port

SSE = "text/event-stream; charset=utf-8"
DONE = b"data: [DONE]\n\n"


def event(payload):
    return b"data: %b\n\n" % json.dumps(payload, separators=(",", ":"), ensure_ascii=False).encode()


def chat_event(choices, model="m", **more):
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": model}
    return event({**head, "choices": choices, **more})


def role(prompt_ids=(1, 2, 3), index=0, model="m"):
    choice = {"index": index, "delta": {"role": "assistant", "content": ""}}
    choice |= {"logprobs": None, "finish_reason": None}
    return chat_event([choice], model, prompt_token_ids=prompt_ids and list(prompt_ids))


def token(text, ids=(7,), finish=None, field="content", index=0, model="m"):
    choice = {"index": index, "delta": {field: text}, "logprobs": None, "finish_reason": finish}
    return chat_event([{**choice, "token_ids": ids and list(ids)}], model)


def usage(prompt, output):
    return chat_event([], usage={"prompt_tokens": prompt, "completion_tokens": output})


@dataclass
class Call:
    """One request to the engine, and the means to answer it."""

    method: str
    target: str
    headers: dict
    body: bytes
    connection: int
    writer: asyncio.StreamWriter
    was_aborted: bool = False

    @property
    def json(self):
        return json.loads(self.body)

    async def raw(self, data):
        self.writer.write(data)
        await self.writer.drain()

    async def start(self, status=200, content_type=SSE, headers=()):
        lines = [f"HTTP/1.1 {status} X", f"content-type: {content_type}", *headers]
        await self.raw("\r\n".join([*lines, "transfer-encoding: chunked", "", ""]).encode())

    async def send(self, *parts):
        for part in parts:
            await self.raw(b"%x\r\n%b\r\n" % (len(part), part))

    async def end(self):
        await self.raw(b"0\r\n\r\n")

    async def stream(self, *parts):
        await self.start()
        await self.send(*parts)
        await self.end()

    async def reply(self, body=b"", status=200, content_type="application/json", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        lines = [f"HTTP/1.1 {status} X", f"content-type: {content_type}", *headers]
        head = "\r\n".join([*lines, f"content-length: {len(body)}", "", ""]).encode()
        await self.raw(head if self.method == "HEAD" else head + body)

    def die(self):
        self.writer.close()


async def say_hi(call):
    """Answer as vLLM does, with ids only if they are asked for."""
    asked = call.json.get("return_token_ids") or None
    events = [role(asked and [1, 2, 3]), token("Hi", asked and [7])]
    await call.stream(*events, token("", asked and [2], "stop"), DONE)


def finishing_when(flag):
    """A handler that streams one token, and the rest once the flag is set."""

    async def handler(call):
        await call.start()
        await call.send(role(), token("a"))
        while not flag.is_set():
            await asyncio.sleep(0.01)
        await call.send(token("b", finish="stop"), DONE)
        await call.end()

    return handler


class FakeEngine:
    """`handler` answers every request but the proxy's own, and `calls` lists those requests."""

    def __init__(self, handler=say_hi, *, models=("m",), owner="vllm", tls=None, socket_path=None):
        self.handler = handler
        self.models = models
        self.listed = ()  # as the proxy last saw them
        self.owner = owner
        self.version = "0.18.1"
        self.health = 200
        self.health_takes_s = 0
        self.own_headers = ()  # on the answer to the proxy's probe
        self.calls = []
        self.port = 0
        self.connections = 0
        self._tls = tls
        self._socket_path = socket_path
        self._writers = set()

    def __enter__(self):
        self._port_holder = reserve_port()  # so that nobody takes the port while it is stopped
        self.port = self._port_holder.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._port_holder.close()

    @property
    def url(self):
        if self._socket_path:
            return f"unix://{self._socket_path}"
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def open_connections(self):
        return len(self._writers)

    def start(self):
        """Listen, after a `stop` on the same port as before."""
        if self._socket_path:
            opening = asyncio.start_unix_server(self._serve, self._socket_path)
            self._server = asyncio.run_coroutine_threadsafe(opening, self._loop).result()
            return
        opening = asyncio.start_server(
            self._serve, "127.0.0.1", self.port, ssl=self._tls, backlog=1024
        )
        self._server = asyncio.run_coroutine_threadsafe(opening, self._loop).result()

    def stop(self):
        async def close():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()

    async def _serve(self, reader, writer):
        self.connections += 1
        number = self.connections
        self._writers.add(writer)
        answering = call = None
        try:
            while request := await _read_request(reader):
                call = Call(*request, number, writer)
                answering = asyncio.create_task(self._answer(call))
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            if answering and not answering.done():
                call.was_aborted = True
                answering.cancel()
            self._writers.discard(writer)
            writer.transport.abort()

    async def _answer(self, call):
        is_own = call.headers.get("user-agent", "").startswith("everytoken/")
        try:
            if is_own and call.target.endswith("/health"):
                await asyncio.sleep(self.health_takes_s)
                await call.reply(status=self.health, headers=self.own_headers)
            elif is_own and call.target.endswith(("/version", "/server_info", "/props")):
                await call.reply({"version": self.version})
            elif is_own and call.target.endswith("/v1/models"):
                self.listed = self.models
                listed = [{"id": name, "owned_by": self.owner} for name in self.models or ()]
                await call.reply({"data": listed}, 200 if listed else 404)
            else:
                self.calls.append(call)
                await self.handler(call)
        except OSError:
            call.was_aborted = True


async def _read_request(reader):
    parser = h11.Connection(h11.SERVER)
    head, parts = None, []
    with contextlib.suppress(h11.RemoteProtocolError):
        while not isinstance(part := parser.next_event(), h11.ConnectionClosed):
            if part is h11.NEED_DATA:
                parser.receive_data(await reader.read(1 << 20))
            elif isinstance(part, h11.Request):
                head = part
            elif isinstance(part, h11.Data):
                parts.append(part.data)
            else:
                headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
                return head.method.decode(), head.target.decode(), headers, b"".join(parts)
    return None
