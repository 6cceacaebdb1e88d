"""`ok` means that every choice of every prompt ended and reached the client."""

import asyncio
import gzip
import json
import logging
from typing import get_args

import openai
import pytest

from everytoken.meter.outcome import Error, Evidence, decide, outcome_of
from everytoken.meter.tap import Tap
from everytoken.wire.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.proxy.recordings import FOLDER, Recording, payloads, replay
from tests.proxy.rig import ASK, eventually, raw_request
from tests.support.fake_engine import DONE, chat_event, event, role, token, usage

WHOLE = Evidence(engine_status=200, is_whole=True, is_delivered=True)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({}, None),
        ({"is_whole": False, "has_last_event": True}, "unfinished"),
        ({"is_delivered": False}, "client_left"),
        ({"failure": "client_left"}, None),
        ({"failure": "client_left", "is_delivered": False}, "client_left"),
        ({"failure": "cut_off"}, "cut_off"),
        ({"failure": "cut_off", "has_last_event": True}, None),
        (
            {"failure": "drain_timeout", "has_last_event": True, "is_delivered": False},
            "drain_timeout",
        ),
        ({"has_error_event": True, "failure": "client_left"}, "error_event"),
        ({"engine_status": 404}, "engine_refused"),
        ({"engine_status": 500}, "engine_failed"),
    ],
)
def test_what_follows_from_the_evidence(change, error):
    assert decide(WHOLE._replace(**change)) == error


def test_the_docs_give_each_error_under_its_outcome():
    rows = (FOLDER.parents[2] / "docs" / "metrics.md").read_text().splitlines()
    for error in get_args(Error):
        assert any(f"| `{outcome_of(error)}` | `{error}` |" in row for row in rows), error


@pytest.mark.parametrize("reason", ["abort", "recover_stop", "server_interrupted", "cancelled"])
def test_an_engine_that_gave_up_did_not_end_well(reason):
    _, record = replay(CHAT, b'{"stream":true}', [role() + token("a", finish=reason) + DONE])
    assert (record.outcome, record.error) == ("truncated", "aborted")


def completion(index, finish="stop"):
    return {"index": index, "text": "a", "finish_reason": finish}


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "plain"])
@pytest.mark.parametrize(
    ("ask", "choices", "outcome"),
    [
        ({"prompt": ["a", "b"]}, 1, "truncated"),
        ({"prompt": ["a", "b"]}, 2, "ok"),
        ({"prompt": [[1], [2]], "n": 2}, 3, "truncated"),
        ({"prompt": [[1], [2]], "n": 2}, 4, "ok"),
        ({"prompt": [1, 2, 3]}, 1, "ok"),
    ],
)
async def test_every_choice_of_every_prompt_must_end(rig, stream, ask, choices, outcome):
    answer = {"model": "m", "choices": [completion(index) for index in range(choices)]}
    sent = event(answer) + DONE if stream else json.dumps(answer).encode()
    rig.engine.handler = lambda call: call.stream(sent) if stream else call.reply(sent)
    response = await rig.post(COMPLETIONS, stream=stream, **ask)
    assert response.content == sent
    assert (await rig.record(response))["outcome"] == outcome


async def test_done_without_a_finish_reason_is_truncated(rig):
    rig.engine.handler = lambda call: call.stream(role(), token("a"), DONE)
    record = await rig.record(await rig.post())
    assert (record["outcome"], record["error"]) == ("truncated", "unfinished")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES])
@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b'{"message":"back soon"}', b"[]"])
async def test_a_200_that_holds_no_answer_is_passed_on_and_is_not_ok(rig, path, body):
    rig.engine.handler = lambda call: call.reply(body, content_type="text/html")
    response = await rig.post(path, stream=False)
    assert (response.status_code, response.content) == (200, body)
    assert (await rig.record(response))["error"] == "unfinished"


async def test_half_an_answer_that_ends_with_its_connection_is_truncated(rig):
    async def handler(call):
        await call.raw(b'HTTP/1.0 200 OK\r\ncontent-type: application/json\r\n\r\n{"choices":[{')
        call.die()

    rig.engine.handler = handler
    assert (await rig.record(await rig.post(stream=False)))["outcome"] == "truncated"


