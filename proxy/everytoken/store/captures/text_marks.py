"""Hashes of a prompt's text, for routes on which the engine gives no token ids.

A mark covers all the text up to the end of a piece. A piece is at most 256 bytes, and ends with its
message. So two prompts have the same marks as far as they have the same text.
"""

import hashlib
import struct
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

_PIECE_BYTES = 256
_PIECES_PER_TURN = 1024
_MARK = struct.Struct("<7sB")  # a hash, and its piece's length less one
# No template shows these to the model. Clients move `cache_control` at each turn.
_UNSEEN = frozenset(("cache_control", "type", "signature"))
# vLLM drops this block of Claude Code's, which differs in each request.
_DROPPED_TEXT = "x-anthropic-billing-header"
_MEDIA = frozenset(("data", "image_url", "file_data"))


class Mark(NamedTuple):
    hash: int
    piece_bytes: int


class _Prompt(msgspec.Struct):
    """In the order that most templates have them."""

    tools: Any = None
    system: Any = None
    instructions: Any = None
    messages: Any = None
    input: Any = None


def _texts(value: Any) -> Iterator[bytes]:
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name in _MEDIA:  # its bytes say nothing of its tokens
                yield hashlib.sha256(msgspec.json.encode(item)).digest()
            elif name not in _UNSEEN:
                yield from _texts(item)
    elif value is not None and not (text := str(value)).startswith(_DROPPED_TEXT):
        yield text.encode()


def mark_text(body: bytes | bytearray, *, key: bytes) -> bytes:
    """Empty for a body that cannot be read."""
    try:
        members = msgspec.structs.astuple(msgspec.json.decode(body, type=_Prompt))
        parts = [part for one in members for part in (one if isinstance(one, list) else [one])]
        texts = [b"\0".join(_texts(part)) for part in parts]
    except (msgspec.DecodeError, ValueError, RecursionError):
        return b""
    state, marks = hashlib.sha256(key), []
    for text in texts:
        for start in range(0, len(text), _PIECE_BYTES):
            state.update(piece := text[start : start + _PIECE_BYTES])
            marks.append(_MARK.pack(state.digest(), len(piece) - 1))
            if len(marks) % _PIECES_PER_TURN == 0:
                time.sleep(0)  # in the proxy, the thread that relays tokens may be waiting
    return b"".join(marks)


def marks_in(stored: bytes) -> list[Mark]:
    whole = stored[: len(stored) - len(stored) % _MARK.size]
    return [
        Mark(int.from_bytes(digest, "little"), size + 1)
        for digest, size in _MARK.iter_unpack(whole)
    ]
