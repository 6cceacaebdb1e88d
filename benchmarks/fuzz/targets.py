"""What must hold for any bytes. An input's first byte picks the target, its second the options."""

import contextlib
import gzip
import json
import pickle
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from everytoken.meter.facts import Facts
from everytoken.meter.record import Record
from everytoken.meter.tap import Tap
from everytoken.meter.timeline import Timeline
from everytoken.wire import effort, jsonedit, sse
from everytoken.wire.intake import Intake
from everytoken.wire.negotiation import Negotiation
from everytoken.wire.nesting import nests_deeper
from everytoken.wire.reader import Reader
from everytoken.wire.request import ENDPOINTS, Added, patch_request, read_request
from everytoken.wire.totals import Totals

_RECORDINGS = Path(__file__).parents[2] / "tests" / "proxy" / "streams"
_INVALID = object()
# What hiding ids and usage may change. All else must reach the client as it was.
_OURS = re.compile(r"token_ids$|^(prompt|completion)_tokens$|^usage$|^system_fingerprint$")
_PADDING = b',"padding":"%b"}' % (b"x" * (1 << 15))


def _loads(text: bytes | bytearray) -> Any:
    try:
        return json.loads(text.decode("utf-8-sig", "surrogatepass"))
    except (ValueError, RecursionError):
        return _INVALID


def _same(left: Any, right: Any) -> bool:
    return json.dumps(left, sort_keys=True) == json.dumps(right, sort_keys=True)


