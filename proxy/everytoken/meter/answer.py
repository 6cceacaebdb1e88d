"""What a trace says of an answer's words, without keeping any.

While a request that leaves a trace is open, its words are gathered here. At its end they become
the names of the tools that it called, and two keyed hashes: the digest, which is equal for equal
answers, and the sketch, which shows how alike two answers to one prompt are.
"""

import hashlib
import hmac
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import msgspec

from everytoken.meter.record import Choice, ToolCall
from everytoken.wire.reading import CONTENT, MAX_SAID_BYTES, REASONING, TOOL_CALL, Said
from everytoken.wire.request import MESSAGES, Request
from everytoken.wire.tools import Tools

_PART_BYTES = 256  # what a call or a choice counts for against the limit
_SORTED_BYTES = 1 << 14  # larger arguments are hashed as they were spelled
# What the APIs allow as a name. A broken parser puts the model's text there, which is not kept.
_match_name = re.compile(r"[\w.-]{1,64}", re.ASCII).fullmatch
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_string = json.JSONDecoder(strict=False).decode

# A script without spaces counts by the character.
_find_words = re.compile(r"[\u0e00-\u0eff\u3000-\ud7ff]|[^\W\u0e00-\u0eff\u3000-\ud7ff]+").findall
_WORDS_ALONE = re.sub(rb"\W", b" ", bytes(range(256)))
_SKETCHED_BYTES, _SKETCHED_WORDS, _OPENING_WORDS = 4096, 256, 2
_BINS = 30
_BLANK_BYTES = 1024  # more white space than this at its end is part of a text


def key_of(secret: bytes) -> bytes:
    """The key of digests. It gives away neither the secret nor its other hashes."""
    return hmac.digest(secret, b"answers", "sha256")


@cache
def id_of(key: bytes) -> str:
    """How a digest names its key."""
    return hashlib.sha256(key).hexdigest()[:8]


def key_in(digest: str) -> str:
    """Two digests can be compared only if this is the same for both."""
    return digest.partition("-")[0]


def _sketch(text: bytes, key: bytes) -> str:
    """Two bytes for its opening, and then a MinHash of its pairs of words, with a byte a bin."""
    # Splitting is several times as fast as searching, and for ASCII gives the same words.
    if text.isascii():
        words = text.translate(_WORDS_ALONE).split(maxsplit=_SKETCHED_WORDS)[:_SKETCHED_WORDS]
    else:
        words = list(map(str.encode, _find_words(text.decode(errors="ignore"))[:_SKETCHED_WORDS]))
    opening = hashlib.blake2b(key=key, digest_size=8)
    copy, least = opening.copy, [b"\xff" * 9] * _BINS  # which is above any hash
    for pair in set(map(b" ".join, pairwise(words))):
        (own := copy()).update(pair)
        if (value := own.digest()) < least[place := value[7] % _BINS]:
            least[place] = value
    opening.update(b" ".join([b"", *words[:_OPENING_WORDS]]))
    bins = bytes((value[6] or 1) * (len(value) == 8) for value in least)  # 0 is an empty one
    return (opening.digest()[:2] + bins).hex()


def likeness(one: str, other: str) -> tuple[bool, float]:
    """Of two sketches: whether the answers begin alike, and about what share of pairs they share.

    It means nothing unless both have the same key and the same `prompt_hash`.
    """
    sides = bytes.fromhex(one), bytes.fromhex(other)
    bins = [(a, b) for a, b in zip(sides[0][2:], sides[1][2:], strict=False) if a or b]
    return sides[0][:2] == sides[1][:2], sum(a == b for a, b in bins) / max(len(bins), 1)


class _Text:
    """Its start and its hash, less the white space around it, in which parsers differ."""

    __slots__ = ("_hash", "pending", "start")

    def __init__(self) -> None:
        self.start = b""
        self.pending = bytearray()
        self._hash = hashlib.sha256()

    def add(self, text: bytes) -> None:
        self.pending += text
        if len(self.pending) > _SKETCHED_BYTES:
            self._fold()

    def _fold(self) -> None:
        pending = self.pending if self.start else self.pending.lstrip()
        body = pending.rstrip() if len(pending.rstrip()) + _BLANK_BYTES >= len(pending) else pending
        self._hash.update(body)
        self.start += body[: _SKETCHED_BYTES - len(self.start)]
        self.pending[:] = pending[len(body) :]

    def finish(self) -> bytes:
        self._fold()
        return self._hash.digest()


@dataclass(slots=True)
class _Call:
    name: str = ""
    arguments: bytearray = field(default_factory=bytearray)
    restated: bytes = b""  # Responses gives them again in whole, and clients read either


