"""Images, sounds and videos in a prompt. The engine gives all of one size the same token ids."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from everytoken.store.captures.format import Content

_KIND = r"(?:input_)?(?:image|audio|video)(?:_url|_embeds|_pil)?|(?:input_)?file"
_is_kind = re.compile(_KIND).fullmatch
_KIND_IN_JSON = re.compile(rb'"(?:%b)"' % _KIND.encode())
_PLACEHOLDERS = re.compile(rb"(?<![^,])(\d+)(?:,\1(?![^,])){7,}")


def may_hold_media(body: bytes | bytearray) -> bool:
    return _KIND_IN_JSON.search(body) is not None


def media_parts(value: Any) -> Iterator[dict[str, Any]]:
    """Those of a body, of its messages or of their parts, in order."""
    if isinstance(value, list):
        for item in value:
            yield from media_parts(item)
    elif isinstance(value, dict):
        kinds = [value["type"]] if "type" in value else [] if "role" in value else value
        if any(isinstance(kind, str) and _is_kind(kind) for kind in kinds):
            yield value
        else:
            for name in ("content", "output"):
                yield from media_parts(value.get(name))


def media_in(body: bytes | bytearray) -> list[bytes]:
    """A hash of each. What a URL leads to is known only by that URL."""
    if not may_hold_media(body):
        return []
    try:
        fields = msgspec.json.decode(body, type=dict)
        parts = list(media_parts([fields.get("messages"), fields.get("input")]))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return []
    # A client moves its cache breakpoint from turn to turn.
    same = (msgspec.json.encode(part | {"cache_control": None}, order="sorted") for part in parts)
    return [hashlib.sha256(part).digest()[:8] for part in same]


def media_of(content: Content) -> list[bytes]:
    """Release 0.2.0 noted none, but under `full` it kept the body."""
    return media_in(content.body or b"") if content.media is None else content.media


def marked(ids: bytes, media: list[bytes]) -> bytes:
    """The ids, with digits of each medium's hash added to the first of its placeholders.

    A run of one id is taken for them. Where runs and media do not pair off, all are marked as
    early as any could be, so that a prefix may be missed but is not invented.
    """
    if not (media and ids):
        return ids
    places = [run.end(1) for run in _PLACEHOLDERS.finditer(ids)]
    if len(places) != len(media):
        places = places[:1] if len(places) > len(media) else [(ids + b",").index(b",")]
        media = [hashlib.sha256(b"".join(media)).digest()[:8]]
    pieces: list[bytes] = []
    start = 0
    for place, digest in zip(places, media, strict=True):
        pieces += (ids[start:place], b"%020d" % int.from_bytes(digest, "big"))
        start = place
    return b"".join((*pieces, ids[start:]))
