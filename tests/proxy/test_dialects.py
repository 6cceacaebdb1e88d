"""SGLang 1.0.1, Ollama and TensorRT-LLM. These engines follow their sources; none was run."""

import asyncio
import json

import pytest

from everytoken.wire.negotiation import Negotiation
from everytoken.wire.request import CHAT, COMPLETIONS
from tests.proxy.recordings import Recording, payloads, replay, steady
from tests.proxy.rig import ASK
from tests.support.fake_engine import DONE, chat_event, event, role, token, usage

STEPS = [("a", [10], None), ("b", [11, 12], None), ("", [2], "stop")]


def counts(output):
    return {"prompt_tokens": 3, "total_tokens": 3 + output, "completion_tokens": output}


def text_of(call, text):
    return {"text": text} if call.target == COMPLETIONS else {"delta": {"content": text}}


async def sglang(call):
    ids, options = call.json.get("return_token_ids"), call.json.get("stream_options") or {}
    is_chat = call.target == CHAT
    if ids and is_chat and call.json["stream"]:
        return await call.reply(
            {"object": "error", "message": "return_token_ids is not supported"}, 400
        )
    if not call.json["stream"]:
        choice = {"index": 0, "finish_reason": "stop", "matched_stop": 2}
        choice |= {"message": {"content": "ab"}} if is_chat else {"text": "ab"}
        key = "response_token_ids" if is_chat else "token_ids"
        choice |= {"prompt_token_ids": [1, 2, 3], key: [10, 11, 12, 2]} if ids else {}
        answer = {"model": "m", "choices": [choice], "usage": counts(4)}
        return await call.reply(json.dumps(answer, separators=(",", ":")).encode())
    events = []
    for step, (text, step_ids, finish) in enumerate(STEPS):
        choice = {"index": 0, **text_of(call, text), "finish_reason": finish, "matched_stop": None}
        choice |= {"token_ids": step_ids} if ids else {}
        choice |= {"prompt_token_ids": [1, 2, 3]} if ids and not step else {}
        running = counts(step + 1) if options.get("continuous_usage_stats") else None
        events.append(event({"model": "m", "choices": [choice], "usage": running}))
    events += [event({"choices": [], "usage": counts(4)})] * bool(options.get("include_usage"))
    await call.stream(*events, DONE)


async def ollama(call):
    asked = (call.json.get("stream_options") or {}).get("include_usage")
    head = {"model": "m", "system_fingerprint": "fp_ollama"}
    zeros = {"usage": dict.fromkeys(counts(0), 0)} if asked and call.target == COMPLETIONS else {}
    choices = ({"index": 0, **text_of(call, text), "finish_reason": end} for text, _, end in STEPS)
    events = [event({**head, "choices": [choice], **zeros}) for choice in choices]
    await call.stream(
        *events, *[event({**head, "choices": [], "usage": counts(4)})] * bool(asked), DONE
    )


async def tensorrt_llm(call):
    if "return_token_ids" in call.json:
        return await call.reply({"object": "error", "message": "extra_forbidden"}, 400)
    options = call.json.get("stream_options")
    asked = options is not None and options.get("include_usage", True)
    runs = asked and options.get("continuous_usage_stats", True)
    events = []
    for step, (text, _, finish) in enumerate(STEPS):
        choice = {"index": 0, **text_of(call, text), "finish_reason": finish}
        choice |= {"token_ids": None} if call.target == COMPLETIONS else {}
        running = {"usage": counts(step + 1)} if runs else {}
        events.append(event({"model": "m", "choices": [choice], **running}))
    await call.stream(*events, *[event({"choices": [], "usage": counts(4)})] * asked, DONE)


ASKS = [
    {},
    {"stream_options": {"include_usage": True}},
    {"stream_options": {"include_usage": False}},
]
ENGINES = {"sglang": sglang, "library": ollama, "tensorrt_llm": tensorrt_llm}


