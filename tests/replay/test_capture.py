"""Through the real proxy, before a modelled engine."""

import json
import pickle
import threading
from pathlib import Path

import httpx
import pytest
from prometheus_client import CollectorRegistry

from everytoken import traces
from everytoken.capture import recorder
from everytoken.capture.lens import CaptureLens
from everytoken.capture.store import Store
from everytoken.meter.facts import Facts
from everytoken.meter.timeline import Timeline
from everytoken.wire.request import read_request
from tests.replay.engine import logprob_of, modelled_engine
from tests.replay.recordings import CHAT, SECRET, converse, post, read, spelt
from tests.support.command import everytoken
from tests.support.proxy import proxy_in_a_thread
from tests.traces.test_trace_writer import wait_for

MESSAGES = [{"role": "user", "content": "The password is tangerine. " * 5}]
REQUESTS = [
    (route, {"model": "m", "stream": stream, **fields})
    for stream in (True, False)
    for route, fields in {
        CHAT: {"messages": MESSAGES},
        "/v1/completions": {"prompt": MESSAGES[0]["content"]},
        "/v1/responses": {"input": MESSAGES, "include": ["reasoning.encrypted_content"]},
    }.items()
]
STREAMS = Path(__file__).parents[1] / "proxy/streams"


def capturing(engine, run, *flags, env=SECRET):
    return proxy_in_a_thread(engine.url, "--trace-dir", run, "--capture", *flags, env=env)


def test_episodes_have_the_engines_ids_and_the_client_sees_no_change(engine, tmp_path):
    own_logprobs = (CHAT, {"model": "m", "stream": True, "messages": MESSAGES, "logprobs": True})
    requests = [*REQUESTS, own_logprobs]
    direct = [post(engine.url, route, body).content for route, body in requests]
    with capturing(engine, tmp_path, "full", "--capture-logprobs") as proxy:
        assert [post(proxy.url, route, body).content for route, body in requests] == direct
        converse(proxy.url, ["One?", "Two?", "Three?"], session="talk")
    *singles, talk = traces.episodes(tmp_path)
    served = engine.handler.served
    for episode, call in zip(singles, served[: len(requests)], strict=True):
        (segment,) = episode.segments
        assert episode.complete
        assert segment.token_ids == call.prompt + call.output
        assert segment.logprobs == [None] * len(call.prompt) + list(map(logprob_of, call.output))
    (segment,) = talk.segments
    assert segment.token_ids == served[-1].prompt + served[-1].output
    trained = [t for t, mask in zip(segment.token_ids, segment.loss_mask, strict=True) if mask]
    assert trained == [token for call in served[-3:] for token in call.output]
    assert {trace.capture for trace in traces.read(tmp_path)} == {"full"}


