"""A replay gives the cache hits that were recorded, or its traces say that it could not."""

import pytest

from everytoken.store.captures.format import Content
from everytoken.store.captures.text_marks import mark_text
from everytoken.store.replayed import UNLIKE
from tests.replay.engine import modelled_engine
from tests.replay.recordings import MESSAGES, SECRET, events_of, post, replay, request, write
from tests.support.proxy import proxy_in_a_thread


def act_as_an_agent(url, name):
    """It names no session, and moves its cache mark at each turn."""
    messages = []
    for turn in range(6):
        result = {"type": "text", "text": f"{name} found {turn}. " * 20}
        last = {"role": "user", "content": [result | {"cache_control": {"type": "ephemeral"}}]}
        body = {"model": "m", "stream": True, "system": "Use the tools. " * 90}
        answer = post(url, MESSAGES, body | {"messages": [*messages, last]})
        messages.append({"role": "user", "content": result["text"]})
        messages.append({"role": "assistant", "content": events_of(answer)[1]["delta"]["text"]})


def unlike(traces):
    return [trace.replay_of for trace in traces if UNLIKE in trace.labels]


@pytest.mark.parametrize("counts_hits", [False, True])
def test_a_shape_of_messages_is_cached_as_it_was(tmp_path, engine, counts_hits):
    flags = ("--trace-dir", tmp_path, "--capture", "shape")
    with (
        modelled_engine(is_new=counts_hits, answer_tokens=90) as old,
        proxy_in_a_thread(old.url, *flags, env=SECRET) as proxy,
    ):
        for name in ("Ada", "Grace"):
            act_as_an_agent(proxy.url, name)
    _, replayed = replay(tmp_path, engine, "--concurrency", 1)
    assert sum(call.cached for call in old.calls) > 0.8 * sum(len(c.prompt) for c in old.calls)
    for before, after in zip(old.calls, engine.calls, strict=True):
        assert len(after.prompt) == len(before.prompt)
        assert abs(after.cached - before.cached) <= (16 if counts_hits else 32)
    assert not unlike(replayed)


def older_shape(number, tokens, **more):
    """As captures were before they had the marks of a prompt's text."""
    fields = {"mode": "shape", "endpoint": MESSAGES, "at": number / 50, **more}
    return request(number, range(tokens), range(40), **fields)[0], Content()


@pytest.mark.parametrize("session", ["s", None])
def test_an_older_shape_follows_the_engines_count(tmp_path, engine, session):
    hits = [0, 1024, 1520, 2032]
    made = [
        older_shape(n, 1000 + 500 * n, cached_tokens=cached, session=session)
        for n, cached in enumerate(hits)
    ]
    _, replayed = replay(write(tmp_path, made), engine, "--concurrency", 1)
    assert [call.cached for call in engine.calls] == hits and not unlike(replayed)


def test_a_shape_that_says_nothing_of_its_prefix_is_marked(tmp_path, engine):
    summary, replayed = replay(write(tmp_path, [older_shape(0, 50), older_shape(1, 900)]), engine)
    assert (unlike(replayed), summary["unlike"]) == (["1"], {"cache": 1})
    assert any("replay at both engines" in warning for warning in summary["warnings"])


@pytest.mark.parametrize("mode", ["shape", "full"])
def test_hits_from_before_the_recording_are_marked_and_a_lost_cache_is_not(tmp_path, mode):
    def turn(number, tokens, cached):
        body = {"prompt": list(range(tokens))}
        fields = {"mode": mode, "at": number / 50, "endpoint": "/v1/completions", "body": body}
        return request(number, range(tokens), cached_tokens=cached, **fields)

    write(tmp_path, [turn(0, 2000, 1792), turn(1, 2400, 2000)])
    with modelled_engine() as engine:
        engine.handler._blocks = lambda ids, salt: []  # its cache is off
        assert unlike(replay(tmp_path, engine, "--concurrency", 1)[1]) == ["0"]


@pytest.mark.parametrize(("temperature", "marked"), [(0, []), (1, ["1"])])
def test_hits_on_a_sampled_answer_are_marked(tmp_path, engine, temperature, marked):
    body = {"messages": [{"content": "a"}], "temperature": temperature}
    first = request(0, range(100), range(100, 900), body=body)
    write(tmp_path, [first, request(1, range(950), at=0.02, cached_tokens=896)])
    assert unlike(replay(tmp_path, engine)[1]) == marked


def test_marks_are_keyed_and_pass_over_what_the_model_never_sees():
    def marks(billing, key=b"k"):
        system = b'[{"text": "x-anthropic-billing-header: %d"}, {"text": "Be brief."}]' % billing
        return mark_text(b'{"system": %b}' % system, key=key)

    assert marks(1) == marks(2) != marks(1, key=b"another")
    assert mark_text(b'{"messages": ' + b"[" * 5000, key=b"k") == b""
