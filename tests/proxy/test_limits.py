"""Each limit gives a quick refusal in bounded memory, and a slow reader slows only itself."""

import asyncio

import pytest

from everytoken.wire.request import CHAT
from tests.proxy.recordings import payloads
from tests.proxy.rig import ASK, eventually, raw_request
from tests.support.fake_engine import DONE, role, say_hi, token

CHUNKED = f"POST {CHAT} HTTP/1.1\r\nhost: p\r\ntransfer-encoding: chunked\r\n\r\n".encode()


def refusal(response, status, option):
    error = response.json()["error"]
    return response.status_code == error["code"] == status and option in error["message"]


async def hang(call):
    await asyncio.sleep(600)


async def test_a_body_at_the_default_limit_passes_and_a_larger_one_is_refused_unread(rig):
    body = b'{"stream":true,"prompt":"%b"}' % (b"a" * ((64 << 20) - 27))
    assert (await rig.client.post(CHAT, content=body)).content.endswith(DONE)
    assert await rig.status_of(raw_request(body + b" ")[:500]) == 413
    assert rig.outcomes() == {"ok": 1, "rejected": 1}


@pytest.mark.parametrize("declared", [True, False], ids=["declared", "chunked"])
@pytest.mark.slow
async def test_a_large_body_is_refused_in_bounded_memory(new_rig, declared):
    async def parts():
        for _ in range(100):
            yield b" " * 1_000_000

    rig = await new_rig("--max-body-bytes", 100_000, process=True)
    before_kb = rig.memory_kb("VmHWM")
    headers = {"content-length": "100000000"} if declared else {}
    response = await rig.client.post(CHAT, content=parts(), headers=headers)
    assert refusal(response, 413, "--max-body-bytes")
    assert rig.memory_kb("VmHWM") - before_kb < 10_000
    assert not rig.engine.calls
    assert (await rig.post()).status_code == 200


async def test_nesting(rig):
    def nested(depth):
        return b'{"stream":true,"a":%b%b}' % (b"[" * (depth - 1), b"]" * (depth - 1))

    assert (await rig.client.post(CHAT, content=nested(256))).status_code == 200
    for depth in (257, 2_000_000):
        assert refusal(await rig.client.post(CHAT, content=nested(depth)), 400, "--max-json-depth")
    assert (await rig.post(prompt="[{" * 9999)).status_code == 200  # brackets in a string


async def test_an_event_that_nests_without_end_is_forwarded_as_a_miss(rig):
    deep = b'data: {"a":%b%b}\n\n' % (b"[" * 200_000, b"]" * 200_000)
    rig.engine.handler = lambda call: call.stream(deep, token("a", finish="stop"), DONE)
    assert (await rig.post()).content.startswith(deep)
    assert rig.metric("measuring_misses_total") == 1


async def test_an_event_without_end(new_rig):
    async def handler(call):
        await call.start(content_type="text/event-stream" if call.json["stream"] else "a/json")
        await call.send(token("a"), b"data: ")
        while True:
            await call.send(b"x" * 65536)

    rig = await new_rig("--max-event-bytes", 1 << 20, handler=handler, process=True)
    before_kb = rig.memory_kb("VmHWM")
    first, last = payloads((await rig.post()).content)
    assert first["choices"] and "--max-event-bytes" in last["error"]["message"]
    assert refusal(await rig.post(stream=False), 502, "--max-event-bytes")
    assert rig.memory_kb("VmHWM") - before_kb < 10_000
    assert rig.outcomes() == {"engine_error": 2}


async def test_open_streams(new_rig):
    rig = await new_rig("--max-streams", 2, handler=hang)
    _, writer = await rig.connect(raw_request())
    await rig.connect(raw_request())
    await eventually(lambda: len(rig.engine.calls) == 2)
    response = await rig.post()
    assert refusal(response, 503, "--max-streams") and response.headers["retry-after"]
    assert (await rig.client.get("/readyz")).status_code == 200
    writer.close()
    rig.engine.handler = say_hi
    await eventually(lambda: rig.outcomes() == {"rejected": 1, "cancelled": 1})
    assert rig.metric("failures_total") == rig.metric("failures_total", outcome="rejected") == 1
    assert (await rig.post()).status_code == 200


