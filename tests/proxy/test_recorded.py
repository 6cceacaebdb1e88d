"""Real engines' responses, replayed whole, byte by byte and at seeded random splits."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from everytoken.wire.request import COMPLETIONS
from tests.proxy.recordings import (
    ALL,
    WITHOUT_IDS,
    Recording,
    cut,
    ids_by_choice,
    payloads,
    replay,
    steady,
)
from tests.support.fake_engine import SSE

STREAMS = [recording for recording in ALL if recording.is_stream]
ASKING = [r for r in ALL if json.loads(r.request).get("return_token_ids")]


def engine_answer(recording):
    """What the engine sends the proxy when the client sends this recording's request."""
    keeps_flag_off = recording.path == COMPLETIONS and json.loads(recording.request).get("echo")
    return recording.twin if recording in WITHOUT_IDS and not keeps_flag_off else recording


def playing(recording, size=None):
    async def handler(call):
        answer = recording.twin if call.json.get("return_token_ids") and is_twin else recording
        if not answer.is_stream:
            return await call.reply(answer.response, answer_status(answer))
        data = answer.response
        await call.stream(*cut(data, range(0, len(data), size or len(data))))

    is_twin = recording in WITHOUT_IDS
    return handler


def answer_status(recording):
    return json.loads(recording.response).get("error", {}).get("code", 200)


@pytest.mark.parametrize("size", [None, 1], ids=["whole", "bytes"])
@pytest.mark.parametrize("recording", WITHOUT_IDS, ids=repr)
async def test_a_client_that_did_not_ask_gets_the_engines_own_bytes(rig, recording, size):
    rig.engine.handler = playing(recording, size)
    response = await rig.client.post(recording.path, content=recording.request)
    assert steady(response.content) == steady(recording.response)
    assert response.headers["content-type"] == (SSE if recording.is_stream else "application/json")
    (call,) = rig.engine.calls
    assert call.json.get("return_token_ids", False) == (engine_answer(recording) != recording)


async def test_a_client_that_asked_gets_every_byte_and_the_record_has_every_id(rig):
    responses = []
    for recording in ASKING:
        rig.engine.handler = playing(recording)
        responses.append(await rig.client.post(recording.path, content=recording.request))
    for recording, response in zip(ASKING, responses, strict=True):
        assert response.content == recording.response, recording
        record = await rig.record(response)
        events = payloads(response.content) if recording.is_stream else [response.json()]
        kept = {c["index"]: c["token_ids"] for c in record["choices"] if c["token_ids"]}
        assert kept == ids_by_choice(events), recording
        assert record["misses"] == 0, recording
        failed = any("error" in event and event["error"] for event in events)
        assert (record["outcome"] != "ok") == failed, recording
        usage = events[-1].get("usage") or {}
        if "completion_tokens" in usage and not failed:
            assert record["output_tokens"] == usage["completion_tokens"], recording
            assert record["prompt_tokens"] == usage["prompt_tokens"], recording


@pytest.mark.parametrize("recording", STREAMS, ids=repr)
@settings(max_examples=15)
@given(places=st.lists(st.integers(0, 1 << 16), min_size=1, max_size=40))
def test_no_split_changes_the_bytes_or_the_record(recording, places):
    data = engine_answer(recording).response
    whole = replay(recording.path, recording.request, [data])
    assert replay(recording.path, recording.request, cut(data, places)) == whole


@pytest.mark.parametrize("recording", STREAMS, ids=repr)
def test_byte_by_byte_is_the_same_as_whole(recording):
    data = engine_answer(recording).response
    whole = replay(recording.path, recording.request, [data])
    assert replay(recording.path, recording.request, cut(data, range(len(data)))) == whole


@pytest.mark.parametrize("version", ["vllm-0.18.1", "vllm-0.35.0"])
async def test_always_shows_skipped_special_tokens_to_a_client_that_did_not_ask(new_rig, version):
    recording = Recording(f"{version}/chat_special_mid_noids")
    rig = await new_rig("--token-ids", "always", handler=playing(recording))
    response = await rig.client.post(recording.path, content=recording.request)
    assert response.content == recording.twin.response
    assert ids_by_choice(payloads(response.content)) == {0: [81, 1, 82, 2]}
    assert rig.metric("silent_tokens_total") == 2


async def test_always_leaves_an_echoed_completion_its_prompt(new_rig):
    recording = Recording("vllm-0.18.1/comp_echo_noids")
    rig = await new_rig("--token-ids", "always", handler=playing(recording))
    response = await rig.client.post(recording.path, content=recording.request)
    assert response.content == recording.response


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("vllm-0.18.1/qwen3_coder_reason", "rrrrrscccscs"),
        ("vllm-0.18.1/chat_special_mid_skip", "cscs"),
        ("vllm-0.35.0/chat_special_only_skip", "sss"),
    ],
)
def test_each_token_is_told_apart_by_what_it_showed(name, kinds):
    recording = Recording(name)
    _, record = replay(recording.path, recording.request, [recording.response])
    assert record.choices[0].chunk_kinds == kinds
    assert record.silent_tokens == kinds.count("s")