def _cut(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def _events(stream: bytes) -> list[bytes]:
    """By the parsing rules of the HTML standard."""
    events, lines = [], []
    for line in re.split(rb"\r\n|\r|\n", stream)[:-1]:
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if not line and lines:
            events.append(b"\n".join(lines))
            lines = []
        elif name == b"data":
            lines.append(value.removeprefix(b" "))
    return [event for event in events if event]


def request(options: int, body: bytes) -> None:
    """Adding fields changes nothing else, and never makes a body readable or unreadable."""
    endpoint = ENDPOINTS[options & 3]
    asked = read_request(endpoint, bytearray(body) if options & 4 else body, hash_prompt=True)
    msgspec.json.encode((asked.model, asked.user))
    added = Added(ids=asked.may_add_ids, usage=asked.may_add_usage)
    expected, got = _loads(body), _loads(b"".join(patch_request(body, asked, added)))
    if not isinstance(expected, dict):
        assert not isinstance(got, dict)
        return
    if added.ids:
        expected["return_token_ids"] = True
    if added.usage:
        expected["stream_options"] = (expected.get("stream_options") or {}) | {
            "include_usage": True
        }
    assert _same(got, expected)
    if asked.is_read and isinstance(expected.get("stream"), bool):
        assert asked.stream == expected["stream"]


def packed_request(options: int, body: bytes) -> None:
    intake = partial(Intake, ENDPOINTS[options & 3], max_depth=64, max_bytes=1 << 16)
    packed, plain = intake(b"gzip", hash_prompt=True), intake(None, hash_prompt=True)
    packed(body)
    assert packed(gzip.compress(body))[0].request == plain(body)[0].request.unchangeable()


def _depth(pairs: Any) -> int:
    return 1 + max(map(_depth, pairs), default=0) if isinstance(pairs, list) else 0


def structure(options: int, text: bytes) -> None:
    """Items lie where a parser finds them, and nesting is what a parser sees."""
    try:
        found = jsonedit.items(text)
    except ValueError:
        found = None
    is_deeper = nests_deeper(text, options & 7)
    if not isinstance(_loads(text), dict | list) or text.startswith(b"\xef\xbb\xbf"):
        return
    values = json.loads(text, object_pairs_hook=lambda pairs: [value for _, value in pairs])
    assert found is not None and len(found) == len(values)
    assert all(_loads(text[item.value_start : item.end]) is not _INVALID for item in found)
    assert len(text) > 400 or is_deeper == (_depth(values) > options & 7)
    unwanted = [item for place, item in enumerate(found) if options >> (place % 8) & 1]
    left = jsonedit.apply(text, jsonedit.removing(found, unwanted))
    assert _loads(left) is not _INVALID
    assert len(jsonedit.items(left)) == len(found) - len(unwanted)


def framing(options: int, stream: bytes) -> None:
    units: list[bytes | bytearray] = []
    framer = sse.Framer(1 << 20)
    for read in _cut(stream, options + 1):
        framer.feed(read, units)
    assert [data for unit in units if (data := sse.data_of(bytes(unit)))] == _events(stream)
    assert b"".join(units) + framer.flush() == stream


def _tap(options: int, *, stream: bool, quick: bool = False) -> tuple[Tap, Timeline]:
    endpoint = ENDPOINTS[options & 3]
    facts = Facts(id="id", endpoint=endpoint, started_at=0.0)
    facts.request = read_request(endpoint, b'{"stream":true}' if stream else b"{}")
    added = Added(ids=bool(options & 4), usage=bool(options & 8) and facts.request.may_add_usage)
    timeline, reader = Timeline(facts, lambda: 0), Reader(facts.request, added, always_ids=False)
    limits = {"negotiation": Negotiation(), "max_event_bytes": 1 << 20, "quick": quick}
    return Tap(timeline, reader, **limits), timeline


def _record(timeline: Timeline) -> Record:
    timeline.end()
    return msgspec.json.decode(msgspec.json.encode(timeline.snapshot()), type=Record)


def _less_ours(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _less_ours(each) for key, each in value.items() if not _OURS.search(key)}
    return list(map(_less_ours, value)) if isinstance(value, list) else value


def _check_edit(before: bytes, after: bytes) -> None:
    if before == after or (value := _loads(before)) is _INVALID:
        return
    assert (edited := _loads(after)) is not _INVALID
    if not re.search(rb"completion_token|multimodal|prompt_tokens|\\u", before):  # FastDeploy's
        assert _same(_less_ours(value), _less_ours(edited))


def _relay(options: int, reads: list[bytes], *, shortcut: bool = False) -> tuple[bytes, Record]:
    tap, timeline = _tap(options, stream=True)
    sent = []

    def unframe(chunk: bytes) -> None:
        size, _, rest = chunk.partition(b"\r\n")
        assert rest[int(size, 16) :] == b"\r\n"
        sent.append(rest[:-2])

    for read in reads:
        take = tap.shortcut(unframe) if shortcut else None
        if not (take and take(b"%x\r\n%b\r\n" % (len(read), read), 0)):
            sent.append(tap.feed(read, 0))
    return b"".join(sent) + tap.flush(0), _record(timeline)


def stream(options: int, data: bytes) -> None:
    """However it is cut, and by whichever path, a stream gives the same bytes and record."""
    sent, record = _relay(options, [data])
    if b"\r" not in data:
        assert _relay(options, _cut(data, 1 + 13 * (options >> 4))) == (sent, record)
        events = re.split(rb"(?<=\n\n)", data)
        assert _relay(options, list(filter(None, events)), shortcut=True) == (sent, record)
    if data.endswith(b"\n\n") and not options & 12 and not re.search(rb"multimodal|\\u", data):
        assert sent == data
    # The matched events give what the reader gives. A space after the data takes them to it.
    if all(isinstance(_loads(event), dict) or event == b"[DONE]" for event in _events(data)):
        spaced, same = _relay(options, [data.replace(b"}\n\n", b"} \n\n")])
        assert same == record and _events(spaced.replace(b" ", b"")) == _events(
            sent.replace(b" ", b"")
        )
    tap, _ = _tap(options, stream=True)
    for event in filter(lambda event: b"\n" not in event, _events(data)):
        if edited := _events(bytes(tap.reader.unit(b"data: %b\n\n" % event)[1])):
            _check_edit(event, edited[0])


def answer(options: int, body: bytes) -> None:
    """A large answer is parsed another way, in another process, and must come out the same."""
    tap, timeline = _tap(options, stream=False)
    with contextlib.suppress(effort.TooHeavyError):
        effort.quickly(partial(_tap(options, stream=False)[0].reader.answer, body))
    _check_edit(body, edited := bytes(tap.whole(body)))
    record = _record(timeline)
    if options & 16 and (value := _loads(body)) and isinstance(value, dict) and body[-1:] == b"}":
        tap, timeline = _tap(options, stream=False)
        job = pickle.loads(pickle.dumps(tap.reader.answer))
        read, padded = pickle.loads(pickle.dumps(job(body[:-1] + _PADDING)))
        tap.note(read, None)
        assert padded == edited[:-1] + _PADDING or not edited.endswith(b"}")
        assert _record(timeline) == record
    totals = Totals()
    for read_bytes in _cut(body, 1 + options):
        totals.feed(read_bytes)
    whole = Totals()
    whole.feed(body)
    assert totals.usage == whole.usage


TARGETS: tuple[Callable[[int, bytes], None], ...] = (
    *(request, packed_request, structure, framing),
    *(stream, stream, stream, answer),
)


def check(data: bytes) -> None:
    if len(data) >= 2:
        TARGETS[data[0] % len(TARGETS)](data[1], data[2:])


def seeds() -> Iterator[bytes]:
    """Real engines' recordings, each for the targets that read its kind."""
    for path in sorted(_RECORDINGS.glob("*/*")):
        data, prefix = path.read_bytes(), path.name.split("_")[0]
        endpoint = {"comp": 1, "responses": 2, "messages": 3}.get(prefix, 0)
        if path.name.endswith(".request.json"):
            targets = [request, packed_request, structure]
        elif path.suffix == ".sse":
            events = data.split(b"\n\n")
            data, targets = b"\n\n".join(events[:3] + events[3:][-4:]), [stream, framing]
        else:
            targets = [answer, structure]
        for target in targets:
            yield bytes([TARGETS.index(target), endpoint | 28]) + data
