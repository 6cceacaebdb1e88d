"""An engine or a client that misbehaves, over real sockets."""

import asyncio
import gzip
import socket
import struct
import threading
import zlib

import httpx
import openai
import pytest

from everytoken.wire.request import CHAT
from tests.proxy.recordings import payloads
from tests.proxy.rig import ASK, eventually, raw_request
from tests.support.fake_engine import DONE, chat_event, event, role, say_hi, token

FINISH = token("", [2], "stop") + DONE


async def until(flag):
    while not flag.is_set():
        await asyncio.sleep(0.005)


async def test_unknown_fields_cross_both_ways(rig):
    choice = {"index": 0, "delta": {"content": "a", "new": [1.0, {"token_ids": [4]}]}}
    novel = chat_event([{**choice, "token_ids": [7]}], next_year={"prompt_token_ids": [5]})
    rig.engine.handler = lambda call: call.stream(role(), novel, FINISH)
    body = b'{ "stream" : true, "zeta":1.50e+3, "\\u00e9":[NaN], "big":123456789012345678901 }'
    response = await rig.client.post(CHAT, content=body)
    assert rig.engine.calls[0].body == body[:-1] + b',"return_token_ids":true}'
    assert novel.replace(b"[7]", b"null") in response.content


async def test_a_first_event_of_megabytes(rig):
    stream = role(range(400_000)) + token("a") + FINISH
    rig.engine.handler = lambda call: call.stream(stream)
    response = await rig.post(return_token_ids=True)
    assert response.content == stream
    assert (await rig.record(response))["prompt_tokens"] == 400_000


@pytest.mark.parametrize("text", ["a\u2028b", "a\u2029\u2029b", "a\x85\x85b", "你好🙂"])
async def test_unicode_is_never_a_line_end_wherever_reads_cut_it(rig, text):
    async def dribble(call):
        await call.start()
        for byte in role() + token(text):
            await call.send(bytes([byte]))
            await asyncio.sleep(0.001 if byte > 127 else 0)
        await call.send(FINISH)
        await call.end()

    rig.engine.handler = dribble
    response = await rig.post()
    assert token(text, None) in response.content
    record = await rig.record(response)
    assert (record["output_tokens"], record["misses"]) == (2, 0)


@pytest.mark.parametrize("first", [b": keep-alive\n", b": ping\r\n\r\n", role(None)])
async def test_what_comes_before_a_token_is_forwarded_at_once_and_starts_no_clock(rig, first):
    arrived = threading.Event()

    async def handler(call):
        await call.start()
        await call.send(first)
        await until(arrived)
        await asyncio.sleep(0.3)
        await call.send(token("a"), FINISH)
        await call.end()

    rig.engine.handler = handler
    async with rig.stream() as response:
        reads = response.aiter_raw()
        assert await anext(reads) == first
        arrived.set()
        assert b"".join([read async for read in reads]).endswith(DONE)
    record = await rig.record(response)
    assert record["ttft_s"] >= 0.3 and record["output_tokens"] == 2


async def test_an_engine_that_compresses_when_allowed_still_streams(rig):
    arrived = threading.Event()

    async def handler(call):
        allowed = "gzip" in call.headers.get("accept-encoding", "gzip")
        packer = zlib.compressobj(wbits=31)
        await call.start(headers=["content-encoding: gzip"] * allowed)
        await call.send(packer.compress(token("a")) if allowed else token("a"))
        await until(arrived)
        await call.send(packer.compress(FINISH) + packer.flush() if allowed else FINISH)
        await call.end()

    rig.engine.handler = handler
    async with rig.stream(headers={"accept-encoding": "gzip, br"}) as response:
        assert await asyncio.wait_for(anext(response.aiter_bytes()), 30) == token("a", None)
        arrived.set()


async def test_an_engine_that_compresses_unasked_is_forwarded_as_a_miss(rig):
    body = gzip.compress(b'{"choices":[]}')
    rig.engine.handler = lambda call: call.reply(body, headers=["content-encoding: gzip"])
    assert (await rig.post(stream=False)).json() == {"choices": []}
    assert rig.metric("measuring_misses_total") == 1


