"""What a trace says of an answer's words: its tool calls, its digest and its sketch."""

import json
import random

import msgspec
import pytest

from benchmarks.mutations import spelling
from benchmarks.mutations.reply import Call, Reply, tokens_of
from everytoken.meter.answer import key_in, key_of, likeness
from everytoken.meter.facts import Facts
from everytoken.meter.tap import Tap
from everytoken.meter.timeline import Timeline
from everytoken.wire.negotiation import Negotiation
from everytoken.wire.reader import Reader
from everytoken.wire.reading import MAX_SAID_BYTES
from everytoken.wire.request import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    Added,
    read_request,
)
from tests.proxy.recordings import WITHOUT_IDS, Recording

SCHEMA = {"type": "object", "required": ["path"]}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
    RESPONSES: [{"type": "function", "name": "read", "parameters": SCHEMA}],
    MESSAGES: [{"name": "read", "input_schema": SCHEMA}],
}
WAYS = [(route, stream) for route in TOOLS for stream in (True, False)]
TEXT = tokens_of('She said "héllo"\n\tto 世界 \\ twice.')


def measured(route, body, answer, *, secret=b"s", shortcut=False):
    """`answer` is a list of a stream's reads, or the whole body."""
    facts = Facts(id="id", endpoint=route, started_at=0.0, answer_key=secret and key_of(secret))
    facts.request = request = read_request(route, body, hash_prompt=True)
    timeline = Timeline(facts, lambda: 0)
    reader = Reader(request, Added(), always_ids=True)
    tap = Tap(timeline, reader, negotiation=Negotiation(), max_event_bytes=1 << 26)
    taken = 0
    for read in answer if isinstance(answer, list) else ():
        take = tap.shortcut(lambda chunk: None) if shortcut else None
        if take and take(b"%x\r\n%b\r\n" % (len(read), read), 0):
            taken += 1
        else:
            tap.feed(read, 0)
    assert taken > 3 or not shortcut
    if not isinstance(answer, list):
        tap.whole(answer)
    timeline.end()
    return timeline.snapshot()


def choice_of(reply, route=CHAT, stream=True, *, ids=True, prompt="hi", tools=None, **options):
    body = {"messages": prompt, "stream": stream, "return_token_ids": ids}
    body["tools"] = TOOLS.get(route) if tools is None else tools
    if stream:
        answer = spelling.chunks(reply, route, body)
    else:
        answer = json.dumps(spelling.whole(reply, route, body)).encode()
    return measured(route, json.dumps(body).encode(), answer, **options).choices[0]


def calls_of(choice):
    return [(call.name, call.valid) for call in choice.tool_calls]


def test_one_answer_has_one_digest_however_it_is_sent():
    calls = [Call("read", '{"path": "é", "n": 1}'), Call("read", '{"path":"b"}')]
    reply = Reply(reasoning=tokens_of("Let me look."), text=TEXT, calls=calls, finish="tool_calls")
    choices = [choice_of(reply, *way, ids=ids) for way in WAYS for ids in (True, False)]
    choices.append(choice_of(reply, shortcut=True))
    assert len({(one.digest, one.sketch) for one in choices}) == 1 and choices[0].digest
    assert all(one.showed == "rct" and calls_of(one) == [("read", True)] * 2 for one in choices)
    plain = Reply(text=TEXT)
    digests = {choice_of(plain, COMPLETIONS, stream).digest for stream in (True, False)}
    assert digests == {choice_of(plain).digest, choice_of(plain, COMPLETIONS, shortcut=True).digest}


def test_a_long_answer_has_the_same_digest_by_the_shortcut():
    words = [f" word{n}" if n % 97 else '\n"' for n in range(1500)]
    reply = Reply(reasoning=words[:700], text=words)
    quick, whole = choice_of(reply, shortcut=True), choice_of(reply, stream=False)
    assert quick.digest and (quick.digest, quick.sketch) == (whole.digest, whole.sketch)


@pytest.mark.parametrize(("route", "stream"), WAYS)
def test_any_change_that_a_client_sees_changes_the_digest(route, stream):
    replies = [
        Reply(text=["a", " b"]),
        Reply(text=["a", " c"]),
        Reply(reasoning=["a"], text=[" b"]),
        Reply(reasoning=["a", " b"]),
        Reply(calls=[Call("read", '{"path": 1}')]),
        Reply(calls=[Call("read", '{"path": "1"}')]),
        Reply(calls=[Call("write", '{"path": 1}')]),
        Reply(calls=[Call("read", '{"path": 1}')] * 2),
    ]
    assert len({choice_of(reply, route, stream).digest for reply in replies}) == len(replies)


@pytest.mark.parametrize(("route", "stream"), WAYS)
@pytest.mark.parametrize(
    ("call", "kept"),
    [
        (Call("read", '{"file": "a"}'), ("read", False)),
        (Call("read", '["path"]'), ("read", False)),
        (Call("write", '{"path": "a"}'), ("write", False)),
        (Call('read {"path": "SECRET"}', "{}"), (None, False)),
    ],
)
def test_a_call_is_valid_only_for_an_offered_tool_with_its_members(route, stream, call, kept):
    choice = choice_of(Reply(calls=[call]), route, stream)
    assert calls_of(choice) == [kept]
    assert b"SECRET" not in msgspec.json.encode(choice)


