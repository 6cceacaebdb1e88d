"""Large work leaves the event loop or is cut up, and gives what small work would.

How long a token waits is measured by `python -m benchmarks.relay --only stalls`.
"""

import asyncio
import json
import os
import signal
import time
from functools import partial
from pathlib import Path

import msgspec
import pytest
from prometheus_client import CollectorRegistry

from benchmarks.fuzz import targets
from everytoken.meter.shortcut import Shortcut
from everytoken.relay import helpers
from everytoken.relay.engine_connection import EngineConnection
from everytoken.relay.inflow import Inflow
from everytoken.relay.turns import Turns
from everytoken.store.seal import sealed
from everytoken.store.trace_writer import TraceWriter
from everytoken.wire import effort
from everytoken.wire.intake import Intake
from everytoken.wire.reading import MAX_CHOICES
from everytoken.wire.request import CHAT, COMPLETIONS, read_request
from tests.proxy.recordings import payloads, tap_for
from tests.proxy.rig import ASK, eventually
from tests.support.fake_engine import DONE, event, role, token

INTAKE = Intake(CHAT, encoding=None, max_depth=256, max_bytes=1 << 26, hash_prompt=True)
PROSE = json.dumps({**ASK, "prompt": 'A "quoted" word.\n' * 7000, "return_token_ids": False})


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt":"%b"}' % (b"a" * 2_000_000),
        b'{"a":NaN,"b":[%b[]]}' % (b"[]," * 20_000),
        b'{"a":NaN,"b":"%b"}' % (b'\\"' * 20_000),
        b'{%b"return_token_ids":false}' % b"".join(b'"%d":0,' % n for n in range(20_000)),
    ],
    ids=["long", "brackets", "escapes", "members"],
)
def test_a_heavy_body_is_given_up_and_a_long_prompt_is_not(body):
    with pytest.raises(effort.TooHeavyError):
        effort.quickly(partial(INTAKE, body))
    assert effort.quickly(partial(INTAKE, PROSE.encode()))[0].request.places.ids


async def test_a_large_request_is_edited_as_a_small_one(rig):
    document = json.dumps([{"a": "b"}] * 200_000)
    ask = {
        "return_token_ids": False,
        "prompt": document,
        "stream": True,
        "include_reasoning": False,
    }
    body = json.dumps(ask | {"stream_options": {"include_usage": False}}).encode()
    response = await rig.client.post(CHAT, content=body)
    expected = body.replace(b"false", b"true", 1).replace(b'usage": false', b'usage":true')
    assert rig.engine.calls[0].body == expected
    record = await rig.record(response)
    assert record["prompt_hash"] == read_request(CHAT, body, hash_prompt=True).prompt_hash


def large_answer(ids):
    logprobs = {"content": [{"token": "token_ids", "logprob": -0.5}] * 50_000}
    choice = {
        "index": 0,
        "message": {"content": "a"},
        "logprobs": logprobs,
        "finish_reason": "stop",
    }
    return json.dumps({"model": "m", "choices": [choice | {"token_ids": ids}]}).encode()


async def test_a_large_answer_has_its_ids_kept_and_hidden(rig):
    ids = list(range(50_000))
    rig.engine.handler = lambda call: call.reply(large_answer(ids))
    response = await rig.post(stream=False)
    assert response.content == large_answer(None)
    assert (await rig.record(response))["choices"][0]["token_ids"] == ids
    assert rig.proxy.metric("buffered_bytes") == 0


async def test_large_events_keep_their_place_among_small_ones(rig):
    def stream(shown):
        texts = ["a", "b" * 3_000_000, "c", "d" * 2_000_000, "e"]
        events = [token(text, shown and [n]) for n, text in enumerate(texts)]
        return b"".join([role(shown and [1]), *events, token("", shown and [5], "stop"), DONE])

    rig.engine.handler = lambda call: call.stream(stream(True))
    response = await rig.post()
    assert response.content == stream(None)
    assert (await rig.record(response))["choices"][0]["token_ids"] == list(range(6))


async def test_more_choices_than_are_measured_all_reach_the_client(rig):
    choices = [{"index": n, "text": "a", "finish_reason": "stop"} for n in range(MAX_CHOICES + 9)]
    usage = {"prompt_tokens": 1, "completion_tokens": len(choices)}
    rig.engine.handler = lambda call: call.stream(event({"choices": choices, "usage": usage}), DONE)
    response = await rig.post(COMPLETIONS, n=len(choices))
    assert payloads(response.content)[0]["choices"] == choices
    record = await rig.record(response)
    assert (record["outcome"], record["output_tokens"], record["misses"]) == ("ok", len(choices), 1)


async def test_without_a_helper_a_large_request_is_served_unread(new_rig, monkeypatch):
    monkeypatch.setattr(helpers, "_MAIN", "raise MemoryError")
    rig = await new_rig()
    response = await rig.post(prompt="a" * 3_000_000)
    assert response.content.endswith(DONE) and "return_token_ids" not in rig.engine.calls[0].json
    record = await rig.record(response)
    assert (record["outcome"], record["stream"], record["misses"]) == ("ok", True, 1)
    await eventually(lambda: "went on unread" in rig.proxy.log())


