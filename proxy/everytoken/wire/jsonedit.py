"""Finds and edits values in JSON text, leaving every other byte as it was.

The scanner follows only strings and brackets, so it takes whatever Python's `json` takes: NaN,
lone surrogates, numbers of any size. It raises ValueError where the structure is broken.
"""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

_SPACE = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb'[^ \t\r\n,:"\[\]{}]+')
_STRUCTURE = re.compile(rb'["\[\]{}]')
_QUOTE, _BACKSLASH = b'"\\'

Edit = tuple[int, int, bytes]  # replace text[start:end]


class Item(NamedTuple):
    """An object's member, or an array's element (whose key is empty)."""

    key: str
    start: int
    value_start: int
    end: int


def _skip_space(text: bytes, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def _skip_string(text: bytes, at: int) -> int:
    while True:
        at = text.index(b'"', at + 1)
        before = at - 1
        while text[before] == _BACKSLASH:
            before -= 1
        if (at - before) % 2:
            return at + 1


def _skip_value(text: bytes, at: int) -> int:
    if scalar := _SCALAR.match(text, at):
        return scalar.end()
    if not text.startswith((b'"', b"[", b"{"), at):
        raise ValueError("a JSON value is missing")
    depth = 0
    while found := _STRUCTURE.search(text, at):
        at = found.start()
        if text[at] == _QUOTE:
            at = _skip_string(text, at)
        else:
            depth += 1 if text[at] in b"[{" else -1
            at += 1
        if depth == 0:
            return at
    raise ValueError("the JSON is cut short")


def items(text: bytes, at: int = 0) -> list[Item]:
    """The members or elements of the object or array that starts at `at`."""
    at = _skip_space(text, at)
    closer = {b"{": b"}", b"[": b"]"}.get(text[at : at + 1])
    if closer is None:
        raise ValueError("not a JSON object or array")
    found: list[Item] = []
    at = _skip_space(text, at + 1)
    if text.startswith(closer, at):
        return found
    while True:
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
        end = _skip_value(text, at)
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


def inside(text: bytes, members: list[Item], key: str) -> list[Item]:
    return items(text, member(members, key).value_start)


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


def apply(text: bytes, edits: Iterable[Edit]) -> bytes:
    """Make edits that do not overlap."""
    view = memoryview(text)
    parts: list[bytes | memoryview] = []
    at = 0
    for start, end, replacement in sorted(edits):
        parts += (view[at:start], replacement)
        at = end
    parts.append(view[at:])
    return b"".join(parts)