@pytest.mark.parametrize("listed", [True, False], ids=["listed", "behind a key"])
@pytest.mark.parametrize("owner", ENGINES)
async def test_the_client_gets_the_engines_own_bytes_and_the_proxy_the_count(
    new_rig, owner, listed
):
    rig = await new_rig("--ask-usage", handler=ENGINES[owner], owner=owner, models=listed and ["m"])
    running = {"stream_options": {"continuous_usage_stats": True}}
    for path in (CHAT, COMPLETIONS):
        for ask in ASKS + [running, {"stream": False}] * (owner == "sglang"):
            direct = await rig.client.post(rig.engine.url + path, json={**ASK, **ask})
            relayed = await rig.post(path, **ask)
            assert relayed.content == direct.content, (path, ask)
            record = await rig.record(relayed)
            assert (record["outcome"], record["prompt_tokens"], record["output_tokens"]) == (
                "ok",
                3,
                4,
            )


async def test_sglang_gives_ids_but_on_streamed_chat_and_is_not_asked_there(new_rig):
    rig = await new_rig(handler=sglang, owner="sglang")
    for path, stream in ((CHAT, False), (COMPLETIONS, False), (COMPLETIONS, True)):
        record = await rig.record(await rig.post(path, stream=stream))
        assert (record["choices"][0]["token_ids"], record["misses"]) == ([10, 11, 12, 2], 0)
    assert (await rig.record(await rig.post()))["engine"]["name"] == "sglang"
    assert len(rig.engine.calls) == 4


async def test_ollama_gives_one_choice_whatever_n_says(new_rig):
    rig = await new_rig(handler=ollama, owner="library", models=["m:latest"])
    record = await rig.record(await rig.post(n=2))
    assert (record["outcome"], record["model"], record["engine"]["name"]) == (
        "ok",
        "m:latest",
        "ollama",
    )


async def test_sglangs_slow_health_check_is_no_sign_of_death(new_rig):
    rig = await new_rig(handler=sglang, owner="sglang")
    rig.engine.health_takes_s = 20
    assert (await asyncio.wait_for(rig.client.get("/readyz"), 15)).status_code == 200
    assert rig.proxy.metric("engine_up") == 1


async def test_an_engine_that_drops_a_parsers_frames_is_counted_from_usage(new_rig):
    async def handler(call):
        asked = "stream_options" in call.json
        await call.stream(
            role(), token("a"), token("b", finish="stop"), *[usage(3, 30)] * asked, DONE
        )

    rig = await new_rig("--ask-usage", handler=handler)
    response = await rig.post()
    assert all(chunk["choices"] for chunk in payloads(response.content))
    record = await rig.record(response)
    assert (record["output_tokens"], record["count_source"], record["ids_complete"]) == (
        30,
        "usage",
        False,
    )


def test_asking_vllm_0_35_for_usage_leaves_the_fingerprint_where_it_was():
    unasked, asked = (
        Recording("vllm-0.35.0/chat_stream"),
        Recording("vllm-0.35.0/chat_stream_ids_usage"),
    )
    sent, _ = replay(
        CHAT, unasked.request, [asked.response], negotiation=Negotiation(ask_usage=True)
    )
    assert b"system_fingerprint" in sent and steady(sent) == steady(unasked.response)


async def test_each_choice_gets_the_fingerprint_and_none_waits_for_a_usage_that_is_late(new_rig):
    async def handler(call):
        await call.start()
        await call.send(role(), token("a", finish="stop"), token("b", finish="stop", index=1))
        await asyncio.sleep(600 * (len(rig.engine.calls) > 1))
        await call.send(chat_event([], usage=counts(2), system_fingerprint="fp"), DONE)
        await call.end()

    rig = await new_rig("--ask-usage", handler=handler)
    await rig.post(n=2)
    async with rig.stream(n=2) as response:
        received, reads = b"", response.aiter_raw()
        while received.count(b'"stop"') < 2:
            received += await asyncio.wait_for(anext(reads), 30)
    assert [chunk.get("system_fingerprint") for chunk in payloads(received)] == [None, "fp", "fp"]


def test_usage_that_vllm_is_set_to_send_passes_under_ask_usage():
    choice = {"index": 0, "delta": {"content": "a"}, "finish_reason": None, "token_ids": None}
    stream = role(None) + chat_event([choice], usage=counts(1)) + usage(3, 1) + DONE
    assert (
        replay(CHAT, b'{"stream":true}', [stream], negotiation=Negotiation(ask_usage=True))[0]
        == stream
    )