def test_shape_keeps_no_text_and_no_id_and_its_hashes_are_keyed(engine, tmp_path):
    route, body = REQUESTS[0]
    for run, secret in (("a", "one"), ("b", "one"), ("c", "two")):
        env = {"EVERYTOKEN_SECRET": secret * 12}
        with capturing(engine, tmp_path / run, "shape", env=env) as proxy:
            post(proxy.url, route, body)
            post(proxy.url, route, body | {"cache_salt": "mine"})
            post(proxy.url, *REQUESTS[2])
    (entry, first), (_, salted), (_, responded) = read(tmp_path / "a")
    call = engine.handler.served[0]
    assert first.prompt_lengths == [entry.prompt_tokens] == [len(call.prompt)]
    assert len(first.hashes[0]) == 8 * (len(call.prompt + call.output) // 16)
    assert not (first.body or first.prompts or first.outputs or first.logprobs or first.scope)
    assert first.hashes == responded.hashes == read(tmp_path / "b")[0][1].hashes
    for other in (salted, read(tmp_path / "c")[0][1]):
        assert other.hashes[0][:8] != first.hashes[0][:8]


def test_full_keeps_the_body_and_no_key_and_a_tenant_can_be_purged(engine, tmp_path):
    tool = {"type": "mcp", "server_label": "x", "authorization": "HUSH"}
    with capturing(engine, tmp_path, "full", "--tenant", "header:x-team") as proxy:
        sent = post(proxy.url, *REQUESTS[0], x_team="a", authorization="Bearer HUSH")
        route, body = REQUESTS[2]
        post(proxy.url, route, body | {"tools": [tool]}, x_team="b")
        with httpx.Client(base_url=proxy.admin_url, trust_env=False) as client:
            pages = ("requests", f"timeline?request={sent.headers['x-request-id']}")
            inspector = [client.get(f"/api/{page}").raise_for_status().text for page in pages]
    (_, plain), (_, with_tool) = read(tmp_path)
    assert plain.body == sent.request.content
    assert plain.prompts == [spelt(engine.handler.served[0].prompt)]
    assert json.loads(with_tool.body)["tools"] == [{"type": "mcp", "server_label": "x"}]
    for text in inspector:
        assert "tangerine" not in text and plain.prompts[0][:60].decode() not in text
    assert everytoken("purge", tmp_path, "--tenant", "a").out.startswith("Erased 1 captured")
    assert [entry.tenant for entry, _ in read(tmp_path)] == ["b"]
    assert [trace.tenant for trace in traces.read(tmp_path)] == ["b"]


def test_full_keeps_salts_and_secret_names_apart_without_keeping_them(
    engine, tmp_path, monkeypatch
):
    (route, body), key = REQUESTS[0], "sk-HUSH1a2b3c4d5e6f"
    body = body | {"messages": [{"role": "user", "content": "Caf\u00e9. " * 20}], "user": key}
    with capturing(engine, tmp_path, "full", "--tenant", "user") as proxy:
        for salt in ("HUSH one", "HUSH two", "HUSH one", None):
            post(proxy.url, route, body | {"cache_salt": salt}, x_request_id=key)
    kept, recorded = read(tmp_path), list(traces.read(tmp_path))
    assert "HUSH" not in str((kept, recorded))
    assert not any(entry.is_scrubbed for entry, _ in kept)
    assert {json.loads(content.body)["user"] for _, content in kept} == {recorded[0].tenant}
    hashes = {read_request(route, c.body, hash_prompt=True).prompt_hash for _, c in kept}
    assert hashes == {recorded[0].prompt_hash}
    with modelled_engine() as other:
        out = tmp_path.with_name(f"{tmp_path.name}-replay")
        assert everytoken("replay", tmp_path, other.url, "--concurrency", 1, "--out", out).code == 0
    for served in (engine.handler.served, other.handler.served):
        assert [call.cached > 0 for call in served[-4:]] == [False, False, True, False]
    monkeypatch.setenv("EVERYTOKEN_SECRET", SECRET["EVERYTOKEN_SECRET"])
    assert everytoken("purge", tmp_path, "--tenant", key).out.startswith("Erased 4 captured")


@pytest.mark.parametrize("mode", ["shape", "full"])
def test_no_key_is_kept_as_a_model_a_route_or_a_setting(engine, tmp_path, mode):
    (route, body), own = REQUESTS[0], "plain+HUSH/word1"
    serving = capturing(engine, tmp_path, mode, "--request-log")
    with serving as proxy, httpx.Client(trust_env=False) as client:
        client.headers["authorization"] = f"Bearer {own}"
        for name in (own, "sk-HUSH1a2b3c4d5e6f", "https://a:HUSH@h/x", "hf-research-team/x"):
            text = json.dumps(body | {"model": name, "any_model": True, "x": [{"a": own}]})
            for spelt_as in (text, text.replace("+", "\\u002b")):
                assert client.post(proxy.url + route, content=spelt_as).status_code == 200
            client.post(f"{proxy.url}/v1/models/{name}", json={})
        wait_for(lambda: "/v1/models/hf-research-team/x" in proxy.log())
        log = proxy.log()
    kept = read(tmp_path)
    assert len(kept) == 8 and "HUSH" not in str((kept, list(traces.read(tmp_path)), log))
    assert "hf-research-team/x" in str(kept)


@pytest.mark.parametrize("mode", ["shape", "full"])
def test_images_of_one_size_share_only_what_comes_before_them(tmp_path, monkeypatch, mode):
    monkeypatch.setattr("tests.replay.engine.template", lambda _: [*range(32), *[99] * 64, 5])
    with modelled_engine() as engine, capturing(engine, tmp_path, mode) as proxy:
        for name in ("cat", "dog", "cat"):
            part = {"type": "image_url", "image_url": {"url": f"https://h/i?signature={name}"}}
            post(proxy.url, CHAT, {"model": "m", "messages": [{"content": [part]}]})
    exported = everytoken("export", tmp_path, "--format", "mooncake", "--block-tokens", 32).out
    cat, dog, again = (json.loads(line)["hash_ids"][:3] for line in exported.splitlines())
    assert cat == again == [0, 1, 2] and set(dog) & set(cat) == {0}


def test_strangers_are_not_captured_and_what_a_replay_needs_is(engine, tmp_path):
    model = engine.handler

    async def guard(call):
        if "overloaded" in call.json:  # a gateway, which answers before it looks at the key
            return await call.reply({}, 502)
        await (model(call) if "authorization" in call.headers else call.reply({}, 401))

    engine.handler, (route, body) = guard, REQUESTS[0]
    with capturing(engine, tmp_path, "full", "--tenant", "header:x-team") as proxy:
        post(proxy.url, route, body | {"priority": -2}, authorization="Bearer k")
        post(proxy.url, route, body, authorization="Bearer k", x_vllm_priority="3")
        post(proxy.url, route, body)
        for key in (None, "Bearer k"):
            post(proxy.url, route, body | {"overloaded": True}, authorization=key)
    kept = [(e.status, e.priority, e.priority_in_header) for e, _ in read(tmp_path)]
    assert kept == [(200, -2, False), (200, 3, True), (502, None, False)]
    assert {entry.tenant_source for entry, _ in read(tmp_path)} == {"header:x-team"}
    assert len(list(traces.read(tmp_path))) == 5


def test_an_engine_that_refuses_logprobs_still_answers(tmp_path):
    with modelled_engine() as engine:
        model = engine.handler

        async def refuse(call):
            if "logprobs" in call.json:
                return await call.reply({"error": {"message": "logprobs are off"}}, 400)
            await model(call)

        engine.handler = refuse
        with capturing(engine, tmp_path, "full", "--capture-logprobs") as proxy:
            assert post(proxy.url, *REQUESTS[0]).status_code == 200
    (episode,) = traces.episodes(tmp_path)
    assert [gap.cause for gap in episode.gaps] == ["no_logprobs"]
    assert episode.segments[0].token_ids == model.served[0].prompt + model.served[0].output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--capture", "full"], "--trace-dir"),
        (["--capture", "shape", "--trace-dir", "x", "--capture-logprobs"], "--capture full"),
        (["--capture", "full", "--trace-dir", "x", "--capture-max-age", "soon"], "such as 7d"),
        (["--capture-max-age", "1d"], "--capture"),
    ],
)
def test_options_that_make_no_sense(flags, message, tmp_path, monkeypatch, engine):
    monkeypatch.chdir(tmp_path)
    everytoken("serve", "--upstream", engine.url, *flags).refused(message)