async def test_an_error_event_after_a_200(rig):
    error = event({"error": {"message": "out of memory", "code": 500}})
    rig.engine.handler = lambda call: call.stream(role(), token("a"), error, DONE)
    assert (await rig.post()).content.endswith(error + DONE)
    assert rig.outcomes() == {"engine_error": 1}


def reset(call):
    linger = struct.pack("ii", 1, 0)
    call.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    call.writer.transport.abort()


DEATHS = {
    "close": lambda call: call.die(),
    "reset": reset,
    "orderly end": lambda call: call.writer.write(b"0\r\n\r\n"),
    "bad framing": lambda call: call.writer.write(b"not a chunk\r\n"),
}


@pytest.mark.parametrize("half", [b"", token("lost")[:90]], ids=["between", "within"])
@pytest.mark.parametrize("death", DEATHS)
async def test_the_engine_dies_mid_stream(rig, death, half):
    async def handler(call):
        await call.start()
        await call.send(role() + token("a") + half)
        await asyncio.sleep(0.1)
        DEATHS[death](call)

    rig.engine.handler = handler
    response = await rig.post()
    *whole, last = payloads(response.content)
    assert response.content.startswith(role(None) + token("a", None)) and len(whole) == 2
    assert last["error"]["code"] == 502 and b"[DONE]" not in response.content
    with pytest.raises(openai.APIError, match="the engine"):
        async for _ in await rig.sdk.chat.completions.create(**ASK):
            pass
    assert rig.outcomes() == {"truncated": 2}
    assert len(rig.engine.calls) == 2  # no retry


async def test_a_stream_that_ends_with_one_choice_unfinished_is_truncated(rig):
    events = [role(), token("a", finish="stop"), token("b", index=1)]
    rig.engine.handler = lambda call: call.stream(*events)
    assert "error" in payloads((await rig.post(n=2)).content)[-1]
    assert rig.outcomes() == {"truncated": 1}


async def test_a_finished_stream_needs_no_done(rig):
    rig.engine.handler = lambda call: call.stream(role(), token("a", finish="stop"))
    assert (await rig.post()).content == role(None) + token("a", None, "stop")
    assert rig.outcomes() == {"ok": 1}


async def test_a_plain_answer_that_is_cut_is_a_502(rig):
    async def handler(call):
        await call.raw(b'HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{"choices":')
        call.die()

    rig.engine.handler = handler
    assert (await rig.post(stream=False)).status_code == 502
    with pytest.raises(httpx.RemoteProtocolError):  # a passed-through body gets no invented end
        await rig.client.get("/v1/models")


async def test_an_engine_that_does_not_speak_http(rig):
    rig.engine.handler = lambda call: call.raw(b"SSH-2.0-OpenSSH\r\n")
    response = await rig.post()
    assert response.status_code == 502 and "not valid HTTP" in response.json()["error"]["message"]


