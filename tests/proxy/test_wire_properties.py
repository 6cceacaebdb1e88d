"""The framer and the byte edits, against plain parsers, on seeded random input."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from everytoken.wire import jsonedit, sse
from everytoken.wire.nesting import nests_deeper
from everytoken.wire.request import CHAT, Added, patch_request, read_request
from tests.proxy.recordings import cut, data_lines, ids_by_choice, payloads, replay

ASK = b'{"stream":true}'
TRAPS = [
    "token_ids",
    "prompt_token_ids",
    "return_token_ids",
    '"token_ids":[1]',
    "\\",
    '"',
    "}",
    "]",
]
TRAPS += ["\u2028", "\u2029", "\x85", "\n\n", "data: ", "[DONE]", "\ud800", "你好", ""]
texts = st.lists(st.sampled_from(TRAPS) | st.text(max_size=3), max_size=3).map("".join)
scalars = st.none() | st.booleans() | st.integers(-(10**25), 10**25) | st.floats() | texts
id_lists = st.lists(st.integers(0, 250_000), min_size=1, max_size=4)
values = st.recursive(
    scalars | id_lists,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
places = st.lists(st.integers(0, 4096), max_size=12)


def same(left, right):
    return json.dumps(left) == json.dumps(right)  # NaN equals itself here


def spell(value, random, spaces=" \t\r\n"):
    """JSON for the value, with any spacing and with needless escapes."""

    def gap():
        return random.choice(["", "", "", *spaces])

    if isinstance(value, dict):
        members = (
            f"{spell(k, random, spaces)}:{spell(v, random, spaces)}" for k, v in value.items()
        )
        text = f"{{{','.join(members)}{gap()}}}"
    elif isinstance(value, list):
        text = f"[{','.join(spell(item, random, spaces) for item in value)}{gap()}]"
    elif isinstance(value, str) and value[:1].isascii() and value and random.random() < 0.1:
        text = f'"\\u{ord(value[0]):04x}{json.dumps(value[1:])[1:]}'
    else:
        text = json.dumps(value, ensure_ascii="\ud800" in str(value) or random.random() < 0.5)
    return gap() + text + gap()


def frame(data, random):
    """An event for the data, in any of the forms that SSE allows."""
    ending = random.choice(["\n", "\r\n", "\r"])
    lines = [f"data:{random.choice([' ', ''])}{line}" for line in data.split("\n")]
    lines.insert(random.randint(0, len(lines)), random.choice([": hi", "id: 7", "retry:1"]))
    return ending.join([*lines, "", ""]).encode()


@settings(max_examples=500)
@given(st.lists(st.sampled_from([b"\n", b"\r", b"\r\n", b"data", b":", b" ", b"x"])), places)
def test_the_framer_keeps_every_byte_and_finds_the_standards_events(parts, places):
    stream, units = b"".join(parts), []
    framer = sse.Framer(1 << 20)
    for read in cut(stream, places):
        framer.feed(read, units)
    found = [sse.data_of(unit).decode() for unit in units]
    assert [data for data in found if data] == [data for data in data_lines(stream) if data]
    assert b"".join(units) + framer.flush() == stream


@st.composite
def chat_events(draw):
    def unknown_fields():
        return {f"x{key}": draw(values) for key in draw(st.lists(texts, max_size=2))}

    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    opening = {"index": 0, "delta": {"role": "assistant"}, **unknown_fields()}
    events = [{**head, "choices": [opening], "prompt_token_ids": draw(id_lists)}]
    for _ in range(draw(st.integers(1, 4))):
        choice = {"index": draw(st.integers(0, 1)), "delta": {"content": draw(texts)}}
        choice |= {"logprobs": None, "finish_reason": None, "token_ids": draw(id_lists)}
        events.append({**head, "choices": [choice | unknown_fields()], **unknown_fields()})
    return events


def without_ids(event):
    choices = [c | {"token_ids": None} if "token_ids" in c else c for c in event["choices"]]
    hidden = {"prompt_token_ids": None} if "prompt_token_ids" in event else {}
    return event | {"choices": choices} | hidden


@settings(max_examples=300)
@given(chat_events(), st.randoms(use_true_random=True), st.booleans(), places)
def test_hiding_ids_changes_nothing_else_however_a_stream_is_spelled(events, random, plain, places):
    if plain:
        lines = (json.dumps(event, separators=(",", ":")) for event in events)
        stream = "".join(f"data: {line}\n\n" for line in lines).encode()
    else:
        stream = b"".join(frame(spell(event, random, " \t\n"), random) for event in events)
    sent, record = replay(CHAT, ASK, cut(stream, places))
    assert same(payloads(sent), [without_ids(event) for event in payloads(stream)])
    assert {c.index: c.token_ids for c in record.choices if c.token_ids} == ids_by_choice(events)
    assert record.prompt_tokens == len(events[0]["prompt_token_ids"])
    assert replay(CHAT, ASK, cut(stream, places), always_ids=True)[0] == stream


FIELDS = ["choices", "index", "delta", "message", "content", "token_ids", "prompt_token_ids"]
FIELDS += ["finish_reason", "usage", "completion_tokens", "prompt_tokens", "model", "error", "type"]
FIELDS += ["completion_token_ids", "multimodal_content", "response", "status", "timings"]
odd_events = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=4)
    ),
    max_leaves=8,
)


@settings(max_examples=400)
@given(
    st.sampled_from([CHAT, "/v1/completions", "/v1/responses", "/v1/messages"]),
    st.lists(odd_events | odd_events.map(lambda choice: {"choices": [choice]}), max_size=3),
)
def test_an_event_of_any_shape_reaches_a_client_that_asked(path, events):
    stream = b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)
    sent, _ = replay(path, b'{"stream":true,"return_token_ids":true}', [stream])
    assert len(payloads(sent)) == len(events)
    assert sent == stream or b"multimodal_content" in stream
    payloads(replay(path, ASK, [stream])[0])  # and hiding ids leaves valid JSON


@settings(max_examples=300)
@given(
    st.dictionaries(texts, values, max_size=4),
    st.sampled_from([{}, {"return_token_ids": False}, {"return_token_ids": None}]),
    st.sampled_from([{}, {"stream_options": None}, {"stream_options": {"x": [1]}}]),
    st.tuples(st.booleans(), st.booleans()).map(lambda pair: Added(*pair)),
    st.randoms(use_true_random=True),
)
def test_patching_a_request_adds_our_fields_and_no_more(others, ids, options, added, random):
    others.pop("return_token_ids", None)
    body = spell({**ids, **others, **options, "stream": True}, random).encode()
    expected = json.loads(body)
    if added.ids:
        expected["return_token_ids"] = True
    if added.usage:
        expected["stream_options"] = (options.get("stream_options") or {}) | {"include_usage": True}
    assert same(
        json.loads(b"".join(patch_request(body, read_request(CHAT, body), added))), expected
    )


@settings(max_examples=300)
@given(st.lists(values, max_size=5), st.randoms(use_true_random=True))
def test_removing_items_leaves_the_rest(items, random):
    text = spell(items, random).encode()
    found = jsonedit.items(text)
    kept = [random.random() < 0.5 for _ in found]
    edits = jsonedit.removing(found, [item for item, k in zip(found, kept, strict=True) if not k])
    expected = [item for item, k in zip(json.loads(text), kept, strict=True) if k]
    assert same(json.loads(jsonedit.apply(text, edits)), expected)


def depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@settings(max_examples=300)
@given(values, st.integers(65_500, 65_536), st.integers(1, 4), st.randoms(use_true_random=True))
def test_nesting_is_measured_as_a_parser_would(value, padding, limit, random):
    text = b"[%b%b]" % (b" " * padding, spell(value, random).encode())  # across a slice's edge
    assert nests_deeper(text, limit) == (1 + depth(value) > limit)
