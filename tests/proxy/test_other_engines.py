"""Engines that give no ids, or refuse to be asked for them."""

import json

import pytest

from tests.proxy.recordings import Recording, payloads
from tests.support.fake_engine import DONE, chat_event, say_hi, usage


def piece(text, finish=None):
    return chat_event([{"index": 0, "delta": {"content": text}, "finish_reason": finish}])


PLAIN = piece("Hello") + piece(" there") + piece("", "stop")


def without_ids(*refused, status=400, message="unknown field"):
    """An engine that sends usage when asked, and refuses requests with any of these fields."""

    async def handler(call):
        if any(field in call.json for field in refused):
            return await call.reply({"error": {"message": message}}, status)
        wants_usage = call.json.get("stream_options", {}).get("include_usage")
        await call.stream(PLAIN, *[usage(9, 4)] * bool(wants_usage), DONE)

    return handler


def added(call):
    return {"return_token_ids", "stream_options"} & call.json.keys()


async def test_llama_cpp_is_counted_from_what_it_sends_unasked(new_rig):
    recording = Recording("llama.cpp/chat")
    rig = await new_rig(owner="llamacpp", handler=lambda call: call.stream(recording.response))
    for _ in range(2):
        response = await rig.client.post(recording.path, content=recording.request)
        assert response.content == recording.response
        record, timings = await rig.record(response), payloads(response.content)[-1]["timings"]
        assert (record["count_source"], record["ids_complete"]) == ("usage", False)
        assert record["output_tokens"] == timings["predicted_n"]
        assert record["prompt_tokens"] == timings["prompt_n"] + timings["cache_n"]
        assert "stream_options" not in added(rig.engine.calls[-1])


async def test_usage_that_the_proxy_asked_for_is_counted_and_hidden(new_rig):
    rig = await new_rig(owner="someone", handler=without_ids())
    assert (await rig.post()).content == PLAIN + DONE
    asked = await rig.post(stream_options={"include_usage": True})
    assert asked.content == PLAIN + usage(9, 4) + DONE
    assert rig.metric("counted_requests_total", source="usage") == 2
    assert (rig.metric("prompt_tokens_total"), rig.metric("output_tokens_total")) == (18, 8)


async def test_an_engine_that_turns_out_to_give_no_ids_is_asked_for_usage_from_then_on(new_rig):
    rig = await new_rig(models=None, handler=without_ids())
    records = [await rig.record(await rig.post()) for _ in range(3)]
    counts = [(record["count_source"], record["output_tokens"]) for record in records]
    assert counts == [("chunks", 2), ("usage", 4), ("usage", 4)]


async def test_asking_for_usage_leaves_continuous_usage_asleep(new_rig):
    rig = await new_rig(owner="someone", handler=without_ids())
    await rig.post(stream_options={"continuous_usage_stats": True})
    options = rig.engine.calls[0].json["stream_options"]
    assert options == {"continuous_usage_stats": False, "include_usage": True}


@pytest.mark.parametrize("status", [400, 422])
@pytest.mark.parametrize(
    ("refused", "left", "source"),
    [
        pytest.param(["return_token_ids"], {"stream_options"}, "usage", id="as SGLang"),
        pytest.param(["return_token_ids", "stream_options"], set(), "chunks", id="strict"),
    ],
)
async def test_a_refusal_costs_the_client_nothing_and_is_remembered(
    new_rig, status, refused, left, source
):
    rig = await new_rig(owner="sglang", handler=without_ids(*refused, status=status))
    assert (await rig.post()).content == PLAIN + DONE
    rig.engine.calls.clear()
    for _ in range(3):
        assert (await rig.post()).content == PLAIN + DONE
    assert [added(call) for call in rig.engine.calls] == [left] * 3
    assert rig.outcomes() == {"ok": 4}
    assert rig.metric("counted_requests_total", source=source) == 4


async def test_a_client_that_asks_for_ids_itself_gets_the_refusal(new_rig):
    rig = await new_rig(handler=without_ids("return_token_ids"))
    assert (await rig.post(return_token_ids=True)).status_code == 400
    assert len(rig.engine.calls) == 1


async def test_a_clients_own_mistakes_cost_nobody_their_ids(new_rig):
    async def handler(call):
        if call.json.get("max_tokens") == -1:
            return await call.reply({"error": {"message": json.dumps(call.json)}}, 400)
        await say_hi(call)

    rig = await new_rig(handler=handler)
    for _ in range(3):
        mistake = await rig.post(max_tokens=-1)
        assert mistake.status_code == 400 and "return_token_ids" not in mistake.text
        assert (await rig.record(await rig.post()))["count_source"] == "ids"


async def test_usage_that_an_engine_sends_unasked_passes(rig):
    rig.engine.handler = lambda call: call.stream(PLAIN, usage(9, 4), DONE)
    assert (await rig.post()).content == PLAIN + usage(9, 4) + DONE
