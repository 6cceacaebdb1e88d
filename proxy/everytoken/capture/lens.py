"""What capture asks of the engine, finds in its answer, and hides from the client. No I/O."""

import re
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from everytoken.store.captures.media import may_hold_media, media_in
from everytoken.wire import effort
from everytoken.wire.request import CHAT, COMPLETIONS, RESPONSES, Request

_NULL = msgspec.Raw(b"null")
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[')
_OUTPUT_LOGPROBS = "message.output_text.logprobs"
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


class _Asked(msgspec.Struct, gc=False):
    logprobs: Any = None
    top_logprobs: Any = None
    use_beam_search: Any = None
    include: list[str] | None = None
    enable_response_messages: Any = None
    background: Any = None
    cache_salt: Any = None
    priority: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    logprobs: msgspec.Raw = _NULL
    prompt_token_ids: msgspec.Raw = _NULL


class _Choices(msgspec.Struct, gc=False):
    choices: list[_Choice] = []


class _Sampled(msgspec.Struct, gc=False):
    logprob: float | None = None


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_Sampled] | None = None  # chat
    token_logprobs: list[float | None] | None = None  # completions


class _Part(msgspec.Struct, gc=False):
    logprobs: msgspec.Raw = _NULL


class _Item(msgspec.Struct, gc=False):
    content: list[_Part] | None = None


class _Response(msgspec.Struct, gc=False):
    """A response of /v1/responses, or one of its events."""

    response: "_Response | None" = None
    output: list[_Item] = []
    item: _Item | None = None
    part: _Part | None = None
    logprobs: msgspec.Raw = _NULL
    top_logprobs: int | None = None
    input_messages: msgspec.Raw = _NULL
    output_messages: msgspec.Raw = _NULL


class _Message(msgspec.Struct, gc=False):
    tokens: msgspec.Raw


_decode_asked = msgspec.json.Decoder(_Asked).decode
_decode_choices = msgspec.json.Decoder(_Choices).decode
_decode_logprobs = msgspec.json.Decoder(_Logprobs | None).decode
_decode_response = msgspec.json.Decoder(_Response).decode
_decode_sampled = msgspec.json.Decoder(list[_Sampled] | None).decode
_decode_messages = msgspec.json.Decoder(list[_Message | str]).decode


def _blanked(text: bytes, key: bytes, value: msgspec.Raw, blank: bytes = b"null") -> bytes:
    """A string's quotes are escaped, so no text of the answer can look like this member."""
    for colon in (b'":', b'": '):
        if (at := text.find(member := b'"%b%b%b' % (key, colon, value))) >= 0:
            return text[: at + len(member) - len(value)] + blank + text[at + len(member) :]
    return text


def _given(logprobs: Iterable[float | None]) -> "array[float]":
    """One that is missing leaves too few for the tokens, which marks the gap."""
    return array("f", [value for value in logprobs if value is not None])


def _ids_in(messages: msgspec.Raw) -> bytes | None:
    """Several messages mean that the engine ran a tool, and gpt-oss's have no ids."""
    try:
        (message,) = _decode_messages(messages)
        if isinstance(message, str):  # in a stream, vLLM encodes each message twice
            message = msgspec.json.decode(message, type=_Message)
    except _UNREADABLE:
        return None
    return bytes(message.tokens)[1:-1]


def priority_in(value: object) -> int | None:
    try:
        priority = int(value) if isinstance(value, int | float | str | bytes) else None
    except (ValueError, OverflowError):
        return None
    return priority if priority is not None and abs(priority) < 1 << 63 else None


class Finding(NamedTuple):
    """What one event or answer held. Ids are the inside of their JSON array."""

    prompts: dict[int, bytes]
    logprobs: "dict[int, array[float]]"  # by choice, to be added to those found before
    output: bytes | None = None  # on /v1/responses, whose trace has no ids


