"""Undoes what asking for usage did to a stream whose client did not ask."""

import json

from everytoken.wire import jsonedit
from everytoken.wire.reading import Json, name_in

_FINGERPRINT = "system_fingerprint"


def without_usage(text: bytes) -> bytes:
    members = jsonedit.items(text)
    return jsonedit.apply(
        text, jsonedit.removing(members, [m for m in members if m.key == "usage"])
    )


def fingerprint_of(event: Json) -> bytes:
    """As JSON, or empty."""
    value = name_in(event.get(_FINGERPRINT))
    return json.dumps(value, ensure_ascii=False).encode() if value else b""


def with_fingerprint(text: bytes, fingerprint: bytes) -> bytes:
    """vLLM 0.35 puts it on each choice's last chunk, unless a usage chunk is to follow."""
    members = jsonedit.items(text)
    if edits := jsonedit.setting(members, (_FINGERPRINT,), fingerprint):
        return jsonedit.apply(text, edits)
    at = max(item.end for item in members if item.key in ("choices", "usage"))
    return jsonedit.apply(text, [(at, at, b',"%b":%b' % (_FINGERPRINT.encode(), fingerprint))])