@pytest.mark.parametrize("size", [300_000, 9_000_000])
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "plain"])
@pytest.mark.parametrize("reads_all", [True, False], ids=["reads", "leaves"])
async def test_an_answer_must_reach_its_client(rig, stream, size, reads_all):
    """The smaller answer fits in the kernel's buffers, so that every write succeeds."""
    choice = {"index": 0, "message": {"content": "x" * size}, "finish_reason": "stop"}
    events = [role(), token("x" * size, finish="stop") + DONE]
    rig.engine.handler = lambda call: (
        call.stream(*events) if stream else call.reply({"choices": [choice]})
    )
    name = f"reach-{stream}-{size}-{reads_all}"
    request = raw_request({**ASK, "stream": stream}, headers=[f"x-request-id: {name}"])
    reader, writer = await rig.connect(request, receive_buffer_bytes=4096)
    await reader.readuntil(b"x" * 100)
    if reads_all:
        received = 0
        while received < size - 100:
            received += (await reader.read(1 << 20)).count(b"x")
        await rig.record(name)
    writer.close()
    assert (await rig.record(name))["outcome"] == ("ok" if reads_all else "cancelled")


async def test_a_client_may_leave_once_it_has_every_choice(rig):
    async def handler(call):
        await call.start()
        await call.send(role(), token("a", finish="stop"))
        await asyncio.sleep(600)

    rig.engine.handler = handler
    reader, writer = await rig.connect(raw_request(headers=["x-request-id: content"]))
    await reader.readuntil(b'"stop"')
    writer.transport.abort()
    assert (await rig.record("content"))["outcome"] == "ok"


async def test_an_abandoned_plain_request_has_an_unknown_output(rig):
    rig.engine.handler = lambda call: asyncio.sleep(600)
    _, writer = await rig.connect(
        raw_request({**ASK, "stream": False}, headers=["x-request-id: gone"])
    )
    await eventually(lambda: rig.engine.calls)
    writer.close()
    record = await rig.record("gone")
    assert (record["output_tokens"], record["output_unknown"]) == (0, True)
    rig.engine.handler = lambda call: call.reply({"error": {}}, 400)
    assert not (await rig.record(await rig.post(stream=False)))["output_unknown"]


@pytest.mark.parametrize("is_asked", [True, False])
async def test_a_streams_usage_is_missing_only_if_it_was_asked_for(rig, is_asked):
    rig.engine.handler = lambda call: call.stream(role(), token("a", finish="stop"), DONE)
    record = await rig.record(await rig.post(stream_options={"include_usage": is_asked}))
    assert (record["outcome"], record["usage_missing"]) == ("ok", is_asked)


async def test_a_queued_request_whose_client_leaves_is_counted(rig):
    rig.engine.handler = lambda call: asyncio.sleep(600)
    _, writer = await rig.connect(raw_request() * 3)
    await eventually(lambda: rig.engine.calls)
    writer.close()
    await eventually(lambda: rig.outcomes() == {"cancelled": 3})
    assert len(rig.engine.calls) == 1


async def test_a_cut_responses_stream_fails_as_codex_and_the_sdk_expect(rig):
    opening = Recording("vllm-0.35.0/responses_stream").response.split(
        b"event: response.output_text.done"
    )[0]
    rig.engine.handler = lambda call: call.stream(opening)
    response = await rig.post(RESPONSES)
    first, *_, last_whole, error, failed = payloads(response.content)
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert failed["sequence_number"] == last_whole["sequence_number"] + 2
    assert failed["response"]["id"] == first["response"]["id"]
    assert "the engine ended the stream" in failed["response"]["error"]["message"]
    with pytest.raises(openai.APIError, match="the engine ended"):
        async for _ in await rig.sdk.responses.create(model="m", input="Hi", stream=True):
            pass


async def test_a_messages_stream_needs_its_stop(rig):
    whole = Recording("vllm-0.35.0/messages_stream").response
    rig.engine.handler = lambda call: call.stream(whole.split(b"event: message_stop")[0])
    response = await rig.post(MESSAGES)
    assert payloads(response.content)[-1]["type"] == "error"
    assert (await rig.record(response))["outcome"] == "truncated"


@pytest.mark.parametrize(("encoding", "hashed"), [("gzip", True), ("zstd", False)])
async def test_a_packed_streaming_request_is_traced_as_streamed(rig, encoding, hashed):
    rig.engine.handler = lambda call: call.stream(role(None), token("a", None, "stop"), DONE)
    body = gzip.compress(json.dumps(ASK).encode()) if hashed else b"\x28\xb5\x2f\xfd" + b"[" * 999
    response = await rig.client.post(CHAT, content=body, headers={"content-encoding": encoding})
    record = await rig.record(response)
    assert (record["stream"], record["outcome"], bool(record["prompt_hash"])) == (
        True,
        "ok",
        hashed,
    )
    assert rig.engine.calls[0].body == body