class CaptureLens(NamedTuple):
    wants_logprobs: bool
    endpoint: str = ""
    n: int = 1
    cache_salt: str = ""
    priority: int | None = None
    media: tuple[bytes, ...] = ()
    hides_logprobs: bool = False
    hides_messages: bool = False

    def asks(self, request: Request, body: bytes | bytearray) -> tuple[bytes, "CaptureLens"]:
        """The JSON members to add to this request, and the lens to read its answer with."""
        lens = CaptureLens(self.wants_logprobs, endpoint=request.endpoint, n=request.n)
        if may_hold_media(body):
            effort.decode(len(body))
            lens = lens._replace(media=tuple(media_in(body)))
        is_plain = b'"cache_salt"' not in body and b'"priority"' not in body
        if is_plain and not (self.wants_logprobs or request.endpoint == RESPONSES):
            return b"", lens
        try:
            asked = _decode_asked(body)
        except _UNREADABLE:
            return b"", lens
        added: dict[str, Any] = {}
        if request.endpoint == RESPONSES and not asked.background:
            if asked.enable_response_messages in (None, False):
                added["enable_response_messages"] = True
            if self.wants_logprobs and _OUTPUT_LOGPROBS not in (include := asked.include or []):
                added["include"] = [*include, _OUTPUT_LOGPROBS]
        elif self.wants_logprobs and not (request.echo or asked.use_beam_search):
            # `top_logprobs` alone is an error, which the client must still get.
            if (
                request.endpoint == CHAT
                and asked.logprobs in (None, False)
                and not asked.top_logprobs
            ):
                added["logprobs"] = True
            elif request.endpoint == COMPLETIONS and asked.logprobs is None:
                added["logprobs"] = 0
        return msgspec.json.encode(added)[1:-1], lens._replace(
            cache_salt=str(asked.cache_salt or ""),
            priority=priority_in(asked.priority),
            hides_logprobs="include" in added or "logprobs" in added,
            hides_messages="enable_response_messages" in added,
        )

    def reads(self, text: bytes) -> tuple[bytes, Finding | None]:
        """An event or answer as it would be without what `asks` added, and what it held."""
        try:
            if self.endpoint == RESPONSES:
                if self.hides_logprobs or b'"input_messages"' in text:
                    return self._read_response(text)
            elif self.endpoint in (CHAT, COMPLETIONS):
                return self._read_choices(text)
        except _UNREADABLE:
            pass  # what is missing then shows as a gap
        return text, None

    def _read_choices(self, text: bytes) -> tuple[bytes, Finding | None]:
        prompt = _PROMPT_IDS.search(text)
        if not (prompt or self.wants_logprobs):
            return text, None
        finding = Finding({}, {})
        if prompt and self.endpoint == CHAT:  # it has one prompt, so nothing need be parsed
            finding.prompts[0] = text[prompt.end() : text.index(b"]", prompt.end())]
            if not self.wants_logprobs:
                return text, finding
        for choice in _decode_choices(text).choices:
            if choice.prompt_token_ids != _NULL:
                finding.prompts[choice.index // self.n] = bytes(choice.prompt_token_ids)[1:-1]
            if self.wants_logprobs and (given := _decode_logprobs(choice.logprobs)):
                sampled = given.token_logprobs or [token.logprob for token in given.content or ()]
                finding.logprobs.setdefault(choice.index, array("f")).extend(_given(sampled))
                if self.hides_logprobs:
                    text = _blanked(text, b"logprobs", choice.logprobs)
        return text, finding

    def _read_response(self, text: bytes) -> tuple[bytes, Finding | None]:
        event = _decode_response(text)
        response = event.response or event
        finding = Finding({}, {}, _ids_in(response.output_messages))
        if prompt := _ids_in(response.input_messages):
            finding.prompts[0] = prompt
        if self.hides_messages:
            text = _blanked(text, b"input_messages", response.input_messages)
            text = _blanked(text, b"output_messages", response.output_messages)
        # The last event has a logprob for every token; the deltas have only those of the text.
        for part in (part for item in response.output for part in item.content or ()):
            if self.wants_logprobs and (sampled := _decode_sampled(part.logprobs)):
                finding.logprobs[0] = _given(token.logprob for token in sampled)
            if self.hides_logprobs:
                text = _blanked(text, b"logprobs", part.logprobs)
        if self.hides_logprobs:
            # vLLM 0.35 repeats them as a part and its item end. An empty list is there unasked.
            for ended in (event.part, *((event.item and event.item.content) or ())):
                if ended and _decode_sampled(ended.logprobs):
                    text = _blanked(text, b"logprobs", ended.logprobs)
        if self.hides_logprobs and event.logprobs != _NULL:
            text = _blanked(text, b"logprobs", event.logprobs, b"[]")
        if self.hides_logprobs and response.top_logprobs is not None:
            text = _blanked(text, b"top_logprobs", msgspec.Raw(b"%d" % response.top_logprobs))
        return text, finding
