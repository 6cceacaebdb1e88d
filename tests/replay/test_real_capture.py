"""Capture and replay at real vLLM, with parsers that hold tokens back."""

import re

import pytest

from everytoken import traces
from tests.replay.recordings import CHAT, SECRET, post
from tests.support.command import everytoken
from tests.support.proxy import proxy_in_a_thread

pytestmark = pytest.mark.both_vllms

_OWN_TO_A_REQUEST = re.compile(r'"(id|item_id|call_id)":"[^"]*"|"created(_at)?":\d+')
_ASK = [{"role": "user", "content": "Say hi, and then tell me what you know of Paris."}]
_FULL = ("full", "--capture-logprobs")


def on_each_route(*, tokens, streams=(True, False), **more):
    routes = {
        CHAT: {"messages": _ASK, "max_tokens": tokens},
        "/v1/completions": {"prompt": "The capital of France is", "max_tokens": tokens},
        "/v1/responses": {"input": _ASK, "max_output_tokens": tokens},
    }
    return [
        (route, {"model": "m", "temperature": 0, "stream": stream, **fields, **more})
        for stream in streams
        for route, fields in routes.items()
    ]


def capturing(engine, run, *flags):
    return proxy_in_a_thread(engine.url, "--trace-dir", run, "--capture", *flags, env=SECRET)


def assert_invisible(engine, proxy, requests):
    for route, body in requests:
        direct, relayed = (post(server.url, route, body).text for server in (engine, proxy))
        assert _OWN_TO_A_REQUEST.sub("", relayed) == _OWN_TO_A_REQUEST.sub("", direct)


def asked_for(url, route, body):
    """The ids and logprobs that the engine gives a client which asks for them."""
    if route == "/v1/responses":
        asking = {"enable_response_messages": True, "include": ["message.output_text.logprobs"]}
        answer = post(url, route, body | asking | {"stream": False}).json()
        ids = answer["input_messages"][0]["tokens"] + answer["output_messages"][0]["tokens"]
        return ids, [token["logprob"] for token in answer["output"][-1]["content"][0]["logprobs"]]
    asking = {"return_token_ids": True, "logprobs": True if route == CHAT else 0, "stream": False}
    answer = post(url, route, body | asking).json()
    (choice,) = answer["choices"]
    ids = (answer.get("prompt_token_ids") or choice["prompt_token_ids"]) + choice["token_ids"]
    given = choice["logprobs"]
    return ids, given.get("token_logprobs") or [token["logprob"] for token in given["content"]]


def test_episodes_equal_what_the_engine_gives_and_a_replay_repeats_them(real_engine, tmp_path):
    requests = on_each_route(tokens=3)
    for route, body in requests[:3]:  # so that each later one finds the same cache
        post(real_engine.url, route, body)
    with capturing(real_engine, tmp_path, *_FULL) as proxy:
        assert_invisible(real_engine, proxy, requests)
        post(proxy.url, "/v1/messages", requests[0][1]).raise_for_status()
    *episodes, without_ids = traces.episodes(tmp_path)
    assert [gap.cause for gap in without_ids.gaps] == ["no_ids"]
    for episode, (route, body) in zip(episodes, requests, strict=True):
        ids, logprobs = asked_for(real_engine.url, route, body)
        (segment,) = episode.segments
        assert episode.complete and segment.token_ids == ids
        assert segment.logprobs[-3:] == pytest.approx(logprobs, abs=1e-3)
        assert sum(segment.loss_mask) == 3
    out = ("--out", tmp_path / "out", "--concurrency", 4, "--json")
    summary = everytoken("replay", tmp_path, real_engine.url, *out).json
    assert summary["outcomes"] == {"ok": 7}
    assert summary["fidelity"]["same_prompt_length"] == 7


@pytest.mark.parametrize("token", [1, 14], ids=["skipped special token", "end of reasoning"])
def test_tokens_that_no_client_sees_are_in_the_episode(real_engine_with_parsers, tmp_path, token):
    requests = on_each_route(tokens=2, streams=[True], logit_bias={token: 100})
    with capturing(real_engine_with_parsers, tmp_path, *_FULL) as proxy:
        assert_invisible(real_engine_with_parsers, proxy, requests)
    chat, completion, response = traces.episodes(tmp_path)
    assert chat.complete and completion.complete
    # With no text, a response has nowhere to put its logprobs.
    assert {gap.cause for gap in response.gaps} <= {"no_logprobs"}
    for episode in (chat, completion, response):
        (segment,) = episode.segments
        assert segment.token_ids[segment.turns[0].start :] == [token, token]


def test_shapes_are_answered_at_their_lengths(real_engine, tmp_path):
    with capturing(real_engine, tmp_path, "shape") as proxy:
        for route, body in on_each_route(tokens=4, streams=[True]):
            post(proxy.url, route, body)
        batch = {"model": "m", "prompt": ["One " * 20, "Two"], "n": 2, "ignore_eos": True}
        post(proxy.url, "/v1/completions", batch | {"max_tokens": 2})
    out = ("--out", tmp_path / "out", "--concurrency", 4, "--json")
    summary = everytoken("replay", tmp_path, real_engine.url, *out).json
    assert summary["without_ids"] == 0
    assert summary["fidelity"]["same_prompt_length"] == 4
    assert summary["fidelity"]["same_output_length"] == 4
    for trace in traces.read(tmp_path / "out"):
        assert len({token for choice in trace.choices for token in choice.token_ids}) == 1
