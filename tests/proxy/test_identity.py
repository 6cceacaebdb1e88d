"""Tenants, sessions, labels, and what the engine says of a request."""

import json
from functools import partial

import msgspec
import pytest

from everytoken.errors import UserError
from everytoken.meter.record import Record
from everytoken.relay.headers import ensure_request_id
from everytoken.relay.identity import Identity, parse_labels, parse_tenant
from everytoken.relay.secret import load_secret
from everytoken.store.usage import Usage, billed_for
from everytoken.wire.request import CHAT, MESSAGES, RESPONSES, read_request
from tests.proxy.recordings import Recording, replay
from tests.proxy.rig import ASK, eventually
from tests.support.fake_engine import DONE, chat_event, event, role, token


async def log_line(rig, response):
    def lines():
        found = (
            line
            for line in rig.proxy.log().splitlines()
            if response.headers["x-request-id"] in line
        )
        return [json.loads(line) for line in found]

    return (await eventually(lines))[0]


async def test_nothing_is_kept_of_who_asked_unless_the_operator_says_so(rig):
    response = await rig.post(f"/sessions/s1{CHAT}", {"x-session-id": "s2"}, user="ann")
    record = await rig.record(response)
    assert (record["tenant"], record["session"], record["labels"]) == (None, None, None)
    assert (record["endpoint"], rig.engine.calls[0].target) == (CHAT, CHAT)
    assert record["engine"] == {"name": "vllm", "version": "0.18.1"} and record["instance"]
    assert not any("tenant" in sample.name for sample in rig.proxy.samples())


async def test_a_tenant_a_session_and_labels_reach_the_trace_the_log_and_the_counters(new_rig):
    rig = await new_rig("--tenant", "header:X-Team", "--label", "replica=a", "--label", "build=1=2")
    response = await rig.post(headers={"x-team": "équipe".encode(), "x-session-id": "s 1"})
    whose = {"tenant": "équipe", "session": "s 1", "labels": {"replica": "a", "build": "1=2"}}
    assert whose.items() <= (await rig.record(response)).items()
    assert whose.items() <= (await log_line(rig, response)).items()
    assert rig.metric("tenant_output_tokens_total", tenant="équipe") == 2
    in_path = await rig.post(f"/sessions/a%2Fb{CHAT}", {"x-session-id": "other"})
    assert (await rig.record(in_path))["session"] == "a/b"
    long = [await rig.post(headers={"x-session-id": "s" * 5000 + end}) for end in "ab"]
    sessions = {(await rig.record(response))["session"] for response in long}
    assert [len(session) for session in sessions] == [128, 128]
    assert (await rig.post("/sessions/s/sleep")).status_code == 404


async def test_a_keys_hash_is_shared_by_replicas_with_one_secret_and_the_key_is_kept_nowhere(
    new_rig,
):
    tenants = []
    for secret in ("one", "one", "two"):
        rig = await new_rig("--tenant", "key", env={"EVERYTOKEN_SECRET": secret})
        headers = [
            {"authorization": "Bearer sk-KEY"},
            {"x-api-key": "sk-KEY"},
            {"x-api-key": "b"},
            {},
        ]
        tenants.append([(await rig.record(await rig.post(headers=h)))["tenant"] for h in headers])
        metrics = (await rig.client.get(rig.proxy.metrics_url)).text
        assert "sk-KEY" not in rig.proxy.log() + metrics + json.dumps(rig.records())
    bearer, anthropic, other, keyless = tenants[0]
    assert bearer == anthropic != other and keyless is None
    assert tenants[0] == tenants[1] and bearer != tenants[2][0]


