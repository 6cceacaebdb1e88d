import asyncio
import json
import time
from itertools import pairwise

import pytest

from everytoken import traces
from everytoken.drive.replay.captured import Captured
from everytoken.drive.replay.options import Skip
from everytoken.store.replayed import read_replayed
from tests.replay.engine import modelled_engine
from tests.replay.recordings import SECRET, converse, post, replay, request, write
from tests.support.command import everytoken
from tests.support.fake_engine import DONE, FakeEngine, role, token
from tests.support.proxy import proxy_in_a_thread

HELLO = [{"role": "user", "content": "Hello " * 9}]
LOOSE_GATE = """
base = "service"
[limits]
negligible_s = 60
negligible_tpot_s = 60
throughput_drop = 1
"""


@pytest.fixture(scope="module", params=["shape", "full"])
def recorded(request, tmp_path_factory):
    """Three conversations that share a system prompt, and a request on each other route."""
    run, mode = tmp_path_factory.mktemp("recorded"), request.param
    flags = ("--trace-dir", run, "--capture", mode, "--tenant", "header:x-team")
    with modelled_engine() as engine, proxy_in_a_thread(engine.url, *flags, env=SECRET) as proxy:
        for name in "abc":
            questions = [f"{name}{turn}? " * (turn + 3) for turn in range(4)]
            converse(proxy.url, questions, session=name, x_team="blue")
        post(proxy.url, "/v1/completions", {"model": "m", "prompt": "Once " * 20})
        post(proxy.url, "/v1/responses", {"model": "m", "stream": True, "input": HELLO})
        post(proxy.url, "/v1/messages", {"model": "m", "stream": True, "messages": HELLO * 2})
    return run, mode, engine.handler.served


def test_a_replay_rebuilds_lengths_and_cache_hits(recorded, engine, tmp_path):
    run, mode, before = recorded
    summary, replayed = replay(run, engine, "--concurrency", 1, out=tmp_path / "first")
    after = engine.handler.served

    def figures(calls):
        return [(len(call.prompt), len(call.output), call.cached) for call in calls]

    assert figures(after[:-1]) == figures(before[:-1])
    assert figures(after)[-1][:2] == figures(before)[-1][:2]
    assert before[3].cached > len(before[2].prompt)  # so the answers are among the hits
    originals = sorted(traces.read(run), key=lambda trace: trace.started_at)
    for old, new in zip(originals, replayed, strict=True):
        assert (new.replay_of, new.capture, new.outcome) == (old.id, mode, "ok")
        assert (new.tenant, new.session, new.model) == (old.tenant, old.session, old.model)
        assert mode == "shape" or (new.endpoint, new.fingerprint) == (old.endpoint, old.fingerprint)
    assert summary["without_ids"] == (mode == "shape")
    assert summary["fidelity"]["cached_tokens"]["recorded"] > 100
    assert not summary["warnings"]
    assert json.loads((tmp_path / "first/replay.json").read_text()) == summary

    again, _ = replay(run, engine, "--concurrency", 1, out=tmp_path / "second")
    assert [call.body for call in after[15:]] == [call.body for call in after[:15]]
    assert "flatters" in again["warnings"][0]
    if mode == "full":
        assert [call.prompt for call in after[:15]] == [call.prompt for call in before]


def test_a_selection_is_replayed_alone(recorded, engine, tmp_path):
    summary, _ = replay(recorded[0], engine, "--tenant", "blue", "--speed", 50, out=tmp_path)
    assert (summary["requests"], summary["sent"]) == (12, 12)


def test_export_to_mooncake_and_back_keeps_the_reuse(recorded, engine, tmp_path):
    run, _, before = recorded
    file, block = tmp_path / "trace.jsonl", ("--block-tokens", 32)
    assert everytoken("export", run, "--format", "mooncake", "--out", file, *block).code == 0
    sizes = {}
    for line in map(json.loads, file.read_text().splitlines()):
        assert list(line) == ["timestamp", "input_length", "output_length", "hash_ids"]
        for at, number in enumerate(line["hash_ids"]):
            size = min(32, line["input_length"] - 32 * at)
            assert 0 < size == sizes.setdefault(number, size)
    flags = ("--out", tmp_path / "out", "--concurrency", 1, *block)
    assert everytoken("replay", file, engine.url, *flags).code == 0
    after = engine.handler.served
    assert [len(call.prompt) for call in after] == [len(call.prompt) for call in before]
    for earlier, call in pairwise(after[:4]):
        assert call.cached == len(earlier.prompt) // 32 * 32