def _is_valid(arguments: bytes, required: tuple[str, ...]) -> bool:
    try:
        return _decode_members(arguments).keys() >= set(required)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return False


def _tool_call(name: str, forms: list[bytes], tools: Tools | None) -> ToolCall:
    kept = name if (tools and name in tools) or _match_name(name) else None
    if not name or (tools and name not in tools):
        return ToolCall(name=kept, valid=False)
    if (required := (tools or {}).get(name, ())) is None:
        return ToolCall(name=kept, valid=None)
    is_valid = all(_is_valid(form, required) for form in forms)
    return ToolCall(name=kept, valid=None if is_valid and tools is None else is_valid)


def _canonical(arguments: bytes) -> bytes:
    """Parsers differ in spacing, escapes and the order of members, which no client sees."""
    if len(arguments) > _SORTED_BYTES:
        return arguments
    try:
        return msgspec.json.encode(msgspec.json.decode(arguments), order="sorted")
    except (ValueError, RecursionError, msgspec.DecodeError):
        return arguments


class Words:
    """Of all of a request's choices."""

    __slots__ = ("_bytes", "_calls", "_texts")

    def __init__(self) -> None:
        self._texts: dict[tuple[int, int], _Text] = {}
        self._calls: dict[int, dict[int, _Call]] = defaultdict(dict)
        self._bytes = 0

    def _fits(self, size_bytes: int) -> bool:
        """Once words are lost or too many, nothing is said of any."""
        self._bytes += size_bytes
        if self._bytes > MAX_SAID_BYTES:
            self._texts.clear()
            self._calls.clear()
        return self._bytes <= MAX_SAID_BYTES

    def add(self, parts: tuple[Said, ...] | None) -> None:
        if parts is None:
            self._fits(MAX_SAID_BYTES + 1)
        for part in parts or ():
            text = part.text.encode(errors="replace")
            if part.kind != TOOL_CALL:
                self._add_text(part.choice, part.kind, text)
                continue
            is_new = part.call not in self._calls.get(part.choice, ())
            if not self._fits(len(text) + len(part.name) + _PART_BYTES * is_new):
                return
            call = self._calls[part.choice].setdefault(part.call, _Call())
            if part.is_restated:
                call.name, call.restated = part.name or call.name, text
            else:
                call.name += part.name
                call.arguments += text

    def add_spelled(self, choice: int, kind: int, text: bytes) -> None:
        """Text as it stands between the quotes of a JSON string."""
        if b"\\" in text:
            try:
                text = _decode_string(f'"{text.decode(errors="replace")}"').encode(errors="replace")
            except ValueError:
                return self.add(None)
        self._add_text(choice, kind, text)

    def _add_text(self, choice: int, kind: int, text: bytes) -> None:
        if own := self._texts.get((choice, kind)):
            own.add(text)
        elif self._fits(_PART_BYTES):
            self._texts.setdefault((choice, kind), _Text()).add(text)

    def describe(self, choice: Choice, request: Request, key: bytes | None) -> Iterator[None]:
        """Fill in a choice of a request that ended well, in steps."""
        if not self._fits(0):
            return
        texts = [self._texts.get((choice.index, kind)) or _Text() for kind in (REASONING, CONTENT)]
        hashes, parts = [text.finish() for text in texts], [text.start for text in texts]
        calls = self._calls[choice.index]
        shown = zip((REASONING, CONTENT, TOOL_CALL), (*parts, calls), strict=True)
        choice.showed = bytes(kind for kind, part in shown if part).decode()
        choice.tool_calls = []
        for _, call in sorted(calls.items()):
            absent = b"{}" if request.endpoint == MESSAGES else b""  # as its SDKs take it
            forms = [bytes(form) for form in (call.restated, call.arguments) if form] or [absent]
            choice.tool_calls.append(_tool_call(call.name, forms, request.tools))
            parts += (call.name.encode(errors="replace"), _canonical(forms[0]))
            yield
        if key is None:
            return
        whole = hmac.digest(key, msgspec.msgpack.encode(hashes + parts), "sha256")
        choice.digest = f"{id_of(key)}-{whole[:12].hex()}"
        if request.prompt_hash:
            # With a key for each prompt, answers to different prompts cannot be set side by side.
            own_key = hmac.digest(key, b"sketch\0" + request.prompt_hash.encode(), "sha256")
            start = b" ".join(part[:_SKETCHED_BYTES] for part in parts[:_SKETCHED_WORDS])
            choice.sketch = _sketch(start[:_SKETCHED_BYTES], own_key)
        yield