async def test_a_body_that_ends_with_its_connection(rig):
    async def handler(call):
        await call.raw(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\n\r\n" + role() + FINISH)
        call.die()

    rig.engine.handler = handler
    assert (await rig.post()).content.endswith(DONE)
    assert rig.outcomes() == {"ok": 1}


@pytest.mark.parametrize(
    ("status", "outcome"),
    [(400, "client_error"), (401, "client_error"), (429, "client_error"), (503, "engine_error")],
)
async def test_an_error_status_to_a_streaming_request_is_passed_on(rig, status, outcome):
    kind, body = "application/problem+json", b'{ "error": "no" }'
    rig.engine.handler = lambda call: call.reply(body, status, kind, ["retry-after: 7"])
    response = await rig.post()
    assert (response.status_code, response.content) == (status, body)
    assert (response.headers["content-type"], response.headers["retry-after"]) == (kind, "7")
    assert rig.outcomes() == {outcome: 1}


@pytest.mark.parametrize(
    ("stream", "sent", "prompt_bytes"),
    [
        pytest.param(True, None, 9, id="before the headers"),
        pytest.param(True, None, 2_000_000, id="after a large body"),
        pytest.param(True, [], 9, id="in a silent prefill"),
        pytest.param(True, [role(), token("a")], 9, id="mid-stream"),
        pytest.param(False, None, 9, id="on a plain call"),
    ],
)
async def test_a_client_that_leaves_closes_the_engines_connection(rig, stream, sent, prompt_bytes):
    async def handler(call):
        if sent is not None:
            await call.start()
            await call.send(*sent)
        await asyncio.sleep(600)

    rig.engine.handler = handler
    name = f"left-{stream}-{sent and len(sent)}-{prompt_bytes}".replace("[]", "0")
    body = {**ASK, "stream": stream, "prompt": "a" * prompt_bytes}
    _, writer = await rig.connect(raw_request(body, headers=[f"x-request-id: {name}"]))
    await eventually(lambda: rig.engine.calls)
    assert rig.metric("requests_in_flight") == 1
    await asyncio.sleep(0.2)
    writer.close()
    await eventually(lambda: rig.engine.calls[0].was_aborted)
    assert (await rig.record(name))["duration_s"] >= 0.2
    assert rig.outcomes() == {"cancelled": 1}
    assert rig.metric("request_duration_seconds_sum") >= 0.2
    assert rig.metric("requests_in_flight") == 0


async def test_no_hidden_limit_on_streams(rig):
    async def handler(call):
        while len(rig.engine.calls) < 150:
            await asyncio.sleep(0.05)
        await say_hi(call)

    rig.engine.handler = handler
    await asyncio.gather(*(rig.post() for _ in range(150)))
    assert rig.outcomes() == {"ok": 150}
    assert rig.metric("output_tokens_total") == 300


@pytest.mark.parametrize("late", [False, True], ids=["while idle", "as the request arrives"])
async def test_an_idle_connection_that_the_engine_closes_costs_no_error(new_rig, late):
    used = set()

    async def handler(call):
        if late and call.connection in used:
            return call.die()
        used.add(call.connection)
        await say_hi(call)
        if not late:
            call.die()

    rig = await new_rig(handler=handler)
    for _ in range(20):
        assert (await rig.post()).content.endswith(DONE)
    assert rig.outcomes() == {"ok": 20}


async def test_connections_to_the_engine_are_reused(rig):
    for _ in range(10):
        await rig.post()
    assert len({call.connection for call in rig.engine.calls}) < 5


ODD_BODIES = [
    *(b"", b"null", b"[]", b"{", b"\xff\xfe{\x00}\x00", b'{"stream":true,}', b'"}"', b"{}{}"),
    *(b'{"n":1e999,"stream":"maybe"}', b'{"model":{"a":1},"stream_options":7,"stream":1}'),
    *(b'{"return_token_ids":"perhaps"}', b'{"n":' + b"9" * 5000 + b"}", b'{"model":"\\ud800"}'),
    b'{"stream":true,"stream_options":{"include_usage":[]},"include_reasoning":false}',
]


@pytest.mark.parametrize("body", ODD_BODIES, ids=lambda body: repr(body[:30]))
async def test_the_engine_judges_an_odd_body_as_it_was_sent(rig, body):
    rig.engine.handler = lambda call: call.reply(call.body, 400)  # an error that quotes its input
    response = await rig.client.post(CHAT, content=body)
    assert (response.status_code, response.content) == (400, body)


@pytest.mark.slow
async def test_failed_and_cancelled_requests_leak_nothing(new_rig):
    async def handler(call):
        await call.start()
        await call.send(role(), token("a"))
        if call.json.get("die"):
            call.die()
        await asyncio.sleep(600)

    async def one(number):
        request = raw_request({**ASK, "die": number % 3 == 1})
        reader, writer = await rig.connect(request[:-5] if number % 3 == 2 else request)
        if number % 3 == 2:
            await asyncio.sleep(0.2)
        else:
            await reader.readuntil(b"\r\n0\r\n\r\n" if number % 3 else b'"a"')
        writer.close()

    rig = await new_rig(handler=handler, process=True)
    idle = await eventually(lambda: not rig.engine.open_connections and rig.sockets())
    await asyncio.gather(*map(one, range(90)))
    await eventually(lambda: rig.outcomes() == {"cancelled": 60, "truncated": 30})
    assert rig.metric("requests_in_flight") == 0
    await eventually(lambda: not rig.engine.open_connections and rig.sockets() <= idle)
    rig.proxy.process.terminate()  # a task that lingered would hold up the drain, and say so
    assert rig.proxy.process.wait(30) == 0 and "waiting up to" not in rig.proxy.log()
