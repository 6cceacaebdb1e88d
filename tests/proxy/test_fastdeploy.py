"""FastDeploy's skipped frames. The engine here follows its source; the real one was not run."""

import pytest

from everytoken.wire.request import CHAT, COMPLETIONS
from tests.proxy.recordings import payloads
from tests.support.fake_engine import DONE, event

SHAPES = ["completions", "chat", "multimodal"]
PROMPT_IDS = [1, 2, 3]


def choice_of(shape, text, ids, asked, finish=None, bare=False):
    """`text` is None in a skipped frame. A `bare` multimodal item has neither type nor text."""
    body = {"prompt_token_ids": None, "completion_token_ids": None}
    if shape == "multimodal":
        item = {} if bare and text is None else {"type": "text", "text": text or ""}
        body["multimodal_content"] = [item | ({"completion_token_ids": ids} if asked else {})]
    else:
        body["text" if shape == "completions" else "content"] = text or ""
        body["completion_token_ids"] = ids if asked else None
    if shape == "completions":
        body["completion_tokens"] = "raw" if asked else None
        return {"index": 0, **body, "finish_reason": finish}
    body |= {"completion_tokens": "raw"} if asked else {}
    return {"index": 0, "delta": body, "finish_reason": finish}


def stream_of(shape, chunks, asked, finish="stop", bare=False):
    """Each chunk is a list of frames (text, ids). Skipped frames go only to one who asked."""
    prompt = {"prompt_token_ids": PROMPT_IDS if asked else None, "completion_token_ids": None}
    if shape == "completions":
        opening = [[{"index": 0, "text": "", **prompt, "prompt_tokens": "Hi"}]] if asked else []
    else:
        delta = {"role": "assistant", **prompt} | ({"prompt_tokens": "Hi"} if asked else {})
        opening = [[{"index": 0, "delta": delta, "finish_reason": None}]]
    middle = [
        [choice_of(shape, *frame, asked, bare=bare) for frame in chunk if asked or frame[0]]
        for chunk in chunks
    ]
    closing = [[choice_of(shape, None, [2], asked, finish, bare and asked)]]
    kind = "text_completion" if shape == "completions" else "chat.completion.chunk"
    head = {"id": "1", "object": kind, "created": 1, "model": "m"}
    choices = filter(None, opening + middle + closing)
    return b"".join(event({**head, "choices": some}) for some in choices) + DONE


CHUNKS = {
    "none skipped": [[("a", [10])], [("b", [11, 12])]],
    "one skipped": [[("a", [10])], [(None, [11])], [("b", [12])]],
    "skipped beside others": [[(None, [10]), ("a", [11]), (None, [12])]],
}


@pytest.mark.parametrize("asked", [False, True], ids=["not asked", "asked"])
@pytest.mark.parametrize("chunks", CHUNKS)
@pytest.mark.parametrize("shape", SHAPES)
async def test_the_client_gets_what_it_would_directly_and_the_proxy_every_id(
    rig, shape, chunks, asked
):
    frames = CHUNKS[chunks]
    rig.engine.handler = lambda call: call.stream(
        stream_of(shape, frames, call.json.get("return_token_ids"), bare=True)
    )
    path = COMPLETIONS if shape == "completions" else CHAT
    response = await rig.post(path, return_token_ids=asked)
    assert response.content == stream_of(shape, frames, asked)
    record = await rig.record(response)
    assert record["choices"][0]["token_ids"] == [10, 11, 12, 2]
    assert (record["prompt_tokens"], record["count_source"], record["misses"]) == (3, "ids", 0)
    assert record["silent_tokens"] == 1 + sum(not text for chunk in frames for text, _ in chunk)


async def test_a_skipped_multimodal_item_gets_its_type_and_text_under_always(new_rig):
    stream = stream_of("multimodal", [[(None, [10])]], asked=True, bare=True)
    rig = await new_rig("--token-ids", "always", handler=lambda call: call.stream(stream))
    (item,) = payloads((await rig.post()).content)[1]["choices"][0]["delta"]["multimodal_content"]
    assert item == {"type": "text", "text": "", "completion_token_ids": [10]}


@pytest.mark.parametrize("asked", [False, True], ids=["not asked", "asked"])
@pytest.mark.parametrize("shape", SHAPES)
async def test_the_finish_reason_survives_a_skipped_tool_call(rig, shape, asked):
    stream = stream_of(shape, [[(None, [15, 16])]], asked=True, finish="tool_calls")
    rig.engine.handler = lambda call: call.stream(stream)
    path = COMPLETIONS if shape == "completions" else CHAT
    response = await rig.post(path, return_token_ids=asked)
    assert payloads(response.content)[-1]["choices"][0]["finish_reason"] == "tool_calls"
    assert (await rig.record(response))["choices"][0]["finish_reason"] == "tool_calls"


async def test_completions_report_usage_once_for_each_choice(rig):
    def chunk(choices, **more):
        return event({"object": "text_completion", "model": "m", "choices": choices, **more})

    events = []
    for index, ids in enumerate([[10], [11, 12]]):
        events.append(chunk([choice_of("completions", "a", ids, True, "stop") | {"index": index}]))
        events.append(chunk([], usage={"prompt_tokens": 3, "completion_tokens": len(ids)}))
    rig.engine.handler = lambda call: call.stream(*events, DONE)
    record = await rig.record(await rig.post(COMPLETIONS, n=2))
    assert (record["prompt_tokens"], record["output_tokens"]) == (3, 3)
    assert record["count_source"] == "ids"