def test_times_pauses_and_order_are_kept(tmp_path):
    """Only lower bounds: a busy machine can make anything later."""
    write(
        tmp_path,
        [  # as a proxy stores them, by their ends
            request("alone", at=1.6),
            request("first", at=0, duration_s=0.2, session="s"),
            request("left", at=0.6, duration_s=0.4, session="s"),
            request("right", at=0.6001, duration_s=0.2, session="s"),
            request("last", at=1.2, session="s"),
        ],
    )
    both_open = asyncio.Event()

    async def answer(call):
        name = call.json["messages"][0]["content"]
        if name == "right":
            both_open.set()
        await (both_open.wait() if name == "left" else asyncio.sleep(0.3))
        await call.stream(role(), token("Hi", finish="stop"), DONE)

    with FakeEngine(answer) as engine:
        began_at = time.time()
        _, replayed = replay(tmp_path, engine, "--speed", 2, "--timeout", 30)
    sent = {trace.replay_of: trace for trace in replayed}

    def end(name):
        return sent[name].started_at + sent[name].duration_s

    assert all(trace.outcome == "ok" for trace in replayed)
    assert sent["alone"].started_at - began_at > 0.8
    assert sent["left"].started_at - end("first") > 0.19
    assert sent["last"].started_at > max(end("left") + 0.09, end("right"))
    assert sent["last"].labels == {"replay_load": "speed=2"}
    assert {call.headers.get("x-session-id") for call in engine.calls} == {"s", None}


def test_a_quicker_engine_brings_the_next_turn_forward(tmp_path, engine):
    turns = [request(n, at=3600 * n, duration_s=3599.9, session="s") for n in range(3)]
    assert replay(write(tmp_path, turns), engine)[0]["sent"] == 3


def test_concurrency_is_held_and_ignores_times(tmp_path):
    write(tmp_path, [request(n, at=3600 * n) for n in range(12)])
    with modelled_engine(prefill_s=0.2) as engine:
        _, replayed = replay(tmp_path, engine, "--concurrency", 3)
    spans = [(trace.started_at, trace.started_at + trace.duration_s - 0.01) for trace in replayed]
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) == 3


def picture(url):
    return {"messages": [{"content": [{"type": "image_url", "image_url": {"url": url}}]}]}


