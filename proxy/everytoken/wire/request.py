"""Reads the few fields of a request that the proxy needs, and adds its own."""

import hashlib
import json
import re
from typing import Any, NamedTuple

import msgspec

from everytoken.wire import jsonedit

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
ENDPOINTS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)

_OBJECT_START = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*\{")
_ABSENT = msgspec.Raw()
_LONGEST_SETTING = 4096
# vLLM validates with pydantic, which takes all of these for booleans.
_TRUE = frozenset(("true", "t", "yes", "y", "on", "1", "1.0"))
_FALSE = frozenset(("false", "f", "no", "n", "off", "0", "0.0"))


class _Fields(msgspec.Struct, gc=False):
    model: msgspec.Raw = _ABSENT
    stream: msgspec.Raw = _ABSENT
    stream_options: msgspec.Raw = _ABSENT
    return_token_ids: msgspec.Raw = _ABSENT
    include_reasoning: msgspec.Raw = _ABSENT
    echo: msgspec.Raw = _ABSENT
    n: msgspec.Raw = _ABSENT
    messages: msgspec.Raw = _ABSENT
    prompt: msgspec.Raw = _ABSENT
    input: msgspec.Raw = _ABSENT


_decode_fields = msgspec.json.Decoder(_Fields).decode


class Request(NamedTuple):
    """What the proxy knows of a request. It holds nothing of the body."""

    endpoint: str
    model: str | None = None
    stream: bool = False
    n: int = 1
    echo: bool = False
    may_add_ids: bool = False
    may_add_usage: bool = False
    asks_ids: bool = False
    hides_reasoning: bool = False  # some engines then withhold ids
    has_ids_key: bool = False
    has_options_key: bool = False
    prompt_hash: str | None = None


class Added(NamedTuple):
    """The fields that the proxy added to a request."""

    ids: bool = False
    usage: bool = False

    def is_named_in(self, error: bytes) -> bool:
        names_usage = b"stream_options" in error or b"include_usage" in error
        return (self.ids and b"return_token_ids" in error) or (self.usage and names_usage)


def _members(body: bytes) -> list[jsonedit.Item]:
    if not (start := _OBJECT_START.match(body)):
        raise ValueError("not a JSON object")
    return jsonedit.items(body, start.end() - 1)


def _fields(body: bytes) -> _Fields:
    try:
        return _decode_fields(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        # Engines parse with Python's `json`, which takes more than the standard allows.
        wanted = [item for item in _members(body) if item.key in _Fields.__struct_fields__]
        return _Fields(**{m.key: msgspec.Raw(body[m.value_start : m.end]) for m in wanted})


def _value(raw: msgspec.Raw) -> Any:
    if len(raw) > _LONGEST_SETTING:
        raise ValueError("no setting is this long")
    return json.loads(bytes(raw)) if raw else None


def _boolean(value: Any, default: bool = False) -> bool | None:
    """None for a value that an engine would refuse, which must then reach it unchanged."""
    if value is None or isinstance(value, bool):
        return default if value is None else value
    text = str(value).lower()
    return True if text in _TRUE else False if text in _FALSE else None


def _count(value: Any) -> int:
    try:
        return max(1, int(float(value or 1)))
    except (TypeError, ValueError, OverflowError):
        return 1


def _hash(prompt: msgspec.Raw) -> str:
    try:
        text = msgspec.json.format(prompt, indent=-1)
    except (ValueError, msgspec.DecodeError, RecursionError):
        text = bytes(prompt)
    return hashlib.sha256(text).hexdigest()[:32]


def read_request(endpoint: str, body: bytes, *, hash_prompt: bool = False) -> Request:
    """A body that cannot be read gives a request to which nothing may be added."""
    try:
        fields = _fields(body)
        model, options = _value(fields.model), _value(fields.stream_options)
        stream = bool(_boolean(_value(fields.stream)))
        echo = bool(_boolean(_value(fields.echo)))
        asks_ids = _boolean(_value(fields.return_token_ids))
        hides_reasoning = not _boolean(_value(fields.include_reasoning), default=True)
        n = _count(_value(fields.n))
    except (ValueError, RecursionError):
        return Request(endpoint)
    has_choices = endpoint in (CHAT, COMPLETIONS)
    lacks_usage = options is None or (
        isinstance(options, dict) and _boolean(options.get("include_usage")) is False
    )
    prompt = fields.messages or fields.prompt or fields.input
    return Request(
        endpoint=endpoint,
        model=model if isinstance(model, str) else None,
        stream=stream,
        n=n,
        echo=echo,
        # With the flag, vLLM leaves the prompt's text out of an echoed completion.
        may_add_ids=has_choices and asks_ids is False and not (echo and endpoint == COMPLETIONS),
        may_add_usage=has_choices and stream and lacks_usage,
        asks_ids=bool(asks_ids),
        hides_reasoning=hides_reasoning,
        has_ids_key=bool(fields.return_token_ids),
        has_options_key=bool(fields.stream_options),
        prompt_hash=_hash(prompt) if hash_prompt and prompt else None,
    )


def _options_with_usage(old: bytes) -> bytes:
    options = json.loads(old) or {}
    options["include_usage"] = True
    if "continuous_usage_stats" in options:  # dormant until now, and it must stay so
        options["continuous_usage_stats"] = False
    return json.dumps(options).encode()


def patch_request(body: bytes, request: Request, added: Added) -> bytes:
    """The body with the added fields. Every other byte stays."""
    edits: list[jsonedit.Edit] = []
    appended = []
    if added.ids and request.has_ids_key:
        edits += jsonedit.setting(_members(body), ("return_token_ids",), b"true")
    elif added.ids:
        appended.append(b'"return_token_ids":true')
    if added.usage and request.has_options_key:
        old = jsonedit.member(_members(body), "stream_options")
        new = _options_with_usage(body[old.value_start : old.end])
        edits.append((old.value_start, old.end, new))
    elif added.usage:
        appended.append(b'"stream_options":{"include_usage":true}')
    if appended:
        end = last = body.rindex(b"}")
        while body[last - 1] in b" \t\r\n":
            last -= 1
        comma = b"" if body[last - 1] == ord("{") else b","
        edits.append((end, end, comma + b",".join(appended)))
    return jsonedit.apply(body, edits) if edits else body