@pytest.mark.parametrize(("route", "stream"), [way for way in WAYS if way != (MESSAGES, False)])
@pytest.mark.parametrize("arguments", ['{"path": "a"', '{"path": 1}{"path": 1}', ""])
def test_broken_json_is_not_valid(route, stream, arguments):
    choice = choice_of(Reply(calls=[Call("read", arguments)]), route, stream)
    assert calls_of(choice) == [("read", False)]


def test_tools_that_take_nothing_or_free_text():
    bare = choice_of(Reply(calls=[Call("now", "")]), MESSAGES, tools=[{"name": "now"}])
    assert calls_of(bare) == [("now", True)]
    tools = [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "patch"}]}]
    free = choice_of(Reply(calls=[Call("patch", "*** Begin")]), RESPONSES, tools=tools)
    assert calls_of(free) == [("patch", None)]


def test_responses_must_be_valid_in_its_deltas_and_in_its_item():
    body = {"stream": True, "tools": TOOLS[RESPONSES]}
    chunks = spelling.chunks(Reply(calls=[Call("read", '{"path": 1}')]), RESPONSES, body)
    record = measured(RESPONSES, json.dumps(body).encode(), chunks[:-2] + chunks[-1:])
    assert calls_of(record.choices[0]) == [("read", False)]


def test_a_large_response_is_read_and_one_past_the_limit_is_not_described():
    reply = Reply(text=["a" * 100_000], calls=[Call("read", '{"path": 1}')])
    assert choice_of(reply, RESPONSES, False).digest == choice_of(reply).digest
    for stream in (True, False):
        calls = [Call("read", "a" * (MAX_SAID_BYTES // 2))] * 3
        choice = choice_of(Reply(calls=calls), CHAT, stream)
        assert (choice.digest, choice.tool_calls, choice.showed) == (None, None, None)


def test_a_long_text_is_hashed_to_its_end_and_without_the_white_space_around_it():
    text = [" word", "\n"] * 3000
    digests = [choice_of(Reply(text=one)).digest for one in (text, [*text, "."])]
    assert digests[0] != digests[1]
    assert digests[0] == choice_of(Reply(text=["\n", *text, " "]), stream=False).digest


def test_an_answer_that_broke_off_has_no_digest():
    body = {"stream": True, "return_token_ids": True}
    chunks = spelling.chunks(Reply(text=TEXT), CHAT, body)
    assert measured(CHAT, json.dumps(body).encode(), chunks[:-1]).choices[0].digest is None


def test_a_digest_names_its_key():
    ours, theirs, other = (
        choice_of(Reply(text=[text]), secret=secret).digest
        for text, secret in (("a", b"1"), ("a", b"2"), ("b", b"1"))
    )
    assert key_in(ours) == key_in(other) != key_in(theirs)
    assert ours.partition("-")[2] != theirs.partition("-")[2]
    keyless = choice_of(Reply(calls=[Call("read", "{}")]), secret=None)
    assert keyless.digest is keyless.sketch is None and calls_of(keyless) == [("read", False)]


def test_sketches_tell_drift_from_another_answer_and_only_for_one_prompt():
    chance = random.Random(0)
    one, other = ([f" w{chance.randrange(500)}" for _ in range(120)] for _ in range(2))
    sketch, drifted, unrelated = (
        choice_of(Reply(text=text)).sketch for text in (one, one[:80] + other[80:], other)
    )
    opens_alike, shared = likeness(sketch, drifted)
    assert opens_alike and 0.25 < shared < 0.75
    elsewhere = choice_of(Reply(text=one), prompt="another").sketch
    for stranger in (unrelated, elsewhere):
        opens_alike, shared = likeness(sketch, stranger)
        assert not opens_alike and shared < 0.05


@pytest.mark.parametrize("recording", [r for r in WITHOUT_IDS if "echo" not in r.name], ids=repr)
def test_real_answers_have_the_same_digest_with_and_without_ids(recording):
    bare, with_ids = (
        measured(one.path, one.request, [one.response]).choices[0]
        for one in (recording, recording.twin)
    )
    assert bare.digest == with_ids.digest is not None


@pytest.mark.parametrize("name", ["vllm-0.18.1/qwen3_coder_tool", "vllm-0.35.0/hermes_tool"])
def test_real_tool_calls(name):
    recording = Recording(name)
    choice = measured(CHAT, recording.request, [recording.response]).choices[0]
    assert calls_of(choice) == [("get_weather", True)]


@pytest.mark.parametrize(
    ("given", "kept"), [(0, 0.0), (0.7, 0.7), ("0", 0.0), (None, None), ("nan", None), ([], None)]
)
def test_temperature(given, kept):
    request = read_request(MESSAGES, json.dumps({"temperature": given}).encode())
    assert request.is_read and request.temperature == kept


async def test_a_proxy_that_keeps_traces_gives_digests_under_its_secret(new_rig):
    digests = []
    for secret in ("one", "one", "two"):
        rig = await new_rig(env={"EVERYTOKEN_SECRET": secret})
        record = await rig.record(await rig.post(temperature=0))
        assert record["temperature"] == 0 and record["choices"][0]["tool_calls"] == []
        digests.append(record["choices"][0]["digest"])
    assert digests[0] == digests[1] != digests[2]


async def test_traces_need_no_place_for_a_secret(new_rig):
    rig = await new_rig(env={"EVERYTOKEN_SECRET": "", "XDG_STATE_HOME": "/dev/null"})
    assert (await rig.record(await rig.post()))["choices"][0]["digest"]
    assert "only within this run" in rig.proxy.log()