def test_what_would_reach_beyond_the_engine_is_skipped(tmp_path, engine):
    url = f"{engine.url}/cat.png"  # the modelled engine fetches nothing
    call = {"type": "tool_use", "input": {"url": url}}
    bodies = [
        (Skip.TOOLS, {"input": "a", "tools": [{"type": "mcp", "server_label": "x"}]}),
        (Skip.TOOLS, {"messages": HELLO, "tools": [{"type": "web_search_20250305"}]}),
        (Skip.TOOLS, {"messages": HELLO, "web_search_options": {}}),
        (Skip.URLS, picture(url)),
        (Skip.URLS, picture(f"file://{tmp_path}/cat.png")),
        (Skip.URLS, {"input": [{"content": [{"type": "input_image", "image_url": url}]}]}),
        (Skip.URLS, {"messages": [{"content": [{"source": {"type": "url", "url": url}}]}]}),
        (Skip.STORED, {"input": "a", "previous_response_id": "resp_1"}),
        (Skip.STORED, {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        (None, picture("data:image/png;base64,AAAA")),
        (None, {"messages": [{"content": [call]}, {"content": f"Read {url}"}]}),
        (None, {"messages": HELLO, "tools": [{"type": "function"}, {"name": "own"}]}),
        (None, {"messages": [{"content": [{"type": ["odd"]}]}], "previous_response_id": None}),
    ]
    dropped = request("dropped", is_dropped=True)
    write(tmp_path, [dropped, *(request(n, body=body) for n, (_, body) in enumerate(bodies))])
    summary, replayed = replay(tmp_path, engine)
    assert {int(t.replay_of) for t in replayed} == {n for n, (s, _) in enumerate(bodies) if not s}
    assert summary["skipped"] == {"tools": 3, "urls": 4, "stored": 2, "no_body": 1}
    summary, _ = replay(tmp_path, engine, "--allow-tools", "--allow-urls", out="allowed")
    assert summary["skipped"] == {"stored": 2, "no_body": 1}


def test_a_body_goes_as_it_was_with_the_key_of_the_environment(tmp_path, engine, monkeypatch):
    entry, content = request("a")
    content.body = b'{ "model": "m",\n "messages": [{"content": "\\u00e9"}], "top_p": 1.00 }'
    monkeypatch.setenv("OPENAI_API_KEY", "sk-HUSH")
    summary, _ = replay(write(tmp_path, [(entry, content)]), engine)
    assert engine.calls[0].body.startswith(content.body[:-1])
    assert engine.calls[0].headers["authorization"] == "Bearer sk-HUSH"
    assert "--greedy" in summary["notes"][0]
    assert not any(b"HUSH" in file.read_bytes() for file in (tmp_path / "out").iterdir())


def test_greedy_and_another_model(tmp_path, engine):
    body = {"model": "old", "messages": HELLO, "temperature": 0.7, "n": 3}
    write(tmp_path, [request("a", body=body, model="old")])
    everytoken("replay", tmp_path, engine.url, "--out", tmp_path / "x").refused(
        "not old", "--model"
    )
    summary, (trace,) = replay(tmp_path, engine, "--greedy", "--model", "m")
    assert engine.calls[0].json.items() >= {"model": "m", "temperature": 0, "n": 1}.items()
    assert (trace.model, trace.labels["replay_model"], summary["notes"]) == ("old", "m", [])


def test_a_client_that_left_leaves_again(tmp_path):
    async def hang(call):
        await call.start()
        if call.json["messages"][0]["content"] == "midway":
            for event in (role(), *[token("a")] * 4):
                await call.send(event)
                await asyncio.sleep(0.01)  # a read each, so the last take the relay's shortcut
        await asyncio.Event().wait()

    midway = request("midway", output=[7] * 4, outcome="cancelled", duration_s=3600)
    early = request("early", output=[], outcome="cancelled", duration_s=0.1)
    with FakeEngine(hang) as engine:
        _, replayed = replay(write(tmp_path, [midway, early]), engine)
    ends = {trace.replay_of: (trace.outcome, trace.output_tokens) for trace in replayed}
    assert ends == {"midway": ("cancelled", 4), "early": ("cancelled", 0)}


def test_an_engines_faults_are_traced_and_the_replay_goes_on(tmp_path):
    async def fail(call):
        name = call.json["messages"][0]["content"]
        if name == "engine_error":
            return await call.reply({"error": {}}, 500)
        await call.start()
        await call.send(role(), token("a"))
        await asyncio.Event().wait() if name == "timeout" else call.die()

    names = ("engine_error", "truncated", "timeout")
    with FakeEngine(fail) as engine:
        summary, replayed = replay(write(tmp_path, map(request, names)), engine, "--timeout", 2)
    assert all(trace.outcome == trace.replay_of for trace in replayed)
    assert len(summary["warnings"]) >= 3


def test_a_replayer_that_falls_behind_says_so(tmp_path, engine, monkeypatch):
    prepare = Captured.prepare
    monkeypatch.setattr(Captured, "prepare", lambda *a, **k: time.sleep(0.1) or prepare(*a, **k))
    summary, _ = replay(write(tmp_path, map(request, "abc")), engine)
    assert not summary["kept_up"] and "could not keep up" in summary["warnings"][-1]
    assert not read_replayed(tmp_path / "out").kept_up


def test_what_cannot_be_replayed_is_named(tmp_path, engine):
    def refused(*arguments, run=tmp_path, url=engine.url, out=tmp_path / "out"):
        everytoken("replay", run, url, "--out", out, *arguments[1:]).refused(arguments[0])

    refused("--capture")
    refused("no such file", run=tmp_path / "absent")
    write(tmp_path, [request("a")])
    refused("not a URL", url="candidate:8000")
    refused("of tenant 'nobody'", "--tenant", "nobody")
    refused("above 0", "--speed", "nan")
    refused("--concurrency", "--speed", 2, "--concurrency", 2)
    refused("--slo-ttft", "--find-capacity")
    refused("--sample of 1e-09", "--sample", 1e-9)
    refused("is not NAME:VALUE", "--header", "Bearer sk-1")
    refused("is not NAME:VALUE", "--header", "a:b\r\nc:d")
    refused("cannot set Content-Length", "--header", "Content-Length: 1")
    refused("is for a Mooncake trace", "--time-unit", "s")
    refused("is for shapes", "--scale", 0.5)
    replay(tmp_path, engine)
    refused("holds a run already")
    engine.stop()
    refused("cannot reach", out=tmp_path / "other")
    engine.start()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shape", "full"])
def test_compare_judges_a_replay_against_its_recording(tmp_path, mode):
    """Speed is left out, since the machine may be busy."""
    gate, run = tmp_path / "gate.toml", tmp_path / "prod"
    gate.write_text(LOOSE_GATE)
    flags = ("--trace-dir", run, "--capture", mode)
    with modelled_engine(answer_tokens=3) as engine:
        with proxy_in_a_thread(engine.url, *flags, env=SECRET) as proxy:
            converse(proxy.url, map(str, range(24)))
        replay(run, engine, "--concurrency", 1, out=tmp_path / "same")
        model = engine.handler

        async def fail_some(call):
            is_long = len(call.body) > len(engine.calls[36].body)
            await (call.reply({"error": {}}, 500) if is_long else model(call))

        engine.handler = fail_some
        replay(run, engine, "--concurrency", 1, out=tmp_path / "broken")
    same, broken = (
        everytoken("compare", run, tmp_path / name, "--gate", gate, "--json").json
        for name in ("same", "broken")
    )
    assert (same["verdict"], same["paired_by"]) == ("pass", "replay_of"), same["summary"]
    assert broken["verdict"] == "fail"
