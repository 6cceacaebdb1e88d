"""Capture and replay at real vLLM, whose parsers hold tokens back."""

import re

import pytest

from everytoken import traces
from tests.judge.command import everytoken
from tests.replay.recordings import CHAT, SECRET, events_of, post
from tests.support.proxy import running_proxy

_OWN_TO_A_REQUEST = re.compile(r'"(id|item_id|call_id)":"[^"]*"|"created(_at)?":\d+')
_ASK = [{"role": "user", "content": "Say hi, and then tell me what you know of Paris."}]
# Reasoning, `</think>`, a word, a special token that is skipped, a word, and the end.
_SCRIPT = [49, 14, 26843, 1, 17, 2]
_COMMON = {"model": "m", "temperature": 0, "vllm_xargs": {"script": ",".join(map(str, _SCRIPT))}}
_REQUESTS = [
    (route, {**_COMMON, "stream": stream, **fields})
    for stream in (True, False)
    for route, fields in {
        CHAT: {"messages": _ASK},
        "/v1/completions": {"prompt": _ASK[0]["content"]},
        "/v1/responses": {"input": _ASK},
    }.items()
]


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
    url, flags = real_engine.url, ("--capture", "full", "--capture-logprobs")
    requests = [(route, {**body, "vllm_xargs": None, **limit}) for route, body, limit in _limited()]
    for route, body in requests:  # so that each later one finds the same cache
        post(url, route, body)
    with running_proxy(url, "--trace-dir", tmp_path, *flags, env=SECRET) as proxy:
        for route, body in requests:
            direct, relayed = (post(base, route, body).text for base in (url, proxy.url))
            assert _OWN_TO_A_REQUEST.sub("", relayed) == _OWN_TO_A_REQUEST.sub("", direct)
        message = {"model": "m", "messages": _ASK, "max_tokens": 3, "stream": True}
        assert events_of(post(proxy.url, "/v1/messages", message))
    *episodes, without_ids = traces.episodes(tmp_path)
    assert [gap.cause for gap in without_ids.gaps] == ["no_ids"]
    for episode, (route, body) in zip(episodes, requests, strict=True):
        ids, logprobs = asked_for(url, route, body)
        (segment,) = episode.segments
        assert episode.complete and segment.token_ids == ids
        assert segment.logprobs[-len(logprobs) :] == pytest.approx(logprobs, abs=1e-3)
        assert sum(segment.loss_mask) == len(logprobs)
    out = ("--out", tmp_path / "out", "--concurrency", 1, "--json")
    summary = everytoken("replay", tmp_path, url, *out).json
    assert summary["outcomes"] == {"ok": 7}
    assert summary["fidelity"]["same_prompt_length"] == 7


def _limited():
    for route, body in _REQUESTS:
        yield route, body, {"max_output_tokens" if "input" in body else "max_tokens": 3}


def test_tokens_that_no_client_sees_are_in_the_episode(real_engine_with_parsers, tmp_path):
    url, flags = real_engine_with_parsers.url, ("--capture", "full", "--capture-logprobs")
    with running_proxy(url, "--trace-dir", tmp_path, *flags, env=SECRET) as proxy:
        for route, body in _REQUESTS:
            direct, relayed = (post(base, route, body).text for base in (url, proxy.url))
            assert _OWN_TO_A_REQUEST.sub("", relayed) == _OWN_TO_A_REQUEST.sub("", direct)
    for episode in traces.episodes(tmp_path):
        (segment,) = episode.segments
        assert episode.complete and segment.token_ids[segment.turns[0].start :] == _SCRIPT


def test_shapes_are_answered_at_their_lengths(real_engine, tmp_path):
    flags = ("--trace-dir", tmp_path, "--capture", "shape")
    with running_proxy(real_engine.url, *flags, env=SECRET) as proxy:
        for route, body in _REQUESTS[:3]:
            post(proxy.url, route, body)
        batch = {"model": "m", "prompt": ["One " * 20, "Two"], "n": 2, "ignore_eos": True}
        post(proxy.url, "/v1/completions", batch | {"max_tokens": 2})
    out = ("--out", tmp_path / "out", "--concurrency", 2, "--json")
    summary = everytoken("replay", tmp_path, real_engine.url, *out).json
    assert summary["without_ids"] == 0
    assert summary["fidelity"]["same_prompt_length"] == 4
    assert summary["fidelity"]["same_output_length"] == 4