def test_a_secret_is_made_once_and_privately(tmp_path, monkeypatch):
    monkeypatch.delenv("EVERYTOKEN_SECRET", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (secret, notice), (again, _) = load_secret(), load_secret()
    (file,) = (tmp_path / "everytoken").iterdir()
    assert secret == again and len(secret) == 64 and file.stat().st_mode & 0o777 == 0o600
    assert str(file) in notice and "EVERYTOKEN_SECRET" in notice
    monkeypatch.setenv("XDG_STATE_HOME", str(file))
    with pytest.raises(UserError, match="set EVERYTOKEN_SECRET"):
        load_secret()


async def test_the_user_of_each_api(new_rig):
    rig = await new_rig("--tenant", "user")
    for fields in ({"user": "ann"}, {"safety_identifier": "ann"}, {"metadata": {"user_id": "ann"}}):
        assert (await rig.record(await rig.post(**fields)))["tenant"] == "ann"
    odd = await rig.client.post(CHAT, content=b'{"stream":true,"user":"a\\ud800"}')
    assert (await rig.record(odd))["tenant"] == "a?"


async def test_agents_as_they_name_themselves(new_rig):
    def packed(account, session):
        return json.dumps({"device_id": "d1", "account_uuid": account, "session_id": session})

    rig = await new_rig("--tenant", "user")
    for user, headers, whose in [
        (packed("", "s1"), {}, ("d1", "s1")),
        ("user_d1_account__session_s2", {}, ("d1", "s2")),
        (packed("a-1", "s3"), {}, ("a-1", "s3")),
        ("user_d1_account_a-1_session_s4", {}, ("a-1", "s4")),
        (packed("", "s1"), {"X-Claude-Code-Session-Id": "s5"}, ("d1", "s5")),
        ("ann", {"session-id": "s6"}, ("ann", "s6")),
        ("ann", {"session_id": "s7"}, ("ann", "s7")),
        ("ann", {"session_id": "s7", "x-session-id": "s8"}, ("ann", "s8")),
        ('{"team": "a"}', {}, ('{"team": "a"}', None)),
        ("{ann", {}, ("{ann", None)),
    ]:
        record = await rig.record(await rig.post(headers=headers, metadata={"user_id": user}))
        assert (record["tenant"], record["session"]) == whose


@pytest.mark.parametrize("first", [True, False], ids=["usage first", "usage last"])
async def test_embeddings_count_for_their_tenant_and_in_no_other_metric(new_rig, first):
    parts = [("usage", {"prompt_tokens": 11, "total_tokens": 11}), ("data", [[0.5] * 100_000])]
    body = json.dumps(dict(parts if first else parts[::-1])).encode()
    rig = await new_rig("--tenant", "user", handler=lambda call: call.reply(body))
    response = await rig.client.post(
        "/v1/embeddings", json={"model": "m", "input": "a", "user": "ann"}
    )
    assert response.content == body and "return_token_ids" not in rig.engine.calls[0].json
    record = await rig.record(response)
    assert (record["endpoint"], record["prompt_tokens"], record["outcome"]) == (
        "/v1/embeddings",
        11,
        "ok",
    )
    assert rig.metric("tenant_prompt_tokens_total", tenant="ann") == 11
    assert rig.metric("prompt_tokens_total") == rig.metric("requests_total") == 0


async def test_any_route_that_may_run_the_model_is_billed_or_marked(new_rig):
    async def answer(call):
        if "made-up" in call.target:
            return await call.reply({}, status=404)
        usage = {"usage": {"input_tokens": 11, "output_tokens": 3}}
        await call.reply({"text": "hi"} if "audio" in call.target else usage)

    rig = await new_rig(handler=answer)
    await rig.post("/v1/messages/count_tokens")
    for path in ("/v1/responses/compact", "/v1/decisions"):
        record = await rig.record(await rig.post(path))
        assert (record["endpoint"], record["prompt_tokens"], record["output_tokens"]) == (
            path,
            11,
            3,
        )
    sound = await rig.client.post("/v1/audio/transcriptions", files={"file": b"[" * 9000})
    assert sound.status_code == 200
    assert Usage(*billed_for(msgspec.convert(await rig.record(sound), Record))).uncounted == 1
    assert (await rig.record(await rig.post("/v1/made-up")))["endpoint"] == "(other)"
    assert len(rig.records()) == 4


@pytest.mark.parametrize(
    ("name", "is_secret"),
    [
        *(
            (name, True)
            for name in ("sk-proj-a1B2c3D4e5F6g7", "sk-abcdefghijklmnop", "Bearer hush")
        ),
        *((name, True) for name in ("eyJhbGciOiJI.eyJzdWIiOiIx.c2ln", "ann;password=hunter22")),
        *((name, True) for name in ("own-key-of-words", "ann:own-key-of-words")),
        *(
            (name, False)
            for name in ("hf-research-team", "Basic plan", "env=prod", "ann@a.example")
        ),
        ("5f0c1b1e-8c1d-4b6a-9a55-0d6f2f1c7e11", False),
    ],
)
def test_a_name_that_is_a_credential_is_kept_as_a_keys_hash(name, is_secret):
    headers = [(header, name.encode()) for header in (b"x-team", b"x-session-id")]
    headers.append((b"x-api-key", b"own-key-of-words"))
    proxy = partial(Identity, secret=b"s", keeps_sessions=True)
    hashed = proxy(tenant_source="key").tenant_of_headers([(b"authorization", name.encode())])
    assert {hashed if is_secret else name} == {
        proxy(tenant_source="header:x-team").tenant_of_headers(headers),
        proxy(tenant_source="user").tenant_of_user(name, headers),
        proxy().session(headers, None),
    }
    assert not is_secret or ensure_request_id([(b"x-request-id", name.encode()), *headers]) != name


@pytest.mark.parametrize(
    ("key", "name", "is_kept"),
    [
        (b"abc", "abc", False),
        (b"hunter2", "myhunter2s", False),
        (b"plainkey", "aplainkey", False),
        (b"swordfi", "team-swordfi2", False),
        (b"test", "tests", True),
        (b"a", "team-a", True),
    ],
)
def test_a_short_key_is_no_name_either(key, name, is_kept):
    headers = [(b"authorization", b"Bearer " + key), (b"x-team", name.encode())]
    tenant = Identity(secret=b"s", tenant_source="header:x-team").tenant_of_headers(headers)
    assert (tenant == name) == is_kept


@pytest.mark.parametrize(
    "source", ["header", "header:", "header:a b", "team", "header:Authorization"]
)
def test_a_bad_tenant_is_refused(source):
    with pytest.raises(UserError, match="--tenant"):
        parse_tenant(source)


@pytest.mark.parametrize(
    "labels", [["a"], ["a="], ["=b"], ["a b=c"], ["a=\n"], ["a=1", "a=2"], ["a=sk-a1B2c3D4e5F6g7"]]
)
def test_a_bad_label_is_refused(labels):
    with pytest.raises(UserError, match="--label"):
        parse_labels(labels)


def fingerprint(path=CHAT, **fields):
    body = json.dumps({**ASK, **fields}, sort_keys=bool(fields), indent=len(fields)).encode()
    return read_request(path, body, hash_prompt=True).fingerprint


def test_the_fingerprint_changes_with_what_decides_the_answer_and_with_nothing_else():
    deciding = {"model": "n", "tools": [{}], "system": "s", "instructions": "i", "temperature": 0.5}
    others = {fingerprint(**{key: value}) for key, value in deciding.items()}
    same = fingerprint(user="ann")
    assert len(others | {same, fingerprint(MESSAGES, user="ann")}) == len(deciding) + 2
    assert same == fingerprint(stream=False, stream_options={}, return_token_ids=True, seed=None)


CHAT_USAGE = {
    "prompt_tokens": 9,
    "completion_tokens": 1,
    "prompt_tokens_details": {"cached_tokens": 4},
}
QUEUE = {"metrics": {"queue_time_ms": 1500.0}}
RESPONSE = {"usage": {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 4}}, **QUEUE}
MESSAGE = {"usage": {"input_tokens": 5, "cache_read_input_tokens": 4}}