@pytest.mark.parametrize("name", ["vllm-0.18.1/qwen3_coder", "vllm-0.35.0/hermes"])
def test_real_logprobs_are_found_and_blanked(name):
    body = b'{"messages":[],"stream":true}'
    added, lens = CaptureLens(wants_logprobs=True).asks(read_request(CHAT, body), body)
    assert added == b'"logprobs":true'
    lens, found = pickle.loads(pickle.dumps(lens)), []
    for line in (STREAMS / f"{name}_reason_logprobs.response.sse").read_bytes().splitlines():
        if line.startswith(b"data: {"):
            expected = json.loads(line[6:])
            text, finding = lens.reads(line[6:])
            given = [choice.get("logprobs") or {"content": []} for choice in expected["choices"]]
            sampled = [token["logprob"] for one in given for token in one["content"]]
            assert list(finding.logprobs.get(0, ())) == sampled
            found += sampled
            for choice in expected["choices"]:
                choice["logprobs"] = None
            assert json.loads(text) == expected
    assert len(found) == 2


def test_a_stuck_disk_holds_up_nobody_and_drops_are_counted(tmp_path, monkeypatch):
    freed, append = threading.Event(), Store.append
    monkeypatch.setattr(Store, "append", lambda *call: freed.wait() and append(*call))
    monkeypatch.setattr(recorder, "_HELD_BYTES", 2500)
    registry, limits = CollectorRegistry(), {"max_bytes": 1 << 20, "max_age_s": None}
    observer = recorder.Recorder(
        tmp_path, mode="full", logprobs=False, secret=b"s", registry=registry, **limits
    )
    body = json.dumps({"prompt": "x" * 980}).encode()
    for number in range(5):
        facts = Facts(id=str(number), endpoint=CHAT, started_at=number, session="s")
        timeline = Timeline(facts, lambda: 0)
        observer.opened(timeline, [])
        facts.witness.saw_request(facts.request, body, facts.witness.lens)
        observer.ended(timeline.snapshot())
    freed.set()
    observer.close()
    dropped = registry.get_sample_value("everytoken_captures_dropped_total", {"reason": "memory"})
    assert (registry.get_sample_value("everytoken_captures_written_total"), dropped) == (2, 3)
    kept = [(entry.turn, content is not None) for entry, content in read(tmp_path)]
    assert kept == [(0, True), (1, True), (2, False), (3, False), (4, False)]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"top_logprobs": 2}),
        (CHAT, {"use_beam_search": True}),
        ("/v1/completions", {"echo": True}),
        ("/v1/completions", {"logprobs": 0}),
        ("/v1/responses", {"background": True}),
        ("/v1/messages", {}),
    ],
)
def test_nothing_is_asked_for_where_it_would_change_the_answer(route, fields):
    body = json.dumps(fields).encode()
    added, lens = CaptureLens(wants_logprobs=True).asks(read_request(route, body), body)
    assert (added, lens.hides_logprobs) == (b"", False)
