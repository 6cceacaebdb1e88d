"""A fake vLLM 0.18.1 that costs little CPU and follows each request's `Script`.

python -m benchmarks.relay.engine PORT
"""

import asyncio
import functools
import gc
import gzip
import itertools
import sys
from http import HTTPStatus
from typing import Any, ClassVar, cast

import httptools
import msgspec
import uvloop

from benchmarks.relay.client import HOST, reset
from benchmarks.relay.script import BYTES_PER_PROMPT_TOKEN, CHAT, MODEL, Script

_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
_CHUNKS_PER_TURN = 16
_LISTED_ADAPTERS = 8
_numbers = itertools.count()
_adapters: dict[str, None] = {}  # oldest first


def _error(status: int) -> dict[str, Any]:
    return {"error": {"message": "scripted", "type": "Error", "param": None, "code": status}}


@functools.lru_cache(maxsize=64)
def _prompt_ids(count: int) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(Script(tokens=count).ids(0, count)))


def _http_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class _Answer:
    """The JSON of one request's answer."""

    def __init__(self, body: bytes) -> None:
        request = msgspec.json.decode(body if body.startswith(b"{") else gzip.decompress(body))
        prompt = request["messages"][-1]["content"]
        self.script = msgspec.json.decode(prompt[: prompt.index("\n")], type=Script)
        self.number = next(_numbers)
        self.stream = bool(request.get("stream"))
        self.wants_usage = bool((request.get("stream_options") or {}).get("include_usage"))
        self._wants_ids = bool(request.get("return_token_ids"))
        self._prompt_tokens = len(prompt) // BYTES_PER_PROMPT_TOKEN
        self._envelope = {
            "id": f"chatcmpl-{self.number:016x}",
            "object": "chat.completion.chunk" if self.stream else "chat.completion",
            "created": 1_800_000_000,
            "model": self.script.model,
        }
        if self.script.adapter:
            _adapters[self.script.model] = None

    def role(self) -> dict[str, Any]:
        delta = {"role": "assistant", "content": ""}
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
        ids = _prompt_ids(self._prompt_tokens) if self._wants_ids else None
        return {**self._envelope, "choices": [choice], "prompt_token_ids": ids}

    def tokens(self, start: int, stop: int) -> dict[str, Any]:
        script = self.script
        choice: dict[str, Any] = {
            "index": 0,
            "delta" if self.stream else "message": {"content": script.text(start, stop)},
            "logprobs": None,
            "finish_reason": None,
        }
        if stop == script.tokens and script.fault != "unfinished":
            reason = "abort" if script.fault == "abort" else "length"
            choice.update(finish_reason=reason, stop_reason=None)
        choice["token_ids"] = script.ids(start, stop) if self._wants_ids else None
        chunk = {**self._envelope, "choices": [choice]}
        return {**chunk, "padding": "x" * script.padding_bytes} if script.padding_bytes else chunk

    def usage(self) -> dict[str, Any]:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "total_tokens": self._prompt_tokens + self.script.tokens,
            "completion_tokens": self.script.tokens,
        }
        return {**self._envelope, "choices": [], "usage": usage}

    def whole(self) -> dict[str, Any]:
        return {**self.role(), **self.usage(), **self.tokens(0, self.script.tokens)}


class _Connection(asyncio.Protocol):
    every: ClassVar[set["_Connection"]] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpRequestParser(self)
        self._task: asyncio.Task[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._path = b""
        self._body: list[bytes] = []
        self.every.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.every.discard(self)
        if self._task:
            self._task.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        path, body = self._path.decode(), b"".join(self._body)
        self._path, self._body = b"", []
        if path == CHAT:
            self._task = asyncio.ensure_future(self._answer(_Answer(body)))
        elif path == "/v1/models":
            names = (MODEL, *list(_adapters)[-_LISTED_ADAPTERS:])
            self._reply(200, {"data": [{"id": name, "owned_by": "vllm"} for name in names]})
        elif path == "/rig/rest":
            self._reply(200, self._close_idle_and_count_busy())
        else:
            self._reply(200 if path == "/health" else 404, {})

    def _close_idle_and_count_busy(self) -> int:
        busy = {other for other in self.every if other._task and not other._task.done()}
        for idle in self.every - busy - {self}:
            idle._transport.close()
        return len(busy)

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _reply(self, status: int, value: object) -> None:
        body = msgspec.json.encode(value)
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json"
        self._write(b"%b\r\ncontent-length: %d\r\n\r\n%b" % (head.encode(), len(body), body))

    def _send(self, event: object) -> None:
        self._write(_http_chunk(b"data: %b\n\n" % msgspec.json.encode(event)))

    async def _answer(self, answer: _Answer) -> None:
        fault = answer.script.fault
        if fault == "refuse":
            self._reply(400, _error(400))
        elif fault == "reset_first":
            reset(self._transport)
        elif fault == "hang_first":
            await asyncio.Event().wait()
        elif answer.stream:
            await self._stream(answer)
        else:
            self._reply(200, answer.whole())
        if fault == "close_idle":
            self._transport.close()

    async def _stream(self, answer: _Answer) -> None:
        script, loop = answer.script, asyncio.get_running_loop()
        self._write(_STREAM_HEAD)
        self._send(answer.role())
        # Streams are spread evenly over a step. That is the dearest case: no proxy can batch them.
        step_s = script.step_ms / 1000
        phase_s = answer.number % (script.step_ms or 1) / 1000
        due_s = loop.time() + ((phase_s - loop.time()) % step_s if step_s else 0)
        for turn, start in enumerate(range(0, script.tokens, script.chunk_tokens)):
            if turn and (step_s or turn % _CHUNKS_PER_TURN == 0):
                await asyncio.sleep(due_s + turn * step_s - loop.time())
            await self._writable.wait()
            chunk = answer.tokens(start, min(start + script.chunk_tokens, script.tokens))
            if start == script.fault_after and await self._fails(script, chunk):
                return
            self._send(chunk)
        if answer.wants_usage:
            self._send(answer.usage())
        self._finish()

    def _finish(self) -> None:
        self._write(_http_chunk(b"data: [DONE]\n\n") + _http_chunk(b""))

    async def _fails(self, script: Script, chunk: object) -> bool:
        """Play a fault in the midst of a stream. False if the stream goes on."""
        match script.fault:
            case "stall":
                await asyncio.sleep(script.stall_ms / 1000)
            case "hang":
                await asyncio.Event().wait()
            case "reset":
                reset(self._transport)
            case "cut":
                event = b"data: " + msgspec.json.encode(chunk)
                self._write(_http_chunk(event[: 1 + script.seed % (len(event) - 1)]))
                self._transport.close()
            case "error_event":
                self._send(_error(500))
                self._finish()
        return script.fault in ("reset", "cut", "error_event")


async def _serve(port: int) -> None:
    gc.freeze()
    server = await asyncio.get_running_loop().create_server(_Connection, HOST, port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