@pytest.mark.parametrize(
    ("path", "stream", "queue_s"),
    [
        (
            CHAT,
            role() + token("a", finish="stop") + chat_event([], usage=CHAT_USAGE, **QUEUE) + DONE,
            1.5,
        ),
        (RESPONSES, event({"type": "response.completed", "response": RESPONSE}), 1.5),
        (MESSAGES, event({"type": "message_start", "message": MESSAGE}), None),
    ],
    ids=["chat", "responses", "messages"],
)
def test_cached_tokens_and_queue_time_are_kept(path, stream, queue_s):
    _, record = replay(path, b'{"stream":true}', [stream])
    assert (record.prompt_tokens, record.cached_tokens, record.queue_s) == (9, 4, queue_s)


async def test_spans_say_whose_chat_it_was_on_every_api(new_rig):
    flags = ("--tenant", "user", "--label", "replica=a")
    rig = await new_rig(*flags, env={"OTEL_TRACES_EXPORTER": "console"}, process=True)
    for path in (MESSAGES, RESPONSES):
        answer = Recording(f"vllm-0.35.0/{path.removeprefix('/v1/')}_stream").response
        rig.engine.handler = lambda call, answer=answer: call.stream(answer)
        await rig.post(path, {"x-session-id": "s"}, user="ann")
    rig.proxy.process.terminate()
    assert rig.proxy.process.wait(60) == 0
    said = {"gen_ai.operation.name": "chat", "gen_ai.conversation.id": "s"}
    said |= {"everytoken.tenant": "ann", "everytoken.label.replica": "a"}
    assert [rig.proxy.log().count(f'"{key}": "{value}"') for key, value in said.items()] == [2] * 4