async def test_a_fault_is_logged_with_its_own_stack_and_without_its_message(
    rig, monkeypatch, caplog
):
    def broken_reader(*_):
        raise KeyError("".join(["SEC", "RET"]))

    monkeypatch.setattr(Tap, "feed", broken_reader)
    monkeypatch.setattr(logging.getLogger("everytoken"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("everytoken"), "handlers", [caplog.handler])
    response = await rig.post()
    assert payloads(response.content)[-1]["error"]["code"] == 502
    assert (await rig.record(response))["error"] == "proxy_fault"
    assert "in broken_reader" in caplog.text and "SECRET" not in caplog.text


def named(kind, **fields):
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields}))


def messages(*blocks):
    """Blocks of (ms, field, text), with 101 tokens of usage."""
    start = named("message_start", message={"model": "m", "usage": {"input_tokens": 9}})
    deltas = [(ms, named("content_block_delta", delta={key: text})) for ms, key, text in blocks]
    end = named("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 101})
    return MESSAGES, [(100, start), *deltas, (2101, end + named("message_stop"))]


def responses(*blocks):
    names = {"text": "output_text", "partial_json": "function_call_arguments"}
    deltas = [(ms, named(f"response.{names[key]}.delta", delta=text)) for ms, key, text in blocks]
    whole = {"status": "completed", "usage": {"input_tokens": 9, "output_tokens": 101}}
    return RESPONSES, [*deltas, (2101, named("response.completed", response=whole))]


def chat(*blocks):
    fields = {"text": "content", "partial_json": "tool_calls"}
    deltas = [(ms, chat_event([{"delta": {fields[key]: text}}])) for ms, key, text in blocks]
    end = chat_event([{"delta": {}, "finish_reason": "tool_calls"}]) + usage(9, 101) + DONE
    return CHAT, [*deltas, (2101, end)]


@pytest.mark.parametrize("api", [messages, responses, chat])
@pytest.mark.parametrize(
    ("blocks", "tpot_s", "gaps_observed"),
    [
        pytest.param([(2100, "partial_json", "{}")], None, False, id="a whole tool call"),
        pytest.param(
            [(2070, "partial_json", "{"), (2100, "partial_json", "}")], None, False, id="in parts"
        ),
        pytest.param(
            [(2070, "text", "word " * 90), (2100, "text", ".")], None, False, id="held text"
        ),
        pytest.param(
            [(100, "text", "So"), (2100, "partial_json", "{}")], 0.02, False, id="after text"
        ),
        pytest.param(
            [(100 + 20 * n, "text", "a") for n in range(101)], 0.02, True, id="one by one"
        ),
    ],
)
def test_no_latency_is_reported_that_was_not_observed(api, blocks, tpot_s, gaps_observed):
    path, reads = api(*blocks)
    _, record = replay(path, b'{"stream":true}', reads)
    (choice,) = record.choices
    assert (record.outcome, record.output_tokens) == ("ok", 101)
    assert (choice.tpot_s, choice.gaps_observed) == (pytest.approx(tpot_s), gaps_observed)


def test_all_tokens_in_one_chunk_have_no_pace():
    _, record = replay(CHAT, b'{"stream":true}', [(900, role() + token("abc", range(40), "stop"))])
    assert (record.output_tokens, record.choices[0].tpot_s) == (40, None)


async def test_unseen_tokens_give_the_metrics_no_pace_even_across_a_scrape(rig):
    path, reads = messages((0, "partial_json", "{"), (0, "partial_json", "}"))
    scraped = asyncio.Event()

    async def handler(call):
        await call.start()
        await call.send(*(read for _, read in reads[:-1]))
        while not scraped.is_set():
            await asyncio.sleep(0.01)
        await call.send(reads[-1][1])
        await call.end()

    rig.engine.handler = handler
    async with rig.stream(path) as response:
        await eventually(lambda: rig.metric("time_to_first_token_seconds_count"))
        scraped.set()
        await response.aread()
    assert rig.metric("output_tokens_total") == 101
    assert rig.metric("inter_token_latency_seconds_count") == 0
    assert rig.metric("time_per_output_token_seconds_count") == 0


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("The engine is currently busy and cannot accept new requests.", "engine_overloaded"),
        ("The engine has reached its prefill token backlog limit.", "engine_overloaded"),
        ("The engine has faulted and cannot accept new requests.", None),
    ],
)
async def test_a_full_queue_is_shed_load_and_no_failure_of_the_engine(rig, message, code):
    error = {"error": {"message": message, "type": "Service Unavailable", "code": 503}}
    rig.engine.handler = lambda call: call.reply(error, 503)
    refused = await rig.post()
    assert (refused.status_code, refused.json()) == (503, error)
    assert (await rig.record(refused))["error"] == (code or "engine_failed")
    rig.engine.handler = lambda call: call.stream(event(error), DONE)
    assert (await rig.record(await rig.post()))["error"] == (code or "error_event")
    assert rig.outcomes() == {"rejected" if code else "engine_error": 2}
    assert rig.metric("refusals_total") == 0