async def test_a_slow_upload(new_rig):
    rig = await new_rig("--upload-timeout", 1)
    slow_body, _ = await rig.connect(CHUNKED + b"1\r\n{\r\n")
    slow_head, _ = await rig.connect(CHUNKED[:30])
    silent, _ = await rig.connect()
    answer = await asyncio.wait_for(slow_body.read(), 30)
    assert answer.startswith(b"HTTP/1.1 408") and b"--upload-timeout" in answer
    assert await asyncio.wait_for(asyncio.gather(slow_head.read(), silent.read()), 30) == [b"", b""]
    assert rig.outcomes() == {"timeout": 1}


async def test_a_head_without_end_is_cut_off(rig):
    reader, writer = await rig.connect(b"GET /health HTTP/1.1\r\nx: " + b"a" * 600_000)
    answer = await asyncio.wait_for(reader.read(), 30)
    assert answer.startswith(b"HTTP/1.1 431") and b"the headers are over" in answer
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            writer.write(b"a" * 65536)
            await writer.drain()
            await asyncio.sleep(0.02)
    assert rig.metric("refusals_total", reason="head_too_large") == 1


@pytest.mark.slow
async def test_engine_silence_counts_from_its_last_byte(new_rig):
    async def handler(call):
        if call.json["stream"]:
            await call.start()
            for _ in range(8):
                await call.send(token("a"))
                await asyncio.sleep(0.4)
        await hang(call)

    rig = await new_rig("--engine-timeout", 2, handler=handler)
    streamed, plain = await asyncio.gather(rig.post(), rig.post(stream=False))
    *tokens, last = payloads(streamed.content)
    assert len(tokens) == 8 and "--engine-timeout" in last["error"]["message"]
    assert refusal(plain, 504, "--engine-timeout")
    assert rig.outcomes() == {"timeout": 2}
    await eventually(lambda: all(call.was_aborted for call in rig.engine.calls))


class Flood:
    """An engine that makes tokens as fast as they are taken."""

    def __init__(self):
        self.sent = 0
        self.should_end = False

    async def __call__(self, call):
        if not call.json.get("flood"):
            return await say_hi(call)
        await call.start()
        await call.send(role())
        while not self.should_end:
            await call.send(token("x" * 4000, [self.sent]))
            self.sent += 1
            await asyncio.sleep(0)
        await call.send(token("", [self.sent], "stop"), DONE)
        await call.end()

    async def stalls(self):
        seen = 0
        while not seen or seen != self.sent:
            seen = self.sent
            await asyncio.sleep(1)


@pytest.mark.slow
async def test_a_stalled_reader_gets_back_pressure_and_loses_nothing(new_rig):
    flood = Flood()
    rig = await new_rig("--engine-timeout", 1.5, handler=flood, process=True)
    await rig.post()
    before_kb = rig.memory_kb("RssAnon")
    request = raw_request({**ASK, "flood": True}, headers=["x-request-id: slow"])
    reader, _ = await rig.connect(request, receive_buffer_bytes=65536)
    await asyncio.wait_for(flood.stalls(), 60)
    assert rig.memory_kb("RssAnon") - before_kb < 1024
    assert (await rig.post()).content.endswith(DONE)
    await asyncio.sleep(1.5)  # the engine is not the one that is silent
    flood.should_end = True
    received = bytearray()
    while not received.endswith(b"\r\n0\r\n\r\n"):
        received += await asyncio.wait_for(reader.read(1 << 20), 30)
    assert received.count(b"x" * 4000) == flood.sent
    record = await rig.record("slow")
    assert record["choices"][0]["token_ids"] == list(range(flood.sent + 1))
    assert record["outcome"] == "ok" and record["held_back_s"] > 1.5


async def test_a_reader_that_never_returns_is_dropped(new_rig):
    rig = await new_rig("--stall-timeout", 1, handler=Flood())
    await rig.connect(raw_request({**ASK, "flood": True}), receive_buffer_bytes=65536)
    await eventually(lambda: rig.engine.calls and rig.engine.calls[0].was_aborted)
    assert rig.outcomes() == {"cancelled": 1}
