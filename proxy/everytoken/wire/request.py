"""Reads the few fields of a request that the proxy needs, and adds its own."""

import json
import math
import re
from typing import Any, NamedTuple

import msgspec

from everytoken.wire import effort, hashes, jsonedit
from everytoken.wire.jsonedit import Text
from everytoken.wire.reading import count_in, name_in, object_in
from everytoken.wire.tools import Tools, offered

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
ENDPOINTS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)

_OBJECT_START = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*\{")
_BATCH_START = re.compile(rb'\[[ \t\r\n]*["\[]')
_REMOTE_PART = re.compile(rb'"do_remote_(decode|prefill)"\s*:\s*true')
_LONGEST_SETTING = 4096
_RUNNING_USAGE = "continuous_usage_stats"
# vLLM validates with pydantic, which takes all of these for booleans.
_TRUE = frozenset(("true", "t", "yes", "y", "on", "1", "1.0"))
_FALSE = frozenset(("false", "f", "no", "n", "off", "0", "0.0"))

_Fields = dict[str, msgspec.Raw]
_Span = tuple[int, int]
_decode_fields = msgspec.json.Decoder(_Fields).decode
_decode_prompts = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Places(NamedTuple):
    """Where a body takes the added fields, so that adding them reads none of it again."""

    closing: int = 0  # of the last brace
    is_empty: bool = False
    ids: _Span | None = None
    options: _Span | None = None


class Request(NamedTuple):
    """What the proxy knows of a request. Of the prompt it holds only the names in its tools."""

    endpoint: str
    model: str | None = None
    stream: bool = False
    n: int = 1
    prompts: int = 1
    echo: bool = False
    is_read: bool = False  # else the other fields are only defaults
    may_add_ids: bool = False
    may_add_usage: bool = False
    asks_usage: bool = False
    asks_ids: bool = False
    asks_running_usage: bool = False
    hides_reasoning: bool = False  # some engines then withhold ids
    user: str | None = None
    prompt_hash: str | None = None
    fingerprint: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    leg: str | None = None  # which its `kv_transfer_params` say that it is
    is_traced: bool = False  # so its hashes and tools were read, and its answer's words will be
    tools: Tools | None = None
    places: Places = Places()

    def unchangeable(self) -> "Request":
        return self._replace(may_add_ids=False, may_add_usage=False)


class Added(NamedTuple):
    """The fields that the proxy added to a request."""

    ids: bool = False
    usage: bool = False
    no_running_usage: bool = False  # which asking for usage would switch on
    extra: bytes = b""  # JSON members that a lens asked for

    def is_named_in(self, error: Text) -> bool:
        names = [b"return_token_ids"] * self.ids + [b"stream_options", b"_usage"] * self.usage
        names += re.findall(rb'"(\w+)":', self.extra)
        return any(name in error for name in names)


def _members(body: Text) -> list[jsonedit.Item]:
    if not (start := _OBJECT_START.match(body)):
        raise ValueError("not a JSON object")
    return jsonedit.items(body, start.end() - 1)


def _fields(body: Text) -> _Fields:
    effort.skim(len(body))
    try:
        return _decode_fields(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        # Engines parse with Python's `json`, which takes more than the standard allows.
        view = memoryview(body)
        return {m.key: msgspec.Raw(view[m.value_start : m.end]) for m in _members(body)}


def _value(fields: _Fields, key: str) -> Any:
    raw = fields.get(key)
    if raw and len(raw) > _LONGEST_SETTING:
        raise ValueError("no setting is this long")
    return json.loads(bytes(raw)) if raw else None


def _boolean(value: Any, default: bool = False) -> bool | None:
    """None for a value that an engine would refuse, which must then reach it unchanged."""
    if value is None or isinstance(value, bool):
        return default if value is None else value
    text = str(value).lower()
    return True if text in _TRUE else False if text in _FALSE else None


def _user(fields: _Fields) -> str | None:
    """OpenAI's older name for it, its newer one, and Anthropic's."""
    for key in ("user", "safety_identifier", "metadata"):
        try:
            value = _value(fields, key)
        except (ValueError, RecursionError):
            continue
        value = object_in(value).get("user_id") if key == "metadata" else value
        if user := name_in(str(value) if type(value) is int else value, _LONGEST_SETTING):
            return user
    return None


def _temperature(fields: _Fields) -> float | None:
    try:
        temperature = float(_value(fields, "temperature"))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None
    return temperature if math.isfinite(temperature) else None


def _max_tokens(fields: _Fields) -> int | None:
    """Chat's newer name for it wins over its older one. The last is that of Responses."""
    keys = ("max_completion_tokens", "max_tokens", "max_output_tokens")
    try:
        return next(filter(None, (count_in(_value(fields, key)) for key in keys)), None)
    except (ValueError, RecursionError):
        return None


def _leg(fields: _Fields) -> str | None:
    """A decoding leg lists its blocks, so this may be too long to parse as a setting."""
    asked = fields.get("kv_transfer_params")
    if not (asked and (found := _REMOTE_PART.search(memoryview(asked)))):
        return None
    return "prefill" if found[1] == b"decode" else "decode"


def _count_prompts(prompt: msgspec.Raw | None) -> int:
    if not prompt or not _BATCH_START.match(memoryview(prompt)):
        return 1
    effort.skim(3 * len(prompt))
    try:
        return len(_decode_prompts(prompt))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return len(jsonedit.items(bytes(prompt)))


def _places(body: Text, fields: _Fields, *, ids: bool, usage: bool) -> Places:
    places = Places(closing=body.rindex(b"}"), is_empty=not fields)
    wanted = {"return_token_ids": ids, "stream_options": usage}
    if not any(is_wanted and key in fields for key, is_wanted in wanted.items()):
        return places
    spans = {m.key: (m.value_start, m.end) for m in _members(body) if wanted.get(m.key)}
    return places._replace(ids=spans.get("return_token_ids"), options=spans.get("stream_options"))


def read_request(endpoint: str, body: Text, *, hash_prompt: bool = False) -> Request:
    """A body that cannot be read gives a request to which nothing may be added."""
    try:
        return _read(endpoint, body, hash_prompt=hash_prompt)
    except (ValueError, RecursionError):
        return Request(endpoint)


def _read(endpoint: str, body: Text, *, hash_prompt: bool) -> Request:
    fields = _fields(body)
    options = _value(fields, "stream_options")
    stream = bool(_boolean(_value(fields, "stream")))
    echo = bool(_boolean(_value(fields, "echo")))
    asks_ids = _boolean(_value(fields, "return_token_ids"))
    has_choices = endpoint in (CHAT, COMPLETIONS)
    lacks_usage = options is None or (
        isinstance(options, dict) and _boolean(options.get("include_usage")) is False
    )
    # With the flag, vLLM leaves the prompt's text out of an echoed completion.
    may_add_ids = has_choices and asks_ids is False and not (echo and endpoint == COMPLETIONS)
    may_add_usage = has_choices and stream and lacks_usage
    prompt_hash, fingerprint = hashes.of(endpoint, fields) if hash_prompt else (None, None)
    return Request(
        endpoint=endpoint,
        model=name_in(_value(fields, "model"), _LONGEST_SETTING),
        stream=stream,
        n=(has_choices and count_in(_value(fields, "n"))) or 1,
        prompts=_count_prompts(fields.get("prompt")) if endpoint == COMPLETIONS else 1,
        echo=echo,
        is_read=True,
        may_add_ids=may_add_ids,
        may_add_usage=may_add_usage,
        asks_usage=bool(_boolean(object_in(options).get("include_usage"))),
        asks_ids=bool(asks_ids),
        asks_running_usage=bool(_boolean(object_in(options).get(_RUNNING_USAGE))),
        hides_reasoning=not _boolean(_value(fields, "include_reasoning"), default=True),
        user=_user(fields),
        prompt_hash=prompt_hash,
        fingerprint=fingerprint,
        temperature=_temperature(fields),
        max_tokens=_max_tokens(fields),
        leg=_leg(fields),
        is_traced=hash_prompt,
        tools=offered(fields.get("tools") or fields.get("functions")) if hash_prompt else None,
        places=_places(body, fields, ids=may_add_ids, usage=may_add_usage),
    )


def _options_with_usage(old: Text, added: Added) -> bytes:
    options = json.loads(old) or {}
    options["include_usage"] = True
    if added.no_running_usage:
        options[_RUNNING_USAGE] = False
    return json.dumps(options, separators=(",", ":")).encode()


def patch_request(body: Text, request: Request, added: Added) -> list[bytes | memoryview]:
    """The parts of the body with the added fields. Every other byte stays."""
    places = request.places
    edits: list[jsonedit.Edit] = []
    appended = []
    if added.ids and places.ids:
        edits.append((*places.ids, b"true"))
    elif added.ids:
        appended.append(b'"return_token_ids":true')
    if added.usage and places.options:
        edits.append((*places.options, _options_with_usage(body[slice(*places.options)], added)))
    elif added.usage:
        appended.append(b'"stream_options":' + _options_with_usage(b"null", added))
    if added.extra:
        appended.append(added.extra)
    if appended:
        comma = b"" if places.is_empty else b","
        edits.append((places.closing, places.closing, comma + b",".join(appended)))
    return jsonedit.pieces(body, edits)