async def test_a_helper_that_was_killed_is_replaced_and_none_outlives_the_proxy(new_rig):
    rig = await new_rig(process=True)
    pid = rig.proxy.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children")
    for _ in range(2):
        assert (await rig.record(await rig.post(prompt="a" * 3_000_000)))["count_source"] == "ids"
        (helper,) = map(int, children.read_text().split())
        if not _:
            os.kill(helper, signal.SIGKILL)
            await eventually(lambda: ") Z" in Path(f"/proc/{helper}/stat").read_text())  # noqa: B023
    rig.proxy.process.kill()
    await eventually(lambda: not os.path.exists(f"/proc/{helper}/fd/0"))


@pytest.mark.parametrize("limit", ["_LIMIT_S", "_QUEUE_LIMIT_S"])
async def test_no_request_waits_for_ever_on_helpers_that_are_stuck(new_rig, monkeypatch, limit):
    monkeypatch.setattr(helpers, "_MAIN", "import signal; signal.pause()")
    monkeypatch.setattr(helpers, "_LIMIT_S_PER_MIB", 0)
    monkeypatch.setattr(helpers, "_HELPERS", 0 if limit == "_QUEUE_LIMIT_S" else 2)
    monkeypatch.setattr(helpers, limit, 0.2)
    rig = await new_rig()
    posts = (rig.post(prompt="a" * size) for size in (1_000_000, 2_000_000, 8_000_000))
    for response in await asyncio.wait_for(asyncio.gather(*posts), 30):
        assert response.content.endswith(DONE) and (await rig.record(response))["misses"] == 1
    await eventually(lambda: rig.proxy.log().count(" within ") == 3)


def test_a_trace_written_in_steps_is_the_same_line(tmp_path):
    tap, timeline = tap_for(CHAT, b'{"stream":true,"n":2}')
    for data in (role(), token("a", range(70_000), "stop"), token("b", None, "stop", index=1)):
        tap.feed(data, 5000)
    timeline.end()
    record = timeline.snapshot()
    writer = TraceWriter(tmp_path, keep_ids=True, registry=CollectorRegistry())
    assert len(list(writer.digest(timeline, record))) > 3
    writer.ended(record)
    writer.close()
    assert next(tmp_path.glob("*.jsonl")).read_bytes() == sealed(msgspec.json.encode(record))


class Transport:
    is_reading = True

    def is_closing(self):
        return False

    def pause_reading(self):
        self.is_reading = False

    def resume_reading(self):
        self.is_reading = True


async def test_a_flood_is_fed_in_slices_and_its_socket_waits_meanwhile():
    transport, fed, flood = Transport(), [], b"x\n" * 100_000
    inflow = Inflow(transport, Turns(), lambda data, now_ns: fed.append(data) or time.sleep(0.002))
    inflow.add(flood, 0)
    assert len(fed) <= 1 and not transport.is_reading
    while inflow.waiting:
        await asyncio.sleep(0)
    assert b"".join(fed) == flood and max(map(len, fed)) < 5000 and transport.is_reading


def test_what_the_fuzzer_starts_from():
    for data in targets.seeds():
        targets.check(data)


@pytest.mark.parametrize("asked", [False, True], ids=["not asked", "asked"])
async def test_plain_chunks_take_the_shortcut_wherever_others_are_cut(new_rig, monkeypatch, asked):
    taken, take = [], Shortcut.take
    reads, receive = [], EngineConnection.data_received
    monkeypatch.setattr(
        EngineConnection, "data_received", lambda *given: receive(*given) or reads.append(given[1])
    )
    monkeypatch.setattr(
        Shortcut, "take", lambda *given: take(*given) and not taken.append(given[1])
    )

    def events(shown):
        ids = ([n] * (1 + n % 3) for n in range(6))
        return [token("x" * 20 * n, shown and each) for n, each in enumerate(ids, 1)]

    chunks = [b"%x\r\n%b\r\n" % (len(each), each) for each in events(True)]
    # What follows the first digit of a size looks like a whole chunk, and is none.
    parts = [*chunks[:3], b"0", chunks[3], chunks[4][:50], chunks[4][50:], chunks[5]]

    async def handler(call):
        await call.start()
        await call.send(role())
        await eventually(lambda: role() in b"".join(reads))
        for part in parts:  # each is a read of its own
            await call.raw(part)
            await eventually(lambda part=part: part in reads)
        await call.send(token("", [9], "stop"), DONE)
        await call.end()

    rig = await new_rig(handler=handler)
    response = await rig.post(return_token_ids=asked)
    assert b"".join(events(asked or None)) in response.content
    (choice,) = (await rig.record(response))["choices"]
    assert choice["chunk_tokens"] == [1, 2, 3, 1, 2, 3, 1] and len(choice["token_ids"]) == 13
    assert taken and set(taken) <= {chunks[1], chunks[2], chunks[5]}
