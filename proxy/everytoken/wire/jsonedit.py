"""Finds and edits values in JSON text, leaving every other byte as it was.

msgspec measures the values where it can. The scanner behind it follows only strings and brackets,
so it takes whatever Python's `json` takes: NaN, lone surrogates, numbers of any size. It raises
ValueError where the structure is broken.
"""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from everytoken.wire import effort

_SPACE = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb'[^ \t\r\n,:"\[\]{}]+')
_STRUCTURE = re.compile(rb'["\[\]{}]')
_QUOTE, _BACKSLASH = b'"\\'
_ITEM_STEPS = 4
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_elements = msgspec.json.Decoder(list[msgspec.Raw]).decode

Text = bytes | bytearray
Edit = tuple[int, int, bytes]  # replace text[start:end]


class Item(NamedTuple):
    """An object's member, or an array's element (whose key is empty)."""

    key: str
    start: int
    value_start: int
    end: int


def _skip_space(text: Text, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def _skip_string(text: Text, at: int) -> int:
    while True:
        at = text.index(b'"', at + 1)
        before = at - 1
        while text[before] == _BACKSLASH:
            before -= 1
            effort.spend(1)
        effort.spend(1)
        if (at - before) % 2:
            return at + 1


def _skip_value(text: Text, at: int) -> int:
    if scalar := _SCALAR.match(text, at):
        return scalar.end()
    if not text.startswith((b'"', b"[", b"{"), at):
        raise ValueError("a JSON value is missing")
    depth = 0
    while found := _STRUCTURE.search(text, at):
        effort.spend(1)
        at = found.start()
        if text[at] == _QUOTE:
            at = _skip_string(text, at)
        else:
            depth += 1 if text[at] in b"[{" else -1
            at += 1
        if depth == 0:
            return at
    raise ValueError("the JSON is cut short")


def _measured(text: Text, start: int, end: int) -> dict[str | int, msgspec.Raw]:
    """Each value by its key or its position. Empty if the text is not standard JSON."""
    effort.skim(end - start)
    view = memoryview(text)[start:end]
    try:
        if text.startswith(b"{", start):
            return _decode_members(view)  # type: ignore[return-value]
        elements = _decode_elements(view)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return {}
    effort.spend(len(elements))
    return dict(enumerate(elements))


def items(text: Text, at: int = 0, end: int | None = None) -> list[Item]:
    """The members or elements of the object or array that lies from `at` to `end`."""
    at = _skip_space(text, at)
    closer = {b"{": b"}", b"[": b"]"}.get(bytes(text[at : at + 1]))
    if closer is None:
        raise ValueError("not a JSON object or array")
    measured = _measured(text, at, len(text) if end is None else end)
    found: list[Item] = []
    at = _skip_space(text, at + 1)
    if text.startswith(closer, at):
        return found
    while True:
        effort.spend(_ITEM_STEPS)
        key, start = "", at
        if closer == b"}":
            if not text.startswith(b'"', at):
                raise ValueError("a JSON key is missing")
            at = _skip_string(text, at)
            key = json.loads(text[start:at].decode(errors="replace"))
            at = _skip_space(text, at)
            if not text.startswith(b":", at):
                raise ValueError("a colon is missing")
            at = _skip_space(text, at + 1)
        value = measured.get(key if closer == b"}" else len(found))
        # Of two members with one key only the last was measured, and 1 is the start of 12.
        is_known = value and text[at : at + 1] in b'"[{' and text.startswith(memoryview(value), at)
        end = at + len(value or b"") if is_known else _skip_value(text, at)
        found.append(Item(key, start, at, end))
        at = _skip_space(text, end)
        if text.startswith(closer, at):
            return found
        if not text.startswith(b",", at):
            raise ValueError("a comma is missing")
        at = _skip_space(text, at + 1)


def member(members: list[Item], key: str) -> Item:
    """The member that counts: of several with one key, parsers keep the last."""
    for item in reversed(members):
        if item.key == key:
            return item
    raise ValueError(f"no member {key}")


def within(text: Text, item: Item) -> list[Item]:
    return items(text, item.value_start, item.end)


def inside(text: Text, members: list[Item], key: str) -> list[Item]:
    return within(text, member(members, key))


def setting(members: list[Item], keys: Iterable[str], value: bytes) -> list[Edit]:
    """Edits that give those of the keys that are present this value."""
    return [(item.value_start, item.end, value) for item in members if item.key in keys]


def removing(siblings: list[Item], unwanted: Iterable[Item]) -> list[Edit]:
    """Edits that remove some items of one object or array, each with one of its commas."""
    gone = set(unwanted)
    edits = []
    follows_kept = False
    for index, item in enumerate(siblings):
        if item not in gone:
            follows_kept = True
        elif follows_kept:
            edits.append((siblings[index - 1].end, item.end, b""))
        else:
            end = siblings[index + 1].start if index + 1 < len(siblings) else item.end
            edits.append((item.start, end, b""))
    return edits


def pieces(text: Text, edits: Iterable[Edit]) -> list[bytes | memoryview]:
    """The text with edits that do not overlap, as parts that copy none of it."""
    view = memoryview(text)
    parts: list[bytes | memoryview] = []
    at = 0
    for start, end, replacement in sorted(edits):
        parts += (view[at:start], replacement)
        at = end
    parts.append(view[at:])
    return parts


def apply(text: Text, edits: Iterable[Edit]) -> bytes:
    return b"".join(pieces(text, edits))
